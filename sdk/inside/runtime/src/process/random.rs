//! Randomness, straight from the processor. With no state, a fork has nothing to reseed.

use linux_raw_sys::general::{GRND_INSECURE, GRND_NONBLOCK, GRND_RANDOM};

use crate::memory::spans::{MAX_TRANSFER, Spans};
use crate::memory::user::PROGRAM;
use crate::sys::cpu;
use crate::sys::errno::{EINVAL, Result, require};

pub fn getrandom(address: u64, size: u64, flags: u32) -> Result {
    let sources = GRND_RANDOM | GRND_INSECURE;
    let is_known = flags & !(GRND_NONBLOCK | sources) == 0;
    require(is_known && flags & sources != sources, EINVAL)?;
    Spans::flat(PROGRAM, address, size.min(MAX_TRANSFER))?.fill_all(cpu::fill_randomly)
}
