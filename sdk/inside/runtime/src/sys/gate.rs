//! The gate's operations.

#![allow(unsafe_code, reason = "changes the address space")]

use core::ops::Range;

use veil_abi::enc::inside::*;
use zerocopy::IntoBytes;

use crate::sys::errno::{EINVAL, Result, decode, require};
use crate::sys::layout::{PAGE, PROGRAM};
use crate::sys::machine::op;

pub const READ_WRITE: u64 = veil_abi::enc::PROT_READ | veil_abi::enc::PROT_WRITE;

/// `how` is a `MAP_` value plus `PROT_` bits.
///
/// # Safety
/// The runtime must have no reference into `range`.
pub unsafe fn map(range: Range<u64>, how: u64, source: u64) -> Result<()> {
    let pages = (range.end - range.start) / PAGE;
    // SAFETY: the caller's promise.
    decode(unsafe { op(OP_MAP, [range.start, pages, how, source]) }).map(drop)
}

pub fn map_program(range: Range<u64>, how: u64, source: u64) -> Result<()> {
    require(range.end <= PROGRAM.end, EINVAL)?;
    // SAFETY: the runtime reaches the program's memory only by guarded copies.
    unsafe { map(range, how, source) }
}

pub fn protect_program(range: Range<u64>, protection: u64) -> Result<()> {
    require(range.end <= PROGRAM.end, EINVAL)?;
    let pages = (range.end - range.start) / PAGE;
    // SAFETY: the runtime reaches the program's memory only by guarded copies.
    decode(unsafe { op(OP_PROTECT, [range.start, pages, protection, 0]) }).map(drop)
}

/// # Safety
/// The runtime must have no reference into either range.
pub unsafe fn relocate(from: Range<u64>, to: u64) -> Result<()> {
    let pages = (from.end - from.start) / PAGE;
    // SAFETY: the caller's promise.
    decode(unsafe { op(OP_MOVE, [from.start, pages, to, 0]) }).map(drop)
}

pub fn move_program(from: Range<u64>, to: u64) -> Result<()> {
    require(
        from.end.max(to + (from.end - from.start)) <= PROGRAM.end,
        EINVAL,
    )?;
    // SAFETY: the runtime reaches the program's memory only by guarded copies.
    unsafe { relocate(from, to) }
}

/// How many mappings in all the family show this page of its area.
pub fn holders(page: u64) -> u64 {
    // SAFETY: it changes no memory.
    decode(unsafe { op(OP_HOLDERS, [page, 0, 0, 0]) }).unwrap_or(0)
}

/// Returns the handle of a new thread, whose stack for upcalls it maps.
///
/// # Safety
/// Nothing may use `stack`.
pub unsafe fn new_thread(stack: Range<u64>) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        map(stack.clone(), MAP_PRIVATE | READ_WRITE, 0)?;
        decode(op(OP_NEW_THREAD, [stack.start, stack.end, 0, 0]))
    }
}

pub fn leave(value: u64) -> i64 {
    // SAFETY: it changes no private memory.
    unsafe { op(OP_YIELD, [value, 0, 0, 0]) }
}

/// Gives true in the copy.
pub fn fork() -> Result<bool> {
    // SAFETY: it changes no memory.
    decode(unsafe { op(OP_FORK, [0; 4]) }).map(|result| result != 0)
}

pub fn end(reason: u64) -> ! {
    loop {
        // SAFETY: it changes no memory.
        unsafe { op(OP_END, [reason, 0, 0, 0]) };
    }
}

/// Holds a request to the enc service, and then its reply.
#[repr(C, align(4096))]
pub struct Page(pub [u8; PAGE as usize]);

/// From here on the enclave has no outside memory, and cannot write what it shares.
pub fn close_vault(exchange: &Exchange) -> Result<()> {
    let mut page = Page([0; _]);
    page.0[..size_of::<Exchange>()].copy_from_slice(exchange.as_bytes());
    // SAFETY: it unmaps only the window, which the runtime reaches by atomics and guarded copies.
    decode(unsafe { op(OP_RECEIVE, [&raw mut page as u64, 0, 0, 0]) }).map(drop)
}

/// Gives the size of the reply.
pub fn service(number: u64, page: &mut Page, argument: u64) -> Result<usize> {
    assert!(number >= OP_FIRST_OF_SERVICE && number != OP_RECEIVE);
    let page = &raw mut *page as u64;
    // SAFETY: the service writes only to the page.
    decode(unsafe { op(number, [page, argument, 0, 0]) }).map(|size| size as usize)
}

/// Asks the enc service for a reply of at most `N` bytes, and returns its size too.
pub fn ask<const N: usize>(op: u64, request: &[u8]) -> Result<([u8; N], usize)> {
    let mut page = Page([0; _]);
    page.0[..request.len()].copy_from_slice(request);
    let size = service(op, &mut page, 0)?;
    Ok((*page.0.first_chunk().expect("it fits in a page"), size))
}
