//! The nested page table, which the hypervisor writes as it likes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::BackingPage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NestedEntry {
    /// Where the frame's private contents are, or would be.
    pub page: BackingPage,
    pub private: bool,
}

pub struct NestedTable(Vec<AtomicU64>);

const PRESENT: u64 = 1;
const PRIVATE: u64 = 2;

impl NestedTable {
    pub(super) fn new(frames: u64) -> Self {
        Self((0..frames).map(|_| AtomicU64::new(0)).collect())
    }

    /// `None` for a guest frame that is not memory.
    #[inline]
    pub fn get(&self, frame: u64) -> Option<NestedEntry> {
        let bits = self.0.get(frame as usize)?.load(Acquire);
        (bits & PRESENT != 0).then_some(NestedEntry {
            page: BackingPage(bits >> 2),
            private: bits & PRIVATE != 0,
        })
    }

    pub fn set(&self, frame: u64, entry: NestedEntry) {
        let private = if entry.private { PRIVATE } else { 0 };
        self.0[frame as usize].store(entry.page.0 << 2 | private | PRESENT, Release);
    }
}
