//! The records themselves: a ring that is written at one end and freed at the other.
//!
//! A record is its header, its text and its link. Links are computed when a record is first read,
//! which keeps hashing off the path of system calls; until then nothing outside VMPL1 has seen it.

use veil_abi::log::{LogPosition, LogRecord};
use veil_service::{Error, Reply};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::chain::{self, Link};

const HEADER_SIZE: usize = size_of::<LogRecord>();
const LINK_SIZE: usize = size_of::<Link>();
/// What a record takes beside its text.
pub const OVERHEAD: usize = HEADER_SIZE + LINK_SIZE;

/// The index has the offset of one record in this many.
const INDEX_STEP: u64 = 64;

/// Where a record starts. Offsets count all bytes ever stored, so they never wrap.
#[derive(Clone, Copy, Default)]
struct Place {
    sequence: u64,
    offset: u64,
}

impl Place {
    fn after(self, text_size: usize) -> Self {
        Self {
            sequence: self.sequence + 1,
            offset: self.offset + (OVERHEAD + text_size) as u64,
        }
    }
}

pub struct Store {
    ring: Ring,
    /// Readers name records by sequence number alone. If they could name an offset, text from
    /// Linux could pass for a header.
    index: &'static mut [[u8; 8]],
    first: Place,
    first_link: Link,
    /// The records before this have been read, and have their links.
    unread: Place,
    next: Place,
}

impl Store {
    pub fn new(memory: &'static mut [u8], first_link: Link) -> Self {
        let slots = memory.len() / (OVERHEAD * INDEX_STEP as usize) + 1;
        let (index, ring) = memory.split_at_mut(slots * 8);
        Self {
            ring: Ring(ring),
            index: index.as_chunks_mut().0,
            first: Place::default(),
            first_link,
            unread: Place::default(),
            next: Place::default(),
        }
    }

    pub fn first(&self) -> u64 {
        self.first.sequence
    }

    pub fn next(&self) -> u64 {
        self.next.sequence
    }

    pub fn size(&self) -> usize {
        self.ring.0.len()
    }

    pub fn used(&self) -> usize {
        (self.next.offset - self.first.offset) as usize
    }

    /// Adds a record if `spare` bytes will still be free after it.
    #[must_use]
    pub fn append(&mut self, origin: u8, kind: u16, flags: u8, text: &[u8], spare: usize) -> bool {
        if self.used() + OVERHEAD + text.len() + spare > self.size() {
            return false;
        }
        let Place { sequence, offset } = self.next;
        let header = LogRecord {
            sequence,
            size: text.len() as u32,
            kind,
            flags,
            origin,
        };
        if sequence.is_multiple_of(INDEX_STEP) {
            self.index[self.slot(sequence)] = offset.to_le_bytes();
        }
        self.ring.write(offset, header.as_bytes());
        self.ring.write(offset + HEADER_SIZE as u64, text);
        self.next = self.next.after(text.len());
        true
    }

    /// Gives as many whole records as fit, from `sequence` on.
    pub fn read(&mut self, sequence: u64, reply: &mut Reply<'_>) -> Result<(), Error> {
        let mut place = self.find(sequence)?;
        while place.sequence < self.next.sequence {
            let size = self.text_size(place);
            if OVERHEAD + size > reply.room() {
                break;
            }
            let start = reply.bytes().len();
            for part in self.ring.parts(place.offset, HEADER_SIZE + size) {
                reply.push(part)?;
            }
            let next = place.after(size);
            if place.sequence == self.unread.sequence {
                let (header, text) = LogRecord::read_from_prefix(&reply.bytes()[start..])
                    .expect("a header was just added");
                let link = chain::next_link(&self.link_before(place), &header, text);
                self.ring.write(next.offset - LINK_SIZE as u64, &link);
                self.unread = next;
            }
            reply.push(&self.link_before(next))?;
            place = next;
        }
        Ok(())
    }

    pub fn position(&self, sequence: u64) -> Result<LogPosition, Error> {
        let link = self.link_before(self.find(sequence)?);
        Ok(LogPosition { sequence, link })
    }

    /// Frees the records before `position`, whose link shows that the caller means these records.
    /// Says whether any were freed.
    pub fn trim(&mut self, position: &LogPosition) -> Result<bool, Error> {
        if position.sequence <= self.first.sequence {
            return Ok(false);
        }
        let place = self.find(position.sequence)?;
        if self.link_before(place) != position.link {
            return Err(Error::BAD_REQUEST);
        }
        (self.first, self.first_link) = (place, position.link);
        Ok(true)
    }

    fn find(&self, sequence: u64) -> Result<Place, Error> {
        if !(self.first.sequence..=self.unread.sequence).contains(&sequence) {
            return Err(Error::BAD_REQUEST);
        }
        if sequence == self.unread.sequence {
            return Ok(self.unread);
        }
        let indexed = sequence - sequence % INDEX_STEP;
        let mut place = self.first;
        if indexed > place.sequence {
            place = Place {
                sequence: indexed,
                offset: u64::from_le_bytes(self.index[self.slot(indexed)]),
            };
        }
        while place.sequence < sequence {
            place = place.after(self.text_size(place));
        }
        Ok(place)
    }

    fn slot(&self, sequence: u64) -> usize {
        (sequence / INDEX_STEP) as usize % self.index.len()
    }

    fn text_size(&self, place: Place) -> usize {
        let mut header = LogRecord::new_zeroed();
        self.ring.read(place.offset, header.as_mut_bytes());
        header.size as usize
    }

    fn link_before(&self, place: Place) -> Link {
        let mut link = self.first_link;
        if place.sequence > self.first.sequence {
            self.ring.read(place.offset - LINK_SIZE as u64, &mut link);
        }
        link
    }
}

struct Ring(&'static mut [u8]);

impl Ring {
    /// Where `size` bytes at `offset` start, and how many of them lie before the ring's end.
    fn locate(&self, offset: u64, size: usize) -> (usize, usize) {
        let start = (offset % self.0.len() as u64) as usize;
        (start, size.min(self.0.len() - start))
    }

    fn parts(&self, offset: u64, size: usize) -> [&[u8]; 2] {
        let (start, before_end) = self.locate(offset, size);
        [&self.0[start..][..before_end], &self.0[..size - before_end]]
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) {
        let [front, back] = self.parts(offset, bytes.len());
        bytes[..front.len()].copy_from_slice(front);
        bytes[front.len()..].copy_from_slice(back);
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) {
        let (start, before_end) = self.locate(offset, bytes.len());
        let (front, back) = bytes.split_at(before_end);
        self.0[start..][..front.len()].copy_from_slice(front);
        self.0[..back.len()].copy_from_slice(back);
    }
}
