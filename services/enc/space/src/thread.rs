//! The record of a thread: all that it had in registers when it last left.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use veil_abi::enc::inside::{USER_CODE_SELECTOR, USER_DATA_SELECTOR, VECTOR_START};
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};

use crate::{FrameWords, Memory, NoFrames, Space, USE_CLAIMED_THREAD, USE_THREAD};

/// A thread's registers, as the gate's entry code leaves them on its stack.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Registers {
    pub rax: u64,
    pub rdi: u64,
    pub rsi: u64,
    pub rdx: u64,
    pub r10: u64,
    pub others: [u64; 10],
    pub vector: u64,
    pub error_code: u64,
    pub rip: u64,
    pub cs: u64,
    pub rflags: u64,
    pub rsp: u64,
    pub ss: u64,
}

impl Registers {
    /// An operation is unfinished while RIP is at its instruction, which then simply runs again.
    pub const OP_LENGTH: u64 = 2;

    pub fn finish_op(&mut self, result: u64) {
        self.rax = result;
        self.rip += Self::OP_LENGTH;
    }
}

/// Why a thread left. The service answers only what is still asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    Nothing,
    Argument,
    Service,
    Fork,
    Loan,
    Unmapping,
}

const REGISTERS: usize = 16;
const REGISTER_COUNT: usize = size_of::<Registers>() / 8;
const VECTOR_STATE: usize = 64;

/// Whoever holds this has claimed the thread, and alone uses its record.
#[derive(Clone, Copy)]
pub struct Thread {
    pub handle: u64,
    pub record: &'static FrameWords,
}

impl Thread {
    pub fn claim(memory: impl Memory, handle: u64) -> Option<Self> {
        let is_idle = memory.change_use(handle, USE_THREAD, USE_CLAIMED_THREAD);
        is_idle.then(|| Self::claimed(memory, handle))
    }

    pub fn claimed(memory: impl Memory, handle: u64) -> Self {
        let record = memory.frame(handle);
        Self { handle, record }
    }

    pub fn release(self, memory: impl Memory) {
        memory.change_use(self.handle, USE_CLAIMED_THREAD, USE_THREAD);
    }

    /// Makes a claimed thread from the pool, whose first upcall is its start.
    pub fn create<M: Memory>(space: &Space<M>, stack: [u64; 2]) -> Result<Self, NoFrames> {
        const MXCSR: usize = VECTOR_STATE + 3;
        const DENY_KEY_1: u64 = 0b1100;
        let enclave = space.enclave;
        let thread = Self::claimed(enclave.memory, space.take_zeroed()?);
        thread.enclave().store(enclave.handle, Relaxed);
        let previous = enclave.threads().swap(thread.handle, Relaxed);
        thread.previous().store(previous, Relaxed);
        store(&thread.record[2..], &stack);
        thread.set_upcall([VECTOR_START, 0, 0]);
        thread.set_bases_and_keys([0, 0, DENY_KEY_1]);
        thread.set_registers(Registers {
            cs: USER_CODE_SELECTOR,
            ss: USER_DATA_SELECTOR,
            ..Registers::new_zeroed()
        });
        thread.record[MXCSR].store(0x1f80, Relaxed);
        enclave
            .memory
            .change_use(thread.handle, 0, USE_CLAIMED_THREAD);
        Ok(thread)
    }

    pub fn enclave(self) -> &'static AtomicU64 {
        &self.record[0]
    }

    pub fn previous(self) -> &'static AtomicU64 {
        &self.record[1]
    }

    /// The words that a fork copies: all but the two above.
    pub fn state(self) -> &'static [AtomicU64] {
        &self.record[2..]
    }

    /// The bottom and the top of its stack for upcalls.
    pub fn stack(self) -> [u64; 2] {
        load(&self.record[2..])
    }

    pub fn is_waiting(self, waiting: Waiting) -> bool {
        self.record[4].load(Relaxed) == waiting as u64
    }

    pub fn set_waiting(self, waiting: Waiting) {
        self.record[4].store(waiting as u64, Relaxed);
    }

    pub fn signal(self) -> &'static AtomicU64 {
        &self.record[5]
    }

    /// The vector, error code and address of an upcall that is still to be delivered.
    pub fn upcall(self) -> Option<[u64; 3]> {
        (self.record[6].load(Relaxed) != 0).then(|| load(&self.record[7..]))
    }

    pub fn set_upcall(self, upcall: [u64; 3]) {
        self.record[6].store(1, Relaxed);
        store(&self.record[7..], &upcall);
    }

    pub fn clear_upcall(self) {
        self.record[6].store(0, Relaxed);
    }

    /// Where the range ends that it waits to have unmapped.
    pub fn wanted_end(self) -> &'static AtomicU64 {
        &self.record[14]
    }

    /// The address for which it waits for a loan, or from which it waits to have pages unmapped.
    pub fn wanted(self) -> &'static AtomicU64 {
        &self.record[10]
    }

    /// FS, GS and PKRU.
    pub fn bases_and_keys(self) -> [u64; 3] {
        load(&self.record[11..])
    }

    pub fn set_bases_and_keys(self, values: [u64; 3]) {
        store(&self.record[11..], &values);
    }

    pub fn registers(self) -> Registers {
        transmute!(load::<REGISTER_COUNT>(&self.record[REGISTERS..]))
    }

    pub fn set_registers(self, registers: Registers) {
        let words: [u64; REGISTER_COUNT] = transmute!(registers);
        store(&self.record[REGISTERS..], &words);
    }

    pub fn set_result(self, rax: u64) {
        self.register_words()[offset_of!(Registers, rax) / 8].store(rax, Relaxed);
    }

    /// Laid out as [`Registers`].
    pub fn register_words(self) -> &'static [AtomicU64] {
        &self.record[REGISTERS..][..REGISTER_COUNT]
    }

    /// The area for XSAVE.
    pub fn vector_state(self) -> &'static [AtomicU64] {
        &self.record[VECTOR_STATE..]
    }
}

fn load<const N: usize>(from: &[AtomicU64]) -> [u64; N] {
    core::array::from_fn(|index| from[index].load(Relaxed))
}

fn store(to: &[AtomicU64], words: &[u64]) {
    to.iter()
        .zip(words)
        .for_each(|(to, &word)| to.store(word, Relaxed));
}
