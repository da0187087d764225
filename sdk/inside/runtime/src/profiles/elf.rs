//! Loads an ELF file, as Linux does.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_abi::layout::PAGE_SIZE;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::memory::mapping::{self, Order};
use crate::memory::source::Source;
use crate::memory::space::{self, Wish};
use crate::memory::{paging, user};
use crate::sys::cpu;
use crate::sys::errno::{ENOEXEC, Result, require};
use crate::sys::gate::READ_WRITE;
use crate::sys::layout::PROGRAM;

const IDENTITY: &[u8] = b"\x7fELF\x02\x01";
const EM_X86_64: u16 = 62;
const ET_EXEC: u16 = 2;
const ET_DYN: u16 = 3;
const PT_LOAD: u32 = 1;
const PT_INTERP: u32 = 3;
const MAX_SEGMENTS: u16 = 1024;

/// A movable program goes to a random place from here on, which leaves its break room to grow.
const PROGRAM_BASE: u64 = 0x5500_0000_0000;
const BASE_ALIGNMENT: u64 = 2 << 20;

/// A file that is to be run.
pub struct Contents {
    pub pages: Arc<dyn Source>,
    pub size: u64,
}

impl Contents {
    /// Returns fewer bytes only at the end.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<usize> {
        let size = self.size.saturating_sub(offset).min(into.len() as u64);
        paging::read(&*self.pages, offset, &mut into[..size as usize])
    }

    fn read_exactly(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        require(self.read_at(offset, into)? == into.len(), ENOEXEC)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    identity: [u8; 16],
    kind: u16,
    machine: u16,
    version: u32,
    entry: u64,
    segments_offset: u64,
    sections_offset: u64,
    flags: u32,
    header_size: u16,
    segment_size: u16,
    segment_count: u16,
    about_sections: [u16; 3],
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: u64,
    address: u64,
    physical_address: u64,
    file_size: u64,
    memory_size: u64,
    alignment: u64,
}

impl Segment {
    fn is_sound(&self, file_size: u64) -> bool {
        self.file_size <= self.memory_size
            && self.address.saturating_add(self.memory_size) <= PROGRAM.end
            && self.offset % PAGE_SIZE == self.address % PAGE_SIZE
            && (self.file_size == 0 || self.offset.saturating_add(self.file_size) <= file_size)
    }

    fn protection(&self) -> u64 {
        let bits = [(1, PROT_EXEC), (2, PROT_WRITE), (4, PROT_READ)].into_iter();
        let granted = bits.filter(|(flag, _)| self.flags & flag != 0);
        granted.map(|(_, bit)| u64::from(bit)).sum()
    }
}

/// It has passed all checks that do not depend on where it is put.
pub struct Elf {
    source: Contents,
    header: Header,
    segments: Vec<Segment>,
}

/// Addresses in a file that has been loaded.
pub struct Placed {
    /// What was added to the file's own addresses.
    pub bias: u64,
    pub entry: u64,
    pub headers: u64,
    pub header_count: u64,
    pub end: u64,
}

impl Elf {
    pub fn new(source: Contents) -> Result<Self> {
        let mut header = Header::new_zeroed();
        source.read_exactly(0, header.as_mut_bytes())?;
        let is_ours = header.identity.starts_with(IDENTITY)
            && header.machine == EM_X86_64
            && matches!(header.kind, ET_EXEC | ET_DYN)
            && usize::from(header.segment_size) == size_of::<Segment>()
            && header.segment_count <= MAX_SEGMENTS;
        is_ours.then_some(()).ok_or(ENOEXEC)?;
        let mut segments = vec![Segment::new_zeroed(); header.segment_count.into()];
        source.read_exactly(header.segments_offset, segments.as_mut_bytes())?;
        let size = source.size;
        let elf = Self {
            source,
            header,
            segments,
        };
        let is_sound = elf.loaded().count() > 0 && elf.loaded().all(|it| it.is_sound(size));
        is_sound.then_some(elf).ok_or(ENOEXEC)
    }

    fn loaded(&self) -> impl Iterator<Item = &Segment> {
        let segments = self.segments.iter();
        segments.filter(|it| it.kind == PT_LOAD && it.memory_size > 0)
    }

    pub fn interpreter(&self) -> Result<Option<Vec<u8>>> {
        let Some(segment) = self.segments.iter().find(|it| it.kind == PT_INTERP) else {
            return Ok(None);
        };
        let mut path = vec![0; segment.file_size.min(PATH_MAX.into()) as usize];
        self.source.read_exactly(segment.offset, &mut path)?;
        path.truncate(path.iter().position(|&it| it == 0).ok_or(ENOEXEC)?);
        Ok(Some(path))
    }

    pub fn load_as_program(self) -> Result<Placed> {
        self.load(PROGRAM_BASE + u64::from(cpu::random() as u16) * BASE_ALIGNMENT)
    }

    pub fn load_as_interpreter(self) -> Result<Placed> {
        self.load(0)
    }

    /// `wish` is where to put a movable file, or 0 for anywhere.
    fn load(self, wish: u64) -> Result<Placed> {
        let start = self.loaded().map(|it| it.address).min().unwrap_or(0) & !(PAGE_SIZE - 1);
        let ends = self.loaded().map(|it| it.address + it.memory_size);
        let end = ends.max().unwrap_or(0).next_multiple_of(PAGE_SIZE);
        let (address, flags) = match self.header.kind {
            ET_DYN => (wish, 0),
            _ => (start, MAP_FIXED_NOREPLACE),
        };
        let size = end - start;
        let bias = space::with(|space| {
            space.choose(Wish {
                address,
                size,
                flags,
            })
        })?
        .start
        .wrapping_sub(start);
        self.loaded()
            .try_for_each(|segment| self.load_segment(segment, bias))?;
        let headers = self.loaded().find_map(|it| {
            let within = self.header.segments_offset.checked_sub(it.offset)?;
            (within < it.file_size).then(|| it.address + within)
        });
        Ok(Placed {
            bias,
            entry: bias.wrapping_add(self.header.entry),
            headers: bias.wrapping_add(headers.unwrap_or(0)),
            header_count: self.header.segment_count.into(),
            end: bias.wrapping_add(end),
        })
    }

    fn load_segment(&self, segment: &Segment, bias: u64) -> Result<()> {
        let (address, lead) = (
            bias.wrapping_add(segment.address),
            segment.address % PAGE_SIZE,
        );
        let (start, filled) = (address - lead, address + segment.file_size);
        let end = (address + segment.memory_size).next_multiple_of(PAGE_SIZE);
        let zeros = if segment.file_size == 0 {
            start
        } else {
            filled.next_multiple_of(PAGE_SIZE)
        };
        // Whatever the file has after the segment's bytes must not show in its zeros.
        let has_tail = segment.memory_size > segment.file_size && filled < zeros;
        if start < zeros {
            let protection = if has_tail {
                READ_WRITE
            } else {
                segment.protection()
            };
            Order::private(Wish::fixed(start..zeros), protection, segment.offset - lead)
                .map(self.source.pages.clone(), false)?;
        }
        if has_tail {
            user::write(filled, &vec![0; (zeros - filled) as usize])?;
            mapping::mprotect(start, zeros - start, segment.protection())?;
        }
        if zeros < end {
            Order::private(Wish::fixed(zeros..end), segment.protection(), 0).map_zeros()?;
        }
        Ok(())
    }
}
