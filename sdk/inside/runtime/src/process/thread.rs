//! What the runtime knows of each of the program's threads.

#![allow(
    unsafe_code,
    reason = "starts a table as zeros, and makes the gate's threads"
)]

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::FUTEX_TID_MASK;
use veil_abi::enc::ADDRESS_END;
use veil_window::{Failure, MAX_THREADS};

use crate::memory::user;
use crate::sys::cpu::{self, VectorState};
use crate::sys::errno::{EINVAL, EPERM, Result};
use crate::sys::frame::Frame;
use crate::sys::slot::{self, Slot};
use crate::sys::sync::Mutex;
use crate::sys::word::Word;
use crate::sys::{boot, end, gate, layout, outside, sleep};

/// The process's ID.
pub static PROCESS: Word = Word::new(0);
/// Held to make a slot live or free, and to ask threads to end.
pub static CENSUS: Mutex<()> = Mutex::new(());

/// All zeros is a slot that was never used.
pub struct Thread {
    /// The gate's thread, or 0.
    handle: Word,
    pub start: Mutex<Option<Box<Start>>>,
    pub id: Word,
    pub clear_id_at: Word,
    pub robust_list: Word,
    /// One more than the place, among the futexes that it waits on, of the one that woke it; or 0.
    pub woken_by: AtomicU32,
    pub signal_mask: Word,
    /// The mask under which a call such as `sigsuspend` was just interrupted, with the signals that
    /// cannot be blocked; or 0.
    pub waiting_mask: Word,
    pub alternate_stack: AlternateStack,
}

pub struct AlternateStack {
    pub start: Word,
    pub size: Word,
    /// `SS_AUTODISARM`, or 0.
    pub flags: Word,
}

impl AlternateStack {
    pub fn disable(&self) {
        self.start.set(0);
        self.size.set(0);
        self.flags.set(0);
    }
}

/// What a new thread takes from its creator.
pub struct Start {
    pub frame: Frame,
    pub vector_state: VectorState,
    pub fs_base: u64,
    pub gs_base: u64,
    pub clear_id_at: u64,
    pub signal_mask: u64,
}

// SAFETY: zeros are valid integers, a free lock and `None`.
static THREADS: [Thread; MAX_THREADS] = unsafe { core::mem::zeroed() };

pub fn current() -> &'static Thread {
    of(slot::current())
}

pub fn of(slot: &Slot) -> &'static Thread {
    &THREADS[slot.index()]
}

pub fn live() -> impl Iterator<Item = &'static Thread> {
    slot::used()
        .iter()
        .filter(|it| it.is_live.load(SeqCst))
        .map(of)
}

/// Ends the enclave unless a thread other than the live ones could have `id`.
pub fn checked_id(id: u64) -> u64 {
    let is_possible = (1..=FUTEX_TID_MASK.into()).contains(&id);
    if !is_possible || live().any(|it| it.id.get() == id && !it.slot().must_end.load(SeqCst)) {
        end::fail(Failure::ImpossibleId);
    }
    id
}

impl Thread {
    pub fn slot(&self) -> &'static Slot {
        slot::at((&raw const *self as usize - THREADS.as_ptr() as usize) / size_of::<Self>())
    }

    pub fn is_current(&self) -> bool {
        core::ptr::eq(self, current())
    }

    /// Leaves nothing of an earlier thread or program.
    pub fn reset(&self, frame: &mut Frame) {
        self.slot().defers_signals.store(false, SeqCst);
        self.clear_id_at.set(0);
        self.robust_list.set(0);
        self.waiting_mask.set(0);
        self.alternate_stack.disable();
        cpu::set_fs_base(0);
        // Direct calls find their stack here. It must count as within that stack.
        let stack = layout::stack(self.slot().index()).end - 64;
        cpu::set_gs_base(if boot::is_from_sdk() { stack } else { 0 });
        VectorState::reset(frame);
    }

    /// Makes this the only thread, as at the start and in the child of a fork.
    pub fn become_only(&self, id: u64) {
        for other in self.slot().others() {
            other.is_live.store(false, SeqCst);
            other.is_outside.store(false, SeqCst);
            other.locks.store(0, SeqCst);
            of(other).handle.set(0);
        }
        self.id.set(0);
        self.id.set(checked_id(id));
        self.slot().is_live.store(true, SeqCst);
        PROCESS.set(id);
    }

    pub fn make_handle(&self) -> Result {
        if self.handle.get() == 0 {
            // SAFETY: no thread has this stack.
            self.handle
                .set(unsafe { gate::new_thread(layout::stack(self.slot().index())) }?);
        }
        Ok(self.handle.get())
    }
}

/// Makes the gate's threads for all slots but the first, and returns their handles.
pub fn reserve_all() -> Result<Vec<u64>> {
    THREADS[1..boot::max_threads()]
        .iter()
        .map(Thread::make_handle)
        .collect()
}

/// Takes over the thread with which the enclave started.
pub fn adopt_first(id: u64, handle: u64) {
    THREADS[0].handle.set(handle);
    THREADS[0].become_only(id);
}

/// Returns once no other thread will touch the program's memory again.
pub fn end_others() {
    let own = slot::current();
    let others = || own.others().filter(|other| other.is_live.load(SeqCst));
    let census = CENSUS.lock();
    if !own.must_end.load(SeqCst) {
        others().for_each(|other| other.must_end.store(true, SeqCst));
    }
    drop(census);
    outside::end_if_asked(own);
    others().for_each(sleep::interrupt);
    while !others().all(|it| it.is_outside.load(SeqCst) && it.locks.load(SeqCst) == 0) {
        outside::pause();
    }
}

pub fn arch_prctl(request: u32, address: u64) -> Result {
    const SET_GS: u32 = 0x1001;
    const SET_FS: u32 = 0x1002;
    const GET_FS: u32 = 0x1003;
    const GET_GS: u32 = 0x1004;
    match request {
        SET_FS | SET_GS if address >= ADDRESS_END => return Err(EPERM),
        SET_GS if boot::is_from_sdk() => return Err(EPERM),
        SET_FS => cpu::set_fs_base(address),
        SET_GS => cpu::set_gs_base(address),
        GET_FS => user::put(address, &cpu::fs_base())?,
        GET_GS => user::put(address, &cpu::gs_base())?,
        _ => return Err(EINVAL),
    }
    Ok(0)
}
