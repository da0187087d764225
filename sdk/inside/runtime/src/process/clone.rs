//! Starting and ending threads.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::*;
use veil_abi::enc::ADDRESS_END;
use veil_window::Request;
use zerocopy::IntoBytes;

use crate::memory::user;
use crate::process::futex::{queue, robust};
use crate::process::signal::masks;
use crate::process::thread::{self, CENSUS, Start};
use crate::sys::cpu::{self, VectorState};
use crate::sys::errno::*;
use crate::sys::frame::Frame;
use crate::sys::layout::PAGE;
use crate::sys::sleep::{self, Patience};
use crate::sys::{boot, outside, slot};

#[derive(Default)]
pub struct Arguments {
    /// With the signal for the parent in the lowest byte.
    pub flags: u64,
    pub stack: u64,
    pub parent_id_at: u64,
    pub child_id_at: u64,
    pub pidfd_at: u64,
    pub fs_base: u64,
}

impl Arguments {
    pub fn of_clone(
        [flags, stack, parent_id_at, child_id_at, fs_base, _]: [u64; 6],
    ) -> Result<Self> {
        let both = u64::from(CLONE_PIDFD | CLONE_PARENT_SETTID);
        require(flags & both != both, EINVAL)?;
        let flags = flags & u64::from(u32::MAX);
        Self {
            flags,
            stack,
            parent_id_at,
            child_id_at,
            pidfd_at: parent_id_at,
            fs_base,
        }
        .checked()
    }

    pub fn of_clone3(address: u64, size: u64) -> Result<Self> {
        require(size <= PAGE, E2BIG)?;
        require(size >= CLONE_ARGS_SIZE_VER0.into(), EINVAL)?;
        let mut words = [0_u64; PAGE as usize / 8];
        user::read(address, &mut words.as_mut_bytes()[..size as usize])?;
        let [
            flags,
            pidfd_at,
            child_id_at,
            parent_id_at,
            signal,
            stack,
            stack_size,
            fs_base,
            _,
            ids,
            _,
            later @ ..,
        ] = words;
        require(later.iter().all(|it| *it == 0), E2BIG)?;
        let is_whole = (stack == 0) == (stack_size == 0) && ids == 0 && signal <= 64;
        let has_signal = signal != 0 && flags & u64::from(CLONE_THREAD) != 0;
        require(
            is_whole && !has_signal && flags & u64::from(CSIGNAL | CLONE_DETACHED) == 0,
            EINVAL,
        )?;
        let stack = stack.checked_add(stack_size).ok_or(EINVAL)?;
        Self {
            flags: flags | signal,
            stack,
            parent_id_at,
            child_id_at,
            pidfd_at,
            fs_base,
        }
        .checked()
    }

    fn checked(self) -> Result<Self> {
        require(self.given(CLONE_SETTLS, self.fs_base) < ADDRESS_END, EPERM).map(|()| self)
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    /// `value` if the caller gave `flag`, and otherwise 0.
    pub fn given(&self, flag: u32, value: u64) -> u64 {
        if self.has(flag) { value } else { 0 }
    }
}

pub fn create(frame: &Frame, arguments: &Arguments) -> Result {
    const NEEDED: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
    const OPTIONAL: u32 = CLONE_SYSVSEM
        | CLONE_SETTLS
        | CLONE_PARENT_SETTID
        | CLONE_CHILD_SETTID
        | CLONE_CHILD_CLEARTID
        | CLONE_DETACHED
        | CSIGNAL;
    require(
        arguments.flags & !u64::from(OPTIONAL) == NEEDED.into(),
        EINVAL,
    )?;
    let mut start = Box::new(Start {
        frame: *frame,
        vector_state: VectorState::of(frame),
        fs_base: cpu::fs_base(),
        gs_base: cpu::gs_base(),
        clear_id_at: arguments.given(CLONE_CHILD_CLEARTID, arguments.child_id_at),
        signal_mask: masks::current(),
    });
    start.frame.registers.rax = 0;
    if arguments.stack != 0 {
        start.frame.upcall.rsp = arguments.stack;
    }
    if arguments.has(CLONE_SETTLS) {
        start.fs_base = arguments.fs_base;
    }

    // Linux may keep this waiting, but only for a thread that is about to retire.
    let _census = CENSUS.lock();
    require(!slot::current().must_end.load(SeqCst), EAGAIN)?;
    let mut slots = (0..boot::max_threads()).map(slot::at);
    let slot = slots.find(|it| !it.is_live.load(SeqCst)).ok_or(EAGAIN)?;
    let thread = thread::of(slot);
    slot.mark_used();
    let handle = thread.make_handle().map_err(|_| EAGAIN)?;
    // A thread that was asked to end may never have taken its own.
    *thread.start.lock() = None;
    slot.must_end.store(false, SeqCst);
    let id = thread::checked_id(outside::request(Request::Spawn {
        slot: slot.index() as u64,
        thread: handle,
        mask: start.signal_mask,
    })?);
    thread.id.set(id);
    slot.is_live.store(true, SeqCst);
    for place in [
        arguments.given(CLONE_PARENT_SETTID, arguments.parent_id_at),
        arguments.given(CLONE_CHILD_SETTID, arguments.child_id_at),
    ] {
        let _ = user::put_if(place, &(id as u32));
    }
    *thread.start.lock() = Some(start);
    sleep::unpark(slot);
    Ok(id)
}

/// The first thing that a new thread does. Linux can run it before its creator has finished.
pub fn begin(frame: &mut Frame) {
    let thread = thread::current();
    let start = loop {
        let _ = sleep::park_until(Patience::ENDLESS, || thread.start.lock().is_some());
        let mut start = thread.start.lock();
        if let Some(start) = start.take_if(|_| !thread.slot().must_end.load(SeqCst)) {
            break start;
        }
        drop(start);
        outside::end_if_asked(thread.slot());
    };
    thread.reset(frame);
    *frame = start.frame;
    start.vector_state.restore(frame);
    cpu::set_fs_base(start.fs_base);
    if !boot::is_from_sdk() {
        cpu::set_gs_base(start.gs_base);
    }
    thread.clear_id_at.set(start.clear_id_at);
    masks::inherit(start.signal_mask);
}

/// Returns if this is the last thread, so that the process must end. An error means that a signal must
/// be delivered first.
pub fn exit() -> Result<()> {
    let (thread, slot) = (thread::current(), slot::current());
    masks::set(!0)?;
    robust::release(thread);
    let clear_id_at = thread.clear_id_at.get();
    // A thread that sees this one end cannot look for a slot until this one is free.
    let census = CENSUS.lock();
    if !slot.must_end.load(SeqCst) {
        if thread::live().all(|it| it.is_current() || it.slot().must_end.load(SeqCst)) {
            return Ok(());
        }
        if user::put(clear_id_at, &0_u32).is_ok() {
            let _ = queue::wake_one(clear_id_at);
        }
    }
    slot.is_live.store(false, SeqCst);
    drop(census);
    outside::retire(slot)
}
