//! Both ends of the owner's attested channel, with no input or output of their own.
//!
//! The VM's end is a [`Server`]. The owner's end goes from [`Greeting`] through [`Offered`] and
//! [`Proving`] to [`Client`], one frame at a time. Whatever carries the frames is hostile.

#![no_std]
#![forbid(unsafe_code)]

mod client;
mod frame;
mod identity;
mod keys;
mod refusal;
mod server;
mod sessions;

pub use client::{Client, Failure, Greeting, Offered, Proving};
pub use hpke::rand_core;
pub use identity::{Identity, epoch, report_data, verify};
pub use keys::PeerKey;
pub use refusal::Refusal;
pub use server::Server;
pub use sessions::{OWNER_SESSIONS, PENDING_HANDSHAKES, SESSIONS_PER_READER};
pub use veil_abi::channel::{MAX_FRAME, REPORT_SIZE};
