//! What a volume needs of the world.

use core::fmt;

use crate::{NodeId, StateBytes};

/// A positive `errno`.
pub type Errno = u32;

/// A file in the folder that Linux sees. It displays as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Index,
    NewIndex,
    Journal,
    Data(NodeId),
    /// Always empty. Whoever has a file open holds this open in its place, and takes locks on it.
    Handle(NodeId),
}

impl Part {
    /// Whether a folder has a file of this name only once it has had an index.
    pub fn is_lasting(name: &[u8]) -> bool {
        let node = name.strip_suffix(b".data").unwrap_or_default();
        matches!(name, b"veil.index" | b"veil.journal")
            || !node.is_empty() && node.iter().all(u8::is_ascii_digit)
    }
}

impl fmt::Display for Part {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Index => out.write_str("veil.index"),
            Self::NewIndex => out.write_str("veil.index.new"),
            Self::Journal => out.write_str("veil.journal"),
            Self::Data(node) => write!(out, "{node}.data"),
            Self::Handle(node) => write!(out, "{node}.handle"),
        }
    }
}

/// The most bytes that one call to the storage reads or writes.
pub const MAX_TRANSFER: usize = 1 << 20;

/// The last four methods are trusted. If the others lie, the result is an error, never wrong data.
pub trait Storage {
    /// Gives fewer bytes only at the end. A missing part is empty.
    fn read(&mut self, part: Part, offset: u64, into: &mut [u8]) -> Result<usize, Errno>;
    /// Creates the part if need be, as does `resize`.
    fn write(&mut self, part: Part, offset: u64, from: &[u8]) -> Result<(), Errno>;
    fn resize(&mut self, part: Part, size: u64) -> Result<(), Errno>;
    /// Succeeds for a missing part.
    fn remove(&mut self, part: Part) -> Result<(), Errno>;
    /// Whether the folder has a [lasting](Part::is_lasting) part, even an empty one.
    fn has_parts(&mut self) -> Result<bool, Errno>;
    /// Renames [`Part::NewIndex`] to [`Part::Index`].
    fn replace_index(&mut self) -> Result<(), Errno>;
    /// Makes a part's contents durable. A read-only disk may fail with `EROFS`, here and below.
    fn sync(&mut self, part: Part) -> Result<(), Errno>;
    /// Makes the parts' names durable.
    fn sync_folder(&mut self) -> Result<(), Errno>;
    /// Waits until no other process has the lock.
    fn lock(&mut self) -> Result<(), Errno>;
    fn unlock(&mut self);
    /// Whether any process holds the node's [`Part::Handle`].
    fn is_open(&mut self, node: NodeId) -> bool;

    fn state(&mut self) -> Result<StateBytes, Errno>;
    /// Fails unless the state is `old`.
    fn swap_state(&mut self, old: &StateBytes, new: &StateBytes) -> Result<(), Errno>;
    /// Notes that the state, which is `state`, would outlast a loss of power.
    fn settle_state(&mut self, state: &StateBytes) -> Result<(), Errno>;
    fn random(&mut self, into: &mut [u8]);
}

/// As [`Storage::read`], for any number of bytes.
pub fn read_all(
    storage: &mut dyn Storage,
    part: Part,
    offset: u64,
    into: &mut [u8],
) -> Result<usize, Errno> {
    let mut done = 0;
    for piece in into.chunks_mut(MAX_TRANSFER) {
        let count = storage.read(part, offset + done as u64, piece)?;
        done += count.min(piece.len());
        if count < piece.len() {
            break;
        }
    }
    Ok(done)
}

/// As [`Storage::write`], for any number of bytes.
pub fn write_all(
    storage: &mut dyn Storage,
    part: Part,
    offset: u64,
    from: &[u8],
) -> Result<(), Errno> {
    let mut pieces = (offset..)
        .step_by(MAX_TRANSFER)
        .zip(from.chunks(MAX_TRANSFER));
    pieces.try_for_each(|(offset, piece)| storage.write(part, offset, piece))
}
