//! Has Linux make a system call, through the table's copies and checks.

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::*;
use veil_calls::{Blocking, Call, Manner, Memory, Window};
use veil_window::{INTERRUPTIBLE, SUITS_WORKER};

use crate::descriptors::table::{self, Table};
use crate::memory::user::{Arg, NOTHING, PROGRAM, View};
use crate::sys::errno::{self, EINTR, Errno, INTERRUPTED, NOT_STARTED, Result};
use crate::sys::window::Data;
use crate::sys::{end, outside, slot};

struct Passage<'a> {
    data: Data,
    view: View<'a>,
    may_be_interrupted: bool,
    names_own_thread: bool,
    /// What the last `EINTR` stood for.
    interruption: Errno,
}

impl Window for Passage<'_> {
    fn address(&self) -> u64 {
        self.data.process_address()
    }

    fn size(&self) -> usize {
        self.data.size()
    }

    fn put(&mut self, offset: usize, from: &[u8]) {
        self.data.put(offset, from);
    }

    fn get(&mut self, offset: usize, into: &mut [u8]) {
        self.data.get(offset, into);
    }

    fn copy_from_program(&mut self, offset: usize, address: u64, size: usize) -> usize {
        self.view.copy_to_window(&self.data, offset, address, size)
    }

    fn copy_to_program(&mut self, offset: usize, address: u64, size: usize) -> usize {
        self.view
            .copy_in(address, self.data.place(offset, size), size)
    }

    fn call(&mut self, call: &Call, manner: Manner) -> i64 {
        let (is_interruptible, suits_worker) = match call.number as u32 {
            // The table of descriptors has let go of them already.
            __NR_close => (false, true),
            __NR_close_range => (false, false),
            // The new program must not inherit the mask of a thread that holds a signal.
            __NR_execve | __NR_execveat => (true, false),
            // Only a FIFO's open waits, and the worker can be left to that as to a read of one.
            __NR_open | __NR_openat => (manner.blocking != Blocking::Never, !self.names_own_thread),
            _ if manner.thread_bound => (true, false),
            _ => (
                manner.blocking != Blocking::Never,
                manner.blocking != Blocking::Maybe,
            ),
        };
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let flags = flag(INTERRUPTIBLE, is_interruptible && self.may_be_interrupted)
            | flag(SUITS_WORKER, suits_worker);
        let result = outside::call(call, flags);
        match errno::decode(result) {
            Err(error @ (EINTR | INTERRUPTED | NOT_STARTED)) => {
                self.interruption = error;
                errno::encode(Err(EINTR))
            }
            _ => result,
        }
    }
}

/// The worker would open its own part of /proc.
fn names_own_thread(call: &Call, view: View) -> bool {
    const NAME: &[u8] = b"thread-self";
    let path = match call.number as u32 {
        __NR_open => call.args[0],
        __NR_openat => call.args[1],
        _ => return false,
    };
    let mut start = [0; 32];
    let size = Memory::read(&view, path, &mut start);
    let mut parts = start[..size].split(|byte| matches!(byte, b'/' | 0));
    parts.any(|part| part == NAME)
}

fn make(call: &Call, view: View, may_be_interrupted: bool) -> Result {
    let mut passage = Passage {
        data: if view.has_program {
            Data::for_program()
        } else {
            Data::spare()
        },
        view,
        may_be_interrupted,
        names_own_thread: names_own_thread(call, view),
        interruption: EINTR,
    };
    let closes_on_exec = &|| veil_calls::closes_on_exec(call, &view);
    let result = veil_calls::forward(call, &view, &mut passage, &Table { closes_on_exec });
    match errno::decode(result.unwrap_or_else(|lie| end::lied(lie))) {
        Err(EINTR) => Err(passage.interruption),
        result => result,
    }
}

/// For a call that a signal can interrupt. An error must be passed on, since it may ask for a restart.
pub fn to_linux(call: &Call, view: View) -> Result {
    make(call, view, !slot::current().defers_signals.load(Relaxed))
}

/// Has the calls that `action` makes go ahead even if a signal waits.
pub fn uninterrupted<T>(action: impl FnOnce() -> T) -> T {
    let defers = &slot::current().defers_signals;
    let before = defers.swap(true, Relaxed);
    let result = action();
    defers.store(before, Relaxed);
    result
}

/// For the program's call as it is.
pub fn program(call: &Call) -> Result {
    to_linux(call, PROGRAM)
}

/// For a call that the runtime makes in the place of the program's, and that a signal can interrupt.
pub fn pass(number: u32, arguments: &mut [Arg]) -> Result {
    NOTHING.lend(arguments, |values, view| {
        to_linux(&Call::new(number, &values), view)
    })
}

/// For a call that the runtime needs. Signals wait until it is done.
pub fn own(number: u32, arguments: &mut [Arg]) -> Result {
    NOTHING.lend(arguments, |values, view| {
        loop {
            match make(&Call::new(number, &values), view, false) {
                Err(EINTR | INTERRUPTED | NOT_STARTED) => {}
                result => return result,
            }
        }
    })
}

/// As [`own`], for a call that takes only numbers.
pub fn plain<const N: usize>(number: u32, values: [u64; N]) -> Result {
    own(number, &mut values.map(Arg::Value))
}

/// Has the file of the call's first argument answer it, be that Linux's or the runtime's.
pub fn to_file(call: &Call, view: View) -> Result {
    match table::file(call.args[0] as u32) {
        Some(file) => file.answer(call, view),
        None => to_linux(call, view),
    }
}

/// As [`pass`], for [`to_file`].
pub fn pass_to_file(number: u32, arguments: &mut [Arg]) -> Result {
    NOTHING.lend(arguments, |values, view| {
        to_file(&Call::new(number, &values), view)
    })
}
