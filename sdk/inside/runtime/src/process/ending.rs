//! What a process does before it ends.

use core::fmt;

use veil_window::Ending;

use crate::descriptors::report;
use crate::memory::advice;
use crate::process::futex::robust;
use crate::process::vfork;
use crate::sys::{end, family};

pub fn exit(status: u8) -> ! {
    vfork::share_stack_with_parent();
    finish(Ending::Exited(status))
}

/// The process dies by `signal`.
pub fn kill(signal: u32) -> ! {
    finish(Ending::Killed(signal as u8))
}

fn finish(ending: Ending) -> ! {
    robust::release_all();
    advice::store_all();
    family::leave();
    end::end(ending)
}

/// Prints a line on standard error, and exits.
pub fn refuse(status: u8, why: fmt::Arguments) -> ! {
    report::print(format_args!("veil: {why}\n"));
    end::end(Ending::Exited(status))
}
