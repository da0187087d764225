//! How the runtime divides its part of the address space.

use core::ops::Range;

use veil_abi::enc::inside;
use veil_image::layout::{self as image, FIRST_STACK, FIRST_STACK_PAGES, SPARE};
use veil_window::{FILES, MAX_THREADS};

pub const PAGE: u64 = veil_abi::layout::PAGE_SIZE;
const GIB: u64 = 1 << 30;
/// In a unit test all lies lower, since the top of the address space is the test's own.
const SHIFT: u64 = if cfg!(test) { 0x1000_0000_0000 } else { 0 };

pub const PROGRAM: Range<u64> = image::PROGRAM.start..image::PROGRAM.end - SHIFT;
/// Where the process maps the page that shows its family that it lives, and after that its next child's.
pub const TOKEN: u64 = SPARE.start - SHIFT;
pub const CHILD_TOKEN: u64 = TOKEN + PAGE;
/// It gets frames as it is touched.
pub const HEAP: Range<u64> = TOKEN + 4 * PAGE..TOKEN + 128 * GIB;
const STACKS: u64 = HEAP.end + GIB;
const STACK_SIZE: u64 = FIRST_STACK_PAGES * PAGE;
/// Each slot has its stack, and in the gap above that its page for `vfork`.
const STACK_STRIDE: u64 = 2 * STACK_SIZE;
pub const WINDOW: u64 = STACKS + (MAX_THREADS as u64 * STACK_STRIDE).next_multiple_of(GIB);

/// The family's lock and state lie at its start.
pub const FAMILY: Range<u64> = inside::FAMILY.start - SHIFT..inside::FAMILY.end - SHIFT;
pub const FAMILY_HEAP: Range<u64> = FAMILY.start + PAGE..FAMILY.start + 16 * GIB;
/// For the contents of files.
pub const FAMILY_PAGES: Range<u64> = FAMILY_HEAP.end..FAMILY.end;

const _: () = assert!(WINDOW + FILES.start <= FAMILY.start);

/// A slot's stack for upcalls.
pub fn stack(slot: usize) -> Range<u64> {
    let start = match slot {
        0 => FIRST_STACK,
        _ => STACKS + slot as u64 * STACK_STRIDE,
    };
    start..start + STACK_SIZE
}

pub fn slot_of_stack(pointer: u64) -> usize {
    let slot = pointer.wrapping_sub(STACKS) / STACK_STRIDE;
    if slot < MAX_THREADS as u64 {
        slot as usize
    } else {
        0
    }
}

pub fn vfork_page(slot: usize) -> u64 {
    STACKS + slot as u64 * STACK_STRIDE + STACK_SIZE + STACK_SIZE / 2
}
