//! Programs that the runtime loads itself, as a manifest describes them.

use ::veil_calls::Call;

use crate::end;
use crate::entry::Frame;
use crate::errno::Result;
use crate::program::Inputs;

pub fn start(_frame: &mut Frame, _inputs: Inputs) {
    end::refuse(126, format_args!("veil: this runtime cannot load programs"))
}

pub fn intercept(_call: &Call, _frame: &mut Frame) -> Option<Result> {
    None
}

pub fn exiting() {}

pub fn copied(_from: u32, _to: u32) {}

pub fn closed(_first: u32, _last: u32) {}
