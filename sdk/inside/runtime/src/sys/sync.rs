//! The runtime's lock. A fork copies one thread alone, so it waits until no other holds any lock.

#![allow(unsafe_code, reason = "implements a lock")]

use core::hint::spin_loop;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};

use crate::sys::slot::{self, Slot};
use crate::sys::{outside, sleep};

/// It must never be held over a call that can block for ever.
pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;
/// A holder that has not let go by then has likely been pre-empted.
const SPINS: u32 = 100;

static FORKING: AtomicBool = AtomicBool::new(false);

pub struct RawMutex(AtomicU32);

impl RawMutex {
    fn take(&self) -> bool {
        let taken = self.0.compare_exchange(FREE, HELD, Acquire, Relaxed);
        taken.is_ok()
    }
}

// SAFETY: only the thread that moves the state from `FREE` holds the lock, until it moves it back.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(AtomicU32::new(FREE));
    type GuardMarker = lock_api::GuardNoSend;

    fn lock(&self) {
        count_in(slot::current());
        for _ in 0..SPINS {
            if self.take() {
                return;
            }
            spin_loop();
        }
        sleep::wait_while(self, || self.0.swap(CONTENDED, SeqCst) != FREE);
    }

    fn try_lock(&self) -> bool {
        count_in(slot::current());
        let taken = self.take();
        if !taken {
            count_out(slot::current());
        }
        taken
    }

    unsafe fn unlock(&self) {
        if self.0.swap(FREE, SeqCst) == CONTENDED {
            sleep::wake_waiters(self);
        }
        count_out(slot::current());
    }
}

fn count_in(slot: &Slot) {
    while slot.locks.fetch_add(1, SeqCst) == 0 && FORKING.load(SeqCst) {
        count_out(slot);
        sleep::wait_while(&FORKING, || FORKING.load(SeqCst));
    }
}

fn count_out(slot: &Slot) {
    slot.locks.store(slot.locks.load(Relaxed) - 1, Release);
}

/// Runs `action` while no other thread holds a lock or can take one. The caller must hold none.
pub fn alone<T>(action: impl FnOnce() -> T) -> T {
    let own = slot::current();
    count_in(own);
    while FORKING.swap(true, SeqCst) {
        count_out(own);
        count_in(own);
    }
    for other in own.others() {
        while other.locks.load(SeqCst) != 0 {
            outside::pause();
        }
    }
    let result = action();
    FORKING.store(false, SeqCst);
    if own.others().next().is_some() {
        sleep::wake_waiters(&FORKING);
    }
    count_out(own);
    result
}

/// Runs `action` as if it held a lock, so that no fork copies its work half done.
pub fn without_fork<T>(action: impl FnOnce() -> T) -> T {
    count_in(slot::current());
    let result = action();
    count_out(slot::current());
    result
}
