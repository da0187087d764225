//! One step's changes to page tables. Nothing that they take away is let go before the flush.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::gate::EXIT_NEEDS_SERVICE;
use veil_space::{Entry, Kind, PAGE_SIZE, Space, Waiting};

use crate::{Exit, Processor, Visit};

/// How many entries change in one go, since interrupts wait meanwhile.
pub const STEP: usize = 128;
/// A change takes away at most a page, and the three tables above it.
const MOST_PER_CHANGE: usize = 4;

#[derive(Clone, Copy)]
pub enum Change {
    Replace(Entry),
    Protect(u64),
}

pub struct Edit<'a, P: Processor> {
    visit: Visit<P>,
    space: &'a Space<P>,
    /// The tables are the family's, so other members' vCPUs may use them.
    is_area: bool,
    needs_flush: bool,
    /// Frames, each with its kind in the low bits.
    removed: [u64; STEP + MOST_PER_CHANGE],
    count: usize,
}

impl<'a, P: Processor> Edit<'a, P> {
    pub fn new(visit: Visit<P>, space: &'a Space<P>, is_area: bool) -> Self {
        Self {
            visit,
            space,
            is_area,
            needs_flush: false,
            removed: [0; _],
            count: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.count < STEP
    }

    fn remove(&mut self, frame: u64, kind: Kind) {
        self.removed[self.count] = frame | kind as u64;
        self.count += 1;
        self.needs_flush = true;
    }

    /// Changes the first entry of a range, and gives the address to go on from.
    pub fn change(&mut self, range: Range<u64>, change: Change) -> Result<u64, Exit> {
        let mut slot = self.space.find(range.start);
        let old = slot.get();
        let new = match change {
            Change::Replace(_) if old.needs_service(self.visit.is_open()) => {
                let thread = self.visit.thread;
                thread.wanted().store(range.start, Relaxed);
                thread.wanted_end().store(range.end, Relaxed);
                thread.set_waiting(Waiting::Unmapping);
                return Err(Exit::plain(EXIT_NEEDS_SERVICE));
            }
            Change::Replace(new) => new,
            Change::Protect(protection) => old.with_protection(protection),
        };
        if new != old {
            slot = self.space.carve(range.start, range.end)?;
            slot.set(new);
        }
        match (old, change) {
            (Entry::Frame { kind, address, .. }, Change::Replace(_)) => self.remove(address, kind),
            (Entry::Frame { .. }, _) => self.needs_flush |= new != old,
            _ => (),
        }
        let next = slot.end(range.start).min(range.end);
        if next == range.end || slot.cells.len() == 1 {
            while let Some(table) = self.space.prune(range.start) {
                self.remove(table, Kind::Private);
            }
        }
        Ok(next)
    }

    /// Empties the entry of a page whose frame has gone to another entry.
    pub fn vacate(&mut self, page: u64) {
        self.space.find(page).set(Entry::Empty);
        self.needs_flush = true;
    }
}

impl<P: Processor> Drop for Edit<'_, P> {
    fn drop(&mut self) {
        let enclave = self.visit.enclave;
        let has_relatives = self.space.family().is_some_and(|it| it.has_others());
        if self.needs_flush {
            let everywhere = self.visit.has_company() || (self.is_area && has_relatives);
            enclave.memory.flush(everywhere);
        }
        // Until the flush, another thread could have overwritten a free frame's link.
        for &removed in &self.removed[..self.count] {
            let (kind, frame) = (removed % PAGE_SIZE, removed - removed % PAGE_SIZE);
            let is_private = kind == Kind::Private as u64;
            if is_private || enclave.memory.count_down(frame) {
                self.space.free(frame);
                let was_in_area = self.is_area || !(is_private || kind == Kind::Inherited as u64);
                if has_relatives && was_in_area {
                    enclave.spares().fetch_add(1, Relaxed);
                }
            }
        }
    }
}
