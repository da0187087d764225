//! Forwards a call as its row says: copies its arguments out, checks what comes back, and only then
//! copies that in.

mod arguments;
mod frame;
mod lists;
mod polling;
mod records;
mod results;
mod sockets;
mod transfer;

use linux_raw_sys::errno::{EBADF, EFAULT, EINTR, ENOMEM, ENOSYS};
use linux_raw_sys::general::{__NR_fcntl, __NR_getsockopt, __NR_setsockopt};

use self::frame::{BufferCopy, Outcome, Staging, Stop};
use crate::table::{self, Arg, Form, Layout, Returns, Row};
use crate::{Call, Descriptors, Lie, Memory, Window};

/// Makes `call` through the window, and returns the program's result: a value, or a negated `errno`.
/// A call that the table lacks returns `ENOSYS`.
pub fn forward(
    call: &Call,
    memory: &dyn Memory,
    window: &mut dyn Window,
    descriptors: &dyn Descriptors,
) -> Result<i64, Lie> {
    match dispatch(&mut Staging::new(memory, window, descriptors), call) {
        Ok(value) => Ok(value as i64),
        Err(Stop::Error(errno)) => Ok(-i64::from(errno)),
        Err(Stop::Lie(lie)) => Err(lie),
    }
}

fn dispatch(frame: &mut Staging, call: &Call) -> Outcome {
    let row = table::lookup(call.number).ok_or(Stop::Error(ENOSYS))?;
    let form = match row.form(&call.args) {
        Ok(form) => form,
        Err(refusal) => return Err(refuse(frame, row, call, refusal)),
    };
    let request = Request::new(call, form);
    match form.transfer() {
        Some(transfer) if transfer.layout == Layout::Messages => {
            sockets::each_message(frame, &request, transfer.direction)
        }
        Some(transfer) => transfer::run(frame, &request, transfer),
        None => loop {
            if let Some(value) = exchange(frame, &request)? {
                break Ok(value);
            }
        },
    }
}

/// No call has this command.
const NO_COMMAND: u64 = i32::MAX as u64;

/// Finds the error for a command that the table lacks. That depends on the file, so Linux is asked
/// about a command that it lacks too.
fn refuse(frame: &mut Staging, row: &Row, call: &Call, refusal: u32) -> Stop {
    let number = u32::from(row.number);
    let descriptor = Arg::Fd.significant(call.args[0]);
    let answer = if [__NR_setsockopt, __NR_getsockopt].contains(&number) {
        sockets::ask_for_option(frame, call, NO_COMMAND)
    } else if row.starts_with_descriptor() {
        match frame.ask(Call::new(__NR_fcntl, &[descriptor, NO_COMMAND])) {
            Err(Stop::Error(errno)) if errno != EBADF => Ok(0),
            answer => answer,
        }
    } else {
        Ok(0)
    };
    answer.err().unwrap_or(Stop::Error(refusal))
}

/// A call with no bits in it that Linux does not read.
#[derive(Clone, Copy)]
struct Request<'a> {
    number: u64,
    args: [u64; 6],
    form: &'a Form,
}

impl<'a> Request<'a> {
    fn new(call: &Call, form: &'a Form) -> Self {
        let mut args = [0; 6];
        for ((arg, kind), value) in args.iter_mut().zip(form.args).zip(call.args) {
            *arg = kind.significant(value);
        }
        Self {
            number: call.number,
            args,
            form,
        }
    }
}

/// A request as Linux gets it.
struct Staged {
    call: Call,
    slots: [BufferCopy; 6],
    /// The room that the program stated through a `Length`.
    stated: u32,
    /// What `epoll_ctl` must put back if it fails.
    former_watch: Option<crate::Watch>,
    body: records::Body,
}

impl Staged {
    /// Lays out all but a transfer's data.
    fn new(frame: &mut Staging, request: &Request) -> Outcome<Self> {
        let mut staged = Self {
            call: Call {
                number: request.number,
                args: request.args,
            },
            slots: [BufferCopy::default(); 6],
            stated: 0,
            former_watch: None,
            body: records::Body::default(),
        };
        frame.clear();
        // What takes as much room as there is comes last.
        for greedy in [false, true] {
            for (index, kind) in request.form.args.iter().enumerate() {
                if matches!(kind, Arg::Filled(..)) == greedy {
                    arguments::send(frame, request, &mut staged, index)?;
                }
            }
        }
        Ok(staged)
    }

    fn set(&mut self, index: usize, slot: BufferCopy) {
        self.slots[index] = slot;
        self.call.args[index] = slot.pointer;
    }

    fn make(&self, frame: &mut Staging, request: &Request) -> Outcome {
        let manner = request.form.manner(&request.args);
        if let Returns::Anything = request.form.returns {
            return Ok(frame.window.call(&self.call, manner) as u64);
        }
        match frame.call(&self.call, manner) {
            Err(Stop::Error(EFAULT)) if frame.overflowed => Err(Stop::Error(ENOMEM)),
            outcome => outcome,
        }
    }
}

/// Returns `None` if the call is to be made again.
fn exchange(frame: &mut Staging, request: &Request) -> Outcome<Option<u64>> {
    let mut staged = Staged::new(frame, request)?;
    results::prepare(frame, request, &mut staged.call);
    match staged.make(frame, request) {
        Ok(value) => {
            results::check(frame, request, value)?;
            let kept = arguments::receive(frame, request, &staged, value)?;
            // Only stale epoll events are dropped. A wait without a limit must not come back empty.
            let again = kept == 0 && value != 0 && polling::waits_for_ever(request);
            Ok((!again).then_some(kept))
        }
        Err(Stop::Error(errno)) => {
            let possible = errno == EINTR || !matches!(request.form.returns, Returns::Id);
            Lie::ImpossibleError.unless(possible)?;
            arguments::receive_after_error(frame, request, &staged, errno)?;
            Err(Stop::Error(errno))
        }
        Err(lie) => Err(lie),
    }
}
