//! The thread that polls for calls, so that they need no switch.
//!
//! It exists only while it pays: a burst of calls starts it if there is a second processor, and it
//! ends when none has come for a moment. Each time that it did not pay, it takes a longer burst.

#![allow(unsafe_code, reason = "starts a thread")]

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use linux_raw_sys::errno::{EFBIG, EIO, EPIPE};
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::{PR_GET_NAME, PR_SET_NAME, PR_SET_VMA};
use veil_calls::Call;
use veil_window::{
    Control, INTERRUPTIBLE, KICK_SIGNAL, NOT_FOR_WORKER, PROGRESS_AWAITED, PROGRESS_DONE,
    PROGRESS_PENDING, Request, Spinner, WORKER_ABSENT, WORKER_BUSY, WORKER_LATE, WORKER_POLLING,
    WORKER_POSTED,
};

use crate::sys::{self, address, failure};
use crate::{arena, calls, credentials, signals, threads};

/// Under two milliseconds. Calls further apart than this are no burst.
const IDLE_TICKS: u64 = 1 << 22;
const SHORTEST_BURST: u32 = 64;
const LONGEST_BURST: u32 = 1 << 14;
/// A call for which a thread spun in vain costs about as much as this many calls save.
const MISS_COST: i64 = 16;
/// The most credit that the worker can save, and so how soon it stops when calls begin to miss it.
const MOST_CREDIT: i64 = 16 * MISS_COST;

static ALLOWED: AtomicBool = AtomicBool::new(true);
static BURST: AtomicU32 = AtomicU32::new(SHORTEST_BURST);
static STARTING: AtomicBool = AtomicBool::new(false);
static ID: AtomicU32 = AtomicU32::new(0);
/// It outlasts `ID`, which Linux clears a moment before the thread is gone.
static LAST_ID: AtomicU32 = AtomicU32::new(0);
static STACK: AtomicU64 = AtomicU64::new(0);
/// Whether the worker no longer has the credentials of the program's threads.
static STALE: AtomicBool = AtomicBool::new(false);
/// The thread for which it makes a call has a signal.
static ATTENTION: AtomicU32 = AtomicU32::new(0);

pub fn forbid() {
    ALLOWED.store(false, SeqCst);
}

/// Forgets the worker. The child of a fork calls it, since it has no such thread.
pub fn forget() {
    ID.store(0, SeqCst);
    LAST_ID.store(0, SeqCst);
    STARTING.store(false, SeqCst);
    arena::common().worker.store(WORKER_ABSENT, SeqCst);
}

/// Linux keeps credentials and the like for each thread, and the worker has those of its starter.
#[allow(non_upper_case_globals, reason = "Linux's names")]
pub fn before(call: &Call) {
    let number = call.number as u32;
    let changes_thread = match number {
        _ if credentials::note(call) => true,
        __NR_prctl => !matches!(call.args[0] as u32, PR_SET_NAME | PR_GET_NAME | PR_SET_VMA),
        __NR_landlock_restrict_self | __NR_lsm_set_self_attr => true,
        __NR_personality | __NR_ioprio_set | __NR_keyctl | __NR_add_key => true,
        _ => false,
    };
    if changes_thread {
        if threads::count() > 1 {
            forbid();
        }
        retire();
    }
    if matches!(number, __NR_unshare | __NR_setns) {
        await_end();
    }
}

/// Keeps the present worker from making any further call.
pub fn retire() {
    STALE.store(true, SeqCst);
}

/// Linux lets only a process of one thread enter some namespaces.
fn await_end() {
    let last = LAST_ID.swap(0, SeqCst);
    if last == 0 || threads::count() > 1 || last == sys::thread_id() {
        return;
    }
    while sys::signal_thread(last, 0) == 0 {
        sys::pause();
    }
    // Linux takes the thread off its last list under a lock, for which this call waits.
    let mut pending = 0_u64;
    // SAFETY: Linux writes only to `pending`.
    unsafe { sys::call(__NR_rt_sigpending, &[address(&raw mut pending), 8]) };
}

/// One thread's run of calls that the worker could have made.
#[derive(Default)]
pub struct Streak {
    length: u32,
    last: u64,
}

impl Streak {
    pub fn extend(&mut self) {
        let now = sys::ticks();
        let is_close = now.wrapping_sub(self.last) < IDLE_TICKS;
        self.last = now;
        // One gap may be only a pre-emption.
        self.length = (self.length + 1).saturating_sub(if is_close { 0 } else { 4 });
        if self.length >= BURST.load(Relaxed) {
            self.length = 0;
            if !STARTING.swap(true, SeqCst) {
                start();
                STARTING.store(false, SeqCst);
            }
        }
    }
}

fn start() {
    if ID.load(SeqCst) != 0 || !ALLOWED.load(SeqCst) || sys::processors() < 2 {
        return;
    }
    if STACK.load(Relaxed) == 0 {
        let stack @ 0.. = arena::open_stack(veil_window::MAX_THREADS) else {
            return;
        };
        STACK.store(stack as u64, Relaxed);
    }
    STALE.store(false, SeqCst);
    let mask = signals::block_all();
    // SAFETY: the last worker has ended, and only one thread at a time gets here.
    let id = unsafe { sys::spawn(0, STACK.load(Relaxed), &ID, main) };
    LAST_ID.store(id.max(0) as u32, SeqCst);
    signals::set_mask(None, mask);
}

extern "C" fn main(_: usize) -> ! {
    let state = &arena::common().worker;
    let change = |from, to| state.compare_exchange(from, to, SeqCst, SeqCst).is_ok();
    let (mut credit, mut served) = (2 * MISS_COST, 0_u64);
    let (mut last, mut spinner) = (sys::ticks(), Spinner::default());
    state.store(WORKER_POLLING, SeqCst);
    loop {
        let seen = state.load(SeqCst);
        if let Some(slot) = seen.checked_sub(WORKER_POSTED) {
            if threads::is_used(slot as usize) && change(seen, WORKER_BUSY) {
                let was_in_time = serve(slot as usize);
                credit = MOST_CREDIT.min(credit + if was_in_time { 1 } else { -MISS_COST });
                served += u64::from(was_in_time);
                (last, spinner) = (sys::ticks(), Spinner::default());
            }
        } else if seen == WORKER_LATE && change(seen, WORKER_POLLING) {
            credit -= MISS_COST;
            last = sys::ticks();
        }
        let is_idle = sys::ticks().wrapping_sub(last) > IDLE_TICKS;
        if is_idle || credit < 0 || is_stale() {
            let posted = state.swap(WORKER_ABSENT, SeqCst).checked_sub(WORKER_POSTED);
            if let Some(slot) = posted.filter(|slot| threads::is_used(*slot as usize)) {
                answer(arena::control(slot as usize), NOT_FOR_WORKER);
            }
            break;
        }
        spinner.spin();
    }
    let burst = if served < MOST_CREDIT as u64 {
        LONGEST_BURST.min(2 * BURST.load(Relaxed))
    } else {
        SHORTEST_BURST
    };
    BURST.store(burst, Relaxed);
    sys::exit_thread()
}

fn is_stale() -> bool {
    STALE.load(SeqCst) || !ALLOWED.load(SeqCst)
}

/// Returns whether the thread was still spinning when its call was done.
fn serve(slot: usize) -> bool {
    let control = arena::control(slot);
    ATTENTION.store(0, SeqCst);
    let result = match Request::load(&control.posted) {
        #[rustfmt::skip]
        Some(Request::Call { flags, number, a, b, c, d, e, f }) if !is_stale() => {
            let call = Call { number, args: [a, b, c, d, e, f] };
            let attention = (flags & INTERRUPTIBLE != 0).then_some(&ATTENTION);
            let result = calls::perform(slot, &call, attention);
            if signals_its_thread(&call, result) { NOT_FOR_WORKER } else { result }
        }
        _ => NOT_FOR_WORKER,
    };
    arena::common().worker.store(WORKER_POLLING, SeqCst);
    answer(control, result)
}

fn answer(control: &Control, result: i64) -> bool {
    control.result.store(result as u64, SeqCst);
    let is_awaited = control.progress.swap(PROGRESS_DONE, SeqCst) == PROGRESS_AWAITED;
    if is_awaited {
        sys::wake(&control.progress);
    }
    !is_awaited
}

/// Such a failure can be repeated. `EIO` is how a terminal answers where `SIGTTIN` is blocked.
fn signals_its_thread(call: &Call, result: i64) -> bool {
    let is_read = [__NR_read, __NR_readv].contains(&(call.number as u32));
    [EPIPE, EFBIG].map(failure).contains(&result) || is_read && result == failure(EIO)
}

/// Sleeps until the worker has made this thread's call, and interrupts it for a signal.
pub fn await_result(control: &Control, attention: Option<&AtomicU32>) -> i64 {
    let progress = &control.progress;
    let _ = progress.compare_exchange(PROGRESS_PENDING, PROGRESS_AWAITED, SeqCst, SeqCst);
    let arguments = [
        address(progress),
        FUTEX_WAIT.into(),
        PROGRESS_AWAITED.into(),
    ];
    while progress.load(SeqCst) == PROGRESS_AWAITED {
        if attention.is_some_and(|attention| attention.load(SeqCst) != 0) {
            ATTENTION.store(1, SeqCst);
            sys::signal_thread(ID.load(SeqCst), KICK_SIGNAL);
            sys::pause();
        } else {
            // SAFETY: Linux only reads.
            unsafe { signals::call_unless(attention, &Call::new(__NR_futex, &arguments)) };
        }
    }
    control.result.load(SeqCst) as i64
}
