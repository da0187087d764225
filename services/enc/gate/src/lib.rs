//! The gate's decisions: what a thread's trap means, and when it must leave for Linux. main.rs
//! connects them to the processor.

#![no_std]
#![forbid(unsafe_code)]

mod edit;
mod family;
mod faults;
mod mapping;
mod ops;

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use veil_abi::enc::gate::{EXIT_BUSY, EXIT_ENDED, EXIT_INTERRUPTED, EXIT_NEEDS_FRAMES};
use veil_abi::enc::inside::{Upcall, VECTOR_OP, VECTOR_SIGNAL};
use veil_abi::enc::{END_BAD_STACK, END_MEMORY_TAMPERED, END_UNSPECIFIED};
use veil_space::{
    Enclave, Memory, NoFrames, Openness, PAGE_SIZE, Phase, Registers, Space, Thread, Waiting,
};

pub const VECTOR_PAGE_FAULT: u64 = 14;
pub const VECTOR_HV: u64 = 28;
pub const VECTOR_VC: u64 = 29;
const PAGE_NOT_VALIDATED: u64 = 0x404;
const RED_ZONE: u64 = 128;
const FLAGS_AT_UPCALL: u64 = 0x202;

pub trait Processor: Memory {
    /// Makes this vCPU, or all of them, forget the enclave's translations.
    fn flush(self, everywhere: bool);
    /// Makes this vCPU forget one page.
    fn flush_page(self, page: u64);
    /// Whether an interrupt waits for Linux.
    fn is_interrupted(self) -> bool;
}

/// One of the `EXIT_` values, and its details.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit(pub u64, pub [u64; 3]);

impl Exit {
    const fn plain(exit: u64) -> Self {
        Self(exit, [0; 3])
    }
}

impl From<NoFrames> for Exit {
    fn from(_: NoFrames) -> Self {
        Self::plain(EXIT_NEEDS_FRAMES)
    }
}

/// A claimed thread that is counted into its enclave, so that neither can be freed.
#[derive(Clone, Copy)]
pub struct Visit<P> {
    pub enclave: Enclave<P>,
    pub thread: Thread,
}

impl<P: Processor> Visit<P> {
    /// Takes Linux's request. The thread's registers are then in its record.
    pub fn begin(
        processor: P,
        [enclave, thread, signal, argument]: [u64; 4],
    ) -> Result<Self, Exit> {
        let thread = Thread::claim(processor, thread).ok_or(Exit::plain(EXIT_BUSY))?;
        let this = Self::of(processor, thread);
        if this.enclave.handle != enclave {
            thread.release(processor);
            return Err(Exit::plain(EXIT_BUSY));
        }
        this.enclave.inside().fetch_add(1, SeqCst);
        if this.enclave.phase() != Phase::Running {
            return Err(this.end(Exit::plain(EXIT_BUSY)));
        }
        thread.signal().fetch_or(signal, Relaxed);
        if thread.is_waiting(Waiting::Argument) {
            thread.set_result(argument);
        }
        thread.set_waiting(Waiting::Nothing);
        Ok(this)
    }

    pub fn of(processor: P, thread: Thread) -> Self {
        let enclave = Enclave::at(processor, thread.enclave().load(Relaxed));
        Self { enclave, thread }
    }

    /// Call once the thread is saved and its page tables are left. Gives what Linux may learn.
    pub fn end(self, exit: Exit) -> Exit {
        let is_sealed = self.enclave.openness() == Openness::Sealed;
        if is_sealed && exit.0 != EXIT_INTERRUPTED {
            self.enclave.set_phase(Phase::Ended(END_UNSPECIFIED));
        }
        let exit = match self.enclave.ending() {
            Some(_) if is_sealed => Exit(EXIT_ENDED, [END_UNSPECIFIED, 0, 0]),
            Some(reason) => Exit(EXIT_ENDED, [reason, 0, 0]),
            None => exit,
        };
        self.enclave.inside().fetch_sub(1, SeqCst);
        self.thread.release(self.enclave.memory);
        exit
    }

    /// Deals with a trap from ring 3. `address` is that of a page fault.
    pub fn handle(self, registers: &mut Registers, address: u64) -> Result<(), Exit> {
        let (vector, error_code) = (registers.vector, registers.error_code);
        match vector {
            VECTOR_HV => return Err(Exit::plain(EXIT_INTERRUPTED)),
            VECTOR_OP => return self.operate(registers),
            VECTOR_PAGE_FAULT if self.mend(address, error_code)? => return Ok(()),
            VECTOR_PAGE_FAULT => self.thread.set_upcall([vector, error_code, address]),
            VECTOR_VC if error_code == PAGE_NOT_VALIDATED => return self.kill(END_MEMORY_TAMPERED),
            _ => self.thread.set_upcall([vector, error_code, 0]),
        }
        Ok(())
    }

    /// The last step before ring 3: turns the thread to the entry point if an upcall is due.
    #[inline(always)]
    pub fn deliver(self, registers: &mut Registers) -> Result<(), Exit> {
        if let Some(reason) = self.enclave.ending() {
            return self.kill(reason);
        }
        let [bottom, top] = self.thread.stack();
        let is_nested = bottom < registers.rsp && registers.rsp <= top;
        if self.thread.upcall().is_none() && (self.thread.signal().load(Relaxed) == 0 || is_nested)
        {
            return Ok(());
        }
        self.turn_to_upcall(registers, is_nested)
    }

    #[inline(never)]
    fn turn_to_upcall(self, registers: &mut Registers, is_nested: bool) -> Result<(), Exit> {
        let ([bottom, top], pending) = (self.thread.stack(), self.thread.upcall());
        let [vector, error_code, address] = pending.unwrap_or([VECTOR_SIGNAL, 0, 0]);
        // Aligned to its own size, the record lies within one page.
        let size = size_of::<Upcall>() as u64;
        let above = if is_nested {
            registers.rsp.saturating_sub(RED_ZONE)
        } else {
            top
        };
        let place = (above - above % size).saturating_sub(size);
        let space = self.lock()?;
        let Some(frame) = self.own_page(&space, place)?.filter(|_| place >= bottom) else {
            return self.kill(END_BAD_STACK);
        };
        let Registers {
            rip,
            cs,
            rflags,
            rsp,
            ss,
            ..
        } = *registers;
        let words = &self.enclave.memory.frame(frame)[(place % PAGE_SIZE / 8) as usize..];
        for (word, value) in words
            .iter()
            .zip([vector, error_code, address, rip, cs, rflags, rsp, ss])
        {
            word.store(value, Relaxed);
        }
        match pending {
            Some(_) => self.thread.clear_upcall(),
            None => self.thread.signal().store(0, Relaxed),
        }
        registers.rip = self.enclave.entry_point().load(Relaxed);
        (registers.rsp, registers.rflags) = (place, FLAGS_AT_UPCALL);
        Ok(())
    }

    fn kill<T>(self, reason: u64) -> Result<T, Exit> {
        self.enclave.set_phase(Phase::Ended(reason));
        Err(Exit::plain(EXIT_ENDED))
    }

    fn is_open(self) -> bool {
        self.enclave.openness() == Openness::Open
    }

    /// Whether another vCPU may have the enclave's translations. One that enters after this count
    /// loads the tables afresh.
    fn has_company(self) -> bool {
        self.enclave.inside().load(SeqCst) > 1
    }

    fn lock(self) -> Result<Space<P>, Exit> {
        self.wait_for(|| self.enclave.try_lock())
    }

    /// The holder of a lock never leaves for Linux with it, so the wait is short.
    fn wait_for<T>(self, lock: impl Fn() -> Option<T>) -> Result<T, Exit> {
        loop {
            match lock() {
                Some(locked) => return Ok(locked),
                None if self.enclave.memory.is_interrupted() => {
                    return Err(Exit::plain(EXIT_INTERRUPTED));
                }
                None => core::hint::spin_loop(),
            }
        }
    }
}
