//! The operations that a thread asks for with `int 32`.

use core::sync::atomic::Ordering::SeqCst;

use veil_abi::enc::gate::{EXIT_NEEDS_FORK, EXIT_NEEDS_SERVICE, EXIT_YIELDED};
use veil_abi::enc::inside::{
    ERROR_BAD_REQUEST, MAP_NONE, MAP_OUTSIDE, MAP_PRIVATE, MAP_SHARED, OP_END, OP_FIRST_OF_SERVICE,
    OP_FORK, OP_MAP, OP_NEW_THREAD, OP_PROTECT, OP_YIELD,
};
use veil_abi::enc::{ADDRESS_END, END_FIRST_OWN, PROT_ALL};
use veil_space::{Entry, Kind, Openness, PAGE_SIZE, Registers, Space, Thread, Waiting, range_end};

use crate::{Exit, Processor, Visit};

/// How many entries change in one go, since interrupts wait meanwhile.
const STEP: usize = 128;

impl<P: Processor> Visit<P> {
    pub(crate) fn operate(self, registers: &mut Registers) -> Result<(), Exit> {
        registers.rip -= Registers::OP_LENGTH;
        let (first, second) = (registers.rdi, registers.rsi);
        let result = match registers.rax {
            OP_MAP | OP_PROTECT => return self.change(registers),
            OP_YIELD => {
                registers.finish_op(0);
                self.thread.set_waiting(Waiting::Argument);
                return Err(Exit(EXIT_YIELDED, [first, 0, 0]));
            }
            OP_NEW_THREAD if first < second && second <= ADDRESS_END => {
                self.new_thread([first, second])?
            }
            OP_END if first >= END_FIRST_OWN => return self.kill(first),
            OP_FORK => return self.ask(Waiting::Fork, EXIT_NEEDS_FORK),
            OP_FIRST_OF_SERVICE.. if self.own_page(&self.lock()?, first)?.is_some() => {
                return self.ask(Waiting::Service, EXIT_NEEDS_SERVICE);
            }
            _ => ERROR_BAD_REQUEST,
        };
        registers.finish_op(result);
        Ok(())
    }

    #[inline(never)]
    fn new_thread(self, stack: [u64; 2]) -> Result<u64, Exit> {
        let space = self.lock()?;
        // Linux can find out which frames are threads, so a vault could signal with them.
        if !self.is_open() {
            return Ok(ERROR_BAD_REQUEST);
        }
        let thread = Thread::create(&space, stack)?;
        thread.release(self.enclave.memory);
        Ok(thread.handle)
    }

    fn is_open(self) -> bool {
        self.enclave.openness() == Openness::Open
    }

    fn ask(self, waiting: Waiting, exit: u64) -> Result<(), Exit> {
        self.thread.set_waiting(waiting);
        Err(Exit::plain(exit))
    }

    /// What a request to map would put in each entry.
    fn promise(self, registers: &Registers) -> Option<Entry> {
        let (kind, offset) = match registers.rdx & !PROT_ALL {
            MAP_NONE => return Some(Entry::Empty),
            MAP_PRIVATE => (Kind::Private, 0),
            MAP_SHARED if self.is_open() => (Kind::Shared, 0),
            MAP_OUTSIDE if self.is_open() && registers.r10.is_multiple_of(PAGE_SIZE) => {
                (Kind::Outside, registers.r10.wrapping_sub(registers.rdi))
            }
            _ => return None,
        };
        let protection = registers.rdx & PROT_ALL;
        Some(Entry::Promised {
            kind,
            protection,
            offset,
        })
    }

    /// Takes one step in mapping or protecting, and moves the registers on past it.
    #[inline(never)]
    fn change(self, registers: &mut Registers) -> Result<(), Exit> {
        let space = self.lock()?;
        let replacement = match registers.rax {
            OP_MAP => self.promise(registers).map(Some),
            _ => (registers.rdx <= PROT_ALL).then_some(None),
        };
        let Some((end, replacement)) = range_end(registers.rdi, registers.rsi).zip(replacement)
        else {
            registers.finish_op(ERROR_BAD_REQUEST);
            return Ok(());
        };

        let mut removed = Removed::default();
        let mut result = Ok(());
        for _ in 0..STEP {
            let address = registers.rdi;
            if address == end || result.is_err() {
                break;
            }
            let changed = self.change_one(
                &space,
                address..end,
                replacement,
                registers.rdx,
                &mut removed,
            );
            result = changed.map(|next| {
                registers.rdi = next;
                registers.rsi = (end - next) / PAGE_SIZE;
                registers.r10 = registers.r10.wrapping_add(next - address);
            });
        }
        // A vCPU that enters after this count loads the tables afresh.
        if removed.needs_flush {
            self.enclave
                .memory
                .flush(self.enclave.inside().load(SeqCst) > 1);
        }
        // Until the flush, another thread could have overwritten a free frame's link.
        removed.frames[..removed.count]
            .iter()
            .for_each(|&frame| space.free(frame));
        if registers.rsi == 0 {
            registers.finish_op(0);
        }
        result
    }

    /// Changes the first entry of a range, and gives the address to go on from.
    fn change_one(
        self,
        space: &Space<P>,
        range: core::ops::Range<u64>,
        replacement: Option<Entry>,
        protection: u64,
        removed: &mut Removed,
    ) -> Result<u64, Exit> {
        let mut slot = space.find(range.start);
        let old = slot.get();
        let new = replacement.unwrap_or(old.with_protection(protection));
        if replacement.is_some() && old.involves_others() {
            self.ask(Waiting::Service, EXIT_NEEDS_SERVICE)?;
        }
        if new != old {
            slot = space.carve(range.start, range.end)?;
            slot.set(new);
            if let Entry::Frame { address, .. } = old {
                removed.needs_flush = true;
                removed.frames[removed.count] = address;
                removed.count += usize::from(replacement.is_some());
            }
        }
        Ok(slot.end(range.start).min(range.end))
    }
}

struct Removed {
    needs_flush: bool,
    frames: [u64; STEP],
    count: usize,
}

impl Default for Removed {
    fn default() -> Self {
        Self {
            needs_flush: false,
            frames: [0; STEP],
            count: 0,
        }
    }
}
