//! Sleeping in Linux for something that only the runtime can see.
//!
//! Linux can resume a thread early or never. So each wait is a hint, whose condition is checked inside.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use veil_window::{ATTENTION_END, INTERRUPTIBLE, NO_DEADLINE, Request};

use crate::sys::errno::{self, Result};
use crate::sys::outside::{ask, interruptible_request};
use crate::sys::slot::{self, Slot};
use crate::sys::window::{common, control_of, family, offset_of};

const ALL_BITS: u32 = u32::MAX;

/// How a wait may end without a wake.
#[derive(Clone, Copy)]
pub struct Patience {
    /// [`INTERRUPTIBLE`] and [`REALTIME`].
    pub flags: u64,
    pub deadline: u64,
}

impl Patience {
    pub const ENDLESS: Self = Self {
        flags: 0,
        deadline: NO_DEADLINE,
    };
    pub const UNTIL_SIGNAL: Self = Self {
        flags: INTERRUPTIBLE,
        deadline: NO_DEADLINE,
    };
}

/// Sleeps on a word of the arena, if it is `expected`.
pub fn wait(offset: u64, expected: u32, bits: u32, patience: Patience) -> Result<()> {
    let request = Request::Wait {
        flags: patience.flags,
        offset,
        expected: expected.into(),
        bits: bits.into(),
        deadline: patience.deadline,
    };
    let is_interruptible = patience.flags & INTERRUPTIBLE != 0;
    match interruptible_request(request) {
        Err(errno::ETIMEDOUT) if patience.deadline != NO_DEADLINE => Err(errno::ETIMEDOUT),
        Err(error @ (errno::EINTR | errno::INTERRUPTED | errno::NOT_STARTED))
            if is_interruptible =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}

/// Wakes those who sleep on a word of the arena, and gives their number.
pub fn wake(offset: u64, count: u32, bits: u32) -> u32 {
    let request = Request::Wake {
        offset,
        count: count.into(),
        bits: bits.into(),
    };
    ask(request).clamp(0, count.into()) as u32
}

/// A counter on which threads sleep for something that Linux cannot see. Others may share it.
#[derive(Clone, Copy)]
pub struct Turn(&'static AtomicU32);

impl Turn {
    /// The same in all processes of the family.
    pub fn in_family(id: u64) -> Self {
        let turns = &family().turns;
        Self(&turns[id as usize % turns.len()])
    }

    fn of<T>(object: &T) -> Self {
        let turns = &common().turns;
        Self(&turns[&raw const *object as usize / 8 % turns.len()])
    }

    /// Sleeps once, if `is_needed` says so. Gives what it said.
    pub fn wait_if(self, patience: Patience, is_needed: impl FnOnce() -> bool) -> Result<bool> {
        let seen = self.0.load(SeqCst);
        let is_needed = is_needed();
        if is_needed {
            wait(offset_of(self.0), seen, ALL_BITS, patience)?;
        }
        Ok(is_needed)
    }

    pub fn wake_all(self) -> u32 {
        self.0.fetch_add(1, SeqCst);
        wake(offset_of(self.0), i32::MAX as u32, ALL_BITS)
    }
}

/// Sleeps for as long as `condition` holds. Whoever changes that calls [`wake_waiters`] for `object`.
pub fn wait_while<T>(object: &T, condition: impl Fn() -> bool) {
    while Turn::of(object).wait_if(Patience::ENDLESS, &condition) != Ok(false) {}
}

pub fn wake_waiters<T>(object: &T) {
    Turn::of(object).wake_all();
}

/// Sleeps until `is_done` holds. Whoever makes it so calls [`unpark`] for this thread.
pub fn park_until(patience: Patience, is_done: impl Fn() -> bool) -> Result<()> {
    let parked = &control_of(slot::current()).parked;
    loop {
        parked.store(1, SeqCst);
        if is_done() {
            parked.store(0, Relaxed);
            return Ok(());
        }
        wait(offset_of(parked), 1, ALL_BITS, patience)?;
    }
}

pub fn unpark(thread: &Slot) {
    let parked = &control_of(thread).parked;
    if parked.swap(0, SeqCst) != 0 {
        wake(offset_of(parked), 1, ALL_BITS);
    }
}

/// Brings `thread` into the runtime soon, whether it runs or waits.
pub fn interrupt(thread: &Slot) {
    control_of(thread).attention.fetch_or(ATTENTION_END, SeqCst);
    unpark(thread);
    let slot = thread.index() as u64;
    ask(Request::Kick { slot });
}
