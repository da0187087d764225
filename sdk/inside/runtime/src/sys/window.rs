//! The memory that the runtime shares with the Linux process. Linux can change it at any time, so each
//! value is read once.

#![allow(unsafe_code, reason = "shares memory with Linux")]

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use veil_abi::enc::inside::{MAP_OUTSIDE, MAP_PRIVATE};
use veil_window::*;

use crate::sys::errno::Result;
use crate::sys::gate::{self, READ_WRITE};
use crate::sys::layout::WINDOW;
use crate::sys::slot::{self, Slot};
use crate::sys::word::Word;
use crate::sys::{end, machine};

/// Where the Linux process has its arena.
static ARENA: Word = Word::new(0);

/// # Safety
/// It must be called once, before all else in this module.
pub unsafe fn open(slots: usize) {
    let arena = gate::leave(YIELD_FOR_ARENA) as u64;
    let how = MAP_OUTSIDE | READ_WRITE;
    // SAFETY: nothing uses the range yet.
    let mapped = unsafe { gate::map(WINDOW..WINDOW + data(slots), how, arena) };
    if mapped.is_err() || arena >= 1 << 56 {
        end::fail(Failure::NoWindow);
    }
    ARENA.set(arena);
}

/// For a vault that has closed. Its threads go on using the window among themselves.
pub fn make_private(slots: usize) -> Result<()> {
    // SAFETY: the window holds only atomics, for which zeros are valid.
    unsafe { gate::map(WINDOW..WINDOW + data(slots), MAP_PRIVATE | READ_WRITE, 0) }
}

/// The word at an offset that a wait was given.
pub fn load(offset: u64) -> u32 {
    assert!(offset < data(0) && offset.is_multiple_of(4));
    // SAFETY: that part of the window is mapped for good, and holds only atomics.
    unsafe { &*((WINDOW + offset) as *const AtomicU32) }.load(SeqCst)
}

/// Where the Linux process has this place in the arena.
pub fn process_address(offset: u64) -> u64 {
    ARENA.get() + offset
}

pub fn family() -> &'static Family {
    // SAFETY: it is mapped for good, and holds only atomics.
    unsafe { &*((WINDOW + FAMILY) as *const Family) }
}

pub fn common() -> &'static Common {
    // SAFETY: it is mapped for good, and holds only atomics.
    unsafe { &*((WINDOW + COMMON) as *const Common) }
}

pub fn control_of(slot: &Slot) -> &'static Control {
    // SAFETY: it is mapped for good, and holds only atomics.
    unsafe { &*((WINDOW + control(slot.index())) as *const Control) }
}

pub fn offset_of(word: &AtomicU32) -> u64 {
    word.as_ptr() as u64 - WINDOW
}

/// A part of the data of this thread's slot.
pub struct Data {
    offset: u64,
    size: u64,
}

impl Data {
    /// For requests that touch none of the program's memory. Copying that can fault, and mending the
    /// fault takes such requests.
    pub fn spare() -> Self {
        Self::part(0, SPARE_SIZE)
    }

    pub fn for_program() -> Self {
        Self::part(SPARE_SIZE, DATA_SIZE)
    }

    /// For when the program is not running.
    pub fn whole() -> Self {
        Self::part(0, DATA_SIZE)
    }

    fn part(start: u64, end: u64) -> Self {
        Self {
            offset: data(slot::current().index()) + start,
            size: end - start,
        }
    }

    pub fn size(&self) -> usize {
        self.size as usize
    }

    pub fn process_address(&self) -> u64 {
        process_address(self.offset)
    }

    /// Where the runtime has these bytes.
    pub fn place(&self, offset: usize, size: usize) -> u64 {
        assert!((offset + size) as u64 <= self.size);
        WINDOW + self.offset + offset as u64
    }

    pub fn put(&self, offset: usize, from: &[u8]) {
        let place = self.place(offset, from.len());
        // SAFETY: the destination is in the window.
        if unsafe { machine::guarded_copy(place, from.as_ptr() as u64, from.len()) } != 0 {
            end::fail(Failure::NoWindow);
        }
    }

    pub fn get(&self, offset: usize, into: &mut [u8]) {
        let place = self.place(offset, into.len());
        // SAFETY: the destination is `into`.
        if unsafe { machine::guarded_copy(into.as_mut_ptr() as u64, place, into.len()) } != 0 {
            end::fail(Failure::NoWindow);
        }
    }
}
