//! All that leaves the enclave.

use core::fmt::{self, Write};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use spin::Once;
use veil_calls::{Call, Lie};
use veil_window::*;

use crate::sys::errno::{self, Result};
use crate::sys::slot::{self, Slot};
use crate::sys::window::{Data, common, control_of};
use crate::sys::word::Word;
use crate::sys::{cpu, end, gate, layout, machine};

/// A thread spins for the worker for as long as this many synchronous calls take. That outlasts an
/// interrupt of the worker, on a fast machine as on a slow one.
const PATIENCE: u64 = 8;

/// The fewest ticks that a synchronous call has taken.
static QUICKEST_CALL: Word = Word::new(1 << 20);
static STAND_IN: Once<&'static dyn Outside> = Once::new();

/// Whoever carries out the runtime's requests. Nothing that it returns is trusted.
pub trait Outside: Sync {
    fn ask(&self, request: Request) -> i64;

    /// Makes a system call, whose pointers are into the window. `flags` are those of [`Request::Call`].
    fn call(&self, call: &Call, flags: u64) -> i64;
}

/// The Linux process around the enclave.
struct Linux;

impl Outside for Linux {
    fn ask(&self, request: Request) -> i64 {
        let slot = slot::current();
        request.store(&control_of(slot).words);
        // Nothing runs in this slot until it is spawned again.
        if let Request::Retire {} = request {
            return gate::leave(YIELD_FOR_REQUEST);
        }
        end_if_asked(slot);
        slot.is_outside.store(true, SeqCst);
        let result = gate::leave(YIELD_FOR_REQUEST);
        slot.is_outside.store(false, SeqCst);
        end_if_asked(slot);
        result
    }

    /// The worker makes the call if `flags` allow that and it is polling.
    fn call(&self, call: &Call, flags: u64) -> i64 {
        let (number, [a, b, c, d, e, f]) = (call.number, call.args);
        #[rustfmt::skip]
        let request = Request::Call { flags, number, a, b, c, d, e, f };
        if flags & SUITS_WORKER != 0
            && let Some(result) = post(request, flags)
        {
            return result;
        }
        let started = cpu::ticks();
        let result = self.ask(request);
        let ticks = cpu::ticks().wrapping_sub(started);
        if ticks < QUICKEST_CALL.get() {
            QUICKEST_CALL.set(ticks);
        }
        result
    }
}

fn post(request: Request, flags: u64) -> Option<i64> {
    let thread = slot::current();
    let (worker, control) = (&common().worker, control_of(thread));
    if worker.load(Relaxed) != WORKER_POLLING || control.attention.load(Relaxed) != 0 {
        return None;
    }
    request.store(&control.posted);
    control.progress.store(PROGRESS_PENDING, Relaxed);
    let posted = WORKER_POSTED + thread.index() as u32;
    let change = |from, to| worker.compare_exchange(from, to, SeqCst, Relaxed).is_ok();
    if !change(WORKER_POLLING, posted) {
        return None;
    }
    let (started, mut spinner) = (cpu::ticks(), Spinner::default());
    let result = loop {
        if control.progress.load(SeqCst) == PROGRESS_DONE {
            break control.result.load(Relaxed) as i64;
        }
        if cpu::ticks().wrapping_sub(started) > PATIENCE * QUICKEST_CALL.get() {
            if change(posted, WORKER_LATE) {
                return None;
            }
            break Linux.ask(Request::AwaitWorker { flags });
        }
        spinner.spin();
    };
    (result != NOT_FOR_WORKER).then_some(result)
}

/// From now on `stand_in` answers, and Linux is never asked again.
pub fn replace(stand_in: &'static dyn Outside) {
    STAND_IN.call_once(|| stand_in);
}

fn current() -> &'static dyn Outside {
    STAND_IN.get().copied().unwrap_or(&Linux)
}

/// Returns the result, unchecked.
pub fn ask(request: Request) -> i64 {
    current().ask(request)
}

/// Returns the result, unchecked.
pub fn call(call: &Call, flags: u64) -> i64 {
    current().call(call, flags)
}

/// For a request that no signal interrupts. The value is unchecked.
pub fn request(request: Request) -> Result {
    match interruptible_request(request) {
        Err(errno::INTERRUPTED | errno::NOT_STARTED) => end::lied(Lie::ImpossibleError),
        result => result,
    }
}

/// The value is unchecked.
pub fn interruptible_request(request: Request) -> Result {
    errno::decode(ask(request))
}

/// Lets other threads run for a moment.
pub fn pause() {
    ask(Request::Pause {});
}

/// Ends this thread if another is running a new program, unless it holds a lock.
pub fn end_if_asked(slot: &Slot) {
    if slot.must_end.load(SeqCst) && slot.locks.load(SeqCst) == 0 {
        slot.is_live.store(false, SeqCst);
        retire(slot)
    }
}

/// Ends the Linux thread of a free slot. It starts afresh when the slot is next used, or when Linux
/// pleases.
pub fn retire(slot: &Slot) -> ! {
    ask(Request::Retire {});
    machine::restart(layout::stack(slot.index()).end)
}

/// The `siginfo_t` of a signal that Linux has for this thread, unchecked.
pub fn take_signal() -> Option<[u64; 16]> {
    let control = control_of(slot::current());
    if control.attention.load(SeqCst) & ATTENTION_SIGNAL == 0 {
        return None;
    }
    let info = core::array::from_fn(|index| control.signal[index].load(Relaxed));
    control.attention.fetch_and(!ATTENTION_SIGNAL, SeqCst);
    Some(info)
}

/// The time-stamp counter, and then the monotonic, real-time and boot clocks, unchecked.
pub fn read_clocks() -> [u64; 4] {
    ask(Request::ReadClocks {});
    let words = &control_of(slot::current()).words;
    core::array::from_fn(|index| words[index].load(Relaxed))
}

/// Writes to standard error. It needs no heap and no lock.
pub fn print(text: fmt::Arguments) {
    struct Printer(usize);
    impl Write for Printer {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let size = text.len().min(SPARE_SIZE as usize - self.0);
            Data::spare().put(self.0, &text.as_bytes()[..size]);
            self.0 += size;
            Ok(())
        }
    }
    let mut printer = Printer(0);
    let _ = printer.write_fmt(text);
    let size = printer.0 as u64;
    ask(Request::Print { size });
}
