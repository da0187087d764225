//! Blocks of files that have been read and checked, so that all members map the same pages.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::ops::Range;

use crate::chunks::{CHUNK, PAGE};
use crate::errno::Result;
use crate::{Family, Id};

/// The oldest blocks go beyond this. A process that has one mapped keeps its pages.
const MAX_BLOCKS: usize = 256;
/// They go in batches, since each discard reaches every processor.
const BATCH: usize = 32;

/// Beyond this many messages, the record of them starts afresh.
const MAX_TOLD: usize = 4096;

pub type Hash = [u8; 32];

/// What is known of a pinned file that has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checked {
    /// The name of its blocks and their hashes here.
    pub id: Id,
    pub size: u64,
    /// These two are Linux's word.
    pub permissions: u32,
    pub times: [[i64; 2]; 3],
}

#[derive(Default)]
pub struct Cache {
    files: BTreeMap<Hash, Checked>,
    /// By the number of the first block.
    leaves: BTreeMap<(Id, u64), Vec<Hash>>,
    /// With their addresses and sizes.
    blocks: BTreeMap<(Id, u64), (u64, u64)>,
    ages: VecDeque<(Id, u64)>,
    /// The hashes of the messages that the user has had.
    told: BTreeSet<Hash>,
}

impl Family {
    /// Returns true the first time that it is given a message's hash.
    pub fn is_news(&mut self, message: &Hash) -> bool {
        if self.cache.told.len() > MAX_TOLD {
            self.cache.told.clear();
        }
        self.cache.told.insert(*message)
    }

    pub fn checked(&self, hash: &Hash) -> Option<Checked> {
        self.cache.files.get(hash).copied()
    }

    /// Returns the record that stands, which is another's if that came first.
    pub fn note_checked(&mut self, hash: &Hash, file: Checked) -> Checked {
        *self.cache.files.entry(*hash).or_insert(file)
    }

    pub fn leaf(&self, file: Id, block: u64) -> Option<Hash> {
        let mut earlier = self.cache.leaves.range((file, 0)..=(file, block));
        let ((_, first), leaves) = earlier.next_back()?;
        leaves.get((block - first) as usize).copied()
    }

    pub fn note_leaves(&mut self, file: Id, first: u64, leaves: &[Hash]) {
        self.cache.leaves.insert((file, first), leaves.into());
    }

    /// A mirror has a hash for each page as it is stored. These pages' hashes no longer say that.
    pub(crate) fn spoil_leaves(&mut self, file: Id, bytes: &Range<u64>) {
        let pages = bytes.start / PAGE..bytes.end.div_ceil(PAGE);
        let firsts =
            (file, bytes.start / CHUNK * (CHUNK / PAGE))..(file, pages.end.max(pages.start));
        for ((_, first), leaves) in self.cache.leaves.range_mut(firsts) {
            let spoilt = (*first..)
                .zip(leaves)
                .filter(|(page, _)| pages.contains(page));
            spoilt.for_each(|(_, leaf)| *leaf = Hash::default());
        }
    }

    pub(crate) fn forget_leaves(&mut self, file: Id) {
        let leaves = self
            .cache
            .leaves
            .extract_if((file, 0)..=(file, u64::MAX), |_, _| true);
        leaves.for_each(drop);
    }

    /// Returns the address and the size of a block. Zeros follow it in its chunk.
    pub fn block(&self, file: Id, block: u64) -> Option<(u64, u64)> {
        self.cache.blocks.get(&(file, block)).copied()
    }

    /// Keeps a block of at most a chunk, and returns it as [`Family::block`] does.
    pub fn keep_block(&mut self, file: Id, block: u64, bytes: &[u8]) -> Result<(u64, u64)> {
        if let Some((address, size)) = self.cache.blocks.get_mut(&(file, block)) {
            // The file may have grown.
            let added = bytes.get(*size as usize..).unwrap_or_default();
            self.chunks.area.write(*address + *size, added);
            *size += added.len() as u64;
            return Ok((*address, *size));
        }
        let Cache { blocks, ages, .. } = &mut self.cache;
        if ages.len() >= MAX_BLOCKS {
            let oldest = ages.drain(..BATCH).filter_map(|it| blocks.remove(&it));
            self.chunks.give_back(oldest.map(|(address, _)| address));
        }
        let kept = (self.chunks.take()?, bytes.len() as u64);
        self.chunks.area.write(kept.0, bytes);
        blocks.insert((file, block), kept);
        ages.push_back((file, block));
        Ok(kept)
    }
}
