//! The record of an enclave. Its first words are named here; the rest are the service's own.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::space::ROOT_SPAN;
use crate::{FrameWords, Memory, Space};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Being built, or being filled as the copy in a fork.
    New,
    Running,
    /// Being copied. No thread may enter.
    Frozen,
    /// It has ended for good, with one of the `END_` values.
    Ended(u64),
}

/// How much an enclave still has to do with Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Openness {
    Open,
    /// It awaits a client, and can map nothing that others see.
    Closed,
    /// It holds a client's data. Linux learns only that it is interrupted, or has ended.
    Sealed,
}

#[derive(Clone, Copy)]
pub struct Enclave<M> {
    pub memory: M,
    pub handle: u64,
    pub record: &'static FrameWords,
}

impl<M: Memory> Enclave<M> {
    /// The service's own words start here.
    pub const SHARED_WORDS: usize = 16;

    /// The caller has claimed the enclave, or one of its threads.
    pub fn at(memory: M, handle: u64) -> Self {
        let record = memory.frame(handle);
        Self {
            memory,
            handle,
            record,
        }
    }

    /// The physical address of the top page table.
    pub fn root(self) -> &'static AtomicU64 {
        &self.record[0]
    }

    pub fn entry_point(self) -> &'static AtomicU64 {
        &self.record[1]
    }

    /// How many vCPUs may have its page tables loaded. A vCPU counts itself in and then reads the
    /// phase; the service sets the phase and then reads this.
    pub fn inside(self) -> &'static AtomicU64 {
        &self.record[2]
    }

    /// The newest thread, which names the one before it. Changed only under the lock.
    pub fn threads(self) -> &'static AtomicU64 {
        &self.record[3]
    }

    /// The first frame of the pool, which names the next in its first word. Frame 0 is never taken.
    pub(crate) fn pool(self) -> &'static AtomicU64 {
        &self.record[4]
    }

    pub fn pool_size(self) -> &'static AtomicU64 {
        &self.record[5]
    }

    fn lock(self) -> &'static AtomicU64 {
        &self.record[6]
    }

    /// The record of its family, or 0 if it has no area. Changed only under the lock.
    pub(crate) fn family_record(self) -> &'static AtomicU64 {
        &self.record[10]
    }

    /// 1 for a vault. It is set before any thread can run.
    pub fn is_vault(self) -> &'static AtomicU64 {
        &self.record[11]
    }

    /// How many page tables of its own it has below the top one.
    pub fn tables(self) -> &'static AtomicU64 {
        &self.record[12]
    }

    /// How many frames of the family's area have come into the pool, with Linux not yet told.
    pub fn spares(self) -> &'static AtomicU64 {
        &self.record[13]
    }

    pub fn phase(self) -> Phase {
        match (self.ending(), self.record[8].load(SeqCst)) {
            (None, 0) => Phase::New,
            (None, 1) => Phase::Running,
            (None, _) => Phase::Frozen,
            (Some(reason), _) => Phase::Ended(reason),
        }
    }

    /// The reason, if the phase is [`Phase::Ended`].
    pub fn ending(self) -> Option<u64> {
        Some(self.record[7].load(SeqCst)).filter(|&reason| reason != 0)
    }

    /// An end is final, and keeps its first reason.
    pub fn set_phase(self, phase: Phase) {
        match phase {
            Phase::New => (),
            Phase::Running => self.record[8].store(1, SeqCst),
            Phase::Frozen => self.record[8].store(2, SeqCst),
            Phase::Ended(reason) => _ = self.record[7].compare_exchange(0, reason, SeqCst, SeqCst),
        }
    }

    pub fn openness(self) -> Openness {
        match self.record[9].load(SeqCst) {
            0 => Openness::Open,
            1 => Openness::Closed,
            _ => Openness::Sealed,
        }
    }

    /// There is no way back.
    pub fn close(self, openness: Openness) {
        self.record[9].fetch_max(openness as u64, SeqCst);
    }

    /// The page tables and the pool, unless another vCPU has them.
    pub fn try_lock(self) -> Option<Space<M>> {
        Space::try_lock(self, self.lock(), self.root().load(SeqCst), ROOT_SPAN)
    }
}
