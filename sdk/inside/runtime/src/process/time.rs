//! The calls that read and set clocks.

use linux_raw_sys::general::*;
use veil_calls::Call;

use crate::descriptors::forward;
use crate::memory::user;
use crate::sys::clock::{self, Clock, SECOND, now};
use crate::sys::errno::{EINVAL, Result, require};

/// Forwards a call that may set a clock.
pub fn set(call: &Call) -> Result {
    let result = forward::program(call);
    clock::forget();
    result
}

/// Reads a `timespec` as nanoseconds. One too far off becomes the latest that Linux takes.
pub fn read_timespec(address: u64) -> Result<u64> {
    let [seconds, nanoseconds]: [u64; 2] = user::get(address)?;
    require(seconds as i64 >= 0 && nanoseconds < SECOND, EINVAL)?;
    let time = seconds.saturating_mul(SECOND).saturating_add(nanoseconds);
    Ok(time.min(i64::MAX as u64))
}

pub fn clock_gettime(call: &Call) -> Result {
    let time = now(match call.args[0] as u32 {
        CLOCK_REALTIME | CLOCK_REALTIME_COARSE => Clock::Realtime,
        CLOCK_MONOTONIC | CLOCK_MONOTONIC_COARSE | CLOCK_MONOTONIC_RAW => Clock::Monotonic,
        CLOCK_BOOTTIME => Clock::Boot,
        _ => return forward::program(call),
    });
    user::put(call.args[1], &[time / SECOND, time % SECOND])?;
    Ok(0)
}

pub fn gettimeofday(address: u64, zone: u64) -> Result {
    let time = now(Clock::Realtime);
    user::put_if(address, &[time / SECOND, time % SECOND / 1000])?;
    user::put_if(zone, &[0_u32; 2])?;
    Ok(0)
}

pub fn time(address: u64) -> Result {
    let seconds = now(Clock::Realtime) / SECOND;
    user::put_if(address, &seconds)?;
    Ok(seconds)
}
