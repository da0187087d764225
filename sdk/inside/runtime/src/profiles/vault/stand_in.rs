//! Answers, inside a sandbox, all that the runtime would have asked of Linux. What it lacks fails, as
//! on a Linux that lacks it.

use core::hint::spin_loop;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIONBIO, FIONREAD};
use linux_raw_sys::net::*;
use veil_calls::Call;
use veil_window::{NO_DEADLINE, REALTIME, Request};

use crate::fs::status::Stat;
use crate::process::{ending, thread};
use crate::profiles::vault::descriptors::{self, Kind, MAX_DESCRIPTORS, Object};
use crate::profiles::vault::{clocks, readiness, window};
use crate::sys::clock::SECOND;
use crate::sys::errno::{self, *};
use crate::sys::outside::Outside;
use crate::sys::sync::Mutex;
use crate::sys::window::{control_of, load};
use crate::sys::{boot, slot};

pub struct StandIn;

impl Outside for StandIn {
    fn ask(&self, request: Request) -> i64 {
        match request {
            Request::Wait {
                flags,
                offset,
                expected,
                deadline,
                ..
            } => {
                if !clocks::spin(deadline, flags & REALTIME != 0, || {
                    u64::from(load(offset)) == expected
                }) {
                    return errno::encode(Err(ETIMEDOUT));
                }
            }
            Request::ReadClocks {} => {
                let words = &control_of(slot::current()).words;
                words
                    .iter()
                    .zip(clocks::read())
                    .for_each(|(place, it)| place.store(it, Relaxed));
            }
            // The thread has been running since the input came.
            Request::Spawn { slot, .. } => return (thread::PROCESS.get() + slot) as i64,
            Request::Wake { .. }
            | Request::Pause {}
            | Request::Kick { .. }
            | Request::Retire {} => spin_loop(),
            Request::SetMask { .. } | Request::SetAction { .. } | Request::Print { .. } => {}
            _ => return errno::encode(Err(ENOSYS)),
        }
        0
    }

    fn call(&self, call: &Call, _: u64) -> i64 {
        let answer = about_the_process(call)
            .or_else(|| about_descriptors(call))
            .or_else(|| about_readiness(call));
        errno::encode(answer.unwrap_or_else(|| Err(Errno(veil_calls::error_if_absent(call)))))
    }
}

fn about_the_process(call: &Call) -> Option<Result> {
    let [a, b, c, d, ..] = call.args;
    let put_if = |address, value: &[u64; 2]| {
        if address == 0 {
            Ok(0)
        } else {
            window::put(address, value)
        }
    };
    Some(match call.number as u32 {
        __NR_getuid | __NR_geteuid | __NR_getgid | __NR_getegid | __NR_getppid | __NR_getpgrp => {
            Ok(0)
        }
        __NR_getgroups | __NR_umask | __NR_sched_yield => Ok(0),
        __NR_uname => {
            let mut names = [[0_u8; 65]; 6];
            for (place, name) in names
                .iter_mut()
                .zip(["Linux", "vault", "6.12.0", "", "x86_64"])
            {
                place[..name.len()].copy_from_slice(name.as_bytes());
            }
            window::put(a, &names)
        }
        __NR_getrlimit => window::put(b, &[limit(a); 2]),
        __NR_prlimit64 => put_if(d, &[limit(b); 2]),
        // Nothing is counted here.
        __NR_getrusage => window::put(b, &[0_u64; 18]),
        __NR_times => window::put(a, &[0_u64; 4]).map(|_| clocks::read()[1] / (SECOND / 100)),
        __NR_clock_getres => put_if(b, &[0, 1]),
        __NR_sched_getaffinity => require(b >= 8, EINVAL)
            .and_then(|()| window::put(c, &(u64::MAX >> (64 - boot::max_threads().min(64)))))
            .map(|_| 8),
        __NR_nanosleep => sleep(CLOCK_MONOTONIC, 0, a),
        __NR_clock_nanosleep => sleep(a as u32, b as u32, c),
        __NR_kill | __NR_tkill => raise(b as u32),
        __NR_tgkill => raise(c as u32),
        __NR_wait4 | __NR_waitid => Err(ECHILD),
        _ => return None,
    })
}

fn limit(resource: u64) -> u64 {
    match resource as u32 {
        RLIMIT_STACK => 8 << 20,
        RLIMIT_NOFILE => MAX_DESCRIPTORS.into(),
        _ => u64::MAX,
    }
}

fn sleep(clock: u32, flags: u32, time: u64) -> Result {
    let (time, is_absolute) = (window::time(time, 1)?, flags & TIMER_ABSTIME != 0);
    let deadline = if is_absolute {
        time
    } else {
        clocks::after(time)
    };
    clocks::spin(
        deadline.min(NO_DEADLINE - 1),
        is_absolute && clock == CLOCK_REALTIME,
        || true,
    );
    Ok(0)
}

/// Only a fault runs a handler. A signal that is sent has its default effect.
fn raise(signal: u32) -> Result {
    match signal {
        0 | SIGCHLD | SIGCONT | SIGURG | SIGWINCH => Ok(0),
        1..=64 => ending::kill(signal),
        _ => Err(EINVAL),
    }
}

fn about_descriptors(call: &Call) -> Option<Result> {
    let (number, [a, b, c, d, ..]) = (call.number as u32, call.args);
    let counter = |value, flags: u32| {
        let kind = Kind::Counter {
            value: AtomicU64::new(value),
            is_semaphore: flags & 1 != 0,
        };
        descriptors::make(kind, O_RDWR | flags & O_NONBLOCK)
    };
    let channel = |is_socket, flags, address| {
        window::put(address, &descriptors::make_channel(is_socket, flags)?)
    };
    Some(match number {
        // The runtime opens only what stands in a device's place.
        __NR_open => counter(1, 0),
        __NR_eventfd | __NR_eventfd2 => counter(a, b as u32),
        __NR_epoll_create | __NR_epoll_create1 => {
            descriptors::make(Kind::Poller(Mutex::default()), O_RDWR)
        }
        __NR_pipe | __NR_pipe2 if b as u32 & O_DIRECT == 0 => channel(false, b as u32, a),
        __NR_socketpair if a as u32 == AF_UNIX && b as u32 & 0xf == SOCK_STREAM => {
            channel(true, b as u32, d)
        }
        __NR_close => require(descriptors::close(a as u32, a as u32) > 0, EBADF).map(|()| 0),
        __NR_close_range if a <= b => Ok(descriptors::close(a as u32, b as u32)).map(|_| 0),
        __NR_dup => descriptors::get(a).and_then(|it| descriptors::add(0, it)),
        __NR_dup2 | __NR_dup3 => {
            descriptors::get(a).and_then(|it| descriptors::replace(b as u32, it))
        }
        __NR_fcntl if matches!(b as u32, F_DUPFD | F_DUPFD_CLOEXEC) => {
            descriptors::get(a).and_then(|it| descriptors::add(c as u32, it))
        }
        __NR_read | __NR_write | __NR_sendto | __NR_recvfrom | __NR_shutdown | __NR_getsockname
        | __NR_getsockopt | __NR_fcntl | __NR_ioctl | __NR_fstat | __NR_flock | __NR_lseek => {
            descriptors::get(a).and_then(|it| on_object(&it, call))
        }
        _ => return None,
    })
}

fn on_object(object: &Object, call: &Call) -> Result {
    let (number, [_, b, c, d, e, _]) = (call.number as u32, call.args);
    let has = |flag| matches!(number, __NR_sendto | __NR_recvfrom) && d as u32 & flag != 0;
    let set_blocking = |flags: u32| {
        Ok(object
            .flags
            .update(SeqCst, SeqCst, |it| it & !O_NONBLOCK | flags & O_NONBLOCK))
        .map(|_| 0)
    };
    match (number, b as u32, &object.kind) {
        (__NR_read | __NR_write, _, Kind::Counter { .. }) if c < 8 => Err(EINVAL),
        (
            __NR_read,
            _,
            Kind::Counter {
                value,
                is_semaphore,
            },
        ) => object.wait(false, || {
            let taken = |had: u64| if *is_semaphore { had.min(1) } else { had };
            let count = taken(value.update(SeqCst, SeqCst, |it| it - taken(it)));
            (count > 0).then(|| window::put(b, &count).map(|_| 8))
        }),
        (__NR_write, _, Kind::Counter { value, .. }) => {
            let added = window::get(b)?;
            Ok(value.update(SeqCst, SeqCst, |it| it.saturating_add(added))).map(|_| 8)
        }
        (__NR_read | __NR_recvfrom, ..) => object.take_tokens(c, has(MSG_DONTWAIT), has(MSG_PEEK)),
        (__NR_write | __NR_sendto, ..) => object.give_tokens(c, has(MSG_DONTWAIT)),
        (__NR_shutdown, SHUT_RD..=SHUT_RDWR, Kind::End { incoming, outgoing }) => {
            let ways = incoming
                .iter()
                .filter(|_| b as u32 != SHUT_WR)
                .chain(outgoing.iter().filter(|_| b as u32 != SHUT_RD));
            ways.for_each(|way| way.is_over.store(true, SeqCst));
            Ok(0)
        }
        (__NR_getsockname, _, Kind::End { .. }) => {
            window::put(b, &(AF_UNIX as u16)).and_then(|_| window::put(c, &2_u32))
        }
        (__NR_getsockopt, SOL_SOCKET, Kind::End { .. }) if c as u32 == SO_TYPE => {
            window::put(d, &SOCK_STREAM).and_then(|_| window::put(e, &4_u32))
        }
        (__NR_fcntl, F_GETFL, _) => Ok(object.flags.load(SeqCst).into()),
        (__NR_fcntl, F_SETFL, _) => set_blocking(c as u32),
        // There is no other process to hold a lock.
        (__NR_fcntl, F_GETLK | F_OFD_GETLK, _) => window::put(c, &(F_UNLCK as u16)),
        (__NR_fcntl, F_GETFD | F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW, _)
        | (__NR_flock, ..) => Ok(0),
        (__NR_ioctl, FIONBIO, _) => set_blocking(if window::get::<u32>(c)? == 0 {
            0
        } else {
            O_NONBLOCK
        }),
        (
            __NR_ioctl,
            FIONREAD,
            Kind::End {
                incoming: Some(way),
                ..
            },
        ) => window::put(c, &(way.tokens.load(SeqCst) as u32)),
        (__NR_fstat, _, kind) => {
            let format = match kind {
                Kind::End {
                    incoming: Some(_),
                    outgoing: Some(_),
                } => S_IFSOCK,
                Kind::End { .. } => S_IFIFO,
                _ => 0,
            };
            window::put(
                b,
                &Stat::of_path(&(&raw const *object as u64).to_le_bytes(), format | 0o600),
            )
        }
        (__NR_ioctl, ..) => Err(ENOTTY),
        (__NR_lseek, ..) => Err(ESPIPE),
        _ => Err(EINVAL),
    }
}

fn about_readiness(call: &Call) -> Option<Result> {
    let [a, b, c, d, e, _] = call.args;
    Some(match call.number as u32 {
        __NR_poll => readiness::poll(a, b as u32, readiness::in_milliseconds(c)),
        __NR_ppoll => readiness::at(c, 1).and_then(|it| readiness::poll(a, b as u32, it)),
        __NR_select => {
            readiness::at(e, 1000).and_then(|it| readiness::select(a as u32, [b, c, d], it))
        }
        __NR_pselect6 => {
            readiness::at(e, 1).and_then(|it| readiness::select(a as u32, [b, c, d], it))
        }
        __NR_epoll_ctl => readiness::epoll_ctl(a, b as u32, c, d),
        __NR_epoll_wait | __NR_epoll_pwait => {
            readiness::epoll_wait(a, b, c as u32, readiness::in_milliseconds(d))
        }
        __NR_epoll_pwait2 => {
            readiness::at(d, 1).and_then(|it| readiness::epoll_wait(a, b, c as u32, it))
        }
        _ => return None,
    })
}
