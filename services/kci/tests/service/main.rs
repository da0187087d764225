//! The service as Linux and the owner see it.

mod linux;
mod lock;
mod memory;
mod modules;
mod patching;
#[path = "../../module/tests/support/mod.rs"]
mod support;
