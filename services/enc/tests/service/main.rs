//! The service and the gate's decisions together, over frames on the heap.

mod client;
mod family;
mod forks;
mod isolation;
mod machine;
mod memory;
mod moves;
mod pools;
mod requests;
mod secrets;
mod states;
mod traps;
mod updates;
mod vault;
