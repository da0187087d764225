//! The program's address space. The gate changes it with no switch. Linux sees only the shared
//! mappings of its own files, and which blocks of a file are first touched.

pub mod advice;
pub mod arena;
mod gaps;
pub mod mapping;
pub mod paging;
pub mod regions;
pub mod resize;
pub mod source;
pub mod space;
pub mod spans;
pub mod user;
