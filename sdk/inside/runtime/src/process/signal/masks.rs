//! Which signals each thread blocks.

use linux_raw_sys::general::{SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, SIGKILL, SIGSTOP};
use veil_calls::Call;
use veil_window::Request;

use crate::descriptors::forward;
use crate::memory::user;
use crate::process::thread;
use crate::sys::errno::{EINTR, EINVAL, NOT_STARTED, Result, require};
use crate::sys::outside;

pub const UNBLOCKABLE: u64 = bit(SIGKILL) | bit(SIGSTOP);

pub const fn bit(signal: u32) -> u64 {
    1 << (signal - 1)
}

pub fn current() -> u64 {
    thread::current().signal_mask.get()
}

/// For a mask that Linux has already.
pub fn inherit(mask: u64) {
    thread::current().signal_mask.set(mask & !UNBLOCKABLE);
}

/// Fails, with nothing changed, if Linux has caught a signal under the old mask.
pub fn set(mask: u64) -> Result<()> {
    let mask = mask & !UNBLOCKABLE;
    if mask != current() {
        let result = outside::interruptible_request(Request::SetMask { mask });
        require(result != Err(NOT_STARTED), NOT_STARTED)?;
        inherit(mask);
    }
    Ok(())
}

/// Gives Linux the thread's mask again, after it has had all signals blocked.
pub fn restore_outside() {
    let _ = outside::interruptible_request(Request::SetMask { mask: current() });
}

pub fn sigprocmask(how: u32, set_at: u64, old_at: u64, set_size: u64) -> Result {
    require(set_size == 8, EINVAL)?;
    let old = current();
    if let Some(set) = user::get_if::<u64>(set_at)? {
        self::set(match how {
            SIG_BLOCK => old | set,
            SIG_UNBLOCK => old & !set,
            SIG_SETMASK => set,
            _ => return Err(EINVAL),
        })?;
    }
    user::put_if(old_at, &old)?;
    Ok(0)
}

/// Forwards a call that waits under the mask at `mask_at`, if that is not null.
pub fn wait_under_mask(call: &Call, mask_at: u64) -> Result {
    let mask = user::get_if::<u64>(mask_at);
    let result = forward::program(call);
    if let (Err(EINTR), Ok(Some(mask))) = (result, mask) {
        thread::current().waiting_mask.set(mask | UNBLOCKABLE);
    }
    result
}
