//! The child of a `vfork` has memory of its own, as any child has. But callers such as `posix_spawn`
//! learn of a failed `exec` from what the child left in their variables. So when the child ends, the
//! changes that it made to the top of its parent's stack are passed back.

#![allow(unsafe_code, reason = "shares a page with the child of a vfork")]

use alloc::vec;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::inside::{MAP_NONE, MAP_SHARED};
use veil_calls::Memory;
use veil_window::Request;

use crate::memory::user;
use crate::sys::errno::Result;
use crate::sys::gate::{self, READ_WRITE};
use crate::sys::layout::{self, PAGE};
use crate::sys::word::Word;
use crate::sys::{outside, slot};

/// In the child of a `vfork`: its parent's stack pointer, and the page that the two share.
static PARENT_STACK: Word = Word::new(0);
static PARENT_PAGE: Word = Word::new(0);

/// For the child of any fork. Its parent's parent is not its own.
pub fn forget_parent() {
    PARENT_STACK.set(0);
}

/// `fork` returns 0 in the child.
pub fn sharing_stack(stack: u64, fork: impl FnOnce() -> Result) -> Result {
    let page = layout::vfork_page(slot::current().index());
    // SAFETY: the only reference to this page is `shared`, which is used in between.
    let map = |how| unsafe { gate::map(page..page + PAGE, how, 0) };
    map(MAP_SHARED | READ_WRITE)?;
    // SAFETY: it is mapped, and any bytes are valid.
    let shared = unsafe { &*(page as *const [AtomicU8; PAGE as usize]) };
    let mut before = vec![0; shared.len()];
    let size = Memory::read(&user::PROGRAM, stack, &mut before);
    (shared.iter().zip(&before)).for_each(|(place, byte)| place.store(*byte, Relaxed));

    let result = fork();
    if result == Ok(0) {
        PARENT_STACK.set(stack);
        PARENT_PAGE.set(page);
        return result;
    }
    // Only the changes, since other threads may be using variables there.
    for ((address, before), after) in (stack..).zip(&before[..size]).zip(shared) {
        let after = after.load(Relaxed);
        if after != *before {
            let _ = user::put(address, &after);
        }
    }
    map(MAP_NONE)?;
    result
}

/// For a child that ends, or that is about to run another program.
pub fn share_stack_with_parent() {
    if PARENT_STACK.get() != 0 {
        // SAFETY: the page is there for this.
        unsafe { user::PROGRAM.copy_out(PARENT_PAGE.get(), PARENT_STACK.get(), PAGE as usize) };
    }
}

/// For a child that runs another program in this enclave.
pub fn release_parent() {
    share_stack_with_parent();
    PARENT_STACK.set(0);
    let _ = outside::request(Request::ReleaseParent {});
}
