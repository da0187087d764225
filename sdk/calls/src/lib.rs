//! The system calls that an enclave forwards to Linux.

#![no_std]
#![forbid(unsafe_code)]

mod interface;

pub use interface::*;

/// Makes `call` through the window, and gives the program's result: a value, or a negated `errno`.
/// A call that the table lacks gives `ENOSYS`.
pub fn forward(
    _call: &Call,
    _memory: &dyn Memory,
    _window: &mut dyn Window,
    _descriptors: &dyn Descriptors,
) -> Result<i64, Lie> {
    Ok(-i64::from(linux_raw_sys::errno::ENOSYS))
}

/// Whether a handler with `SA_RESTART` has `call` made again after `EINTR`.
pub fn restarts(_call: &Call) -> bool {
    false
}

/// Shows a call as `openat(-100, "/etc/passwd", 0x0, 0x0) = 3`, with no newline.
pub struct Trace<'a> {
    pub call: &'a Call,
    pub result: Option<i64>,
    pub memory: &'a dyn Memory,
}

impl core::fmt::Display for Trace<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "{:x?} = {:?}", self.call, self.result)
    }
}
