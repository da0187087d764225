//! Linux's clocks, carried forward by the time-stamp counter so that reading one needs no switch.
//!
//! Linux and the host can make time say anything. All that holds is that the monotonic clocks never
//! go back.

use crate::sys::sync::Mutex;
use crate::sys::{cpu, outside};

pub const SECOND: u64 = 1_000_000_000;
/// The longest that a reading is carried forward, and so how late a step of Linux's clock is seen.
const LONGEST_REACH: u64 = SECOND / 4;
/// The rate is measured over at most this long, so that it follows Linux's adjustments.
const LONGEST_BASE: u64 = 16 * SECOND;

#[derive(Clone, Copy)]
pub enum Clock {
    Monotonic,
    Realtime,
    Boot,
}

#[derive(Clone, Copy)]
struct Reading {
    ticks: u64,
    times: [u64; 3],
}

struct State {
    /// An earlier reading, against which the rate is measured.
    base: Option<Reading>,
    last: Reading,
    /// Nanoseconds in 2^32 ticks.
    rate: u64,
    /// For how many ticks `last` is good.
    reach: u64,
    /// The latest time that each clock gave.
    given: [u64; 3],
}

static STATE: Mutex<State> = Mutex::new(State {
    base: None,
    last: Reading {
        ticks: 0,
        times: [0; 3],
    },
    rate: 0,
    reach: 0,
    given: [0; 3],
});

impl State {
    fn take(&mut self, reading: Reading) {
        let base = *self.base.get_or_insert(reading);
        let ticks = reading.ticks.saturating_sub(base.ticks);
        let time = reading.times[0].saturating_sub(base.times[0]);
        self.reach = 0;
        if ticks > 0 && time > 0 {
            self.rate = ((u128::from(time) << 32) / u128::from(ticks)) as u64;
            // Over a part of the base, the rate adds less error than one reading has.
            let reach = (time / 2).min(LONGEST_REACH);
            self.reach = (u128::from(ticks) * u128::from(reach) / u128::from(time)) as u64;
        }
        if time > LONGEST_BASE {
            self.base = Some(reading);
        }
        self.last = reading;
    }

    fn give(&mut self, clock: Clock, ticks: u64) -> u64 {
        let passed = ((u128::from(ticks) * u128::from(self.rate)) >> 32) as u64;
        let time = self.last.times[clock as usize].saturating_add(passed);
        let time = time.min(i64::MAX as u64);
        let given = &mut self.given[clock as usize];
        // The real-time clock may be set back, but must not jitter.
        let was_set = matches!(clock, Clock::Realtime) && time + SECOND / 1000 < *given;
        *given = if was_set { time } else { time.max(*given) };
        *given
    }
}

/// In nanoseconds.
pub fn now(clock: Clock) -> u64 {
    let mut state = STATE.lock();
    let ticks = cpu::ticks().wrapping_sub(state.last.ticks);
    if ticks < state.reach {
        return state.give(clock, ticks);
    }
    drop(state);
    let [ticks, times @ ..] = outside::read_clocks();
    let mut state = STATE.lock();
    state.take(Reading { ticks, times });
    let passed = cpu::ticks().saturating_sub(ticks).min(state.reach);
    state.give(clock, passed)
}

/// In nanoseconds since 1970.
pub fn date() -> i64 {
    now(Clock::Realtime) as i64
}

/// Has the next reading come from Linux, since a clock may have been set.
pub fn forget() {
    STATE.lock().reach = 0;
}
