//! What the table says of a call, besides how to forward it.

use linux_raw_sys::errno::ENOSYS;

use crate::table::{CloseOnExec, Forms, form_of, lookup};
use crate::{Call, Memory};

/// Whether a handler with `SA_RESTART` has `call` made again after `EINTR`.
pub fn restarts(call: &Call) -> bool {
    form_of(call).is_some_and(|form| form.restarts)
}

/// Whether the file descriptors that `call` makes are close-on-exec.
pub fn closes_on_exec(call: &Call, memory: &dyn Memory) -> bool {
    match form_of(call).map_or(CloseOnExec::Off, |form| form.close_on_exec) {
        CloseOnExec::Off => false,
        CloseOnExec::On => true,
        CloseOnExec::IfFlag(at, bits) => call.args[usize::from(at)] as u32 & bits != 0,
        CloseOnExec::IfFlagAt(at, bits) => {
            let mut flags = [0; 4];
            memory.read(call.args[usize::from(at)], &mut flags);
            u32::from_le_bytes(flags) & bits != 0
        }
    }
}

/// Whether `call` could get around a manifest: it changes what paths mean, or reaches a file in a
/// way that no rule on paths governs. A pinned program or a vault must not make it.
pub fn escapes_manifest(call: &Call) -> bool {
    form_of(call).is_some_and(|form| form.escapes)
}

/// Whether `call` is one that programs can do without, and that a confined one may make only if
/// its policy names it. A vault answers it with [`error_if_absent`].
pub fn is_optional(call: &Call) -> bool {
    form_of(call).is_some_and(|form| form.optional)
}

/// The `errno` of a Linux that lacks this call or command, after which programs try another way.
pub fn error_if_absent(call: &Call) -> u32 {
    match lookup(call.number).filter(|row| !row.is_optional()) {
        Some(row) if let Forms::ByCommand { refusal, .. } = row.forms => refusal,
        _ => ENOSYS,
    }
}
