//! Frames that more than one party has: Linux's own, lent to enclaves, and those shared by forks.
//! The table of uses counts the entries that lead to each.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::service::{ENC_MAX_FRAMES, ENC_MAX_PAGES, EncReply, EncRequest};
use veil_service::Error;
use veil_space::{Entry, Kind, Memory, Openness, PAGE_SIZE, Space, range_end};

use crate::claim::Claimed;
use crate::teardown::next_used;
use crate::{Batch, Donated, Enc};

impl Enc {
    fn begin_loan(&self, frame: u64) -> Result<(), Error> {
        let _loans = self.loans.lock();
        self.gate.borrow(frame)?;
        let is_first = self.memory().count_up(frame).ok_or(Error::TOO_LARGE)? == 0;
        self.borrowed_frames.fetch_add(is_first.into(), Relaxed);
        Ok(())
    }

    /// Their entries are gone, and flushed.
    pub(crate) fn end_loans(&self, frames: &[u64]) {
        let _loans = self.loans.lock();
        let mut unused = Batch::new();
        frames
            .iter()
            .filter(|&&frame| self.memory().count_down(frame))
            .for_each(|&frame| unused.push(frame));
        self.gate.give_back_borrowed(&unused);
        self.borrowed_frames.fetch_sub(unused.len() as u64, Relaxed);
    }

    pub(crate) fn lend(
        &self,
        enclave: &Claimed,
        request: &EncRequest,
        list: &[u8],
    ) -> Result<EncReply, Error> {
        let frames = Batch::parse(list, ENC_MAX_PAGES)?;
        range_end(request.address, frames.len() as u64).ok_or(Error::BAD_REQUEST)?;
        let mut lent = EncReply {
            address: request.address,
            ..EncReply::default()
        };
        if enclave.openness() != Openness::Open || frames.is_empty() {
            return Ok(lent);
        }
        let space = enclave.space()?;
        let promise = space.find(request.address).get();
        let Entry::Promised {
            kind: kind @ Kind::Outside,
            protection,
            ..
        } = promise
        else {
            return Ok(lent);
        };
        let pages = (request.address..).step_by(PAGE_SIZE as usize);
        for (page, &address) in pages
            .zip(&*frames)
            .take_while(|&(page, _)| space.find(page).get() == promise)
        {
            let slot = space.carve(page, page + PAGE_SIZE).map_err(|_| Error::FULL);
            match slot.and_then(|slot| self.begin_loan(address).map(|()| slot)) {
                Ok(slot) => slot.set(Entry::Frame {
                    kind,
                    protection,
                    address,
                    may_write: request.argument == 1,
                }),
                Err(error) if lent.pages == 0 => return Err(error),
                Err(_) => break,
            }
            lent.pages += 1;
        }
        Ok(lent)
    }

    pub(crate) fn recall(&self, enclave: &Claimed, request: &EncRequest) -> Result<(), Error> {
        let end = range_end(request.address, request.pages)
            .filter(|_| request.pages <= ENC_MAX_FRAMES as u64);
        let end = end
            .filter(|_| request.argument.is_multiple_of(PAGE_SIZE))
            .ok_or(Error::BAD_REQUEST)?;
        // A sealed vault has no loan left, and teardown ends them all.
        if enclave.openness() == Openness::Sealed || enclave.books.teardown != 0 {
            return Ok(());
        }
        let offset = request.argument.wrapping_sub(request.address);
        self.rewrite(
            &enclave.space()?,
            request.address..end,
            |entry| match entry {
                Entry::Frame {
                    kind: kind @ Kind::Outside,
                    protection,
                    ..
                } => Entry::Promised {
                    kind,
                    protection,
                    offset,
                },
                entry => entry,
            },
        );
        Ok(())
    }

    /// Changes a bounded number of entries, and gives the address to go on from. `change` may take
    /// away a frame that is lent or shared, but not a private one.
    pub(crate) fn rewrite(
        &self,
        space: &Space<Donated>,
        range: Range<u64>,
        change: impl Fn(Entry) -> Entry,
    ) -> u64 {
        let (mut lent, mut shared) = (Batch::new(), Batch::new());
        let (mut address, mut needs_flush) = (range.start, false);
        for _ in 0..ENC_MAX_FRAMES {
            if address >= range.end {
                break;
            }
            let (page, slot) = next_used(space, address);
            address = slot.end(page);
            let (old, new) = (slot.get(), change(slot.get()));
            if page < range.end && new != old {
                slot.set(new);
                needs_flush |= matches!(old, Entry::Frame { .. });
                match (old, new) {
                    (_, Entry::Frame { .. }) => (),
                    (
                        Entry::Frame {
                            kind: Kind::Outside,
                            address,
                            ..
                        },
                        _,
                    ) => lent.push(address),
                    (Entry::Frame { address, .. }, _) => shared.push(address),
                    _ => (),
                }
            }
        }
        if needs_flush {
            self.gate.flush();
        }
        self.end_loans(&lent);
        shared
            .iter()
            .filter(|&&frame| self.memory().count_down(frame))
            .for_each(|&frame| space.free(frame));
        address.min(range.end)
    }
}
