//! A process that stands between a channel and a program outside.
//!
//! It is needed when an end is handed out with data on its way: Linux has only tokens for that.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use linux_raw_sys::net::{AF_UNIX, SHUT_WR, SOCK_DGRAM, SOCK_SEQPACKET, SOCK_STREAM};
use veil_family::End;
use zerocopy::IntoBytes;

use crate::descriptors::handle::{self, Handle};
use crate::descriptors::{forward, table};
use crate::fs::channel::end::end_of;
use crate::memory::space::{self, Space};
use crate::memory::user::Arg;
use crate::process::signal::masks;
use crate::process::{ending, fork};
use crate::sys::errno::{EAGAIN, Result, require};
use crate::sys::frame::Frame;

/// No message is longer.
const PIECE: usize = 1 << 20;

/// Puts a channel of Linux's in the place of this process's descriptors of `end`.
pub fn replace(frame: &mut Frame, descriptor: u32, end: End) -> Result<()> {
    let mut numbers = [0_u32; 2];
    let out = Arg::Out(numbers.as_mut_bytes());
    match end.is_socket {
        true => {
            let kind = match (end.keeps_messages, end.takes_addresses) {
                (false, _) => SOCK_STREAM,
                (true, false) => SOCK_SEQPACKET,
                (true, true) => SOCK_DGRAM,
            } | O_CLOEXEC;
            let [family, kind, protocol] = [AF_UNIX, kind, 0].map(|it| Arg::Value(it.into()));
            forward::own(__NR_socketpair, &mut [family, kind, protocol, out])
        }
        false => {
            let flags = O_CLOEXEC | if end.keeps_messages { O_DIRECT } else { 0 };
            forward::own(__NR_pipe2, &mut [out, Arg::Value(flags.into())])
        }
    }?;
    let [theirs, ours] = [end.side, end.side ^ 1].map(|side| Handle::of(numbers[side].into()));
    // The first child sends no signal and ends at once, so the program never learns of either.
    let child = fork::with_flags(frame, 0)?;
    if child == 0 {
        ending::exit(
            start(frame, descriptor, end, ours.descriptor())
                .is_err()
                .into(),
        );
    }
    let mut status = 0_u32;
    forward::own(
        __NR_wait4,
        &mut [
            Arg::Value(child),
            Arg::Out(status.as_mut_bytes()),
            Arg::Value(__WALL.into()),
        ],
    )?;
    require(status == 0, EAGAIN)?;
    let flags = forward::plain(__NR_fcntl, [descriptor.into(), F_GETFL.into()])?;
    forward::plain(
        __NR_fcntl,
        [theirs.descriptor().into(), F_SETFL.into(), flags],
    )?;
    for (closes, flags) in [(false, 0), (true, O_CLOEXEC)] {
        for old in Vec::from_iter(
            table::list(closes)
                .into_iter()
                .filter(|it| end_of(*it) == Some(end)),
        ) {
            forward::plain(__NR_dup3, [theirs.descriptor(), old, flags].map(u64::from))?;
        }
    }
    Ok(())
}

/// Forks a process for each direction.
fn start(frame: &mut Frame, inside: u32, end: End, outside: u32) -> Result<()> {
    masks::set(!0)?;
    let (low, high) = (inside.min(outside), inside.max(outside));
    for (first, next) in [(0, low), (low + 1, high), (high + 1, u32::MAX)] {
        if first < next {
            forward::plain(__NR_close_range, [first, next - 1, 0].map(u64::from))?;
        }
    }
    crate::process::vfork::forget_parent();
    space::with(Space::clear);
    let directions = [(inside, outside), (outside, inside)]
        .into_iter()
        .enumerate();
    for (_, (from, to)) in directions.filter(|(side, _)| end.is_socket || *side == end.side) {
        if fork::with_flags(frame, SIGCHLD)? == 0 {
            let _ = pump(from, to);
            let _ = forward::plain(__NR_shutdown, [to.into(), SHUT_WR.into()]);
            ending::exit(0);
        }
    }
    Ok(())
}

/// Copies until either side has ended. The program may have made its descriptor non-blocking.
fn pump(from: u32, to: u32) -> Result<()> {
    let mut bytes = vec![0; PIECE];
    let transfer =
        |number, descriptor: u32, buffer: Arg<'_>, size: usize| match forward::pass_to_file(
            number,
            &mut [
                Arg::Value(descriptor.into()),
                buffer,
                Arg::Value(size as u64),
            ],
        ) {
            Err(EAGAIN) => Ok(None),
            result => result.map(|count| Some(count as usize)),
        };
    loop {
        let mut watched = [u64::from(POLLIN) << 32 | u64::from(from), to.into()];
        forward::own(
            __NR_poll,
            &mut [
                Arg::Out(watched.as_mut_bytes()),
                Arg::Value(2),
                Arg::Value(u64::MAX),
            ],
        )?;
        let mut rest = match watched[1] >> 48 {
            0 => match transfer(__NR_read, from, Arg::Out(&mut bytes), PIECE)? {
                None => continue,
                Some(0) => return Ok(()),
                Some(count) => &bytes[..count],
            },
            _ => return Ok(()),
        };
        while !rest.is_empty() {
            handle::poll(to, POLLOUT, -1)?;
            rest = &rest[transfer(__NR_write, to, Arg::In(rest), rest.len())?.unwrap_or(0)..];
        }
    }
}
