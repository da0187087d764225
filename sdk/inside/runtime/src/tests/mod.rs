//! Unit tests. The runtime runs in a plain process, on stand-ins for the gate and for Linux.

mod channels;
mod files;
mod layers;
pub mod linux;
mod memory;
mod pinned;
mod rig;
