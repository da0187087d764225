//! Pipes and socket pairs whose data stays in the family. `veil_family`'s `channel` explains how.

pub mod end;
pub mod message;
pub mod stream;
