//! The firmware's own code for changing a frame's owner, compiled against a machine whose every
//! step is scheduled by loom.
//!
//! The four files are included as they are. This crate takes the names of `core`, `spin` and
//! `veil_platform`, and so supplies their atomics, their lock and their RMP instructions.

#![cfg(not(test))]
#![allow(dead_code, reason = "the firmware's files have more than is explored")]

extern crate self as core;
extern crate self as spin;
extern crate self as veil_platform;

#[path = "../../../platform/src/frames.rs"]
pub mod frames;
#[path = "../../../services/host/src/gate.rs"]
mod gate;
#[path = "../../../services/host/src/keeper.rs"]
mod keeper;
#[path = "../../../monitor/src/memory.rs"]
mod memory;

mod actions;
mod machine;
mod stand_ins;

pub use actions::{Action, explore};
pub use stand_ins::*;
