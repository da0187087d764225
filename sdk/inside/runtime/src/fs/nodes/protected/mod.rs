//! The protected directories that the manifest names.

pub mod directory;
mod locks;
pub mod mirror;
pub mod node;
mod owner;
mod refusal;
mod storage;
