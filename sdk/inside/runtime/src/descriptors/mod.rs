//! File descriptors. The numbers are Linux's own, so each file that the runtime serves has a
//! descriptor in Linux too, which never gets its data.

pub mod file;
pub mod forward;
pub mod handle;
pub mod report;
pub mod table;
