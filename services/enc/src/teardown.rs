//! The end of an enclave: once no vCPU is inside, all its frames are wiped and go back to Linux.

use core::sync::atomic::AtomicU16;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use veil_abi::enc::service::{ENC_MAX_FRAMES, EncReply, EncRequest};
use veil_abi::enc::{ADDRESS_END, END_UNSPECIFIED};
use veil_abi::layout::LARGE_PAGE_SIZE;
use veil_service::{Error, Reply};
use veil_space::{
    Entry, FrameWords, Kind, Leaf, Memory, Openness, PAGE_SIZE, Phase, Space, Thread,
    USE_CLAIMED_ENCLAVE, USE_CLAIMED_THREAD, USE_CONDEMNED,
};

use crate::claim::Claimed;
use crate::{Batch, Donated, Enc};

const UNSHARING: u64 = 1;
const TAKING_APART: u64 = 2;
const CONDEMNING: u64 = 3;
const SWEEPING: u64 = 4;
/// How many entries of the table of uses one step of a sweep looks at.
const SWEEP: usize = 1 << 16;
/// How many entries one step drops whose frames others still have.
const DROPS: usize = 1 << 14;

const _: () = assert!(ENC_MAX_FRAMES as u64 * PAGE_SIZE >= LARGE_PAGE_SIZE);

/// The slot at `address`; or, if that is empty, the next one in its table that is not, or the last.
/// Gives an address within it too, which is below `ADDRESS_END` if the slot is not empty.
pub fn next_used(space: &Space<Donated>, address: u64) -> (u64, Leaf) {
    let Leaf { cells, span } = space.find(address);
    let within = cells
        .len()
        .min((ADDRESS_END - 1 - (address - address % span)) as usize / span as usize + 1);
    let empty = cells[..within - 1]
        .iter()
        .take_while(|cell| cell.load(Relaxed) == 0)
        .count() as u64;
    let address = if empty == 0 {
        address
    } else {
        address - address % span + empty * span
    };
    (address, space.find(address))
}

/// One step's worth of what an enclave had.
struct Remains {
    memory: Donated,
    own: Batch,
    lent: Batch,
    /// Frames dealt with. In a vault, each step but the last has the same number.
    count: usize,
    drops: usize,
}

impl Remains {
    fn is_full(&self) -> bool {
        self.count == ENC_MAX_FRAMES || self.drops == DROPS
    }

    #[inline]
    fn add(&mut self, kind: Kind, frame: u64) {
        match kind {
            Kind::Outside => self.lent.push(frame),
            _ if kind == Kind::Private || self.memory.count_down(frame) => self.own.push(frame),
            _ => return self.drops += 1,
        }
        self.count += 1;
    }

    /// Empties a table, and says whether it got to the end.
    fn drain(&mut self, cells: &[core::sync::atomic::AtomicU64]) -> bool {
        for cell in cells.iter().filter(|cell| cell.load(Relaxed) != 0) {
            let (kind, frame) = match Entry::decode(cell.load(Relaxed)) {
                Entry::Table(table) if !self.drain(self.memory.frame(table)) => return false,
                Entry::Table(table) => (Kind::Private, table),
                Entry::Frame { kind, address, .. } => (kind, address),
                _ => continue,
            };
            if self.is_full() {
                return false;
            }
            self.add(kind, frame);
            cell.store(0, Relaxed);
        }
        true
    }

    /// Lets go of shared frames from `cursor` on. Linux can see when that happens to each, so in a
    /// vault it must not depend on how many private pages the program has put before them.
    fn unshare(&mut self, space: &Space<Donated>, cursor: &mut u64) {
        while *cursor < ADDRESS_END && !self.is_full() {
            let (page, slot) = next_used(space, *cursor);
            if let Entry::Frame {
                kind: Kind::Shared,
                address,
                ..
            } = slot.get()
            {
                slot.set(Entry::Empty);
                self.count += 1;
                if self.memory.count_down(address) {
                    self.own.push(address);
                }
            }
            *cursor = slot.end(page);
        }
    }

    /// Returns whether nothing is left but the record and the top table.
    fn gather(&mut self, space: &Space<Donated>) -> bool {
        let enclave = space.enclave;
        space.leave_family();
        let root: &FrameWords = enclave.memory.frame(enclave.root().load(Relaxed));
        if !self.drain(&root[..256]) {
            return false;
        }
        while !self.is_full()
            && let Ok(frame) = space.take()
        {
            self.add(Kind::Private, frame);
        }
        // A vCPU that has claimed a thread may be about to read the record.
        while !self.is_full()
            && let Some(thread) = Thread::claim(enclave.memory, enclave.threads().load(Relaxed))
        {
            enclave
                .threads()
                .store(thread.previous().load(Relaxed), Relaxed);
            enclave
                .memory
                .change_use(thread.handle, USE_CLAIMED_THREAD, 0);
            self.add(Kind::Private, thread.handle);
        }
        !self.is_full() && enclave.threads().load(Relaxed) == 0
    }
}

impl Enc {
    #[inline(never)]
    pub(crate) fn destroy(
        &self,
        mut enclave: Claimed,
        request: &EncRequest,
        reply: &mut Reply<'_>,
    ) -> Result<(), Error> {
        enclave.set_phase(Phase::Ended(END_UNSPECIFIED));
        enclave.require_empty()?;
        let mut remains = Remains {
            memory: self.memory(),
            own: Batch::new(),
            lent: Batch::new(),
            count: 0,
            drops: 0,
        };
        let mut is_done = match enclave.books.teardown {
            SWEEPING => self.sweep(&mut enclave, &mut remains.own),
            0 | UNSHARING if enclave.openness() == Openness::Sealed => {
                let (space, books) = (enclave.remains()?, &mut enclave.books);
                books.cursor *= u64::from(books.teardown == UNSHARING);
                remains.unshare(&space, &mut books.cursor);
                books.teardown = if remains.is_full() {
                    UNSHARING
                } else {
                    CONDEMNING
                };
                self.condemn(&mut enclave, &mut remains.own, false)
            }
            // The first step chooses the way.
            stage if stage == CONDEMNING || (stage == 0 && request.argument == 1) => {
                let space = enclave.remains()?;
                enclave.books.teardown = CONDEMNING;
                let is_last = remains.gather(&space);
                self.condemn(&mut enclave, &mut remains.own, is_last)
            }
            _ => {
                let space = enclave.remains()?;
                enclave.books.teardown = TAKING_APART;
                remains.gather(&space)
            }
        };
        self.end_loans(&remains.lent);

        let may_bequeath =
            enclave.openness() == Openness::Open && enclave.books.teardown == TAKING_APART;
        let mut frames = remains.own;
        is_done &= frames.len() + 2 <= ENC_MAX_FRAMES;
        if is_done {
            frames.push(enclave.root().load(Relaxed));
            frames.push(enclave.handle);
            self.roster.lock().remove(self.memory(), enclave.handle);
            self.memory()
                .change_use(enclave.handle, USE_CLAIMED_ENCLAVE, 0);
            core::mem::forget(enclave);
        }
        if may_bequeath {
            self.bequeath(&mut frames, request);
        }
        self.give_back(&frames, true);
        reply.push(&EncReply {
            incomplete: (!is_done).into(),
            ..EncReply::default()
        })?;
        reply.push(&*frames)
    }

    /// Leaves some of the frames to another enclave, unless that is busy or cannot have them.
    fn bequeath(&self, frames: &mut Batch, request: &EncRequest) {
        if let Ok(heir) = self.claim(request.address)
            && let Ok(pool) = heir.open_pool()
        {
            while heir.require_pool(request.pages).is_err()
                && let Some(&frame) = frames.last()
            {
                pool.free(frame);
                frames.count -= 1;
            }
        }
    }

    /// A vault's program decides the order of the frames in its tables and its pool. So they are
    /// only marked here, and a sweep gives them back in the order of their addresses.
    fn condemn(&self, enclave: &mut Claimed, frames: &mut Batch, is_last: bool) -> bool {
        for &frame in frames.iter() {
            self.gate.frame(frame)[0].store(enclave.handle, SeqCst);
            self.memory().change_use(frame, 0, USE_CONDEMNED);
        }
        *frames = Batch::new();
        if is_last {
            (enclave.books.teardown, enclave.books.cursor) = (SWEEPING, 0);
        }
        false
    }

    fn sweep(&self, enclave: &mut Claimed, frames: &mut Batch) -> bool {
        // Two sweeps at once could look into a frame that the other has just given back.
        let _alone = self.loans.lock();
        let uses = self.gate.uses();
        let start = enclave.books.cursor as usize;
        let end = uses.len().min(start + SWEEP);
        let is_condemned = |entry: &AtomicU16| entry.load(SeqCst) == USE_CONDEMNED;
        let mut next = start;
        while let Some(skipped) = uses[next..end].iter().position(is_condemned) {
            let index = next + skipped;
            let frame = index as u64 * PAGE_SIZE;
            if self.gate.frame(frame)[0].load(SeqCst) == enclave.handle {
                // Each step gives what lies in one large page.
                if frames
                    .first()
                    .is_some_and(|first| first ^ frame >= LARGE_PAGE_SIZE)
                {
                    enclave.books.cursor = index as u64;
                    return false;
                }
                uses[index].store(0, SeqCst);
                frames.push(frame);
            }
            next = index + 1;
        }
        enclave.books.cursor = end as u64;
        end == uses.len()
    }
}
