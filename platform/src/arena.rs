//! Memory that is handed out once, at start-up. The trusted levels have no heap.

#![allow(unsafe_code, reason = "turns a range of addresses into a slice")]

use core::ops::Range;

use veil_abi::layout::PAGE_SIZE;
use veil_abi::stop::Reason;

/// Each vCPU has one stack of this size at each level.
pub const STACK_SIZE: usize = 0x2_0000;

pub struct Arena(&'static mut [u8]);

impl Arena {
    /// # Safety
    /// The range is whole validated pages, not at address 0, that nothing else uses from now on.
    pub unsafe fn new(range: Range<u64>) -> Self {
        let size = (range.end - range.start) as usize;
        // SAFETY: passed on from the caller.
        Self(unsafe { core::slice::from_raw_parts_mut(range.start as *mut u8, size) })
    }

    /// Takes `size` bytes from the start of a page.
    pub fn take(&mut self, size: usize) -> Result<&'static mut [u8], Reason> {
        let pages = size.checked_next_multiple_of(PAGE_SIZE as usize);
        let pages = pages.filter(|&pages| pages <= self.0.len());
        let taken = pages.and_then(|pages| self.0.split_off_mut(..pages));
        Ok(&mut taken.ok_or(Reason::TooLittleMemory)?[..size])
    }

    pub fn take_array<const N: usize>(&mut self) -> Result<&'static mut [u8; N], Reason> {
        self.take(N)?
            .first_chunk_mut()
            .ok_or(Reason::TooLittleMemory)
    }
}

/// The physical address of something in an arena or in the image.
pub fn address_of(bytes: &[u8]) -> u64 {
    bytes.as_ptr() as u64
}
