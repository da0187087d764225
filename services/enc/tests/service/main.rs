//! The service and the gate's decisions together, over frames on the heap.

mod isolation;
mod machine;
mod memory;
mod secrets;
mod vault;
