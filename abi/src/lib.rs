//! The layouts by which Linux, enclaves, the image builder and the owner talk to the firmware.
//! Every field is little-endian.

#![no_std]
#![forbid(unsafe_code)]

pub mod call;
pub mod channel;
pub mod config;
pub mod device;
pub mod enc;
pub mod facts;
pub mod handover;
pub mod kci;
pub mod layout;
pub mod log;
pub mod stop;
pub mod tcb;

/// A virtual machine privilege level. Lower numbers are more privileged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Level {
    Monitor = 0,
    Services = 1,
    Enclaves = 2,
    Linux = 3,
}
