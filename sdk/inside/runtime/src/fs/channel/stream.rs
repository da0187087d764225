//! Moves bytes through one end of a channel, with Linux's tokens in step.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_CTRUNC, MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
use veil_family::{End, Family, Id, Turn};
use veil_window::{INTERRUPTIBLE, SPARE_SIZE};
use zerocopy::IntoBytes;

use crate::descriptors::{forward, handle, table};
use crate::fs::channel::message::{self, Header};
use crate::memory::spans::Spans;
use crate::memory::user::Arg;
use crate::sys::clock::{self, Clock, SECOND};
use crate::sys::errno::*;
use crate::sys::layout::PAGE;
use crate::sys::sleep::Patience;
use crate::sys::{family, waiting};

/// A pipe holds this much by default, so more would only be staged in vain.
const PIPE_PIECE: u64 = 64 << 10;
const SOCKET_PIECE: u64 = 256 << 10;
const MAX_MESSAGE: u64 = SPARE_SIZE / 2;
/// How long a process that is being destroyed may still seem to hold its end, once Linux has closed that.
const LONGEST_DEATH: u64 = 20 * SECOND;

/// One call's use of an end.
#[derive(Clone, Copy)]
pub struct Stream {
    pub end: End,
    pub descriptor: u32,
    /// The `MSG_` bits. A pipe has only `MSG_DONTWAIT`.
    pub flags: u32,
}

/// What `recvmsg` gets besides data. Its buffers start with the room that there is.
#[derive(Default)]
pub struct Extras {
    pub name: Vec<u8>,
    pub name_size: u32,
    pub control: Vec<u8>,
    pub flags: u32,
    /// The descriptors that came, each with the opening that this process now holds for it, or 0.
    pub rights: Vec<(u32, Id)>,
}

impl Stream {
    /// Runs `then` under the family's lock as soon as it is this thread's turn.
    fn in_turn<T: Copy>(
        self,
        turn: Turn,
        mut then: impl FnMut(&mut Family) -> Result<T>,
    ) -> Result<T> {
        let mut attempt =
            |family: &mut Family| match family.take_turn(family::member(), self.end, turn)? {
                true => then(family).map(Some),
                false => Ok(None),
            };
        if let Some(value) = family::with(&mut attempt)? {
            return Ok(value);
        }
        let status = || forward::plain(__NR_fcntl, [self.descriptor.into(), F_GETFL.into()]);
        let blocks = self.flags & MSG_DONTWAIT == 0 && status()? as u32 & O_NONBLOCK == 0;
        loop {
            // The other thread may be waiting in Linux, which this one must not.
            let event = if turn == Turn::Reading {
                POLLIN
            } else {
                POLLOUT
            };
            require(
                blocks || handle::poll(self.descriptor, event, 0)? != 0,
                EAGAIN,
            )?;
            let deadline = if blocks {
                u64::MAX
            } else {
                clock::now(Clock::Monotonic) + SECOND / 100
            };
            match waiting::until(
                self.end.channel,
                Patience {
                    flags: INTERRUPTIBLE,
                    deadline,
                },
                &mut attempt,
            ) {
                Err(ETIMEDOUT) => {}
                Err(EINTR) => return Err(INTERRUPTED),
                result => return result,
            }
        }
    }

    /// Has Linux take `bytes`, by the plainest call that will do.
    fn give_to_linux(self, bytes: &[u8], control: &[u8]) -> Result {
        let values = [
            self.descriptor.into(),
            bytes.len() as u64,
            self.flags.into(),
            1,
            u64::MAX,
        ];
        let [descriptor, size, flags, one, own_offset] = values.map(Arg::Value);
        let vector = [bytes.as_ptr() as u64, bytes.len() as u64];
        let (data, list) = (Arg::In(bytes), Arg::In(vector.as_bytes()));
        match (control, self.flags, self.end.is_socket) {
            ([], 0, _) => forward::pass(__NR_write, &mut [descriptor, data, size]),
            ([], _, true) => forward::pass(__NR_sendto, &mut [descriptor, data, size, flags]),
            ([], _, false) => {
                let (unused, flags) = (Arg::Value(0), Arg::Value(RWF_NOWAIT.into()));
                forward::pass(
                    __NR_pwritev2,
                    &mut [descriptor, list, one, own_offset, unused, flags, data],
                )
            }
            _ => {
                let header = Header {
                    vector: vector.as_ptr() as u64,
                    count: 1,
                    control: control.as_ptr() as u64,
                    control_size: control.len() as u64,
                    ..Header::default()
                };
                let header = Arg::In(header.as_bytes());
                forward::pass(
                    __NR_sendmsg,
                    &mut [descriptor, header, flags, list, data, Arg::In(control)],
                )
            }
        }
    }

    fn send_piece(self, bytes: &mut [u8], control: &[u8]) -> Result {
        let opening = |descriptor| {
            table::file(descriptor)
                .and_then(|it| it.opening())
                .unwrap_or(0)
        };
        let rights = Vec::from_iter(message::descriptors(control).into_iter().map(opening));
        require(rights.len() <= veil_family::MAX_RIGHTS, EINVAL)?;
        let is_plain = self.in_turn(Turn::Writing, |family| match family.is_plain(self.end) {
            true => {
                family.end_turn(self.end, Turn::Writing);
                Ok(true)
            }
            false => family.stage(self.end, bytes, &rights).map(|()| false),
        })?;
        if is_plain {
            // Another process has handed the channel out since this call looked.
            require(
                family::with(|family| rights.iter().all(|it| family.can_leave(*it))),
                EPERM,
            )?;
            return self.give_to_linux(bytes, control);
        }
        bytes.fill(0);
        let result = self.give_to_linux(bytes, control);
        let written = family::with(|family| {
            let written = family.confirm(self.end, result.ok().map(|it| it as usize));
            family.end_turn(self.end, Turn::Writing);
            written
        });
        written.map_or(result, |it| Ok(it as u64))
    }

    pub fn send(self, from: &mut Spans, mut control: &[u8]) -> Result {
        require(self.flags & MSG_OOB == 0, EOPNOTSUPP)?;
        let piece = match (self.end.is_socket, self.end.keeps_messages) {
            (true, true) => require(from.left() <= MAX_MESSAGE, EMSGSIZE).map(|()| MAX_MESSAGE)?,
            (true, false) => SOCKET_PIECE,
            (false, _) if from.left() == 0 => return Ok(0),
            (false, true) => PAGE,
            (false, false) => PIPE_PIECE,
        };
        let (mut bytes, mut done) = (vec![0; piece.min(from.left()) as usize], 0);
        loop {
            let wanted = piece.min(from.left()) as usize;
            // As Linux, it takes whole pages, or nothing of a message.
            let size = match from.gather(&mut bytes[..wanted]) {
                size if size == wanted => size,
                size if size >= PAGE as usize && !self.end.keeps_messages => {
                    size & !(PAGE as usize - 1)
                }
                _ => return unless_moved(done, EFAULT),
            };
            let count = match self.send_piece(&mut bytes[..size], core::mem::take(&mut control)) {
                Ok(count) => count,
                Err(error) => return unless_moved(done, error),
            };
            done += count;
            if count < wanted as u64 || from.left() == 0 {
                return Ok(done);
            }
        }
    }

    fn take_from_linux(self, into: &mut [u8], extras: Option<&mut Extras>) -> Result {
        let values = [
            self.descriptor.into(),
            into.len() as u64,
            self.flags.into(),
            1,
            u64::MAX,
        ];
        let [descriptor, size, flags, one, own_offset] = values.map(Arg::Value);
        let vector = [into.as_mut_ptr() as u64, into.len() as u64];
        let (data, list) = (Arg::Out(into), Arg::In(vector.as_bytes()));
        let Some(extras) = extras else {
            return match (self.flags, self.end.is_socket) {
                (0, _) if vector[1] > 0 => forward::pass(__NR_read, &mut [descriptor, data, size]),
                (_, true) => forward::pass(__NR_recvfrom, &mut [descriptor, data, size, flags]),
                (_, false) => {
                    let (unused, flags) = (Arg::Value(0), Arg::Value(RWF_NOWAIT.into()));
                    forward::pass(
                        __NR_preadv2,
                        &mut [descriptor, list, one, own_offset, unused, flags, data],
                    )
                }
            };
        };
        let address = |buffer: &mut Vec<u8>| {
            if buffer.is_empty() {
                0
            } else {
                buffer.as_mut_ptr() as u64
            }
        };
        let mut header = Header {
            name: address(&mut extras.name),
            name_size: extras.name.len() as u32,
            vector: vector.as_ptr() as u64,
            count: 1,
            control: address(&mut extras.control),
            control_size: extras.control.len() as u64,
            ..Header::default()
        };
        let (name, control) = (Arg::Out(&mut extras.name), Arg::Out(&mut extras.control));
        let arguments = &mut [
            descriptor,
            Arg::Out(header.as_mut_bytes()),
            flags,
            list,
            data,
            name,
            control,
        ];
        let count = forward::pass(__NR_recvmsg, arguments)?;
        (extras.name_size, extras.flags) = (header.name_size, header.flags);
        extras.control.truncate(header.control_size as usize);
        Ok(count)
    }

    /// Fails unless the other end is closed or shut. Otherwise Linux could cut a stream short unseen.
    fn check_ended(self) -> Result<()> {
        let has_ended = |family: &mut Family| {
            Ok(family
                .may_have_ended(self.end)
                .then(|| family.drop_unclaimed(self.end)))
        };
        if family::with(has_ended)?.is_some() {
            return Ok(());
        }
        let deadline = clock::now(Clock::Monotonic) + LONGEST_DEATH;
        waiting::until(self.end.channel, Patience { flags: 0, deadline }, has_ended)
            .map_err(|_| EIO)
    }

    /// Returns the size of what came, and how much of that is in `into`. Returns nothing if Linux had
    /// bytes that were not the family's, which are dropped.
    fn receive_piece(
        self,
        into: &mut [u8],
        mut extras: Option<&mut Extras>,
    ) -> Result<Option<(usize, usize)>> {
        let (
            End {
                is_socket,
                keeps_messages,
                ..
            },
            peeks,
        ) = (self.end, self.flags & MSG_PEEK != 0);
        let tokens = self.take_from_linux(into, extras.as_deref_mut())? as usize;
        let is_datagram = is_socket && keeps_messages;
        let may_be_the_end = tokens == 0 && !is_datagram && !into.is_empty();
        if may_be_the_end {
            self.check_ended()?;
        }
        let descriptors = extras
            .as_ref()
            .map(|it| message::descriptors(&it.control))
            .unwrap_or_default();
        let mut openings = vec![0; descriptors.len()];
        // At the end, what is left had its tokens taken by a reader that was killed, or by Linux.
        let room = if keeps_messages || may_be_the_end {
            into.len()
        } else {
            tokens.min(into.len())
        };
        let (taken, is_plain) = family::with(|family| {
            let taken = family.take(
                family::member(),
                self.end,
                &mut into[..room],
                peeks,
                &mut openings,
            );
            (taken, family.is_plain(self.end))
        });
        let size = match taken {
            // Linux's own bytes follow the last tokens.
            Some(taken) if is_plain && !keeps_messages => taken.size.max(tokens),
            Some(taken) => taken.size,
            None if is_plain => tokens,
            None if tokens > 0 => 0,
            None if is_datagram => self.check_ended().map(|()| 0)?,
            None => 0,
        };
        if let Some(extras) = extras {
            extras.flags |= if size > into.len() { MSG_TRUNC } else { 0 };
            // A program would send its answer to any address that Linux made up.
            extras.name_size = if is_plain { extras.name_size } else { 0 };
            extras.rights = descriptors.iter().copied().zip(openings).collect();
            if !is_plain && descriptors.len() > taken.map_or(0, |it| it.rights) {
                discard(extras);
            }
        }
        if taken.is_none() && !is_plain && tokens > 0 {
            if peeks {
                Self {
                    flags: MSG_DONTWAIT,
                    ..self
                }
                .take_from_linux(&mut into[..room], None)?;
            }
            return Ok(None);
        }
        Ok(Some((size, size.min(into.len()))))
    }

    pub fn receive(self, into: &mut Spans, mut extras: Option<&mut Extras>) -> Result {
        require(self.flags & MSG_OOB == 0, EOPNOTSUPP)?;
        let End {
            is_socket,
            keeps_messages,
            ..
        } = self.end;
        let piece = if keeps_messages {
            MAX_MESSAGE
        } else {
            SOCKET_PIECE
        };
        let rooms = extras.as_ref().map(|it| (it.name.len(), it.control.len()));
        let mut done = 0;
        loop {
            // What is taken cannot be put back, so there must be a place for it.
            let room = into.writable(piece);
            if room == 0 && into.left() > 0 {
                return unless_moved(done, EFAULT);
            }
            if let Some((extras, (name, control))) = extras.as_deref_mut().zip(rooms) {
                (extras.name, extras.control) = (vec![0; name], vec![0; control]);
            }
            let mut bytes = vec![0; room as usize];
            let turn = if is_socket {
                self.in_turn(Turn::Reading, |_| Ok(()))
            } else {
                Ok(())
            };
            let received = turn.and_then(|()| {
                let received = self.receive_piece(&mut bytes, extras.as_deref_mut());
                if is_socket {
                    family::with(|family| family.end_turn(self.end, Turn::Reading));
                }
                received
            });
            let (size, kept) = match received {
                Ok(Some(sizes)) => sizes,
                Ok(None) => continue,
                Err(error) => return unless_moved(done, error),
            };
            if into.scatter(&bytes[..kept]) < kept {
                return unless_moved(done, EFAULT);
            }
            done += if self.flags & MSG_TRUNC != 0 {
                size
            } else {
                kept
            } as u64;
            let wants_all = self.flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL && !keeps_messages;
            let has_rights = extras.as_ref().is_some_and(|it| !it.rights.is_empty());
            if !wants_all || has_rights || (kept as u64) < room || into.left() == 0 {
                return Ok(done);
            }
        }
    }
}

/// Closes the descriptors that came, as Linux does those that it has no room for.
pub fn discard(extras: &mut Extras) {
    for (descriptor, opening) in extras.rights.drain(..) {
        drop(handle::Handle::of(descriptor.into()));
        family::with(|family| family.close(family::member(), opening));
    }
    extras.control.clear();
    extras.flags |= MSG_CTRUNC;
}
