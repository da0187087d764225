//! QEMU's device for handing files to firmware. Nothing that it says is trusted.

use veil_platform::ghcb::Ghcb;
use veil_platform::host::Refused;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const DMA_PORT: u16 = 0x514;
const DIRECTORY: u16 = 0x19;
const MAX_FILES: u32 = 0x4000;

const READ: u32 = 1 << 1;
const SELECT: u32 = 1 << 3;

// Offsets in the loader's shared pages.
const COMMAND: usize = 0;
const BUFFER: usize = 0x1000;
const BUFFER_SIZE: usize = 0x4_0000;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Command {
    control: U32,
    size: U32,
    address: U64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct DirectoryEntry {
    size: U32,
    key: U16,
    _reserved: U16,
    name: [u8; 56],
}

pub struct File {
    key: u16,
    pub size: u64,
}

pub fn find(ghcb: &Ghcb, name: &str) -> Result<Option<File>, Refused> {
    let mut count = U32::ZERO;
    transfer(ghcb, Some(DIRECTORY), count.as_mut_bytes())?;
    for _ in 0..count.get().min(MAX_FILES) {
        let mut entry = DirectoryEntry::new_zeroed();
        transfer(ghcb, None, entry.as_mut_bytes())?;
        if entry.name.split(|&byte| byte == 0).next() == Some(name.as_bytes()) {
            let (key, size) = (entry.key.get(), entry.size.get().into());
            return Ok(Some(File { key, size }));
        }
    }
    Ok(None)
}

impl File {
    pub fn read(&self, ghcb: &Ghcb, to: &mut [u8]) -> Result<(), Refused> {
        let mut key = Some(self.key);
        to.chunks_mut(BUFFER_SIZE)
            .try_for_each(|chunk| transfer(ghcb, key.take(), chunk))
    }
}

/// Reads from the start of the item `key`, or on from the last read.
fn transfer(ghcb: &Ghcb, key: Option<u16>, to: &mut [u8]) -> Result<(), Refused> {
    let shared = ghcb.shared.address();
    let command = Command {
        control: (key.map_or(0, |key| u32::from(key) << 16 | SELECT) | READ).into(),
        size: (to.len() as u32).into(),
        address: (shared + BUFFER as u64).into(),
    };
    ghcb.shared.write(COMMAND, &command)?;
    // The command's address, big-endian; writing its lower half runs the command.
    ghcb.port_out(DMA_PORT, 0_u32)?;
    ghcb.port_out(DMA_PORT + 4, (shared as u32 + COMMAND as u32).to_be())?;
    match ghcb.shared.read::<u32>(COMMAND)? {
        0 => Ok(ghcb.shared.read_into(BUFFER, to)?),
        _ => Err(Refused),
    }
}
