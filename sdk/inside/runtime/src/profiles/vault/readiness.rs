//! `poll`, `select` and epoll in a sandbox.

use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_window::NO_DEADLINE;

use crate::profiles::vault::descriptors::{self, Kind, MAX_DESCRIPTORS};
use crate::profiles::vault::{clocks, window};
use crate::sys::errno::*;

const ALWAYS: u32 = POLLERR | POLLHUP | POLLNVAL;

pub fn in_milliseconds(timeout: u64) -> u64 {
    u64::try_from(timeout as i32).map_or(NO_DEADLINE, |it| clocks::after(it * 1_000_000))
}

/// `unit` is as for [`window::time`].
pub fn at(address: u64, unit: u64) -> Result {
    if address == 0 {
        Ok(NO_DEADLINE)
    } else {
        window::time(address, unit).map(clocks::after)
    }
}

/// Has `look` count what is ready, until something is.
fn until(deadline: u64, mut look: impl FnMut() -> Result) -> Result {
    let mut ready = Ok(0);
    clocks::spin(deadline, false, || {
        ready = look();
        ready == Ok(0)
    });
    ready
}

fn events(descriptor: u32, asked: u32) -> u32 {
    descriptors::get(descriptor.into()).map_or(POLLNVAL, |it| it.events()) & (asked | ALWAYS)
}

pub fn poll(list: u64, count: u32, deadline: u64) -> Result {
    require(count <= MAX_DESCRIPTORS, EINVAL)?;
    until(deadline, || {
        (0..count.into()).try_fold(0, |ready, index: u64| {
            let [descriptor, asked]: [u32; 2] = window::get(list + 8 * index)?;
            let found = if (descriptor as i32) < 0 {
                0
            } else {
                events(descriptor, asked & 0xffff)
            };
            window::put(list + 8 * index + 6, &(found as u16))
                .map(|_| ready + u64::from(found != 0))
        })
    })
}

pub fn select(count: u32, sets: [u64; 3], deadline: u64) -> Result {
    require(count as i32 >= 0, EINVAL)?;
    let kinds = [POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI];
    let mut asked = Vec::new();
    for (set, kind) in sets.into_iter().zip(kinds).filter(|it| it.0 != 0) {
        for first in (0..count.min(MAX_DESCRIPTORS)).step_by(64) {
            let place = set + u64::from(first / 8);
            asked.push((place, first, window::get::<u64>(place)?, kind));
        }
    }
    until(deadline, || {
        asked
            .iter()
            .try_fold(0, |ready, &(place, first, bits, kind)| {
                let mut found = 0_u64;
                for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
                    found |=
                        u64::from(descriptors::get((first + bit).into())?.events() & kind != 0)
                            << bit;
                }
                window::put(place, &found).map(|_| ready + u64::from(found.count_ones()))
            })
    })
}

pub fn epoll_ctl(poller: u64, operation: u32, descriptor: u64, address: u64) -> Result {
    let (poller, _) = (descriptors::get(poller)?, descriptors::get(descriptor)?);
    let Kind::Poller(watches) = &poller.kind else {
        return Err(EINVAL);
    };
    let (mut watches, descriptor) = (watches.lock(), descriptor as u32);
    match operation {
        EPOLL_CTL_DEL => return watches.remove(&descriptor).map(|_| 0).ok_or(ENOENT),
        EPOLL_CTL_MOD => require(watches.contains_key(&descriptor), ENOENT)?,
        // An entry under this number is one of a descriptor that has since been closed.
        _ => require(operation == EPOLL_CTL_ADD, EINVAL)?,
    }
    watches.insert(
        descriptor,
        (window::get(address)?, window::get(address + 4)?),
    );
    Ok(0)
}

/// An edge-triggered entry is reported for as long as it is ready, which its user must allow for anyway.
pub fn epoll_wait(poller: u64, list: u64, room: u32, deadline: u64) -> Result {
    const EVENT_SIZE: u64 = 12;
    let poller = descriptors::get(poller)?;
    let (Kind::Poller(watches), 1..) = (&poller.kind, room as i32) else {
        return Err(EINVAL);
    };
    until(deadline, || {
        let mut ready = 0;
        for (descriptor, (asked, data)) in watches.lock().iter_mut().filter(|it| it.1.0 != 0) {
            let found = events(*descriptor, *asked) & !POLLNVAL;
            if found != 0 && ready < room.into() {
                window::put(list + EVENT_SIZE * ready, &found)?;
                window::put(list + EVENT_SIZE * ready + 4, data)?;
                *asked = if *asked & EPOLLONESHOT != 0 {
                    0
                } else {
                    *asked
                };
                ready += 1;
            }
        }
        Ok(ready)
    })
}
