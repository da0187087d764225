//! The list of the program's mappings. It only keeps the books.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use crate::memory::gaps::Gaps;
use crate::memory::source::Source;

pub const NOT_FORKED: u8 = 1 << 0;
pub const WIPED_BY_FORK: u8 = 1 << 1;
pub const LOCKED: u8 = 1 << 2;
pub const SEALED: u8 = 1 << 3;
pub const STACK: u8 = 1 << 4;

#[derive(Clone, PartialEq)]
pub enum Backing {
    Zeros,
    /// Private memory that was filled once, from something that is no longer at hand.
    Copy,
    /// A pinned file that a vault's sandboxes share.
    Resident,
    Paged(Paged),
    /// Linux's memory, at the offset in the arena that is the address plus `shift`.
    Outside {
        shift: u64,
        is_segment: bool,
    },
}

#[derive(Clone)]
pub struct Paged {
    pub source: Arc<dyn Source>,
    /// An address plus this is the offset in the source.
    pub shift: u64,
    pub is_shared: bool,
    pub may_write: bool,
}

impl PartialEq for Paged {
    fn eq(&self, other: &Self) -> bool {
        let rest = |it: &Self| (it.shift, it.is_shared, it.may_write);
        Arc::ptr_eq(&self.source, &other.source) && rest(self) == rest(other)
    }
}

#[derive(Clone, PartialEq)]
pub struct Kind {
    pub protection: u64,
    pub backing: Backing,
    pub marks: u8,
}

impl Kind {
    /// Whether another process can change it.
    pub fn is_shared(&self) -> bool {
        matches!(
            self.backing,
            Backing::Outside { .. }
                | Backing::Paged(Paged {
                    is_shared: true,
                    ..
                })
        )
    }
}

pub type Part = (Range<u64>, Kind);

pub struct Regions {
    /// By their starts, with their ends. Neighbours of one kind are joined.
    all: BTreeMap<u64, (u64, Kind)>,
    /// Where mappings go for which the program names no place, and what is free there.
    zone: Range<u64>,
    gaps: Gaps,
}

impl Regions {
    pub const fn new() -> Self {
        Self {
            all: BTreeMap::new(),
            zone: 0..0,
            gaps: Gaps::new(),
        }
    }

    /// There must be no region yet.
    pub fn set_zone(&mut self, zone: Range<u64>) {
        self.gaps = Gaps::new();
        self.gaps.free(zone.clone());
        self.zone = zone;
    }

    /// The whole region that holds `address`.
    pub fn at(&self, address: u64) -> Option<(Range<u64>, &Kind)> {
        let (start, (end, kind)) = self.all.range(..=address).next_back()?;
        (address < *end).then_some((*start..*end, kind))
    }

    /// The mapped parts of `range`, in rising order.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &Kind)> {
        let from = self.at(range.start).map_or(range.start, |it| it.0.start);
        let parts = self.all.range(from..range.end.max(from));
        let parts = parts
            .map(move |(start, (end, kind))| (range.start.max(*start)..range.end.min(*end), kind));
        parts.filter(|(part, _)| !part.is_empty())
    }

    pub fn parts(&self, range: Range<u64>) -> Vec<Part> {
        self.within(range)
            .map(|(part, kind)| (part, kind.clone()))
            .collect()
    }

    pub fn is_free(&self, range: Range<u64>) -> bool {
        self.within(range).next().is_none()
    }

    /// Where the first gap in `range` is, or the first part that fails `test`; or else its end.
    pub fn extent(&self, range: Range<u64>, test: impl Fn(&Kind) -> bool) -> u64 {
        let mut reached = range.start;
        for (part, kind) in self.within(range) {
            if part.start != reached || !test(kind) {
                break;
            }
            reached = part.end;
        }
        reached
    }

    pub fn is_mapped(&self, range: Range<u64>) -> bool {
        self.extent(range.clone(), |_| true) == range.end
    }

    pub fn gap_in_zone(&self, size: u64) -> Option<u64> {
        self.gaps.find(size)
    }

    /// The highest place for `size` bytes within `range`. It looks at each region on the way.
    pub fn gap(&self, range: Range<u64>, size: u64) -> Option<u64> {
        let mut top = range.end;
        for (start, (end, _)) in self.all.range(..range.end).rev() {
            if top.saturating_sub(*end) >= size {
                break;
            }
            top = *start;
        }
        top.checked_sub(size).filter(|start| *start >= range.start)
    }

    fn cut(&mut self, range: Range<u64>) -> Vec<Part> {
        let parts = self.parts(range);
        for (part, kind) in &parts {
            let (whole, _) = self.at(part.start).expect("a part's region");
            self.all.remove(&whole.start);
            for rest in [whole.start..part.start, part.end..whole.end] {
                if !rest.is_empty() {
                    self.all.insert(rest.start, (rest.end, kind.clone()));
                }
            }
        }
        parts
    }

    /// Returns the parts that were mapped.
    pub fn remove(&mut self, range: Range<u64>) -> Vec<Part> {
        (self.gaps).free(range.start.max(self.zone.start)..range.end.min(self.zone.end));
        self.cut(range)
    }

    /// Returns the parts that it replaced.
    pub fn insert(&mut self, range: Range<u64>, kind: Kind) -> Vec<Part> {
        self.gaps.occupy(range.clone());
        let replaced = self.cut(range.clone());
        let alike = |address| self.at(address).filter(|it| *it.1 == kind).map(|it| it.0);
        let start = alike(range.start - 1).map_or(range.start, |below| below.start);
        let end = alike(range.end).map_or(range.end, |above| above.end);
        if end > range.end {
            self.all.remove(&range.end);
        }
        self.all.insert(start, (end, kind));
        replaced
    }
}
