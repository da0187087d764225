//! What the runtime stands on: the processor, the gate, the way to Linux, and the family's state.

pub mod area;
pub mod boot;
pub mod clock;
pub mod cpu;
pub mod end;
pub mod errno;
pub mod family;
pub mod frame;
pub mod gate;
pub mod heap;
pub mod layout;
#[cfg_attr(test, path = "../tests/machine.rs")]
pub mod machine;
pub mod outside;
pub mod sleep;
pub mod slot;
pub mod sync;
pub mod waiting;
pub mod window;
pub mod word;
