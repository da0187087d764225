//! The journal's file.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::errno::{EDQUOT, ENOSPC};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::cipher::{Cipher, Seal};
use crate::index::Salt;
use crate::storage::{read_all, write_all};
use crate::{Errno, MAX_TRANSFER, Part, Storage};

/// Zeros that follow the journal's last record, so that a removal finds room on a full disk.
pub const RESERVE: u64 = 16 << 10;
/// The most zeros that are written beyond those, so that few records need a second write.
const MAX_AHEAD: u64 = 256 << 10;

/// Comes before each record, which is sealed with the state that it follows.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RecordHeader {
    pub size: U32,
    pub seal: Seal,
}

pub struct Journal {
    /// Of the index that it continues.
    pub salt: Salt,
    pub cipher: Cipher,
    pub size: u64,
    /// How far this process knows the file to reach.
    pub length: u64,
    /// Whether that index, and the journal's own name, are known to be durable.
    pub has_durable_name: bool,
}

impl Journal {
    /// Writes a record, and keeps the reserve behind it. The zeros go first, so that a record is
    /// never whole after an error.
    pub fn write(&mut self, record: &[u8], storage: &mut dyn Storage) -> Result<(), Errno> {
        let end = self.size + record.len() as u64;
        let (start, mut length) = (end.max(self.length), self.length);
        if length < end + RESERVE {
            let mut extend = |ahead: u64| {
                length = (end + RESERVE + ahead).next_multiple_of(RESERVE);
                storage.write(Part::Journal, start, &vec![0; (length - start) as usize])
            };
            match extend((self.size / 2).min(MAX_AHEAD)) {
                Err(ENOSPC | EDQUOT) => extend(0)?,
                result => result?,
            }
        }
        write_all(storage, Part::Journal, self.size, record)?;
        self.length = length;
        Ok(())
    }
}

/// Reads the journal in pieces that grow, as most processes are only a few records behind.
#[derive(Default)]
pub struct Reader {
    start: u64,
    bytes: Vec<u8>,
}

impl Reader {
    /// Gives nothing if the journal ends too soon. Each call must ask for later bytes than the last.
    pub fn get(
        &mut self,
        offset: u64,
        size: usize,
        storage: &mut dyn Storage,
    ) -> Result<Option<&mut [u8]>, Errno> {
        if offset + size as u64 > self.start + self.bytes.len() as u64 {
            let piece = (4 * self.bytes.len()).clamp(RESERVE as usize, MAX_TRANSFER);
            self.bytes.resize(piece.max(size), 0);
            let count = read_all(storage, Part::Journal, offset, &mut self.bytes)?;
            self.bytes.truncate(count);
            self.start = offset;
        }
        Ok(self.bytes[(offset - self.start) as usize..].get_mut(..size))
    }
}
