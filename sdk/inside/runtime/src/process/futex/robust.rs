//! Robust locks, which tell their next holder that the last one has died.

use alloc::vec::Vec;

use linux_raw_sys::general::*;

use crate::memory::{space, user};
use crate::process::futex::queue::wake_one;
use crate::process::thread::{self, Thread};
use crate::sys::errno::{EINVAL, ESRCH, Result, require};
use crate::sys::layout::PROGRAM;

const ROBUST_HEAD_SIZE: u64 = 24;

pub fn set_list(head: u64, size: u64) -> Result {
    require(size == ROBUST_HEAD_SIZE, EINVAL)?;
    thread::current().robust_list.set(head);
    Ok(0)
}

pub fn get_list(id: u32, head_at: u64, size_at: u64) -> Result {
    let thread = match id {
        0 => thread::current(),
        _ => (thread::live().find(|it| it.id.get() == id.into())).ok_or(ESRCH)?,
    };
    user::put(size_at, &ROBUST_HEAD_SIZE)?;
    user::put(head_at, &thread.robust_list.get())?;
    Ok(0)
}

/// Marks the robust locks that `thread` holds as having lost their owner.
pub fn release(thread: &Thread) {
    let head = thread.robust_list.replace(0);
    let Ok(Some([mut entry, offset, pending])) = user::get_if::<[u64; 3]>(head) else {
        return;
    };
    let is_held = |word| word & FUTEX_TID_MASK == thread.id.get() as u32;
    let orphan = |entry: u64, is_pending| {
        let address = (entry & !1).wrapping_add(offset);
        let orphaned = |old| is_held(old).then_some(old & FUTEX_WAITERS | FUTEX_OWNER_DIED);
        if let Ok(old) = user::update_atomically(address, orphaned)
            && (is_held(old) && old & FUTEX_WAITERS != 0 || is_pending && old == 0)
        {
            let _ = wake_one(address);
        }
    };
    for _ in 0..ROBUST_LIST_LIMIT {
        let Some(Ok(next)) = (entry & !1 != head).then(|| user::get(entry & !1)) else {
            break;
        };
        if entry != pending {
            orphan(entry, false);
        }
        entry = next;
    }
    if pending != 0 {
        orphan(pending, true);
    }
}

/// Other processes may wait for them. No thread of this one may go on as if it still held its own.
pub fn release_all() {
    if space::with(|space| space.regions.within(PROGRAM).any(|it| it.1.is_shared())) {
        let holders = Vec::from_iter(thread::live().filter(|it| it.robust_list.get() != 0));
        if holders.iter().any(|holder| !holder.is_current()) {
            thread::end_others();
        }
        holders.into_iter().for_each(release);
    }
}
