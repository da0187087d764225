//! The runtime shares ring 3 with an enclave's program, and answers its system calls.
//!
//! It protects the program from Linux, and enforces nothing against the program. Whatever comes from
//! Linux is copied once and then checked. Each layer uses only those above it in this list:
//!
//! | Layer | Has |
//! |---|---|
//! | [`sys`] | The gate, the way to Linux, locks, and the state that forks share. |
//! | [`memory`] | The program's address space, and copies to and from it. |
//! | [`descriptors`] | The table of descriptors, the interface of files, and forwarded calls. |
//! | [`process`] | Threads, signals, futexes, time, forks and the end. |
//! | [`fs`] | Paths, mounts, and each kind of file that stays inside. |
//! | [`profiles`] | Loading programs, and what a manifest or a vault adds. |
//! | [`dispatch`], [`entry`] | The ways in. |

#![cfg_attr(not(test), no_std)]
#![allow(non_upper_case_globals, reason = "matches on Linux's names of calls")]

extern crate alloc;

mod descriptors;
mod dispatch;
mod entry;
mod fs;
mod memory;
mod process;
mod profiles;
mod sys;
#[cfg(test)]
mod tests;

pub use process::debug::panicked;
pub use sys::heap::Heap;
