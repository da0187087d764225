//! Copies an enclave at its own request, in steps, while none of its threads can run.
//!
//! Private pages are shared until they are written. A vault's are copied at once: a later copy
//! would change a count that its relatives, and through them Linux, could see.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use veil_abi::enc::ADDRESS_END;
use veil_abi::enc::inside::{ERROR_DECLINED, VECTOR_NO_LOAN};
use veil_abi::enc::service::{ENC_MAX_FRAMES, EncReply, EncRequest};
use veil_service::Error;
use veil_space::{
    Enclave, Entry, Kind, Leaf, Memory, NoFrames, Openness, Phase, Space, Thread, Waiting,
};

use crate::books::Books;
use crate::claim::Claimed;
use crate::requests::finish;
use crate::teardown::next_used;
use crate::{Donated, Enc, words};

fn full(_: NoFrames) -> Error {
    Error::FULL
}

/// How many entries that need no frame cost as much as one that does.
const SHARED_FOR_A_COPY: usize = 32;

/// Gives the copy entries that need no frame, up to the first that does, and says how many. No vCPU
/// has the original's tables loaded, so taking away the right to write needs no flush.
fn share(from: &[AtomicU64], to: Leaf, original: Enclave<Donated>, inherited: &mut u64) -> usize {
    let (memory, is_vault) = (original.memory, original.is_vault().load(Relaxed) != 0);
    let is_shared = |&(from, to): &(&AtomicU64, &AtomicU64)| {
        let mut bits = from.load(Relaxed);
        match Entry::decode(bits) {
            Entry::Frame { kind, address, .. } => match kind {
                Kind::Private if !is_vault && memory.change_use(address, 0, 2) => {
                    bits = Entry::inherit(bits);
                    from.store(bits, Relaxed);
                    *inherited += 1;
                }
                Kind::Private | Kind::Outside => return false,
                _ if memory.count_up(address).is_none() => return false,
                _ => *inherited += u64::from(kind == Kind::Inherited),
            },
            Entry::Promised {
                kind: Kind::Shared, ..
            }
            | Entry::Table(_)
            | Entry::Family(_) => return false,
            _ => (),
        }
        to.store(bits, Relaxed);
        true
    };
    let pairs = from.iter().zip(to.cells);
    pairs.take_while(is_shared).count()
}

impl Enc {
    pub(crate) fn fork(
        &self,
        original: &mut Claimed,
        request: &EncRequest,
    ) -> Result<EncReply, Error> {
        if request.address == original.handle || original.openness() != Openness::Open {
            return Err(Error::BAD_REQUEST);
        }
        let mut copy = self.claim(request.address)?;
        let thread = original.thread(request.argument)?;
        if !thread.is_waiting(Waiting::Fork) || copy.phase() != Phase::New {
            return Err(Error::BAD_REQUEST);
        }
        let fork = (thread.handle, copy.books.number);
        match original.phase() {
            Phase::Running if copy.books.measured_end == 0 => {
                original.set_phase(Phase::Frozen);
                (original.books.fork_thread, original.books.fork_copy) = fork;
                (original.books.cursor, original.books.fork_pages) = (0, 0);
                copy.books.measured_end = u64::MAX;
            }
            Phase::Frozen if fork == (original.books.fork_thread, original.books.fork_copy) => (),
            _ => return Err(Error::BAD_REQUEST),
        }
        original.require_empty()?;

        let (from, to) = (original.space()?, copy.space()?);
        let mut work = 0;
        while work < ENC_MAX_FRAMES && original.books.cursor < ADDRESS_END {
            work += self.copy_next(&from, &to, &mut original.books)?;
        }
        if original.books.cursor < ADDRESS_END {
            return Ok(EncReply {
                incomplete: 1,
                ..EncReply::default()
            });
        }

        let twin = Thread::create(&to, thread.stack()).map_err(full)?;
        words::copy(twin.state(), thread.state());
        finish(twin, 1);
        finish(*thread, 0);
        twin.release(self.memory());
        copy.books.identity = original.books.identity;
        // Shared pages leave memory only when both have evicted them.
        copy.books.clock_hand = original.books.clock_hand;
        copy.is_vault()
            .store(original.is_vault().load(Relaxed), Relaxed);
        copy.entry_point()
            .store(original.entry_point().load(Relaxed), Relaxed);
        copy.set_phase(Phase::Running);
        original.set_phase(Phase::Running);
        Ok(EncReply {
            thread: twin.handle,
            pages: original.books.fork_pages,
            ..EncReply::default()
        })
    }

    /// Copies the next entries that are in use, moves the cursor past them, and says how much work
    /// that was.
    fn copy_next(
        &self,
        from: &Space<Donated>,
        to: &Space<Donated>,
        books: &mut Books,
    ) -> Result<usize, Error> {
        let cursor = &mut books.cursor;
        let (address, mut slot) = next_used(from, *cursor);
        // A recall or a loan between two steps may have split an entry. Only the gate joins any.
        match slot.get() {
            entry @ (Entry::Empty | Entry::Family(_)) => {
                if entry != Entry::Empty {
                    to.join_family_of(from);
                }
                *cursor = slot.end(address);
                return Ok(1);
            }
            // Both must see one frame, so it is needed now. The copy pays for it and its tables.
            Entry::Promised {
                kind: Kind::Shared, ..
            } => {
                while from.populate(address).is_err() {
                    from.free(to.take().map_err(full)?);
                }
                slot = from.find(address);
            }
            _ => (),
        }
        let target = to.carve(address, slot.end(address)).map_err(full)?;
        // The upper half of the top table is the gate's.
        let most = (ADDRESS_END - address).div_ceil(slot.span) as usize;
        let cells = &slot.cells[..most.min(slot.cells.len())];
        let count = share(cells, target, from.enclave, &mut books.fork_pages);
        if count != 0 {
            *cursor = address + count as u64 * slot.span;
            return Ok(count.div_ceil(SHARED_FOR_A_COPY));
        }
        target.set(match slot.get() {
            // Linux should have recalled it. Now it does not learn where the page lies.
            Entry::Frame {
                kind: kind @ Kind::Outside,
                protection,
                ..
            } => Entry::Promised {
                kind,
                protection,
                offset: 0,
            },
            Entry::Frame {
                kind: Kind::Shared, ..
            } => return Err(Error::TOO_LARGE),
            // It is a vault's, or too many entries lead to it.
            Entry::Frame {
                protection,
                address,
                ..
            } => Entry::private(to.take_copy_of(address).map_err(full)?, protection),
            entry => entry,
        });
        *cursor = target.end(address);
        Ok(1)
    }

    pub(crate) fn decline(&self, enclave: &Claimed, thread: u64) -> Result<(), Error> {
        if enclave.openness() == Openness::Sealed {
            return Ok(());
        }
        let thread = enclave.thread(thread)?;
        if thread.is_waiting(Waiting::Loan) {
            thread.set_upcall([VECTOR_NO_LOAN, 0, thread.wanted().load(Relaxed)]);
            thread.set_waiting(Waiting::Nothing);
        } else if [Waiting::Service, Waiting::Unmapping, Waiting::Fork]
            .into_iter()
            .any(|waiting| thread.is_waiting(waiting))
        {
            finish(*thread, ERROR_DECLINED);
        }
        if enclave.phase() == Phase::Frozen && enclave.books.fork_thread == thread.handle {
            enclave.set_phase(Phase::Running);
        }
        Ok(())
    }
}
