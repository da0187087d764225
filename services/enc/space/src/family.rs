//! The area that an enclave shares with its forks: one entry of each member's top table leads to the
//! same tables. Their lock is taken after the enclave's own.

use core::marker::PhantomData;
use core::ops::Deref;
use core::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};

use veil_abi::enc::inside::FAMILY;
use veil_abi::enc::{PROT_READ, PROT_WRITE};

use crate::space::{ENTRIES, ROOT_SPAN};
use crate::{Entry, FrameWords, Kind, Memory, NoFrames, Space};

const _: () = assert!(FAMILY.start.is_multiple_of(ROOT_SPAN));
const _: () = assert!(FAMILY.end - FAMILY.start <= ROOT_SPAN);

/// The record of a family. It lasts while the enclave through which it was found is a member.
#[derive(Clone, Copy)]
pub struct Family(&'static FrameWords);

impl Family {
    /// What the area has where no page is. The area's own entry counts as a use of a page's frame.
    pub const BLANK: Entry = Entry::Promised {
        kind: Kind::Shared,
        protection: PROT_READ | PROT_WRITE,
        offset: 0,
    };

    fn lock(self) -> &'static AtomicU64 {
        &self.0[0]
    }

    /// Only a member's fork adds one, and only a teardown takes one away. No vCPU is inside that
    /// member meanwhile.
    fn members(self) -> &'static AtomicU64 {
        &self.0[1]
    }

    fn top(self) -> &'static AtomicU64 {
        &self.0[2]
    }

    pub fn has_others(self) -> bool {
        self.members().load(SeqCst) > 1
    }
}

/// The family's tables, locked. They draw on a member's pool, so that member stays locked too.
pub struct Area<'a, M: Memory>(Space<M>, PhantomData<&'a Space<M>>);

impl<M: Memory> Deref for Area<'_, M> {
    type Target = Space<M>;

    fn deref(&self) -> &Space<M> {
        &self.0
    }
}

impl<M: Memory> Space<M> {
    pub fn family(&self) -> Option<Family> {
        let record = self.enclave.family_record().load(Relaxed);
        (record != 0).then(|| Family(self.enclave.memory.frame(record)))
    }

    /// `family` is this enclave's.
    pub fn try_lock_area(&self, family: Family) -> Option<Area<'_, M>> {
        let top = family.top().load(Relaxed);
        let tables = Space::try_lock(self.enclave, family.lock(), top, ROOT_SPAN / ENTRIES)?;
        Some(Area(tables, PhantomData))
    }

    /// Returns false if anything is mapped where the area would go.
    pub fn found_family(&self) -> Result<bool, NoFrames> {
        let slot = self.find(FAMILY.start);
        if slot.span != ROOT_SPAN || slot.get() != Entry::Empty {
            return Ok(false);
        }
        let record = self.take_zeroed()?;
        let top = self.take_filled(Family::BLANK.encode());
        let top = top.inspect_err(|_| self.free(record))?;
        Family(self.enclave.memory.frame(record))
            .top()
            .store(top, Relaxed);
        self.join(record);
        Ok(true)
    }

    /// For the copy in a fork, once.
    pub fn join_family_of(&self, member: &Self) {
        self.join(member.enclave.family_record().load(Relaxed));
    }

    fn join(&self, record: u64) {
        let family = Family(self.enclave.memory.frame(record));
        family.members().fetch_add(1, SeqCst);
        self.enclave.family_record().store(record, Relaxed);
        let top = family.top().load(Relaxed);
        self.find(FAMILY.start).set(Entry::Family(top));
    }

    /// For teardown, when no vCPU is inside. The last member is left with the area as its own.
    pub fn leave_family(&self) {
        let Some(family) = self.family() else {
            return;
        };
        let record = self.enclave.family_record().swap(0, Relaxed);
        let slot = self.find(FAMILY.start);
        slot.set(Entry::Empty);
        if family.members().fetch_sub(1, SeqCst) == 1 {
            slot.set(Entry::Table(family.top().load(Relaxed)));
            self.free(record);
        }
    }
}
