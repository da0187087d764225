//! The operations on the area that an enclave shares with its forks.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use veil_abi::enc::PROT_ALL;
use veil_abi::enc::gate::EXIT_HAS_SPARES;
use veil_abi::enc::inside::{ERROR_BAD_REQUEST, ERROR_FULL, FAMILY};
use veil_space::{Area, Entry, Kind, PAGE_SIZE, Registers, Space, range_end};

use crate::edit::STEP;
use crate::mapping::{Progress, REFUSED, advance};
use crate::{Exit, Processor, Visit};

/// So many frames are worth a switch to give back.
const MANY_SPARES: u64 = 128;

fn is_in_area<P: Processor>(space: &Space<P>, address: u64, pages: u64) -> bool {
    space.family().is_some() && address >= FAMILY.start && range_end(address, pages).is_some()
}

impl<P: Processor> Visit<P> {
    /// The enclave must have a family.
    pub(crate) fn lock_area(self, space: &Space<P>) -> Result<Area<'_, P>, Exit> {
        self.wait_for(|| space.try_lock_area(space.family()?))
    }

    pub(crate) fn found_family(self, space: &Space<P>) -> Progress {
        // Through the area, a sandbox could pass its client's data to its template.
        match self.enclave.is_vault().load(Relaxed) == 0 && space.found_family()? {
            true => Ok(Some(0)),
            false => REFUSED,
        }
    }

    /// Takes a step in filling unmapped entries with the area's frames.
    #[inline(never)]
    pub(crate) fn show(self, space: &Space<P>, registers: &mut Registers, kind: Kind) -> Progress {
        if !is_in_area(space, registers.r10, registers.rsi) {
            return REFUSED;
        }
        let area = self.lock_area(space)?;
        let end = registers.rdi + registers.rsi * PAGE_SIZE;
        for _ in 0..STEP {
            let page = registers.rdi;
            if page == end {
                break;
            }
            let mut slot = space.find(page);
            if slot.get() == Entry::Empty
                && let Entry::Frame { address, .. } = area.populate(registers.r10)?
            {
                slot = space.carve(page, page + PAGE_SIZE)?;
                if self.enclave.memory.count_up(address).is_none() {
                    return Ok(Some(ERROR_FULL));
                }
                slot.set(Entry::Frame {
                    kind,
                    protection: registers.rdx & PROT_ALL,
                    address,
                    may_write: kind == Kind::Shared,
                });
            }
            advance(registers, slot.end(page).min(end));
        }
        Ok((registers.rdi == end).then_some(0))
    }

    #[inline(never)]
    pub(crate) fn holders(self, page: u64) -> Result<u64, Exit> {
        let space = self.lock()?;
        if !is_in_area(&space, page, 1) {
            return Ok(ERROR_BAD_REQUEST);
        }
        let area = self.lock_area(&space)?;
        let count = match area.find(page).get() {
            Entry::Frame { address, .. } => self.enclave.memory.use_of(address),
            _ => None,
        };
        Ok(count.map_or(0, |count| u64::from(count.load(SeqCst)) - 1))
    }

    /// If one member keeps filling pages and another discarding them, the frames must get back to
    /// Linux, or the first would ask for new ones without end.
    pub(crate) fn offer_spares(self) -> Result<(), Exit> {
        let spares = self.enclave.spares();
        match spares.load(Relaxed) < MANY_SPARES {
            true => Ok(()),
            false => Err(Exit(EXIT_HAS_SPARES, [spares.swap(0, Relaxed), 0, 0])),
        }
    }
}
