//! Runs the handlers of the signals that Linux has caught.

use linux_raw_sys::general::*;
use veil_window::Failure;

use crate::descriptors::forward;
use crate::process::signal::actions::{Action, CRASHES, DEFAULT, FAULTS, action_of, set_action};
use crate::process::signal::frame::{self, Info};
use crate::process::signal::masks::{self, UNBLOCKABLE, bit};
use crate::process::{debug, ending, thread};
use crate::sys::errno::{self, EFAULT, EINTR, Result};
use crate::sys::frame::Frame;
use crate::sys::{end, outside};

/// Sets `frame` to run the handlers of the signals that Linux has caught for this thread.
///
/// A call that was interrupted is set to be made again. If `SA_RESTART` decides on that,
/// `interrupted_call` is the size of its instruction.
pub fn deliver_pending(frame: &mut Frame, mut interrupted_call: Option<u64>) {
    let thread = thread::current();
    let mut waiting_mask = Some(thread.waiting_mask.replace(0)).filter(|mask| *mask != 0);
    while let Some(words) = outside::take_signal() {
        let mut info = Info::from_linux(words);
        let signal = info.signal;
        let old_mask = masks::current();
        let admits = |mask: &u64| (1..=64).contains(&signal) && mask & bit(signal) == 0;
        let masks = [waiting_mask.take(), Some(old_mask | UNBLOCKABLE)];
        let Some(mask) = masks.into_iter().flatten().find(admits) else {
            end::fail(Failure::ImpossibleSignal)
        };
        if FAULTS & bit(signal) != 0 {
            // A positive code says that the processor raised it, and only the gate may say so.
            if info.code > 0 {
                end::fail(Failure::ForgedFault);
            }
            // Handlers take other codes for faults too, and the sender's IDs for an address.
            info = Info::of_fault(signal, SI_USER, 0);
        }
        let action = action_of(signal);
        if action.is_caught() {
            if let Some(size) = interrupted_call.take()
                && !action.has(SA_RESTART)
            {
                frame.upcall.rip += size;
                frame.registers.rax = errno::encode(Err(EINTR)) as u64;
            }
            masks::inherit(mask | action.blocks(signal));
            run_handler(frame, &action, &info, old_mask);
        } else if action.handler == DEFAULT && CRASHES & bit(signal) != 0 {
            crash(frame, signal, None);
        } else if action.handler == DEFAULT {
            // The handler has gone since Linux caught the signal. Linux knows the default.
            let ids = [thread::PROCESS.get(), thread.id.get(), signal.into()];
            let _ = forward::plain(__NR_tgkill, ids);
        }
        masks::restore_outside();
    }
}

pub fn run_handler(frame: &mut Frame, action: &Action, info: &Info, old_mask: u64) {
    if action.has(SA_RESETHAND) {
        let handler = DEFAULT;
        set_action(info.signal, Action { handler, ..*action });
    }
    if frame::push(frame, action, info, old_mask).is_err() {
        crash(frame, SIGSEGV, None);
    }
}

pub fn crash(frame: &Frame, signal: u32, address: Option<u64>) -> ! {
    debug::show_crash(frame, signal, address);
    ending::kill(signal)
}

/// On success all of `frame` is as the handler's context had it, RAX too.
pub fn sigreturn(frame: &mut Frame) -> Result<()> {
    match frame::pop(frame) {
        Err(EFAULT) => crash(frame, SIGSEGV, None),
        result => result,
    }
}
