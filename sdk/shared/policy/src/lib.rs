//! What a confined program may ask of Linux: the `[confine]` section of a manifest, and what it
//! decides. `veil-confine` enforces it.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod calls;
mod compiled;
mod endpoint;
mod grants;

use alloc::vec::Vec;

pub use calls::{CallRule, Test, is_always_denied, permits_control_message, permits_open};
pub use endpoint::Endpoint;
pub use grants::check_grant;

pub const DEFAULT_PROCESSES: u16 = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy<'a> {
    /// Whether the system's programs and libraries can be read. If unset, they can unless the
    /// manifest pins its own.
    pub system: Option<bool>,
    /// Absolute paths of files and whole directories.
    pub readable: Vec<&'a str>,
    pub writable: Vec<&'a str>,
    /// Unix sockets that it may reach, besides those that it could have made.
    pub sockets: Vec<&'a str>,
    pub connect: Vec<Endpoint>,
    pub bind: Vec<Endpoint>,
    /// Unless this is empty, a call must match one of these.
    pub allowed: Vec<CallRule>,
    pub denied: Vec<CallRule>,
    /// Optional calls, such as `capget`, and commands, such as `ioctl[BLKGETSIZE64]`.
    pub granted: Vec<&'a str>,
    /// System V objects and message queues, whose names all of Linux shares.
    pub ipc: bool,
    pub processes: Option<u16>,
    pub trace: bool,
    pub execute_only: bool,
    /// Addresses as in the program's file.
    pub breakpoints: Vec<u64>,
}
