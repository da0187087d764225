//! Modules that the kernel's build made, and signatures by `sign-file`, are in tests/tests/modules.

mod linking;
mod properties;
mod refusals;
mod signatures;
#[path = "../support/mod.rs"]
mod support;
