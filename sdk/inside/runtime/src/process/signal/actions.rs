//! What the program wants done for each signal.

use linux_raw_sys::general::*;
use veil_window::{ACTION_CATCH, Request};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::user;
use crate::process::signal::masks::{UNBLOCKABLE, bit};
use crate::sys::errno::{EINVAL, Result, require};
use crate::sys::sync::Mutex;
use crate::sys::{boot, outside};

pub const DEFAULT: u64 = 0;
pub const IGNORE: u64 = 1;
pub const FAULTS: u64 = bit(SIGSEGV) | bit(SIGBUS) | bit(SIGILL) | bit(SIGFPE) | bit(SIGTRAP);
/// A debug enclave shows where it was when one of these killed it.
pub const CRASHES: u64 = FAULTS | bit(SIGABRT) | bit(SIGQUIT) | bit(SIGSYS);

/// Linux's `struct sigaction`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Action {
    pub handler: u64,
    pub flags: u64,
    pub restorer: u64,
    pub mask: u64,
}

impl Action {
    const fn plain(handler: u64) -> Self {
        Self {
            handler,
            flags: 0,
            restorer: 0,
            mask: 0,
        }
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    pub fn is_caught(&self) -> bool {
        self.handler > IGNORE
    }

    /// All that Linux is told of it.
    fn outline(&self, signal: u32) -> Request {
        let is_shown = self.handler == DEFAULT && boot::is_debug() && CRASHES & bit(signal) != 0;
        Request::SetAction {
            signal: signal.into(),
            action: match is_shown {
                true => ACTION_CATCH,
                false => self.handler.min(ACTION_CATCH),
            },
            flags: self.flags & u64::from(SA_NOCLDSTOP | SA_NOCLDWAIT),
        }
    }

    pub fn blocks(&self, signal: u32) -> u64 {
        self.mask | if self.has(SA_NODEFER) { 0 } else { bit(signal) }
    }
}

static ACTIONS: Mutex<[Action; 64]> = Mutex::new([Action::plain(DEFAULT); 64]);

pub fn action_of(signal: u32) -> Action {
    ACTIONS.lock()[signal as usize - 1]
}

/// Gives the old action.
pub fn set_action(signal: u32, new: Action) -> Action {
    let mut actions = ACTIONS.lock();
    let old = core::mem::replace(&mut actions[signal as usize - 1], new);
    // Ignoring a signal again still discards a pending one.
    if new.outline(signal) != old.outline(signal) || new.handler == IGNORE {
        let _ = outside::request(new.outline(signal));
    }
    old
}

pub fn inherit(ignored: u64) {
    for signal in (1..=64).filter(|signal| UNBLOCKABLE & bit(*signal) == 0) {
        if ignored & bit(signal) != 0 {
            ACTIONS.lock()[signal as usize - 1] = Action::plain(IGNORE);
        } else if boot::is_debug() && CRASHES & bit(signal) != 0 {
            let _ = outside::request(action_of(signal).outline(signal));
        }
    }
}

pub fn drop_handlers() {
    for signal in 1..=64 {
        let old = action_of(signal);
        if old.handler == IGNORE {
            ACTIONS.lock()[signal as usize - 1] = Action::plain(IGNORE);
        } else {
            set_action(signal, Action::plain(DEFAULT));
        }
    }
}

pub fn sigaction(signal: u32, new_at: u64, old_at: u64, set_size: u64) -> Result {
    require(set_size == 8, EINVAL)?;
    let new = user::get_if::<Action>(new_at)?;
    require((1..=64).contains(&signal), EINVAL)?;
    let old = match new {
        Some(new) => {
            require(UNBLOCKABLE & bit(signal) == 0, EINVAL)?;
            let mask = new.mask & !UNBLOCKABLE;
            set_action(signal, Action { mask, ..new })
        }
        None => action_of(signal),
    };
    user::put_if(old_at, &old)?;
    Ok(0)
}
