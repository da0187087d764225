//! The memory that an enclave shares with its forks. A vault shares nothing, so its area is private.

#![allow(unsafe_code, reason = "maps and writes the family's pages")]

use core::ops::Range;

use veil_abi::enc::inside::{MAP_FAMILY, MAP_NONE, MAP_PRIVATE};

use crate::sys::errno::Result;
use crate::sys::gate::{self, READ_WRITE};
use crate::sys::layout::{FAMILY, FAMILY_PAGES};
use crate::sys::{boot, machine};

pub struct Area;

/// # Safety
/// It must be called only once.
pub unsafe fn map() -> Result<()> {
    let kind = if boot::is_vault() {
        MAP_PRIVATE
    } else {
        MAP_FAMILY
    };
    // SAFETY: nothing uses the range yet.
    unsafe { gate::map(FAMILY, kind | READ_WRITE, 0) }
}

fn check(address: u64, size: usize) {
    assert!(FAMILY_PAGES.contains(&address) && size as u64 <= FAMILY_PAGES.end - address);
}

/// The program may have these pages mapped and change them, so there is never a reference to them.
pub fn read(address: u64, into: &mut [u8]) {
    check(address, into.len());
    // SAFETY: the destination is `into`.
    unsafe { machine::guarded_copy(into.as_mut_ptr() as u64, address, into.len()) };
}

impl veil_family::Area for Area {
    fn write(&self, address: u64, from: &[u8]) {
        check(address, from.len());
        // SAFETY: the runtime relies on nothing in these pages.
        unsafe { machine::guarded_copy(address, from.as_ptr() as u64, from.len()) };
    }

    fn zero(&self, bytes: Range<u64>) {
        let zeros = [0; 512];
        for start in bytes.clone().step_by(zeros.len()) {
            self.write(
                start,
                &zeros[..zeros.len().min((bytes.end - start) as usize)],
            );
        }
    }

    fn discard(&self, pages: Range<u64>) {
        check(pages.start, (pages.end - pages.start) as usize);
        let how = if boot::is_vault() {
            MAP_PRIVATE | READ_WRITE
        } else {
            MAP_NONE
        };
        // SAFETY: there is no reference to these pages.
        if unsafe { gate::map(pages.clone(), how, 0) }.is_err() {
            self.zero(pages);
        }
    }

    fn is_mapped(&self, page: u64) -> bool {
        boot::is_vault() || gate::holders(page) > 0
    }
}
