//! What the launcher and the guest's agent say to each other over one virtio-serial port.
//!
//! The host sends [`Control::Start`] and the agent [`Control::Hello`], neither waiting for the
//! other. The command's three streams then flow, and the agent ends with [`Control::Exit`].

#![forbid(unsafe_code)]

mod link;
mod message;

pub use link::Link;
pub use message::{Control, Request, Stream, Terminal, WindowSize};

pub const VERSION: u8 = 1;

/// The name of the virtio-serial port.
pub const PORT_NAME: &str = "veil.agent";
/// The 9p tags of `--share` and `--host-root`.
pub const SHARE_TAG: &str = "share";
pub const HOST_ROOT_TAG: &str = "host";

/// Starts the console's line with the cause, when a guest gives up its boot and powers off. A guest
/// with no agent has no other way to tell the host.
pub const BOOT_FAILED: &str = "veil: the boot has failed: ";
