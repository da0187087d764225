//! One Linux thread for each thread of the enclave.

#![allow(unsafe_code, reason = "starts threads, and runs the enclave")]

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use linux_raw_sys::errno::{EAGAIN, EBADF, EINTR, EINVAL, ENOTTY};
use linux_raw_sys::general::{__NR_ioctl, __NR_set_tid_address};
use veil_abi::enc::driver::{EXIT_FORKED, EncRun, IOCTL_ENC_RUN};
use veil_abi::enc::gate::{EXIT_ENDED, EXIT_YIELDED};
use veil_window::{KICK_SIGNAL, MAX_THREADS};

use crate::fork::Fork;
use crate::hidden::DEVICE;
use crate::sys::{self, address, failure};
use crate::{arena, client, ending, serve, signals, worker};

/// An [`EncRun`] that a signal handler can write to.
#[repr(C)]
struct Run {
    thread: AtomicU64,
    signal: AtomicU64,
    argument: AtomicU64,
    exit: AtomicU64,
    value: AtomicU64,
    file: AtomicU64,
    busy: AtomicU64,
}

const _: () = assert!(size_of::<Run>() == size_of::<EncRun>());

struct ThreadSlot {
    /// Zero while the slot has no Linux thread.
    id: AtomicU32,
    /// Lets one thread at a time spawn into the slot.
    spawning: AtomicU32,
    stack: AtomicU64,
    first_mask: AtomicU64,
    run: Run,
}

// SAFETY: it holds only integers.
static SLOTS: [ThreadSlot; MAX_THREADS] = unsafe { core::mem::zeroed() };
/// No slot from here on has been used.
static USED: AtomicUsize = AtomicUsize::new(1);
static LIMIT: AtomicUsize = AtomicUsize::new(1);

/// What only one thread uses.
pub struct Own {
    pub slot: usize,
    pub fork: Fork,
    pub streak: worker::Streak,
}

fn used() -> &'static [ThreadSlot] {
    &SLOTS[..USED.load(SeqCst)]
}

pub fn slot_of(id: u32) -> Option<usize> {
    used().iter().position(|slot| slot.id.load(SeqCst) == id)
}

pub fn is_used(slot: usize) -> bool {
    slot < used().len()
}

pub fn count() -> usize {
    let running = |slot: &&ThreadSlot| slot.id.load(SeqCst) != 0;
    used().iter().filter(running).count()
}

pub fn ask_for_upcall(slot: usize) {
    SLOTS[slot].run.signal.store(1, SeqCst);
}

pub fn kick(slot: u64) -> i64 {
    match used().get(slot as usize) {
        Some(slot) => sys::signal_thread(slot.id.load(SeqCst), KICK_SIGNAL),
        None => failure(EINVAL),
    }
}

/// Makes the calling thread the only one, in `slot`, as at the start and in the child of a fork.
pub fn become_only(slot: usize, thread: u64) {
    for other in used() {
        other.id.store(0, SeqCst);
        other.spawning.store(0, SeqCst);
    }
    let own = &SLOTS[slot];
    // SAFETY: Linux will clear an atomic that lasts for ever.
    let id = unsafe { sys::call(__NR_set_tid_address, &[address(&own.id)]) };
    own.id.store(id as u32, SeqCst);
    own.run.thread.store(thread, Relaxed);
}

pub fn run_first(thread: u64, limit: u64) -> ! {
    LIMIT.store(MAX_THREADS.min(limit as usize), Relaxed);
    become_only(0, thread);
    run(0)
}

pub fn spawn(index: u64, thread: u64, mask: u64) -> i64 {
    let index = index as usize;
    if index >= LIMIT.load(Relaxed) || SLOTS[index].spawning.swap(1, SeqCst) != 0 {
        return failure(EAGAIN);
    }
    let result = spawn_into(index, thread, mask);
    SLOTS[index].spawning.store(0, SeqCst);
    result
}

fn spawn_into(index: usize, thread: u64, mask: u64) -> i64 {
    let slot = &SLOTS[index];
    // The runtime frees a slot just before its thread retires.
    while let id @ 1.. = slot.id.load(SeqCst) {
        sys::wait(&slot.id, id);
    }
    if slot.stack.load(Relaxed) == 0 {
        if arena::open_data(index) < 0 {
            return failure(EAGAIN);
        }
        let stack @ 0.. = arena::open_stack(index) else {
            return failure(EAGAIN);
        };
        slot.stack.store(stack as u64, Relaxed);
    }
    USED.fetch_max(index + 1, SeqCst);
    arena::control(index).attention.store(0, SeqCst);
    slot.first_mask.store(mask, Relaxed);
    slot.run.thread.store(thread, Relaxed);
    let own_mask = signals::block_all();
    // SAFETY: the slot's last thread has ended, and no other is being spawned into it.
    let id = unsafe { sys::spawn(index, slot.stack.load(Relaxed), &slot.id, main) };
    signals::set_mask(None, own_mask);
    id
}

extern "C" fn main(slot: usize) -> ! {
    signals::set_mask(None, SLOTS[slot].first_mask.load(Relaxed));
    run(slot)
}

fn run(slot: usize) -> ! {
    let run = &SLOTS[slot].run;
    run.busy.store(address(&arena::control(slot).busy), Relaxed);
    let mut own = Own {
        slot,
        fork: Fork::default(),
        streak: worker::Streak::default(),
    };
    loop {
        let device = DEVICE.get();
        // SAFETY: Linux writes only to `run`.
        let result =
            unsafe { sys::call(__NR_ioctl, &[device, IOCTL_ENC_RUN.into(), address(run)]) };
        let has_moved = || [EBADF, ENOTTY].map(failure).contains(&result) && DEVICE.get() != device;
        if result == failure(EINTR) || has_moved() {
            continue;
        }
        if result < 0 {
            ending::cannot_run(-result as u32);
        }
        let value = run.value.load(Relaxed);
        match run.exit.load(Relaxed) {
            EXIT_YIELDED if value == veil_window::YIELD_FOR_ARENA => {
                run.argument.store(arena::at(0), Relaxed);
            }
            EXIT_YIELDED if value == veil_window::YIELD_FOR_CLIENT && client::is_served() => {
                client::relay_input()
            }
            EXIT_YIELDED => run.argument.store(serve::serve(&mut own) as u64, Relaxed),
            EXIT_FORKED => own.fork.follow(slot, run.file.load(Relaxed), value),
            EXIT_ENDED => ending::follow(value),
            _ => ending::cannot_run(EINVAL),
        }
    }
}
