//! An enclave's page tables and its pool of free frames, under the enclave's lock.

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, Release, SeqCst},
};

use crate::{Enclave, Entry, Kind, Memory, PAGE_SIZE};

pub(crate) const ENTRIES: u64 = 512;
pub(crate) const ROOT_SPAN: u64 = PAGE_SIZE * ENTRIES * ENTRIES * ENTRIES;

/// The pool is empty. What was done so far is sound, and the step can be repeated.
#[derive(Debug)]
pub struct NoFrames;

/// An entry that is not a table, and the aligned `span` of bytes that it stands for.
#[derive(Clone, Copy)]
pub struct Leaf {
    /// The entry, and then the rest of its table.
    pub cells: &'static [AtomicU64],
    pub span: u64,
}

impl Leaf {
    pub fn get(self) -> Entry {
        Entry::decode(self.cells[0].load(SeqCst))
    }

    /// If the entry had a frame, that counts only after a flush.
    pub fn set(self, entry: Entry) {
        self.cells[0].store(entry.encode(), SeqCst);
    }

    /// The first address beyond it, given one within it.
    pub fn end(self, address: u64) -> u64 {
        (address | (self.span - 1)) + 1
    }
}

/// A locked tree of page tables, which grows from the enclave's pool.
pub struct Space<M: Memory> {
    pub enclave: Enclave<M>,
    lock: &'static AtomicU64,
    /// The top table, and the span of each of its entries.
    top: (u64, u64),
}

impl<M: Memory> Drop for Space<M> {
    fn drop(&mut self) {
        self.lock.store(0, Release);
    }
}

impl<M: Memory> Space<M> {
    pub(crate) fn try_lock(
        enclave: Enclave<M>,
        lock: &'static AtomicU64,
        table: u64,
        span: u64,
    ) -> Option<Self> {
        let top = (table, span);
        (lock.swap(1, SeqCst) == 0).then(|| Self { enclave, lock, top })
    }

    /// The frame goes into the pool as it is. If it was mapped, flush first: a thread that could
    /// still write it would choose the pool's next frame.
    pub fn free(&self, frame: u64) {
        let next = self.enclave.pool().swap(frame, Relaxed);
        self.enclave.memory.frame(frame)[0].store(next, Relaxed);
        self.enclave.pool_size().fetch_add(1, Relaxed);
    }

    pub fn take(&self) -> Result<u64, NoFrames> {
        let frame = self.enclave.pool().load(Relaxed);
        if frame == 0 {
            return Err(NoFrames);
        }
        let next = self.enclave.memory.frame(frame)[0].load(Relaxed);
        self.enclave.pool().store(next, Relaxed);
        self.enclave.pool_size().fetch_sub(1, Relaxed);
        Ok(frame)
    }

    pub fn take_zeroed(&self) -> Result<u64, NoFrames> {
        self.take_filled(0)
    }

    pub(crate) fn take_filled(&self, word: u64) -> Result<u64, NoFrames> {
        let frame = self.take()?;
        let words = self.enclave.memory.frame(frame);
        words.iter().for_each(|it| it.store(word, Relaxed));
        Ok(frame)
    }

    pub fn take_copy_of(&self, original: u64) -> Result<u64, NoFrames> {
        let (frame, memory) = (self.take()?, self.enclave.memory);
        let pairs = memory.frame(frame).iter().zip(memory.frame(original));
        pairs.for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
        Ok(frame)
    }

    /// 1 if this tree's tables count as the enclave's own, which a fork must copy.
    fn weight(&self) -> u64 {
        u64::from(self.top.1 == ROOT_SPAN)
    }

    /// `address` is below [`ADDRESS_END`](veil_abi::enc::ADDRESS_END).
    pub fn find(&self, address: u64) -> Leaf {
        self.walk(address).0
    }

    /// Also gives the entry that leads to the leaf's table, unless that is the top one.
    #[inline(always)]
    fn walk(&self, address: u64) -> (Leaf, Option<Leaf>) {
        let ((mut table, mut span), mut above) = (self.top, None);
        loop {
            let index = (address >> span.trailing_zeros()) % ENTRIES;
            let cells = &self.enclave.memory.frame(table)[index as usize..];
            let slot = Leaf { cells, span };
            match slot.get() {
                Entry::Table(next) => (table, span, above) = (next, span / ENTRIES, Some(slot)),
                _ => return (slot, above),
            }
        }
    }

    /// Puts one entry in place of the lowest table over `address`, if all of that table says the
    /// same. Gives the table's frame, which the processor may use until a flush.
    pub fn prune(&self, address: u64) -> Option<u64> {
        let (slot, above) = self.walk(address);
        let (above, entry) = (above?, slot.get());
        let (Entry::Table(table), Entry::Empty | Entry::Promised { .. }) = (above.get(), entry)
        else {
            return None;
        };
        let bits = slot.cells[0].load(Relaxed);
        let before = &self.enclave.memory.frame(table)[..ENTRIES as usize - slot.cells.len()];
        // A neighbour is the likeliest to differ.
        let is_same = |cell: &AtomicU64| cell.load(Relaxed) == bits;
        (slot.cells.iter().all(is_same) && before.iter().rev().all(is_same)).then(|| {
            above.set(entry);
            self.enclave.tables().fetch_sub(self.weight(), Relaxed);
            table
        })
    }

    /// The entry that starts at `address` and ends by `end`, with tables added as needed.
    pub fn carve(&self, address: u64, end: u64) -> Result<Leaf, NoFrames> {
        loop {
            let slot = self.find(address);
            if address.is_multiple_of(slot.span) && slot.end(address) <= end {
                return Ok(slot);
            }
            assert!(!matches!(slot.get(), Entry::Family(_)));
            slot.set(Entry::Table(self.take_filled(slot.get().encode())?));
            self.enclave.tables().fetch_add(self.weight(), Relaxed);
        }
    }

    /// Gives a frame to the page at `page`, if it was promised one of the enclave's own.
    pub fn populate(&self, page: u64) -> Result<Entry, NoFrames> {
        match self.find(page).get() {
            Entry::Promised {
                kind, protection, ..
            } if kind != Kind::Outside => {
                let slot = self.carve(page, page + PAGE_SIZE)?;
                let address = self.take_zeroed()?;
                if kind == Kind::Shared {
                    self.enclave.memory.change_use(address, 0, 1);
                }
                slot.set(Entry::Frame {
                    kind,
                    protection,
                    address,
                    may_write: true,
                });
                Ok(slot.get())
            }
            entry => Ok(entry),
        }
    }
}
