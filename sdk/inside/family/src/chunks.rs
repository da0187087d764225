//! Hands out the family's pages.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::Range;

use crate::errno::{ENOMEM, Result, require};

pub const PAGE: u64 = 4096;
/// The unit in which addresses are handed out. Only the pages that are touched take memory.
pub const CHUNK: u64 = 16 * PAGE;

/// The memory that all members see at the same addresses.
pub trait Area: Sync {
    fn write(&self, address: u64, from: &[u8]);
    fn zero(&self, bytes: Range<u64>);
    /// Zeroes whole pages, and frees them. A member that has one mapped keeps the old page.
    fn discard(&self, pages: Range<u64>);
    /// Whether any living process has this page mapped.
    fn is_mapped(&self, page: u64) -> bool;
}

pub struct Chunks {
    pub area: &'static dyn Area,
    unused: Range<u64>,
    free: Vec<u64>,
    /// The pages that have been members' tokens. Those who have left may still have theirs mapped.
    tokens: VecDeque<u64>,
}

impl Chunks {
    pub fn new(area: &'static dyn Area, unused: Range<u64>) -> Self {
        Self {
            area,
            unused,
            free: Vec::new(),
            tokens: VecDeque::new(),
        }
    }

    /// Returns a page that no process has mapped.
    pub fn take_token(&mut self) -> Result {
        let unused = self.tokens.iter().position(|it| !self.area.is_mapped(*it));
        let unused = unused.and_then(|it| self.tokens.remove(it));
        unused.map_or_else(|| self.take(), Ok)
    }

    pub fn give_back_token(&mut self, token: u64) {
        self.tokens.push_back(token);
    }

    /// Returns the address of a chunk of zeros.
    pub fn take(&mut self) -> Result {
        if let Some(chunk) = self.free.pop() {
            return Ok(chunk);
        }
        require(self.unused.end - self.unused.start >= CHUNK, ENOMEM)?;
        self.unused.start += CHUNK;
        Ok(self.unused.start - CHUNK)
    }

    pub fn give_back(&mut self, chunks: impl IntoIterator<Item = u64>) {
        let first = self.free.len();
        self.free.extend(chunks);
        let given = &mut self.free[first..];
        // A discard must reach every processor, so neighbours go together. The lowest is taken next.
        given.sort_unstable_by(|a, b| b.cmp(a));
        for run in given.chunk_by(|higher, lower| *higher == lower + CHUNK) {
            self.area.discard(run[run.len() - 1]..run[0] + CHUNK);
        }
    }
}
