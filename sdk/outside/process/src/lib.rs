//! The Linux process around an enclave. It creates the enclave, runs each of its threads on a
//! thread of its own, and carries out their requests.
//!
//! It uses no libc, allocator or thread-local storage, so any program can link it. It takes over the
//! whole process. It trusts the enclave no more than the enclave trusts it: requests name memory
//! only by offsets in the arena, and the rest is for a [`Filter`] to judge.

#![no_std]

mod arena;
mod calls;
mod client;
mod credentials;
mod ending;
mod filter;
mod first_stack;
mod fork;
mod hidden;
mod launch;
mod serve;
mod signals;
mod symbols;
pub mod sys;
mod threads;
mod views;
mod worker;

pub use filter::Filter;
pub use first_stack::FirstStack;
pub use launch::{Error, Launch, is_open, run};
