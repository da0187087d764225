//! The program's POSIX timers. Linux runs them, but does not see an `exec` that stays inside.

use alloc::vec::Vec;

use linux_raw_sys::general::__NR_timer_delete;
use veil_calls::Call;

use crate::descriptors::forward;
use crate::memory::user;
use crate::sys::errno::Result;
use crate::sys::sync::Mutex;

static TIMERS: Mutex<Vec<u32>> = Mutex::new(Vec::new());

pub fn create(call: &Call) -> Result {
    forward::program(call)?;
    let id = user::get(call.args[2])?;
    TIMERS.lock().push(id);
    Ok(0)
}

pub fn delete(call: &Call) -> Result {
    forward::program(call)?;
    TIMERS.lock().retain(|id| *id != call.args[0] as u32);
    Ok(0)
}

/// The child of a fork has none.
pub fn forget() {
    TIMERS.lock().clear();
}

pub fn delete_for_exec() {
    let timers = core::mem::take(&mut *TIMERS.lock());
    for id in timers {
        let _ = forward::plain(__NR_timer_delete, [id.into()]);
    }
}
