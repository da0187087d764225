//! Loading programs, and what a manifest or a vault adds to any enclave.
//!
//! All of it protects the program from Linux. None of it binds a program that attacks its runtime.

pub mod elf;
pub mod exec;
pub mod first;
pub mod inputs;
pub mod vault;
pub mod watch;
