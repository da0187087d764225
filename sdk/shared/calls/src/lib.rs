//! The system calls that an enclave forwards to Linux.
//!
//! One [`table`] describes each call. From it, [`forward`] copies the arguments to the window and
//! checks what a kernel that may lie sends back, and [`Trace`] shows the call.

#![no_std]
#![forbid(unsafe_code)]

mod address;
mod audit;
mod bytes;
mod engine;
mod interface;
mod names;
mod properties;
pub mod table;
mod trace;

pub use address::SocketAddress;
pub use audit::AuditValue;
pub use engine::forward;
pub use interface::*;
pub use names::{ABSENT, INSIDE, name_of};
pub use properties::{closes_on_exec, error_if_absent, escapes_manifest, is_optional, restarts};
pub use trace::Trace;
