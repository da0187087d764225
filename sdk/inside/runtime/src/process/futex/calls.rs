//! `futex`, and the newer calls that take its place.

use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_window::{INTERRUPTIBLE, NO_DEADLINE, REALTIME};

use crate::memory::user;
use crate::process::futex::queue::{self, ANY, Futex};
use crate::process::thread;
use crate::process::time::read_timespec;
use crate::sys::clock::{self, Clock};
use crate::sys::errno::*;
use crate::sys::sleep::Patience;

/// The bits of a waiter that will go on to a lock. They match any wake but mark it apart from a plain one.
const FOR_A_LOCK: u32 = ANY - 1;

impl Futex {
    /// A lock of the kind that Linux would lend priorities for. None is lent. With no patience, it
    /// only tries.
    fn lock(self, patience: Option<Patience>) -> Result<()> {
        let id = thread::current().id.get() as u32;
        let mut waiters = 0;
        loop {
            let old = user::update_atomically(self.address, |old| match old & FUTEX_TID_MASK {
                0 => Some(old | id | waiters),
                owner if owner == id => None,
                _ => Some(old | FUTEX_WAITERS),
            })?;
            match old & FUTEX_TID_MASK {
                0 => return Ok(()),
                owner => require(owner != id, EDEADLK)?,
            }
            let patience = patience.ok_or(EAGAIN)?;
            match self.wait(old | FUTEX_WAITERS, ANY, patience) {
                Ok(()) | Err(EAGAIN) => waiters = FUTEX_WAITERS,
                Err(EINTR | INTERRUPTED) => return Err(NOT_STARTED),
                Err(error) => return Err(error),
            }
        }
    }

    fn unlock(self) -> Result<()> {
        let is_own = |word| word & FUTEX_TID_MASK == thread::current().id.get() as u32;
        let old = user::update_atomically(self.address, |old| is_own(old).then_some(0))?;
        require(is_own(old), EPERM)?;
        // All of them, since one that a signal took away would not pass the wake on.
        self.wake(i32::MAX as u32, ANY);
        Ok(())
    }

    /// Changes the word as `FUTEX_WAKE_OP` encodes it, and gives whether it passed the comparison.
    fn operate(self, code: u32) -> Result<bool> {
        let signed = |field: u32| (field << 20) as i32 >> 20;
        let (mut operand, bound) = (signed(code >> 12) as u32, signed(code));
        if code >> 28 & FUTEX_OP_OPARG_SHIFT != 0 {
            operand = 1 << (operand & 31);
        }
        let (operation, comparison) = (code >> 28 & 7, code >> 24 & 15);
        let is_known = operation <= FUTEX_OP_XOR && comparison <= FUTEX_OP_CMP_GE;
        require(is_known, ENOSYS)?;
        let old = user::update_atomically(self.address, |old| {
            Some(match operation {
                FUTEX_OP_SET => operand,
                FUTEX_OP_ADD => old.wrapping_add(operand),
                FUTEX_OP_OR => old | operand,
                FUTEX_OP_ANDN => old & !operand,
                _ => old ^ operand,
            })
        })? as i32;
        Ok(match comparison {
            FUTEX_OP_CMP_EQ => old == bound,
            FUTEX_OP_CMP_NE => old != bound,
            FUTEX_OP_CMP_LT => old < bound,
            FUTEX_OP_CMP_LE => old <= bound,
            FUTEX_OP_CMP_GT => old > bound,
            _ => old >= bound,
        })
    }
}

pub fn futex([address, operation, value, time, second, last]: [u64; 6]) -> Result {
    let (operation, value, last) = (operation as u32, value as u32, last as u32);
    let is_private = operation & FUTEX_PRIVATE_FLAG != 0;
    let is_realtime = operation & FUTEX_CLOCK_REALTIME != 0;
    let operation = operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME);
    let takes_a_clock = matches!(
        operation,
        FUTEX_WAIT_BITSET | FUTEX_LOCK_PI2 | FUTEX_WAIT_REQUEUE_PI
    );
    require(takes_a_clock || !is_realtime, ENOSYS)?;
    let first = Futex::at(address, is_private)?;
    let second = || Futex::at(second, is_private);
    let patience = || {
        let deadline = match time {
            0 => NO_DEADLINE,
            _ if operation == FUTEX_WAIT => read_timespec(time)? + clock::now(Clock::Monotonic),
            _ => read_timespec(time)?,
        };
        let is_realtime = is_realtime || operation == FUTEX_LOCK_PI;
        let flags = INTERRUPTIBLE | if is_realtime { REALTIME } else { 0 };
        Ok(Patience { flags, deadline })
    };
    let bits = || match operation {
        FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET => require(last != 0, EINVAL).map(|()| last),
        _ => Ok(ANY),
    };
    // Linux wakes one even if it is asked for fewer.
    let wake = |futex: Futex, count: u32| Ok(futex.wake((count as i32).max(1) as u32, bits()?));
    let count = match operation {
        FUTEX_WAIT | FUTEX_WAIT_BITSET => first.wait(value, bits()?, patience()?).map(|()| 0),
        FUTEX_WAKE | FUTEX_WAKE_BITSET => wake(first, value),
        FUTEX_REQUEUE => first.requeue(second()?, [value, time as u32], None),
        FUTEX_CMP_REQUEUE => first.requeue(second()?, [value, time as u32], Some(last)),
        FUTEX_WAKE_OP => {
            let second = second()?;
            let passed = second.operate(last)?;
            Ok(wake(first, value)?
                + if passed {
                    wake(second, time as u32)?
                } else {
                    0
                })
        }
        FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => first.lock(Some(patience()?)).map(|()| 0),
        // No priority is lent, so each waiter can wake and then take the lock itself.
        FUTEX_WAIT_REQUEUE_PI => {
            let (lock, patience) = (second()?, patience()?);
            require(lock.address != address, EINVAL)?;
            match first.wait(value, FOR_A_LOCK, patience) {
                Err(EINTR | INTERRUPTED) => return Err(NOT_STARTED),
                woken => woken?,
            }
            let taken = lock.lock(Some(patience)).map(|()| 0);
            taken.map_err(|error| if error == NOT_STARTED { EAGAIN } else { error })
        }
        FUTEX_CMP_REQUEUE_PI => {
            let is_valid = value == 1 && time as i32 >= 0 && second()?.address != address;
            require(is_valid, EINVAL)?;
            first.expect(last)?;
            require(!first.has_plain_waiter(), EINVAL)?;
            Ok(first.wake((time as i32).saturating_add(1) as u32, ANY))
        }
        FUTEX_TRYLOCK_PI => first.lock(None).map(|()| 0),
        FUTEX_UNLOCK_PI => first.unlock().map(|()| 0),
        _ => Err(ENOSYS),
    };
    count.map(u64::from)
}

/// Takes the flags of the newer calls, which know only words of 32 bits.
fn with_flags(address: u64, flags: u64) -> Result<Futex> {
    require(flags as u32 & !FUTEX2_PRIVATE == FUTEX2_SIZE_U32, EINVAL)?;
    Futex::at(address, flags as u32 & FUTEX2_PRIVATE != 0)
}

fn narrow(value: u64) -> Result<u32> {
    value.try_into().map_err(|_| EINVAL)
}

fn until(time: u64, clock: u64) -> Result<Patience> {
    let flags = match clock as u32 {
        _ if time == 0 => return Ok(Patience::UNTIL_SIGNAL),
        CLOCK_REALTIME => INTERRUPTIBLE | REALTIME,
        CLOCK_MONOTONIC => INTERRUPTIBLE,
        _ => return Err(EINVAL),
    };
    read_timespec(time).map(|deadline| Patience { flags, deadline })
}

/// Reads a list of `struct futex_waitv`.
fn read_list(address: u64, count: u32) -> Result<Vec<(Futex, u32)>> {
    require(
        address != 0 && (1..=FUTEX_WAITV_MAX).contains(&count),
        EINVAL,
    )?;
    let read = |index: u64| {
        let [value, address, flags]: [u64; 3] = user::get(address.wrapping_add(24 * index))?;
        Ok((with_flags(address, narrow(flags)?.into())?, narrow(value)?))
    };
    (0..count.into()).map(read).collect()
}

pub fn waitv([list, count, flags, time, clock, _]: [u64; 6]) -> Result {
    require(flags as u32 == 0, EINVAL)?;
    let patience = until(time, clock)?;
    queue::wait_on_any(&read_list(list, count as u32)?, patience).map(u64::from)
}

pub fn wait([address, value, bits, flags, time, clock]: [u64; 6]) -> Result {
    require(bits != 0, EINVAL)?;
    let futex = with_flags(address, flags)?;
    futex
        .wait(narrow(value)?, narrow(bits)?, until(time, clock)?)
        .map(|()| 0)
}

pub fn wake([address, bits, count, flags, ..]: [u64; 6]) -> Result {
    require(bits != 0, EINVAL)?;
    let count = if (count as i32) < 0 { 1 } else { count as u32 };
    Ok(with_flags(address, flags)?
        .wake(count, narrow(bits)?)
        .into())
}

pub fn requeue([list, flags, to_wake, to_move, ..]: [u64; 6]) -> Result {
    require(flags as u32 == 0, EINVAL)?;
    let list = read_list(list, 2)?;
    let [(from, expected), (to, _)] = [list[0], list[1]];
    from.requeue(to, [to_wake as u32, to_move as u32], Some(expected))
        .map(u64::from)
}
