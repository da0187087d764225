//! Paths, mounts, and the files whose data stays inside.

pub mod action;
pub mod calls;
pub mod channel;
pub mod copy;
pub mod handout;
pub mod linux;
pub mod locks;
pub mod mounts;
pub mod node;
pub mod nodes;
pub mod opened;
pub mod paths;
pub mod relay;
pub mod status;
pub mod system_v;
pub mod transfer;
pub mod walk;
