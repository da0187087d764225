//! Hash trees, with which one block of a pinned file is checked without reading the others.
//!
//! The lowest level has the SHA-256 of each block. Each level above has that of each [`GROUP`] of
//! hashes below it, up to the root. The manifest holds the root and the file's size, which fixes the
//! tree's shape, so no hash can pass for one of another level. The other levels lie, lowest first, in
//! a file beside the manifest that nobody need trust.

use alloc::vec;
use alloc::vec::Vec;

use sha2::{Digest, Sha256};

use crate::Hash;

/// The bytes under one leaf. A file's last block may be shorter, and is not padded.
pub const BLOCK: usize = 64 << 10;
/// The hashes under one hash of the next level.
pub const GROUP: usize = 128;
/// How the file of trees begins.
pub const MAGIC: &[u8] = b"VEILTRE1";
/// No file's size, and no tree's position, is above it.
pub const MAX_SIZE: u64 = 1 << 60;

const HASH_SIZE: u64 = size_of::<Hash>() as u64;

pub fn leaf(bytes: &[u8]) -> Hash {
    Sha256::digest(bytes).into()
}

fn above(group: &[Hash]) -> Hash {
    leaf(group.as_flattened())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tree {
    /// Of the pinned file, in bytes.
    pub size: u64,
    pub root: Hash,
    /// Where its levels begin in the file of trees.
    pub position: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error<E> {
    Read(E),
    /// The file of trees is not the one that was written with the manifest.
    Changed,
}

impl Tree {
    /// Appends to `trees` the tree of a file that has `size` bytes and these `leaves`.
    pub fn build(size: u64, leaves: &[Hash], trees: &mut Vec<u8>) -> Self {
        assert!(size > 0 && leaves.len() as u64 == size.div_ceil(BLOCK as u64));
        let (position, mut level) = (trees.len() as u64, leaves.to_vec());
        loop {
            trees.extend(level.as_flattened());
            level = level.chunks(GROUP).map(above).collect();
            if let [root] = level[..] {
                return Self {
                    size,
                    root,
                    position,
                };
            }
        }
    }

    /// The leaves of the blocks from `group * GROUP` on, checked against the root: [`GROUP`] of them,
    /// or as many as the file has left. `read` fills a buffer from a position in the file of trees.
    /// It is called once for each level, which makes twice for a file of 1 GiB.
    pub fn leaves<E>(
        &self,
        group: u64,
        mut read: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
    ) -> Result<Vec<Hash>, Error<E>> {
        const WIDTH: u64 = GROUP as u64;
        let (mut start, mut count) = (self.position, self.size.div_ceil(BLOCK as u64));
        if group >= count.div_ceil(WIDTH) {
            return Ok(Vec::new());
        }
        let mut read_group = |start: u64, count: u64, group: u64| {
            let mut hashes = vec![Hash::default(); (count - group * WIDTH).min(WIDTH) as usize];
            let position = start + group * WIDTH * HASH_SIZE;
            read(position, hashes.as_flattened_mut()).map_err(Error::Read)?;
            Ok(hashes)
        };
        let leaves = read_group(start, count, group)?;
        let (mut hash, mut index) = (above(&leaves), group);
        while count > WIDTH {
            (start, count) = (start + count * HASH_SIZE, count.div_ceil(WIDTH));
            let hashes = read_group(start, count, index / WIDTH)?;
            if hashes[(index % WIDTH) as usize] != hash {
                return Err(Error::Changed);
            }
            (hash, index) = (above(&hashes), index / WIDTH);
        }
        (hash == self.root).then_some(leaves).ok_or(Error::Changed)
    }
}
