//! Files from which the enclave takes pages as it needs them. A mapping keeps each at hand, so the
//! program sees no descriptor, and a file that is replaced or removed stays as it was.

#![allow(unsafe_code, reason = "maps files, and copies from them")]

use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::*;
use veil_window::{SPARE_SIZE, VIEWS};

use crate::arena::{self, UNCOMMITTED};
use crate::sys::{self, PAGE, failure};

fn is_valid(offset: u64, size: u64) -> bool {
    VIEWS.contains(&offset) && size <= VIEWS.end - offset && (offset | size).is_multiple_of(PAGE)
}

/// Returns 0 or an error.
pub fn open(offset: u64, size: u64, descriptor: u64, position: u64) -> i64 {
    if !is_valid(offset, size) {
        return failure(EINVAL);
    }
    let (protection, flags) = (PROT_READ.into(), (MAP_PRIVATE | MAP_FIXED).into());
    let arguments = [
        arena::at(offset),
        size,
        protection,
        flags,
        descriptor,
        position,
    ];
    // SAFETY: there is never a reference into this part of the arena.
    let result = unsafe { sys::call(__NR_mmap, &arguments) };
    // A failed replacement can leave a hole, which Linux would fill with the process's memory.
    if result < 0 {
        close(offset, size);
    }
    result.min(0)
}

pub fn close(offset: u64, size: u64) -> i64 {
    match is_valid(offset, size) {
        true => arena::fill(offset, size, PROT_NONE, UNCOMMITTED),
        false => failure(EINVAL),
    }
}

pub fn fetch(slot: usize, offset: u64, size: u64) -> i64 {
    if !is_valid(offset, size) || size > SPARE_SIZE {
        return failure(EINVAL);
    }
    let start = arena::at(offset);
    // A page past the file's end would raise SIGBUS, where this only fails.
    let is_there = |start, size| {
        // SAFETY: it changes no contents.
        unsafe { sys::call(__NR_madvise, &[start, size, MADV_POPULATE_READ.into()]) == 0 }
    };
    let pages = (0..size).step_by(PAGE as usize);
    let size = match is_there(start, size) {
        true => size,
        false => pages.take_while(|it| is_there(start + it, PAGE)).count() as u64 * PAGE,
    };
    // SAFETY: both ranges are mapped, and this process has no reference into either.
    unsafe {
        core::arch::asm!("rep movsq", inout("rdi") arena::data(slot).start => _,
            inout("rsi") start => _, inout("rcx") size / 8 => _, options(nostack));
    }
    size as i64
}
