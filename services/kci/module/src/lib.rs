//! Verifies and links modules for Linux 6.12 on x86-64, for the kci service and for `veilctl`.
//!
//! A file passes three stages: [`Verifier`] checks its signature, [`Module`] checks and lays out
//! what was signed, and [`Linker`] writes its text. None of them borrows the file, so a service can
//! keep them between calls. Pass the same bytes each time.
//!
//! No input causes a panic. The heap holds the keys, four bytes for each section, and for a moment
//! the numbers of one RSA verification.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod items;
mod kernel;
mod layout;
mod link;
mod module;
mod object;
mod patch;
mod refusal;
mod relocate;
pub mod signature;
mod tables;
pub mod trust;
mod verify;

pub use items::{Counts, Item};
pub use kernel::{Format, Kernel};
pub use layout::{Part, Placement};
pub use link::{Linker, Surroundings, Text};
pub use module::Module;
pub use refusal::{Cause, Refusal};
pub use trust::{Fingerprint, ModuleHash, Trust};
pub use verify::{Approval, Checked, Verifier};

/// The most bytes in a module's file, uncompressed, and in each of its parts in memory.
pub const MAX_FILE_SIZE: usize = veil_abi::kci::KCI_MAX_FILE_SIZE as usize;
pub const MAX_SECTIONS: usize = 4096;

const PAGE_SIZE: usize = 0x1000;
