//! What a thread can ask of the Linux process around its enclave. A result is a value or a negated
//! `errno`, as from Linux.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

pub type Words = [AtomicU64; 9];

/// A signal came while Linux waited, and `SA_RESTART` decides. Linux's `ERESTARTSYS`.
pub const INTERRUPTED: i64 = -512;
/// A signal came first, and nothing was done. Linux's `ERESTARTNOINTR`.
pub const NOT_STARTED: i64 = -513;
/// The worker did nothing, and the thread must make the call itself.
pub const NOT_FOR_WORKER: i64 = -514;

/// The request may return [`INTERRUPTED`] or [`NOT_STARTED`].
pub const INTERRUPTIBLE: u64 = 1 << 0;
/// The worker could have made this call. Many of these in a short time start one.
pub const SUITS_WORKER: u64 = 1 << 1;
/// The deadline is by `CLOCK_REALTIME`, not `CLOCK_MONOTONIC`.
pub const REALTIME: u64 = 1 << 2;
pub const NO_DEADLINE: u64 = u64::MAX;

/// A longer path is cut in [`Request::ReportDenial`].
pub const MAX_REPORTED_PATH: usize = 512;

pub const ACTION_DEFAULT: u64 = 0;
pub const ACTION_IGNORE: u64 = 1;
pub const ACTION_CATCH: u64 = 2;

macro_rules! requests {
    ($($(#[$doc:meta])* $kind:literal $name:ident { $($field:ident),* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Request {
            $($(#[$doc])* $name { $($field: u64),* },)*
        }

        impl Request {
            pub fn store(&self, places: &Words) {
                let words: &[u64] = match *self {
                    $(Self::$name { $($field),* } => &[$kind, $($field),*],)*
                };
                for (place, word) in places.iter().zip(words) {
                    place.store(*word, Relaxed);
                }
            }

            /// Reads each word once.
            pub fn load(places: &Words) -> Option<Self> {
                let mut words = places.iter().map(|word| word.load(Relaxed));
                Some(match words.next()? {
                    $($kind => Self::$name { $($field: words.next()?),* },)*
                    _ => return None,
                })
            }
        }
    };
}

requests! {
    /// A system call, whose pointers are into the slot's data.
    1 Call { flags, number, a, b, c, d, e, f }
    /// Returns the result of the call that the worker has taken.
    2 AwaitWorker { flags }
    /// `FUTEX_WAIT_BITSET`, with a deadline in nanoseconds.
    3 Wait { flags, offset, expected, bits, deadline }
    /// `FUTEX_WAKE_BITSET`.
    4 Wake { offset, count, bits }
    /// Sleeps for a moment.
    5 Pause {}
    /// Leaves a reading of the time-stamp counter in the words, and after it the nanoseconds of the
    /// monotonic, real-time and boot clocks at that instant.
    6 ReadClocks {}

    /// Has a new Linux thread run an enclave's thread, and returns its ID.
    10 Spawn { slot, thread, mask }
    /// Ends this Linux thread. It returns when the slot is spawned again.
    11 Retire {}
    /// Interrupts the slot's thread.
    12 Kick { slot }
    /// Blocks all signals, ahead of a fork. It is interruptible.
    13 PrepareFork { exit_signal, is_vfork }
    /// Returns the child's ID, in both processes.
    14 Forked {}
    /// Waits until the child of a `vfork` has ended, or has run another program.
    15 AwaitChild {}
    /// Lets the parent of a `vfork` go on.
    16 ReleaseParent {}
    /// Names a vault's client by its descriptor. The slot's data has the handles of the `threads`
    /// that are to start once the input has come.
    17 TakeClient { client, threads }

    /// Sets the Linux thread's signal mask. It is interruptible.
    20 SetMask { mask }
    /// `action` is an `ACTION_` value, and `flags` are those of `sigaction`.
    21 SetAction { signal, action, flags }

    /// A shared mapping of a file, within [`FILES`](crate::FILES) like all that follow.
    30 Map { offset, size, protection, descriptor, position }
    31 Unmap { offset, size }
    32 Protect { offset, size, protection }
    33 Sync { offset, size, flags }
    /// Maps at `offset` what is at `from`, and whatever follows that in its file.
    34 MapAgain { offset, size, from }
    /// A System V segment, which must be of this size.
    35 Attach { offset, size, segment, read_only }
    /// Keeps a part of a file at hand, within [`VIEWS`](crate::VIEWS), after its descriptor is closed.
    36 View { offset, size, descriptor, position }
    37 DropView { offset, size }
    /// Copies pages of a view to the slot's data, and returns how many bytes of them the file has.
    38 Fetch { offset, size }

    /// Writes the start of the slot's data to standard error.
    40 Print { size }
    /// Prints a line of a backtrace. The slot's data has the path of the file that was loaded `bias`
    /// bytes above its own addresses; with no path, it is the process's own file.
    41 PrintFrame { depth, address, is_guess, bias, path_size }
    /// Tells a policy's log that the runtime has denied this call on the path in the slot's data.
    42 ReportDenial { number, path_size }
    /// Tells the audit log that the runtime is about to start a program. The slot's data has its path,
    /// and a zero byte.
    43 ReportExec {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_survives_the_window_and_an_unknown_one_is_refused() {
        let words = Words::default();
        assert_eq!(Request::load(&words), None);
        let longest = Request::Call {
            flags: 1,
            number: 2,
            a: 3,
            b: 4,
            c: 5,
            d: 6,
            e: 7,
            f: u64::MAX,
        };
        for request in [longest, Request::Pause {}, Request::Kick { slot: 7 }] {
            request.store(&words);
            assert_eq!(Request::load(&words), Some(request));
        }
    }
}
