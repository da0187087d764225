//! The way to the state that this process shares with its forks.

#![allow(
    unsafe_code,
    reason = "keeps a lock, a heap and a structure in shared memory"
)]

use core::cell::UnsafeCell;
use core::hint::spin_loop;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use talc::TalcCell;
use talc::source::Manual;
use veil_abi::enc::PROT_READ;
use veil_abi::enc::inside::{MAP_ALIAS, MAP_NONE};
use veil_family::{Area as _, Family, Id};
use veil_window::Failure;

use crate::sys::area::{self, Area};
use crate::sys::errno::{ENOMEM, Result};
use crate::sys::layout::{CHILD_TOKEN, FAMILY, FAMILY_HEAP, FAMILY_PAGES, PAGE, TOKEN};
use crate::sys::sleep::Turn;
use crate::sys::slot::{self, Slot};
use crate::sys::word::Word;
use crate::sys::{boot, end, gate, outside, sync, window};

/// A holder that has not let go by then has likely been pre-empted.
const SPINS: u32 = 200;

#[repr(C)]
struct Shared {
    /// The token of the member that holds it, or 0.
    lock: AtomicU64,
    heap: TalcCell<Manual>,
    family: UnsafeCell<Option<Family>>,
}

const _: () = assert!(size_of::<Shared>() as u64 <= PAGE);

static MEMBER: Word = Word::new(0);
/// Before the first member has joined there is one thread, and any value will do.
static OWN_TOKEN: Word = Word::new(1);

fn shared() -> &'static Shared {
    // SAFETY: `start` has written it, and it stays mapped.
    unsafe { &*(FAMILY.start as *const Shared) }
}

/// The family's heap, for a thread that is within [`with`].
pub fn heap() -> Option<&'static TalcCell<Manual>> {
    slot::current()
        .is_in_family
        .load(Relaxed)
        .then(|| &shared().heap)
}

pub fn member() -> Id {
    MEMBER.get()
}

/// # Safety
/// It must be called once, before all else in this module.
pub unsafe fn start() -> Result<()> {
    let size = (FAMILY_HEAP.end - FAMILY_HEAP.start) as usize;
    // SAFETY: nothing else uses the area yet.
    unsafe {
        area::map()?;
        (FAMILY.start as *mut Shared).write(Shared {
            lock: AtomicU64::new(0),
            heap: TalcCell::new(Manual),
            family: UnsafeCell::new(None),
        });
        (shared().heap.claim(FAMILY_HEAP.start as *mut u8, size)).ok_or(ENOMEM)?;
    }
    locked(&mut |family| *family = Some(Family::new(&Area, FAMILY_PAGES)));
    admit(None).map(become_member)
}

/// Runs `action` under the family's lock. All that it allocates is the family's, so it must change no
/// collection of the process's own. It must neither wait, nor take another lock, nor ask Linux.
pub fn with<T: Copy>(action: impl FnOnce(&mut Family) -> T) -> T {
    let (mut action, mut result) = (Some(action), None);
    locked(&mut |family| {
        result = action
            .take()
            .zip(family.as_mut())
            .map(|(action, it)| action(it))
    });
    result.expect("the family has started")
}

/// It is not generic, so that there is one copy of it. Every enclave's start hashes the runtime.
#[inline(never)]
fn locked(action: &mut dyn FnMut(&mut Option<Family>)) {
    let due = sync::without_fork(|| {
        let slot = slot::current();
        acquire(slot);
        // SAFETY: this thread holds the lock.
        let family = unsafe { &mut *shared().family.get() };
        action(family);
        let due = family.as_mut().and_then(Family::take_due);
        shared().lock.store(0, Release);
        set_busy(slot, false);
        due
    });
    for (word, bits) in (0..).zip(due.iter().flatten()) {
        for bit in (0..u64::BITS).filter(|bit| bits >> bit & 1 != 0) {
            Turn::in_family((word * u64::BITS + bit).into()).wake_all();
        }
    }
}

/// While a thread is busy, neither Linux nor another thread stops it.
fn set_busy(slot: &Slot, is_busy: bool) {
    window::control_of(slot).busy.store(is_busy.into(), SeqCst);
    slot.is_in_family.store(is_busy, SeqCst);
}

fn acquire(slot: &Slot) {
    let lock = &shared().lock;
    loop {
        set_busy(slot, true);
        for _ in (0..SPINS).take_while(|_| !end::is_announced_by_another(slot)) {
            if lock
                .compare_exchange(0, OWN_TOKEN.get(), Acquire, Relaxed)
                .is_ok()
            {
                return;
            }
            spin_loop();
        }
        set_busy(slot, false);
        outside::pause();
        let holder = lock.load(SeqCst);
        if holder != 0 && !Area.is_mapped(holder) && lock.load(SeqCst) == holder {
            end::fail(Failure::BrokenFamily);
        }
    }
}

/// A member that no process is yet.
#[derive(Clone, Copy)]
pub struct Newcomer {
    member: Id,
    token: u64,
}

fn admit(parent: Option<Id>) -> Result<Newcomer> {
    with(|family| {
        let (member, token) = family.join(parent)?;
        if !boot::is_vault() {
            let place = CHILD_TOKEN..CHILD_TOKEN + PAGE;
            // SAFETY: nothing reads that page.
            let mapped = unsafe { gate::map(place, MAP_ALIAS | PROT_READ, token) };
            mapped.inspect_err(|_| family.leave(member))?;
        }
        Ok(Newcomer { member, token })
    })
}

fn become_member(newcomer: Newcomer) {
    MEMBER.set(newcomer.member);
    OWN_TOKEN.set(newcomer.token);
    // SAFETY: nothing reads those pages.
    unsafe { gate::relocate(CHILD_TOKEN..CHILD_TOKEN + PAGE, TOKEN) }.expect("to move the token");
}

/// Forks the enclave, and returns true in the copy. That holds all that this process does. No other
/// thread may be in the runtime's locks.
pub fn fork() -> Result<bool> {
    // A sandbox gets a copy of the area, and so a family of its own.
    if boot::is_vault() {
        return gate::fork();
    }
    let child = admit(Some(member()))?;
    let result = gate::fork();
    if result == Ok(true) {
        become_member(child);
        return result;
    }
    // SAFETY: nothing reads that page.
    unsafe { gate::map(CHILD_TOKEN..CHILD_TOKEN + PAGE, MAP_NONE, 0) }.expect("to unmap the token");
    if result.is_err() {
        with(|family| family.leave(child.member));
    }
    result
}

/// Lets go of all that this process holds. Its other threads never come back from [`with`].
pub fn leave() {
    sync::without_fork(|| {
        end::announce();
        with(|family| family.leave(member()));
    });
}
