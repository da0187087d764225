//! One end of a pipe or a socket pair, as a file.

use alloc::sync::Arc;
use alloc::vec;

use linux_raw_sys::general::*;
use linux_raw_sys::net::*;
use veil_calls::Call;
use veil_family::{End, Id, Target, Turn};
use zerocopy::IntoBytes;

use crate::descriptors::file::File;
use crate::descriptors::handle::Handle;
use crate::descriptors::{forward, table};
use crate::fs::action::is_exclusive;
use crate::fs::channel::message::{Header, LISTED_SIZE};
use crate::fs::channel::stream::{self, Extras, Stream};
use crate::fs::node::{DEVICE, PINNED, PROTECTED, Ref};
use crate::fs::nodes::device::Device;
use crate::fs::nodes::pinned::Pinned;
use crate::fs::nodes::{memory, protected};
use crate::fs::opened::Opened;
use crate::fs::status::Stat;
use crate::fs::transfer::Transfer;
use crate::memory::mapping::Order;
use crate::memory::spans::Spans;
use crate::memory::user::{self, Arg, View};
use crate::process::time::read_timespec;
use crate::sys::clock::{self, Clock, SECOND};
use crate::sys::errno::*;
use crate::sys::{boot, family, sync};

/// Of a `struct sockaddr_storage`.
const MAX_ADDRESS: u32 = 128;

pub struct ChannelEnd {
    pub end: End,
    opening: Id,
}

pub fn end_of(descriptor: u32) -> Option<End> {
    Some(table::file(descriptor)?.as_a::<ChannelEnd>()?.end)
}

/// `pipe`, `pipe2` and `socketpair`.
pub fn make(call: &Call) -> Result {
    let (number, [a, b, c, d, ..]) = (call.number as u32, call.args);
    let is_socket = number == __NR_socketpair;
    if is_socket && a as u32 != AF_UNIX {
        return forward::program(call);
    }
    let (address, keeps_messages) = match number {
        __NR_socketpair => (d, b as u32 & 0xf != SOCK_STREAM),
        _ => (a, number == __NR_pipe2 && b as u32 & O_DIRECT != 0),
    };
    let takes_addresses = is_socket && keeps_messages && b as u32 & 0xf != SOCK_SEQPACKET;
    sync::without_fork(|| {
        let mut numbers = [0_u32; 2];
        let ([a, b, c], out) = ([a, b, c].map(Arg::Value), Arg::Out(numbers.as_mut_bytes()));
        match is_socket {
            true => forward::own(number, &mut [a, b, c, out]),
            false => forward::own(number, &mut [out, b]),
        }?;
        let handles = numbers.map(|it| Handle::of(it.into()));
        user::put(address, &numbers)?;
        let like = End {
            is_socket,
            keeps_messages,
            takes_addresses,
            ..End::default()
        };
        let ends = family::with(|family| family.make_channel(family::member(), like))?;
        for (handle, (opening, end)) in handles.into_iter().zip(ends) {
            handle.serve(ChannelEnd { end, opening });
        }
        Ok(0)
    })
}

/// Has `open` open a path in Linux. If that names a descriptor, as /dev/stdout does, `named` is it. Returns
/// the new descriptor, and whether it is one of a pipe of the family's.
pub fn reopen(
    flags: u32,
    named: Option<u32>,
    open: impl FnOnce() -> Result,
) -> Result<(Handle, bool)> {
    let original = named
        .and_then(table::file)
        .filter(|it| it.as_a::<ChannelEnd>().is_some());
    // Linux would refuse these, and must not get the chance to put a file of its own in the channel's place.
    if let Some(ChannelEnd { end, .. }) = original.as_deref().and_then(<dyn File>::as_a) {
        require(!is_exclusive(flags), EEXIST)?;
        require(flags & O_NOFOLLOW == 0, ELOOP)?;
        require(flags & O_DIRECTORY == 0, ENOTDIR)?;
        require(!end.is_socket && flags & O_PATH == 0, ENXIO)?;
    }
    let handle = Handle::of(open()?);
    let original = match original {
        None if flags & (O_DIRECTORY | O_PATH | O_NOFOLLOW) == 0 => {
            match standard_pipe(handle.descriptor()) {
                // That is only Linux's word, which must not open the pipe to a file that the manifest grants.
                Some(_) if boot::pins() => return Err(EACCES),
                found => found.and_then(table::file),
            }
        }
        original => original,
    };
    let Some(&ChannelEnd { end, opening }) = original.as_deref().and_then(<dyn File>::as_a) else {
        return Ok((handle, false));
    };
    // Shells open /dev/stdin for reading, and /dev/stderr for writing or for both.
    require(flags & O_ACCMODE != [O_WRONLY, O_RDONLY][end.side], EACCES)?;
    sync::without_fork(|| {
        family::with(|family| family.hold(family::member(), opening))?;
        table::attach(handle.descriptor(), Arc::new(ChannelEnd { end, opening }));
        Ok((handle, true))
    })
}

/// The standard stream that is a pipe of the family's, and to which a link of Linux's has just led.
fn standard_pipe(opened: u32) -> Option<u32> {
    let mut pipes = (0..3)
        .filter(|it| end_of(*it).is_some_and(|end| !end.is_socket))
        .peekable();
    let identity = |it| {
        Stat::of_linuxs(it)
            .ok()
            .filter(|it| it.is(S_IFIFO))
            .map(|it| (it.device, it.number))
    };
    pipes.peek()?;
    let new = identity(opened)?;
    pipes.find(|it| identity(*it) == Some(new))
}

/// The file for an opening that has come in a message. It takes over the hold on that.
fn revive(descriptor: u32, opening: Id) -> Option<Arc<dyn File>> {
    let mut can_leave = false;
    let node: Ref = match family::with(|family| family.opening(opening).map(|it| it.target)).ok()? {
        Target::End(end) => return Some(Arc::new(ChannelEnd { end, opening })),
        Target::Node(node) => {
            can_leave = memory::can_leave(descriptor);
            memory::node(node, family::with(|family| family.status(node)).ok()?.mode)
        }
        Target::Other([PINNED, index, _]) => Arc::new(Pinned::new(index as usize)),
        Target::Other([PROTECTED, node, word]) => protected::node::from_target(node, word),
        Target::Other([DEVICE, index, _]) => Arc::new(Device::ALL[index as usize]),
        Target::Other(_) | Target::Mapping { .. } => return None,
    };
    Some(Arc::new(Opened::new(node, opening, can_leave)))
}

impl File for ChannelEnd {
    fn answer(&self, call: &Call, view: View) -> Result {
        let (number, [descriptor, a, b, c, d, e]) = (call.number as u32, call.args);
        let stream = |flags: u64| Stream {
            end: self.end,
            descriptor: descriptor as u32,
            flags: flags as u32,
        };
        if let Some(transfer) = Transfer::of(call, view) {
            let Transfer {
                writes,
                mut spans,
                offset,
                flags,
            } = transfer?;
            require(offset.is_none(), ESPIPE)?;
            require(
                self.end.is_socket || usize::from(writes) == self.end.side,
                EBADF,
            )?;
            let stream = stream(if flags & RWF_NOWAIT != 0 {
                MSG_DONTWAIT.into()
            } else {
                0
            });
            return match writes {
                true => stream.send(&mut spans, &[]),
                false if spans.left() == 0 => Ok(0),
                false => stream.receive(&mut spans, None),
            };
        }
        // A datagram with an address goes to another socket, which is Linux's.
        let is_addressed = |name: u64, size: u64| name != 0 && size as u32 != 0;
        match number {
            __NR_sendto..=__NR_shutdown | __NR_sendmmsg | __NR_recvmmsg if !self.end.is_socket => {
                Err(ENOTSOCK)
            }
            __NR_sendto if is_addressed(d, e) && self.takes_addresses()? => {
                forward::to_linux(call, view)
            }
            __NR_sendto => stream(c).send(&mut Spans::flat(view, a, b)?, &[]),
            __NR_sendmsg => {
                let header: Header = view.get(a)?;
                if is_addressed(header.name, header.name_size.into()) && self.takes_addresses()? {
                    return forward::to_linux(call, view);
                }
                stream(b).send(&mut header.spans(view)?, &header.read_control(view)?)
            }
            __NR_recvfrom if d == 0 => stream(c).receive(&mut Spans::flat(view, a, b)?, None),
            __NR_recvfrom => {
                let header = Header {
                    name: d,
                    name_size: view.get(e)?,
                    ..Header::default()
                };
                let (count, header) =
                    receive(stream(c), view, header, &mut Spans::flat(view, a, b)?)?;
                view.put(e, &header.name_size).map(|()| count)
            }
            __NR_recvmsg => {
                let header: Header = view.get(a)?;
                let (count, header) = receive(stream(b), view, header, &mut header.spans(view)?)?;
                view.put(a, &header).map(|()| count)
            }
            __NR_sendmmsg | __NR_recvmmsg => self.each_message(call, view),
            __NR_shutdown => {
                let shuts =
                    |turn| a as u32 == SHUT_RDWR || a as u32 == [SHUT_RD, SHUT_WR][turn as usize];
                let turns = [Turn::Reading, Turn::Writing]
                    .into_iter()
                    .filter(|it| shuts(*it));
                family::with(|family| turns.for_each(|turn| family.shut(self.end, turn)));
                forward::to_linux(call, view)
            }
            // These would make Linux's tokens mean something else.
            __NR_connect if self.end.is_socket => Err(EISCONN),
            __NR_setsockopt if (a as u32, b as u32) == (SOL_SOCKET, SO_PEEK_OFF) => Err(EOPNOTSUPP),
            __NR_fcntl if a as u32 == F_SETFL && !self.end.is_socket && self.end.side == 1 => {
                require(
                    (b as u32 & O_DIRECT != 0) == self.end.keeps_messages,
                    EINVAL,
                )?;
                forward::to_linux(call, view)
            }
            _ => forward::to_linux(call, view),
        }
    }

    fn map(&self, _: u32, _: &Order) -> Result {
        Err(if self.end.is_socket || self.end.side == 0 {
            ENODEV
        } else {
            EACCES
        })
    }

    fn opening(&self) -> Option<Id> {
        Some(self.opening)
    }

    fn takes_reports(&self) -> bool {
        true
    }

    fn closed(&self, was_last: bool) {
        if was_last {
            family::with(|family| family.close(family::member(), self.opening));
        }
    }
}

impl ChannelEnd {
    /// Whether a message with an address is for another socket. Linux refuses it on a stream, and ignores
    /// the address for `SOCK_SEQPACKET`.
    fn takes_addresses(&self) -> Result<bool> {
        require(self.end.keeps_messages, EISCONN).map(|()| self.end.takes_addresses)
    }

    fn each_message(&self, call: &Call, view: View) -> Result {
        const MSG_WAITFORONE: u64 = 0x10000;
        let [descriptor, list, count, flags, limit, _] = call.args;
        let number = if call.number == __NR_sendmmsg.into() {
            __NR_sendmsg
        } else {
            __NR_recvmsg
        };
        let now = || clock::now(Clock::Monotonic);
        let deadline = match number == __NR_recvmsg && limit != 0 {
            true => Some(read_timespec(limit)? + now()),
            false => None,
        };
        for index in 0..(count as u32).min(UIO_MAXIOV).into() {
            let hurry = if index > 0 && flags & MSG_WAITFORONE != 0 {
                MSG_DONTWAIT.into()
            } else {
                0
            };
            let header = list.wrapping_add(index * LISTED_SIZE);
            let moved = self.answer(
                &Call::new(
                    number,
                    &[descriptor, header, flags & !MSG_WAITFORONE | hurry],
                ),
                view,
            );
            if let Err(error) =
                moved.and_then(|size| view.put(header + size_of::<Header>() as u64, &(size as u32)))
            {
                return unless_moved(index, error);
            }
            // As in Linux, the time counts only between messages.
            if let Some(left) = deadline.map(|it| it.saturating_sub(now())) {
                view.put(limit, &[left / SECOND, left % SECOND])?;
                if left == 0 {
                    return Ok(index + 1);
                }
            }
        }
        Ok((count as u32).min(UIO_MAXIOV).into())
    }
}

/// Fills the name and the control data that `header` points to, and returns that as it is afterwards.
fn receive(
    stream: Stream,
    view: View,
    mut header: Header,
    into: &mut Spans,
) -> Result<(u64, Header)> {
    require(header.name_size as i32 >= 0, EINVAL)?;
    let name_room = if header.name == 0 {
        0
    } else {
        header.name_size.min(MAX_ADDRESS)
    };
    let mut extras = Extras {
        name: vec![0; name_room as usize],
        control: vec![0; header.room_for_control()],
        ..Extras::default()
    };
    let count = stream
        .receive(into, Some(&mut extras))
        .inspect_err(|_| stream::discard(&mut extras))?;
    let inside = extras.rights.iter().filter(|it| it.1 != 0);
    let files: Option<alloc::vec::Vec<_>> = inside
        .map(|&(at, opening)| Some((at, revive(at, opening)?)))
        .collect();
    match files {
        Some(files) => files
            .into_iter()
            .for_each(|(descriptor, file)| table::attach(descriptor, file)),
        None => stream::discard(&mut extras),
    }
    view.write(
        header.name,
        &extras.name[..name_room.min(extras.name_size) as usize],
    )?;
    view.write(header.control, &extras.control)?;
    if header.name != 0 {
        header.name_size = extras.name_size;
    }
    (header.control_size, header.flags) = (extras.control.len() as u64, extras.flags);
    Ok((count, header))
}
