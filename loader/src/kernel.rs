//! A bzImage, as Linux's Documentation/arch/x86/boot.rst describes it.

use core::ops::Range;

use veil_abi::stop::Reason;
use veil_platform::arena::address_of;
use zerocopy::FromBytes;

/// The setup header, which lies at the same place in the file and in the boot parameters.
pub const HEADER: Range<usize> = 0x1f1..0x26c;

const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const VERSION: usize = 0x206;
const ALIGNMENT: usize = 0x230;
const RELOCATABLE: usize = 0x234;
const LOAD_FLAGS: usize = 0x236;
const PREFERRED_ADDRESS: usize = 0x258;
const INIT_SIZE: usize = 0x260;

/// The first version in which the loader can say where the ACPI tables are.
const MIN_VERSION: u16 = 0x020e;
const HAS_64_BIT_ENTRY: u16 = 1;
const ENTRY_OFFSET: u64 = 0x200;

pub struct Kernel<'a> {
    pub header: &'a [u8],
    payload: &'a [u8],
    address: u64,
    /// How much memory it needs while it unpacks itself.
    room: usize,
}

fn field<T: FromBytes>(file: &[u8], offset: usize) -> Option<T> {
    Some(T::read_from_prefix(file.get(offset..)?).ok()?.0)
}

impl<'a> Kernel<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Reason> {
        Self::try_parse(file).ok_or(Reason::UnbootableKernel)
    }

    fn try_parse(file: &'a [u8]) -> Option<Self> {
        let bootable = field::<[u8; 4]>(file, MAGIC)? == *b"HdrS"
            && field::<u16>(file, VERSION)? >= MIN_VERSION
            && field::<u8>(file, RELOCATABLE)? != 0
            && field::<u16>(file, LOAD_FLAGS)? & HAS_64_BIT_ENTRY != 0;
        let payload = file.get((usize::from(file.get(SETUP_SECTORS).copied()?) + 1) * 512..)?;
        let alignment = field::<u32>(file, ALIGNMENT)?.into();
        bootable.then_some(Self {
            header: file.get(HEADER)?,
            payload,
            address: field::<u64>(file, PREFERRED_ADDRESS)?.checked_next_multiple_of(alignment)?,
            room: payload.len().max(field::<u32>(file, INIT_SIZE)? as usize),
        })
    }

    /// Copies the kernel to its address, if that lies in `ram`, and gives its entry point.
    pub fn place(&self, ram: &mut [u8]) -> Option<u64> {
        let offset = self.address.checked_sub(address_of(ram))? as usize;
        let room = ram.get_mut(offset..)?.get_mut(..self.room)?;
        room[..self.payload.len()].copy_from_slice(self.payload);
        Some(self.address + ENTRY_OFFSET)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bzimage(address: u64) -> [u8; 0x410] {
        let mut file = [0; _];
        let mut set =
            |offset: usize, bytes: &[u8]| file[offset..][..bytes.len()].copy_from_slice(bytes);
        set(SETUP_SECTORS, &[1]);
        set(MAGIC, b"HdrS\x0f\x02");
        set(ALIGNMENT, &[1, 0, 0, 0, 1, 0, 1]);
        set(PREFERRED_ADDRESS, &address.to_le_bytes());
        set(INIT_SIZE, &[0x20]);
        set(0x400, b"sixteen bytes...");
        file
    }

    #[test]
    fn the_payload_goes_to_its_address_if_it_has_room_to_unpack() {
        let mut ram = [0; 0x28];
        let address = address_of(&ram) + 8;
        let file = bzimage(address);
        let kernel = Kernel::parse(&file).unwrap();
        assert_eq!(kernel.place(&mut ram[..0x27]), None);
        assert_eq!(kernel.place(&mut ram), Some(address + 0x200));
        assert_eq!(&ram[8..0x18], b"sixteen bytes...");
    }

    #[test]
    fn other_files_are_refused() {
        assert!(Kernel::parse(&bzimage(0)[..0x300]).is_err());
        for offset in [MAGIC, VERSION + 1, ALIGNMENT, RELOCATABLE, LOAD_FLAGS] {
            let mut file = bzimage(0);
            file[offset] = 0;
            assert_eq!(Kernel::parse(&file).err(), Some(Reason::UnbootableKernel));
        }
    }
}
