//! Has Linux make a system call, through the table's copies and checks.

use ::veil_calls::{Blocking, Call, Manner, Window};
use linux_raw_sys::general::{__NR_close, __NR_close_range, __NR_execve, __NR_execveat};
use veil_window::{DATA_SIZE, INTERRUPTIBLE, SUITS_WORKER};

use crate::descriptors::Table;
use crate::errno::{self, EINTR, Errno, INTERRUPTED, NOT_STARTED, Result};
use crate::outside::{self, Data};
pub use crate::user::Arg;
use crate::{end, user};

struct Passage {
    data: Data,
    may_be_interrupted: bool,
    /// What the last `EINTR` stood for.
    interruption: Errno,
}

impl Window for Passage {
    fn address(&self) -> u64 {
        self.data.host_address()
    }

    fn size(&self) -> usize {
        DATA_SIZE as usize
    }

    fn put(&mut self, offset: usize, from: &[u8]) {
        self.data.put(offset, from);
    }

    fn get(&mut self, offset: usize, into: &mut [u8]) {
        self.data.get(offset, into);
    }

    fn copy_from_program(&mut self, offset: usize, address: u64, size: usize) -> usize {
        self.data.copy_from_program(offset, address, size)
    }

    fn copy_to_program(&mut self, offset: usize, address: u64, size: usize) -> usize {
        self.data.copy_to_program(offset, address, size)
    }

    fn call(&mut self, call: &Call, manner: Manner) -> i64 {
        let (is_interruptible, suits_worker) = match call.number as u32 {
            // The table of descriptors has let go of them already.
            __NR_close => (false, true),
            __NR_close_range => (false, false),
            // The new program must not inherit the mask of a thread that holds a signal.
            __NR_execve | __NR_execveat => (true, false),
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

fn make(call: &Call, may_be_interrupted: bool) -> Result {
    let mut passage = Passage {
        data: Data::own(),
        may_be_interrupted,
        interruption: EINTR,
    };
    let result = ::veil_calls::forward(call, &user::Program, &mut passage, &Table(call));
    match errno::decode(result.unwrap_or_else(|lie| end::lied(lie))) {
        Err(EINTR) => Err(passage.interruption),
        result => result,
    }
}

/// For the program's call as it is. An error must be passed on, since it may ask for a restart.
pub fn program(call: &Call) -> Result {
    make(call, true)
}

/// For a call that the runtime needs. Signals wait until it is done.
pub fn own(number: u32, arguments: &mut [Arg]) -> Result {
    user::lend(arguments, |values| {
        loop {
            match make(&Call::new(number, &values), false) {
                Err(EINTR | INTERRUPTED | NOT_STARTED) => {}
                result => return result,
            }
        }
    })
}
