//! What the lowest layer knows of each thread. A later thread can use a slot again.

#![allow(unsafe_code, reason = "starts a table as zeros")]

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use veil_window::MAX_THREADS;

use crate::sys::{cpu, layout};

/// All zeros is a slot that was never used.
#[repr(align(64))]
pub struct Slot {
    pub is_live: AtomicBool,
    /// Another thread is running a new program.
    pub must_end: AtomicBool,
    /// It touches nothing of the program's before it has looked at `must_end`.
    pub is_outside: AtomicBool,
    /// It holds the family's lock, or is about to try for it.
    pub is_in_family: AtomicBool,
    /// Its calls go ahead even if a signal waits.
    pub defers_signals: AtomicBool,
    /// How many of the runtime's locks it holds or waits for.
    pub locks: AtomicU32,
}

// SAFETY: zeros are valid integers and truth values.
static SLOTS: [Slot; MAX_THREADS] = unsafe { core::mem::zeroed() };
/// No slot from here on has been used.
static USED: AtomicUsize = AtomicUsize::new(1);

pub fn current() -> &'static Slot {
    at(layout::slot_of_stack(cpu::stack_pointer()))
}

pub fn at(index: usize) -> &'static Slot {
    &SLOTS[index]
}

pub fn used() -> &'static [Slot] {
    &SLOTS[..USED.load(SeqCst)]
}

impl Slot {
    pub fn index(&self) -> usize {
        (&raw const *self as usize - SLOTS.as_ptr() as usize) / size_of::<Self>()
    }

    pub fn mark_used(&self) {
        USED.fetch_max(self.index() + 1, SeqCst);
    }

    /// All other slots that were ever used.
    pub fn others(&self) -> impl Iterator<Item = &'static Self> {
        let own = self.index();
        used().iter().filter(move |other| other.index() != own)
    }
}
