//! A protected directory: a tree of files that Linux stores, and can neither read nor change.
//!
//! Each change is first a record in a hash-chained *journal*. The head of that chain is the
//! directory's [`State`], which a trusted party keeps, so all processes see one history and none
//! sees it go back. The record of a large write has only the tags of its blocks, which go straight to
//! the file's data file.
//!
//! A *checkpoint* moves the journal's contents into one data file for each file,
//! and an *index* of all names and of the tags that authenticate those files. It overwrites nothing
//! that the previous index needs, so after any crash the directory is as it was after some change,
//! and no earlier one than the last [`Volume::sync`]. The trusted party is told which states are
//! *settled*, that is, durable.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod blocks;
mod change;
mod cipher;
mod content;
mod disk;
mod history;
mod index;
mod keys;
pub mod sealed;
mod state;
mod storage;
mod tree;
mod volume;

use core::fmt;

pub use change::Change;
pub use cipher::key_request;
pub use keys::{Keys, at_tcb};
pub use state::{State, StateBytes};
pub use storage::{Errno, MAX_TRANSFER, Part, Storage};
pub use tree::{Entry, MAX_FILE_SIZE, NodeId, ROOT, Status};
pub use volume::{MAX_WRITE, Volume};

pub type Key = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// As any file system would give, or as the storage gave.
    Errno(Errno),
    /// This part is not what was written.
    Damaged(Part),
    /// What is stored does not descend from the trusted state.
    RolledBack,
    /// There is no trusted state, and the directory must have one.
    NeedsState,
    /// It is under another key. An index of the first format cannot show that, and looks damaged.
    OtherKey,
    /// This security version wrote it, and the keys are of a lower one.
    HigherVersion(u32),
    /// It was written under newer firmware than the keys are of.
    NewerTcb,
    UnknownFormat(u32),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Errno(errno) => write!(out, "error {errno}"),
            Self::Damaged(Part::Index) => {
                out.write_str("the stored index was changed or removed, or the key is another")
            }
            Self::Damaged(part) => write!(out, "its stored form, {part}, was changed or cut"),
            Self::RolledBack => out.write_str(
                "the directory was rolled back, emptied or replaced, or its journal was changed or cut",
            ),
            Self::NeedsState => out.write_str("the owner has not restored the directory's state"),
            Self::OtherKey => out.write_str("the directory is under another key"),
            Self::HigherVersion(version) => {
                write!(out, "a higher security version, {version}, wrote the directory")
            }
            Self::NewerTcb => out.write_str("the directory was written under newer firmware"),
            Self::UnknownFormat(format) => {
                write!(out, "it is stored in format {format}, by another release")
            }
        }
    }
}

impl core::error::Error for Error {}
