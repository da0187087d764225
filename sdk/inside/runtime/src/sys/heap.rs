//! The runtime's heap.

#![allow(unsafe_code, reason = "is the allocator")]

use core::alloc::{GlobalAlloc, Layout};

use talc::TalcLock;
use talc::source::Manual;
use veil_abi::enc::inside::MAP_PRIVATE;

use crate::sys::gate::{self, READ_WRITE};
use crate::sys::layout::{FAMILY_HEAP, HEAP};
use crate::sys::{family, sync};

static PRIVATE: TalcLock<sync::RawMutex, Manual> = TalcLock::new(Manual);

/// Allocates for the family while the thread holds its lock, and otherwise for this process.
pub struct Heap;

/// # Safety
/// It must be called only once.
pub unsafe fn start() {
    let size = (HEAP.end - HEAP.start) as usize;
    // SAFETY: nothing else uses the range.
    let claimed = unsafe {
        gate::map(HEAP, MAP_PRIVATE | READ_WRITE, 0).expect("a heap");
        PRIVATE.lock().claim(HEAP.start as *mut u8, size)
    };
    assert!(claimed.is_some());
}

fn current() -> &'static dyn GlobalAlloc {
    match family::heap() {
        Some(heap) => heap,
        None => &PRIVATE,
    }
}

fn owner(block: *mut u8) -> &'static dyn GlobalAlloc {
    assert_eq!(
        FAMILY_HEAP.contains(&(block as u64)),
        family::heap().is_some()
    );
    current()
}

// SAFETY: each block goes back to the allocator that it came from, and the family's is used only
// under its lock.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { current().alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { owner(block).dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { owner(block).realloc(block, layout, size) }
    }
}
