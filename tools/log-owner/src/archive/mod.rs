//! The owner's copy of the log, which a third party can verify. docs/log.md gives the format.

mod check;
mod writer;

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail, ensure};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

pub use check::{BootSummary, check};
pub use writer::Writer;

const MAGIC: [u8; 8] = *b"VEILLOG\n";
const VERSION: u32 = 1;

/// Starts a boot's records: a signed checkpoint at the first of them, then the evidence.
const FRAME_BOOT: u32 = 1;
const FRAME_RECORD: u32 = 2;
/// A signed checkpoint for all records before it. Each boot ends with one.
const FRAME_CHECKPOINT: u32 = 3;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    /// 1 from when a writer opens the file until it closes it in good order.
    writing: u32,
    /// Where the archive ends. Frames are synced before this moves past them.
    length: u64,
    /// The launch digest of every boot in the archive.
    digest: [u8; 48],
}

const HEADER_SIZE: u64 = size_of::<Header>() as u64;

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct FrameHeader {
    kind: u32,
    /// Of what follows.
    size: u32,
}

impl Header {
    fn read(file: &File) -> Result<Self> {
        let mut header = Self::new_zeroed();
        if file.metadata()?.len() < HEADER_SIZE {
            bail!("it is not a log archive, or was cut off inside its header");
        }
        file.read_exact_at(header.as_mut_bytes(), 0)?;
        ensure!(header.magic == MAGIC, "it is not a log archive");
        ensure!(
            header.version == VERSION,
            "it has version {}, but only version {VERSION} is known",
            header.version
        );
        ensure!(
            header.writing <= 1 && header.length >= HEADER_SIZE,
            "its header is damaged"
        );
        Ok(header)
    }
}
