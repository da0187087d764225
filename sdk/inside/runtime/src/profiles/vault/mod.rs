//! The `vault` profile. A template loads the program and the pinned files once, and forks a sandbox
//! for each client. The program's first instruction runs only there, after the input has come.
//!
//! None of this binds the program: the gate and the service do. It only lets an ordinary program
//! work without Linux, with the client's input as its standard input.

mod clocks;
mod descriptors;
mod readiness;
mod stand_in;
mod streams;
pub mod template;
mod window;
