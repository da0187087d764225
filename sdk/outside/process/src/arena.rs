//! The range of this process that the enclave sees: the window, and shared file mappings.

#![allow(unsafe_code, reason = "maps memory, and shares it with the enclave")]

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU64};

use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::*;
use spin::Once;
use veil_window::{
    ARENA_SIZE, COMMON, Common, Control, DATA_SIZE, FAMILY, FILES, MAX_THREADS, SPARE_SIZE,
};

use crate::sys::{self, PAGE, failure};

static BASE: AtomicU64 = AtomicU64::new(0);
/// The descriptor of an empty file that fills the unused parts of [`FILES`], if anything must.
static FILLER: Once<u32> = Once::new();

const READ_WRITE: u32 = PROT_READ | PROT_WRITE;
pub const UNCOMMITTED: u32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

const STACK_SIZE: u64 = 256 << 10;
/// The process's stacks are reserved with the arena and lie past its end. Linux would put them in any
/// hole, and a failed mapping can leave one in the arena for a moment.
const STACKS_SIZE: u64 = (MAX_THREADS as u64 + 2) * STACK_SIZE;

/// Returns 0 or an error. All else in this module needs it to have succeeded.
pub fn reserve() -> i64 {
    let arguments = [0, ARENA_SIZE + STACKS_SIZE, 0, UNCOMMITTED.into(), u64::MAX];
    // SAFETY: Linux picks unused addresses.
    let base = unsafe { sys::call(__NR_mmap, &arguments) };
    if base < 0 {
        return base;
    }
    BASE.store(base as u64, Relaxed);
    let controls_size = veil_window::control(MAX_THREADS) - COMMON;
    let family = fill(FAMILY, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS);
    let controls = fill(COMMON, controls_size, READ_WRITE, UNCOMMITTED);
    populate(COMMON, 2);
    family.min(controls).min(open_data(0))
}

pub fn range() -> Range<u64> {
    at(0)..at(ARENA_SIZE)
}

pub fn at(offset: u64) -> u64 {
    BASE.load(Relaxed) + offset
}

pub fn data(slot: usize) -> Range<u64> {
    let start = at(veil_window::data(slot));
    start..start + DATA_SIZE
}

/// Copies from the start of a slot's data, which must be open.
pub fn copy_data(slot: usize, into: &mut [u8]) {
    for (address, byte) in data(slot).zip(into) {
        // SAFETY: it is mapped for good, and this process has no other reference to it.
        *byte = unsafe { &*(address as *const AtomicU8) }.load(Relaxed);
    }
}

pub fn common() -> &'static Common {
    // SAFETY: it is mapped for good, and holds only atomics.
    unsafe { &*(at(COMMON) as *const Common) }
}

pub fn control(slot: usize) -> &'static Control {
    assert!(slot < MAX_THREADS);
    // SAFETY: it is mapped for good, and holds only atomics.
    unsafe { &*(at(veil_window::control(slot)) as *const Control) }
}

pub fn open_data(slot: usize) -> i64 {
    let offset = veil_window::data(slot);
    let result = fill(offset, DATA_SIZE, READ_WRITE, UNCOMMITTED);
    if slot == 0 {
        populate(offset, 16);
    }
    populate(offset + SPARE_SIZE, if slot == 0 { 8 } else { 2 });
    result
}

/// Returns the top of a slot's stack, or else an error. The worker's and a vault's relay's come last.
pub fn open_stack(slot: usize) -> i64 {
    let bottom = ARENA_SIZE + slot as u64 * STACK_SIZE;
    match fill(bottom + PAGE, STACK_SIZE - PAGE, READ_WRITE, UNCOMMITTED) {
        0 => at(bottom + STACK_SIZE) as i64,
        error => error,
    }
}

/// Pages that are present are lent in one batch.
fn populate(offset: u64, pages: u64) {
    let arguments = [at(offset), pages * PAGE, MADV_POPULATE_WRITE.into()];
    // SAFETY: it changes no contents.
    unsafe { sys::call(__NR_madvise, &arguments) };
}

pub fn fill(offset: u64, size: u64, protection: u32, flags: u32) -> i64 {
    let flags = flags | MAP_FIXED;
    let arguments = [at(offset), size, protection.into(), flags.into(), u64::MAX];
    // SAFETY: callers name a part of the arena to which there is no reference.
    unsafe { sys::call(__NR_mmap, &arguments) }.min(0)
}

/// Returns 0 or an error. Nothing may be mapped in [`FILES`] yet.
pub fn fill_gaps_with(empty_file: u32) -> i64 {
    FILLER.call_once(|| empty_file);
    FileRange::with(FILES.start, FILES.end - FILES.start, FileRange::unmap)
}

/// Whole pages within [`FILES`], to which Rust never has a reference.
#[derive(Clone, Copy)]
pub struct FileRange {
    offset: u64,
    size: u64,
}

impl FileRange {
    /// Returns the result of `action`, or `EINVAL` for any other range.
    pub fn with(offset: u64, size: u64, action: impl FnOnce(Self) -> i64) -> i64 {
        let fits = FILES.contains(&offset) && size <= FILES.end - offset;
        if !fits || !(offset | size).is_multiple_of(PAGE) {
            return failure(EINVAL);
        }
        action(Self { offset, size })
    }

    fn call(self, number: u32, [c, d, e, f]: [u64; 4]) -> i64 {
        // SAFETY: each of these calls acts on this range alone.
        unsafe { sys::call(number, &[at(self.offset), self.size, c, d, e, f]) }.min(0)
    }

    /// A failed replacement can leave a hole, which Linux would fill with the process's memory.
    fn mended(self, result: i64) -> i64 {
        if result < 0 {
            self.unmap();
        }
        result.min(0)
    }

    pub fn map(self, protection: u64, descriptor: u64, position: u64) -> i64 {
        let protection = protection & u64::from(READ_WRITE);
        let flags = (MAP_SHARED | MAP_FIXED).into();
        self.mended(self.call(__NR_mmap, [protection, flags, descriptor, position]))
    }

    pub fn unmap(self) -> i64 {
        let Some(&filler) = FILLER.get() else {
            return fill(self.offset, self.size, PROT_NONE, UNCOMMITTED);
        };
        // At these positions, Linux merges neighbours.
        let flags = (MAP_SHARED | MAP_FIXED).into();
        self.call(
            __NR_mmap,
            [PROT_NONE.into(), flags, filler.into(), self.offset],
        )
    }

    pub fn protect(self, protection: u64) -> i64 {
        self.call(__NR_mprotect, [protection & u64::from(READ_WRITE), 0, 0, 0])
    }

    pub fn sync(self, flags: u64) -> i64 {
        self.call(__NR_msync, [flags, 0, 0, 0])
    }

    pub fn map_again(self, from: Self) -> i64 {
        let flags = (MREMAP_MAYMOVE | MREMAP_FIXED).into();
        let arguments = [at(from.offset), 0, self.size, flags, at(self.offset)];
        // SAFETY: with an old size of 0 it replaces only this range.
        self.mended(unsafe { sys::call(__NR_mremap, &arguments) })
    }

    /// Linux picks a place first, since a segment's size is not known before it is attached.
    pub fn attach(self, segment: u64, read_only: bool) -> i64 {
        const SHM_RDONLY: u64 = 0o10000;
        let flags = if read_only { SHM_RDONLY } else { 0 };
        // SAFETY: Linux picks unused addresses.
        let place = unsafe { sys::call(__NR_shmat, &[segment, 0, flags]) };
        if place < 0 {
            return place;
        }
        let flags = (MREMAP_MAYMOVE | MREMAP_FIXED).into();
        let arguments = [place as u64, 0, self.size, flags, at(self.offset)];
        // SAFETY: with an old size of 0 it replaces only this range.
        let result = unsafe { sys::call(__NR_mremap, &arguments) };
        // SAFETY: nothing uses the first place.
        unsafe { sys::call(__NR_shmdt, &[place as u64]) };
        self.mended(result)
    }
}
