//! A sandbox's clocks, carried forward from Linux's. A thread cannot yield, so it waits by spinning.

use core::hint::spin_loop;

use veil_window::NO_DEADLINE;

use crate::sys::cpu;
use crate::sys::word::Word;

/// The time-stamp counter and the three clocks, when Linux was last asked.
static LAST_READING: [Word; 4] = [const { Word::new(0) }; 4];
/// Nanoseconds in 2^32 ticks.
static RATE: Word = Word::new(0);

pub fn note_first(reading: [u64; 4]) {
    LAST_READING
        .iter()
        .zip(reading)
        .for_each(|(place, value)| place.set(value));
}

/// The rate is that between the two readings.
pub fn note_last(reading: [u64; 4]) {
    let [ticks, time] =
        [0, 1].map(|it| u128::from(reading[it].saturating_sub(LAST_READING[it].get())));
    RATE.set(((time << 32) / ticks.max(1)) as u64);
    note_first(reading);
}

pub fn read() -> [u64; 4] {
    let (now, mut reading) = (cpu::ticks(), LAST_READING.each_ref().map(Word::get));
    let passed = (u128::from(now.saturating_sub(reading[0])) * u128::from(RATE.get())) >> 32;
    reading = reading.map(|time| time.saturating_add(passed as u64));
    reading[0] = now;
    reading
}

/// Says whether `is_waiting` ceased to hold before the deadline.
pub fn spin(deadline: u64, is_realtime: bool, mut is_waiting: impl FnMut() -> bool) -> bool {
    while is_waiting() {
        if deadline != NO_DEADLINE && read()[1 + usize::from(is_realtime)] >= deadline {
            return false;
        }
        spin_loop();
    }
    true
}

/// The deadline that lies `nanoseconds` ahead.
pub fn after(nanoseconds: u64) -> u64 {
    read()[1].saturating_add(nanoseconds)
}
