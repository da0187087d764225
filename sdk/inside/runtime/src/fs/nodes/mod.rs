//! Each kind of file that has a path and stays inside.

pub mod device;
pub mod generated;
pub mod memory;
pub mod passage;
pub mod pinned;
pub mod protected;
