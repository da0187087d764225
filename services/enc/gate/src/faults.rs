//! Makes a page ready for an access that the enclave's mapping allows.

use core::sync::atomic::Ordering::Relaxed;

use veil_abi::enc::gate::{EXIT_NEEDS_LOAN, EXIT_NEEDS_PAGE};
use veil_abi::enc::{ADDRESS_END, PROT_EXECUTE, PROT_READ, PROT_WRITE};
use veil_space::{Entry, Family, Kind, PAGE_SIZE, Space, Waiting};

use crate::{Exit, Processor, Visit};

impl<P: Processor> Visit<P> {
    /// The frame behind an address, if that is private and writable.
    pub(crate) fn own_page(self, space: &Space<P>, address: u64) -> Result<Option<u64>, Exit> {
        Ok(match self.reach(space, address, PROT_WRITE, false)? {
            Some(Entry::Frame {
                kind: Kind::Private,
                address,
                ..
            }) => Some(address),
            _ => None,
        })
    }

    /// Returns whether the access that faulted is one that the enclave allows, and can now go ahead.
    pub(crate) fn mend(self, address: u64, error_code: u64) -> Result<bool, Exit> {
        const WRITE: u64 = 1 << 1;
        const FETCH: u64 = 1 << 4;
        const PROTECTION_KEY: u64 = 1 << 5;
        let needed = match error_code {
            _ if error_code & PROTECTION_KEY != 0 => return Ok(false),
            _ if error_code & FETCH != 0 => PROT_EXECUTE,
            _ if error_code & WRITE != 0 => PROT_WRITE,
            _ => PROT_READ | PROT_WRITE | PROT_EXECUTE,
        };
        Ok(self.reach(&self.lock()?, address, needed, true)?.is_some())
    }

    /// Makes a page present, if it has any of the `needed` bits of protection.
    fn reach(
        self,
        space: &Space<P>,
        address: u64,
        needed: u64,
        may_borrow: bool,
    ) -> Result<Option<Entry>, Exit> {
        let (page, writes) = (address - address % PAGE_SIZE, needed == PROT_WRITE);
        match (address < ADDRESS_END).then(|| space.find(page).get()) {
            Some(Entry::Family(_)) if Family::BLANK.protection() & needed != 0 => {
                return Ok(Some(self.lock_area(space)?.populate(page)?));
            }
            Some(entry) if entry.protection() & needed != 0 => (),
            _ => return Ok(None),
        }
        let outside = match space.populate(page)? {
            Entry::Evicted { .. } => return Err(Exit(EXIT_NEEDS_PAGE, [page, 0, 0])),
            Entry::Promised { offset, .. } => page.wrapping_add(offset),
            // Linux knows the place of a page that it has lent for reading.
            Entry::Frame {
                kind: Kind::Outside,
                may_write: false,
                ..
            } if writes => 0,
            Entry::Frame {
                kind: Kind::Inherited | Kind::Copied,
                protection,
                address,
                ..
            } if writes => {
                return self
                    .make_private(space, page, address, protection)
                    .map(Some);
            }
            Entry::Frame {
                may_write: false, ..
            } if writes => return Ok(None),
            entry => return Ok(Some(entry)),
        };
        if !may_borrow {
            return Ok(None);
        }
        self.thread.set_waiting(Waiting::Loan);
        self.thread.wanted().store(address, Relaxed);
        Err(Exit(EXIT_NEEDS_LOAN, [page, outside, writes.into()]))
    }

    /// Copies a page that others have too. The last to have it takes the frame itself: only one
    /// who holds an entry can make another, so a count of one stays so.
    #[inline(never)]
    fn make_private(
        self,
        space: &Space<P>,
        page: u64,
        shared: u64,
        protection: u64,
    ) -> Result<Entry, Exit> {
        let (processor, slot, mut frame) = (self.enclave.memory, space.find(page), shared);
        if !processor.change_use(shared, 1, 0) {
            frame = space.take_copy_of(shared)?;
            // No thread may still read the old frame when another can write the new one.
            slot.set(Entry::Empty);
            match self.has_company() {
                true => processor.flush(true),
                false => processor.flush_page(page),
            }
            if processor.count_down(shared) {
                space.free(shared);
            }
        }
        let entry = Entry::private(frame, protection);
        slot.set(entry);
        Ok(entry)
    }
}
