//! The free parts of a range of addresses.

use alloc::collections::{BTreeMap, BTreeSet};
use core::ops::Range;

pub struct Gaps {
    /// Their ends, by their starts. Neighbours are joined.
    by_start: BTreeMap<u64, u64>,
    /// Their sizes and inverted starts, so that the highest of one size comes first.
    by_size: BTreeSet<(u64, u64)>,
}

impl Gaps {
    pub const fn new() -> Self {
        Self {
            by_start: BTreeMap::new(),
            by_size: BTreeSet::new(),
        }
    }

    /// Returns the highest place in the smallest gap that has room.
    pub fn find(&self, size: u64) -> Option<u64> {
        let (room, start) = self.by_size.range((size, 0)..).next()?;
        Some(!start + room - size)
    }

    fn add(&mut self, gap: Range<u64>) {
        if !gap.is_empty() {
            self.by_start.insert(gap.start, gap.end);
            self.by_size.insert((gap.end - gap.start, !gap.start));
        }
    }

    /// Removes the gaps that overlap or touch `range`, and returns what they and it span.
    fn remove_around(&mut self, range: Range<u64>) -> Range<u64> {
        let mut span = range.clone();
        while let Some((&start, &end)) = self.by_start.range(..=range.end).next_back()
            && end >= range.start
        {
            self.by_start.remove(&start);
            self.by_size.remove(&(end - start, !start));
            span = span.start.min(start)..span.end.max(end);
        }
        span
    }

    pub fn occupy(&mut self, range: Range<u64>) {
        let span = self.remove_around(range.clone());
        self.add(span.start..range.start);
        self.add(range.end..span.end);
    }

    pub fn free(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            let span = self.remove_around(range);
            self.add(span);
        }
    }
}
