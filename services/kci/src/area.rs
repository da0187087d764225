//! Memory of Linux's that is taken, made executable and given back in bounded steps.

use core::ops::{Deref, DerefMut};

use veil_abi::kci::KCI_STEP_PAGES;
use veil_module::{Cause, Refusal};
use veil_service::{Error, Frames, PAGE_SIZE, Region};
use zerocopy::FromBytes;

use crate::job::{Offer, STEP_ENTRIES, Stop, incomplete_unless};

#[derive(Clone, Copy, PartialEq)]
pub enum Contents {
    Kept,
    Zeroed,
    RunningCode,
}

/// Each method that can stop as incomplete may be called again, also after it has finished.
#[derive(Default)]
pub struct Area {
    region: Option<Region>,
    wanted_pages: usize,
    executable_pages: usize,
}

impl Area {
    pub fn reserve(frames: Frames, size: usize) -> Result<Self, Refusal> {
        let wanted_pages = size.div_ceil(PAGE_SIZE);
        let region = (wanted_pages > 0).then(|| frames.reserve(wanted_pages));
        let no_room = |_| Refusal::new(Cause::NoRoom, "kci holds as much memory as it can");
        Ok(Self {
            region: region.transpose().map_err(no_room)?,
            wanted_pages,
            executable_pages: 0,
        })
    }

    pub fn pages(&self) -> usize {
        self.len() / PAGE_SIZE
    }

    /// Takes offered frames until the area has all that it was reserved for.
    pub fn fill(&mut self, offer: &mut Offer<'_>, contents: Contents) -> Result<(), Stop> {
        let mut frames = [0; KCI_STEP_PAGES];
        let places = frames.iter_mut().take(self.wanted_pages - self.pages());
        let count = places
            .zip(offer.remaining())
            .map(|(place, frame)| *place = frame)
            .count();
        if let Some(region) = self.region.as_mut().filter(|_| count > 0) {
            let old_size = region.len();
            let taken = match contents {
                Contents::RunningCode => region.extend_with_running_code(&frames[..count]),
                Contents::Kept | Contents::Zeroed => region.extend(&frames[..count]),
            };
            incomplete_unless(taken != Err(Error::BUSY))?;
            let detail = "a frame does not belong to Linux, or is in use twice";
            taken.map_err(|_| Refusal::new(Cause::BadPlacement, detail))?;
            offer.mark_taken(count);
            if contents == Contents::Zeroed {
                region[old_size..].fill(0);
            }
        }
        incomplete_unless(self.pages() == self.wanted_pages)
    }

    pub fn allow_execution(&mut self) -> Result<(), Stop> {
        let (start, pages) = (self.executable_pages, self.pages());
        if let Some(region) = self.region.as_mut().filter(|_| start < pages) {
            self.executable_pages = pages.min(start + KCI_STEP_PAGES);
            region.allow_execution(start..self.executable_pages);
        }
        incomplete_unless(self.executable_pages >= pages)
    }

    /// From the first call on, the area takes no more frames.
    pub fn give_back(&mut self) -> Result<(), Stop> {
        let kept = self.pages().saturating_sub(KCI_STEP_PAGES);
        self.wanted_pages = kept;
        match &mut self.region {
            Some(region) if kept > 0 => region.truncate(kept),
            _ => *self = Self::default(),
        }
        incomplete_unless(kept == 0)
    }
}

impl Deref for Area {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.region.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Area {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.region.as_deref_mut().unwrap_or_default()
    }
}

/// An array that Linux hands over to have each entry visited once.
#[derive(Default)]
pub struct List {
    pub area: Area,
    entries: usize,
    visited: usize,
}

impl List {
    pub fn reserve<T>(frames: Frames, entries: usize) -> Result<Self, Refusal> {
        Ok(Self {
            area: Area::reserve(frames, entries.saturating_mul(size_of::<T>()))?,
            entries,
            visited: 0,
        })
    }

    /// The area must be full. `visit` also gets each entry's index.
    pub fn visit<T: FromBytes>(
        &mut self,
        mut visit: impl FnMut(usize, T) -> Result<(), Refusal>,
    ) -> Result<(), Stop> {
        let entries = self.area.chunks_exact(size_of::<T>()).take(self.entries);
        let entries = entries.skip(self.visited).take(STEP_ENTRIES);
        for entry in entries.filter_map(|bytes| T::read_from_bytes(bytes).ok()) {
            visit(self.visited, entry)?;
            self.visited += 1;
        }
        incomplete_unless(self.visited == self.entries)
    }
}
