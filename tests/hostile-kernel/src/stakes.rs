//! The frames that the vCPUs fight over.
//!
//! Linux may lawfully destroy itself, so no call names a frame that it needs. And a frame is touched
//! only while no call names it, and the monitor says that it is plainly Linux's: if that stops the
//! VM, the frame table and the RMP disagree.

use std::ops::Range;
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use veil_abi::layout::{C_BIT, LARGE_PAGE_SIZE, PAGE_SIZE};

use crate::conduit::RAM_SIZE;

/// The RAM starts with this many frames for each vCPU's messages, which are never at stake.
pub const OWN_FRAMES: u64 = 8;
pub const MAX_CPUS: u64 = 8;
const SMALL_FRAMES: u64 = 384;

pub struct Stakes {
    pub small: Range<u64>,
    /// One large page. It changes as a whole and in parts, so it is touched only at the end.
    pub large: Range<u64>,
    /// Addresses that no call may accept as a frame.
    pub forbidden: Vec<u64>,
    locks: Vec<RwLock<()>>,
}

impl Stakes {
    pub fn new(base: u64, mut forbidden: Vec<u64>) -> Self {
        let start = base + MAX_CPUS * OWN_FRAMES * PAGE_SIZE;
        let beyond = [1 << 39, 1 << 41, 1 << 63, PAGE_SIZE.wrapping_neg()];
        forbidden.extend(
            beyond
                .into_iter()
                .chain([start | 1 << C_BIT, start | 1 << 52]),
        );
        Self {
            small: start..start + SMALL_FRAMES * PAGE_SIZE,
            large: base + LARGE_PAGE_SIZE..base + RAM_SIZE,
            forbidden,
            locks: (0..SMALL_FRAMES).map(|_| RwLock::new(())).collect(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = u64> + use<> {
        let frames = |range: &Range<u64>| range.clone().step_by(PAGE_SIZE as usize);
        frames(&self.small).chain(frames(&self.large))
    }

    pub fn are_allowed(&self, frames: &[u64]) -> bool {
        let is_allowed =
            |frame: &u64| frame.is_multiple_of(PAGE_SIZE) && !self.forbidden.contains(frame);
        frames.iter().all(is_allowed)
    }

    fn lock(&self, address: u64) -> Option<&RwLock<()>> {
        let index = address.checked_sub(self.small.start)? / PAGE_SIZE;
        self.locks.get(index as usize)
    }

    /// To be held during a call, for every word of it that may be an address.
    pub fn name(&self, words: &[u64]) -> Vec<RwLockReadGuard<'_, ()>> {
        let locks = words.iter().filter_map(|&word| self.lock(word));
        locks.map(|lock| lock.read().unwrap()).collect()
    }

    pub fn exclude_calls(&self, frame: u64) -> Option<RwLockWriteGuard<'_, ()>> {
        self.lock(frame)?.try_write().ok()
    }
}
