//! What passes between an enclave's runtime and the Linux process around it. Neither trusts the
//! other.
//!
//! The process reserves one *arena* of its address space, and the two name places by their offsets
//! in it. The *window* is its lower part; mappings of files lie above.
//!
//! Each thread has a numbered *slot*: a [`Control`] and a range for data. To have something done, it
//! leaves a [`Request`] in its `Control` and yields, or posts it to the polling worker.

#![no_std]
#![forbid(unsafe_code)]

mod ending;
mod request;

use core::ops::Range;
use core::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use ending::{Ending, Failure};
pub use request::*;

/// A yield with this value returns the arena's address.
pub const YIELD_FOR_ARENA: u64 = 0;
pub const YIELD_FOR_REQUEST: u64 = 1;
/// A vault has closed, and waits for the input of the client that [`Request::TakeClient`] named.
pub const YIELD_FOR_CLIENT: u64 = 2;

pub const MAX_THREADS: usize = 0x4000;

/// A [`Family`]. This page alone stays shared with forked processes.
pub const FAMILY: u64 = 0;
/// A [`Common`].
pub const COMMON: u64 = 0x1000;
const CONTROLS: u64 = 0x2000;
/// The start of a slot's data is for the runtime's own requests, and the rest for the program's calls.
pub const SPARE_SIZE: u64 = 2 << 20;
pub const DATA_SIZE: u64 = SPARE_SIZE + veil_calls::WINDOW_SIZE as u64;
/// What lies between two slots' data is never accessible.
const DATA_STRIDE: u64 = DATA_SIZE.next_power_of_two();
/// For shared mappings.
pub const FILES: Range<u64> = data(MAX_THREADS)..3 << 40;
/// For [`Request::View`]. The manifest's hash trees lie at its start.
pub const VIEWS: Range<u64> = FILES.end..ARENA_SIZE;
pub const ARENA_SIZE: u64 = 4 << 40;

pub const fn control(slot: usize) -> u64 {
    CONTROLS + (slot * size_of::<Control>()) as u64
}

pub const fn data(slot: usize) -> u64 {
    (slot as u64 + 1) * DATA_STRIDE
}

const _: () = assert!(control(MAX_THREADS) < data(0) && DATA_SIZE < DATA_STRIDE);

/// Interrupts a thread of the process whatever the program has blocked. Programs never get it.
pub const KICK_SIGNAL: u32 = 16;

/// Counters on which threads of several processes sleep, in place of futexes in protected memory.
#[repr(C)]
pub struct Family {
    pub turns: [AtomicU32; 1024],
}

#[repr(C)]
pub struct Common {
    /// One of the `WORKER_` values.
    pub worker: AtomicU32,
    _own_cache_line: [AtomicU32; 15],
    /// Counters on which threads sleep for the runtime's own locks.
    pub turns: [AtomicU32; 64],
}

pub const WORKER_ABSENT: u32 = 0;
pub const WORKER_POLLING: u32 = 1;
pub const WORKER_BUSY: u32 = 2;
/// A thread took its request back, since the worker was not running.
pub const WORKER_LATE: u32 = 3;
/// Plus the number of the slot that has a [`Request::Call`] for it.
pub const WORKER_POSTED: u32 = 4;

/// Paces a loop that polls the window. `pause` is an exit under some hypervisors and costs more than
/// a whole call in the emulator, so a short wait has none.
#[derive(Default)]
pub struct Spinner(u8);

impl Spinner {
    pub fn spin(&mut self) {
        self.0 = self.0.wrapping_add(1);
        if self.0 == 0 {
            core::hint::spin_loop();
        }
    }
}

#[repr(C, align(64))]
pub struct Control {
    /// A [`Request`]. Some leave more of their result here.
    pub words: Words,
    /// A [`Request::Call`] for the worker.
    pub posted: Words,
    /// The worker's result, once `progress` is [`PROGRESS_DONE`].
    pub result: AtomicU64,
    pub progress: AtomicU32,
    /// The thread sleeps on this, for as long as it is 1.
    pub parked: AtomicU32,
    /// `ATTENTION_` bits. While any is set, the process starts nothing that can be interrupted.
    pub attention: AtomicU32,
    /// Not zero while the thread holds its family's lock. See `EncRun::busy`.
    pub busy: AtomicU32,
    /// A `siginfo_t`.
    pub signal: [AtomicU64; 16],
}

pub const PROGRESS_PENDING: u32 = 0;
/// The Linux thread sleeps until the worker has finished.
pub const PROGRESS_AWAITED: u32 = 1;
pub const PROGRESS_DONE: u32 = 2;

/// The process has caught a signal, and blocks all others until [`Request::SetMask`].
pub const ATTENTION_SIGNAL: u32 = 1 << 0;
/// Another thread has asked this one to end.
pub const ATTENTION_END: u32 = 1 << 1;

/// What the process tells a new enclave. It lies at the start of the first slot's data. The arguments
/// and then the environment follow it, each string with its NUL.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Greeting {
    pub process: u64,
    /// The gate's name for the first thread.
    pub thread: u64,
    /// The real and effective user, then the real and effective group.
    pub ids: [u64; 4],
    /// Not zero if the process has privileges that its caller lacks.
    pub secure: u64,
    pub stack_limit: u64,
    pub umask: u64,
    /// How many bytes of hash trees there are in [`VIEWS`].
    pub trees_size: u64,
    pub blocked_signals: u64,
    pub ignored_signals: u64,
    /// A bit for each of the first 64 file descriptors that is open.
    pub open_descriptors: u64,
    /// Asks a debug enclave to show its calls.
    pub trace: u64,
    pub argument_count: u64,
    pub strings_size: u64,
}
