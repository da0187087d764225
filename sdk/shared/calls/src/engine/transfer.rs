//! Reads and writes of any size. Linux gets one buffer at a time, however the program divided it.

use linux_raw_sys::errno::{EMSGSIZE, ENOTSOCK};
use linux_raw_sys::general::{__NR_fstat, __NR_getsockopt, S_IFIFO, S_IFMT, S_IFSOCK, UIO_MAXIOV};
use linux_raw_sys::net::{
    IPPROTO_MPTCP, IPPROTO_TCP, MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL,
    SO_PROTOCOL, SO_TYPE, SOCK_STREAM, SOL_SOCKET,
};

use super::frame::{BEYOND_USER, BufferCopy, FAULT, Outcome, PAGE, Staging, Stop, in_user};
use super::sockets::Envelope;
use super::{Request, Staged, arguments};
use crate::bytes::u64_at;
use crate::table::shapes::STAT;
use crate::table::{Direction, Layout, Transfer};
use crate::{Call, Lie};

/// Linux's `MAX_RW_COUNT`.
const MAX_SIZE: usize = 0x7fff_f000;
/// A pipe or a socket may take only a little, so no more than this is copied for it in advance.
const STREAM_PIECE: usize = 256 << 10;
/// Direct I/O wants at least this alignment, so a buffer without it needs none in the window.
const SECTOR: u64 = 512;

/// The program's buffers.
#[derive(Clone, Copy)]
enum Buffers {
    Flat(u64),
    Vector { list: u64, count: u64 },
}

/// What Linux gets so that it finds the fault itself, after the errors that come before that.
#[derive(Clone, Copy)]
enum Flaw {
    /// A size that is negative, or a range that leaves the user's addresses.
    Range(u64),
    /// A list that is too long or unreadable.
    List(u64),
}

impl Buffers {
    /// Returns the total size and the first address.
    fn measure(self, frame: &Staging, flat_size: u64) -> Result<(usize, u64), Flaw> {
        let (list, count) = match self {
            Self::Flat(address) if in_user(address, flat_size as usize) => {
                return Ok(((flat_size as usize).min(MAX_SIZE), address));
            }
            Self::Flat(_) => return Err(Flaw::Range(flat_size)),
            Self::Vector { count, .. } if count > UIO_MAXIOV.into() => {
                return Err(Flaw::List(count));
            }
            Self::Vector { list, count } => (list, count),
        };
        let (mut total, mut first, mut flaw) = (0, 0, None);
        for index in 0..count {
            let (address, size) = entry(frame, list, index).ok_or(Flaw::List(count))?;
            if (size as isize) < 0 {
                return Err(Flaw::Range(size as u64));
            } else if !in_user(address, size) {
                flaw = Some(Flaw::Range(1));
            } else if total == 0 {
                first = address;
            }
            total = MAX_SIZE.min(total + size);
        }
        flaw.map_or(Ok((total, first)), Err)
    }

    /// Shows `each` the parts of `size` bytes from `skip` on, with their offsets among those, until
    /// it handles less than a whole part. Returns the number of bytes handled.
    fn walk(
        self,
        frame: &mut Staging,
        mut skip: usize,
        size: usize,
        each: impl Fn(&mut Staging, usize, u64, usize) -> usize,
    ) -> usize {
        let (list, count) = match self {
            Self::Flat(_) if size == 0 => return 0,
            Self::Flat(address) => return each(frame, 0, address + skip as u64, size),
            Self::Vector { list, count } => (list, count),
        };
        let mut done = 0;
        for index in 0..count {
            let Some((address, length)) = entry(frame, list, index) else {
                break;
            };
            let skipped = skip.min(length);
            skip -= skipped;
            let part = (length - skipped).min(size - done);
            if part != 0 && in_user(address, length) {
                let handled = each(frame, done, address + skipped as u64, part);
                done += handled;
                if handled < part || done == size {
                    break;
                }
            }
        }
        done
    }
}

fn entry(frame: &Staging, list: u64, index: u64) -> Option<(u64, usize)> {
    let entry = frame.read::<16>(list.checked_add(16 * index)?)?;
    Some((u64_at(&entry, 0), u64_at(&entry, 8) as usize))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Or a device. Linux transfers all that it can.
    File,
    Pipe,
    StreamSocket,
    /// A socket whose messages must stay whole.
    MessageSocket,
}

fn kind_of(frame: &mut Staging, descriptor: u64) -> Outcome<Kind> {
    const ST_MODE: usize = 24;
    frame.clear();
    let status = frame.put(&[0; STAT.size]);
    frame.ask(Call::new(__NR_fstat, &[descriptor, status.pointer]))?;
    match u32::from_le_bytes(frame.get(status.offset + ST_MODE)) & S_IFMT {
        S_IFIFO => Ok(Kind::Pipe),
        S_IFSOCK => match socket_type(frame, descriptor) {
            Ok(SOCK_STREAM) => Ok(Kind::StreamSocket),
            Ok(_) => Ok(Kind::MessageSocket),
            // A socket's name in the file system, opened with O_PATH.
            Err(Stop::Error(ENOTSOCK)) => Ok(Kind::File),
            Err(stop) => Err(stop),
        },
        _ => Ok(Kind::File),
    }
}

pub fn socket_type(frame: &mut Staging, descriptor: u64) -> Outcome<u32> {
    socket_option(frame, descriptor, SO_TYPE)
}

/// Whether `MSG_TRUNC` makes this socket throw away what it receives.
fn discards(frame: &mut Staging, descriptor: u64) -> Outcome<bool> {
    const DISCARDING: [u32; 2] = [IPPROTO_TCP as u32, IPPROTO_MPTCP as u32];
    frame.clear();
    let mut has = |option, values: &[u32]| match socket_option(frame, descriptor, option) {
        // The transfer itself finds the error.
        Err(Stop::Error(_)) => Ok(false),
        answer => answer.map(|value| values.contains(&value)),
    };
    Ok(has(SO_PROTOCOL, &DISCARDING)? && has(SO_TYPE, &[SOCK_STREAM])?)
}

fn socket_option(frame: &mut Staging, descriptor: u64, option: u32) -> Outcome<u32> {
    let (value, length) = (frame.put_words([0]), frame.put_words([4]));
    let (level, option) = (SOL_SOCKET.into(), option.into());
    let args = [descriptor, level, option, value.pointer, length.pointer];
    frame.ask(Call::new(__NR_getsockopt, &args))?;
    Ok(u32::from_le_bytes(frame.get(value.offset)))
}

struct Job<'a> {
    request: Request<'a>,
    transfer: Transfer,
    buffers: Buffers,
    envelope: Option<Envelope>,
    flags: u32,
    total: usize,
    aligned: bool,
    /// Linux counts the bytes, but writes none.
    discards: bool,
    /// Known only for a long transfer.
    kind: Option<Kind>,
}

/// What one call of Linux achieved.
struct Piece {
    offered: usize,
    moved: usize,
    /// Whether it brought control messages, which end a transfer.
    last: bool,
}

pub fn run(frame: &mut Staging, request: &Request, transfer: Transfer) -> Outcome {
    let [descriptor, address, count, ..] = request.args;
    let (buffers, envelope) = match transfer.layout {
        Layout::Flat => (Buffers::Flat(address), None),
        Layout::Vector => (
            Buffers::Vector {
                list: address,
                count,
            },
            None,
        ),
        Layout::Message | Layout::Messages => {
            let Some(envelope) = Envelope::read(frame, address) else {
                let mut staged = Staged::new(frame, request)?;
                staged.set(1, frame.bad(address));
                return staged.make(frame, request).and(Err(FAULT));
            };
            let (list, count) = envelope.buffers();
            (Buffers::Vector { list, count }, Some(envelope))
        }
    };
    let mut job = Job {
        request: *request,
        transfer,
        buffers,
        envelope,
        flags: transfer
            .flags
            .map_or(0, |at| request.args[usize::from(at)] as u32),
        total: 0,
        aligned: false,
        discards: false,
        kind: None,
    };
    match buffers.measure(frame, count) {
        Ok((total, first)) => (job.total, job.aligned) = (total, first % SECTOR == 0),
        Err(flaw) => return job.refuse(frame, flaw),
    }
    let undivided = STREAM_PIECE.min(frame.window.size() / 2);
    if transfer.direction == Direction::ToLinux && job.total > undivided {
        job.kind = Some(kind_of(frame, descriptor)?);
    }
    if transfer.direction == Direction::FromLinux
        && job.flags & (MSG_TRUNC | MSG_ERRQUEUE) == MSG_TRUNC
        && job.total != 0
    {
        job.discards = discards(frame, descriptor)?;
    }
    let mut done = 0;
    loop {
        let goes_on = job.piece(frame, done).and_then(|piece| {
            done += piece.moved;
            let more = piece.moved == piece.offered && piece.moved != 0 && !piece.last;
            Ok(more && done < job.total && job.may_go_on(frame)?)
        });
        match goes_on {
            Ok(true) => job.advance(request, done),
            // As in Linux, what was moved counts for more than the error that ended it.
            Err(Stop::Error(_)) if done != 0 => return Ok(done as u64),
            outcome => return outcome.map(|_| done as u64),
        }
    }
}

impl Job<'_> {
    fn may_go_on(&mut self, frame: &mut Staging) -> Outcome<bool> {
        let kind = match self.kind {
            Some(kind) => kind,
            None => *self.kind.insert(kind_of(frame, self.request.args[0])?),
        };
        Ok(match (self.transfer.direction, kind) {
            (Direction::ToLinux, _) | (_, Kind::File) => true,
            (_, Kind::StreamSocket) => self.flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL,
            _ => false,
        })
    }

    fn advance(&mut self, original: &Request, done: usize) {
        // A position of -1 means the file's own.
        if let Some(at) = self.transfer.position.map(usize::from)
            && original.args[at] != u64::MAX
        {
            self.request.args[at] = original.args[at].wrapping_add(done as u64);
        }
        if let Some(envelope) = &mut self.envelope
            && self.transfer.direction == Direction::ToLinux
        {
            envelope.drop_control();
        }
    }

    fn refuse(&mut self, frame: &mut Staging, flaw: Flaw) -> Outcome {
        let mut staged = Staged::new(frame, &self.request)?;
        if let Some(envelope) = &mut self.envelope {
            envelope.send(frame, self.transfer.direction);
        }
        let (pointer, count) = match (flaw, self.buffers) {
            (Flaw::Range(size), Buffers::Flat(_)) => (BEYOND_USER, size),
            (Flaw::Range(size), _) => (frame.put_words([BEYOND_USER, size]).pointer, 1),
            (Flaw::List(count), _) => (frame.bad(1).pointer, count),
        };
        self.attach(frame, &mut staged, pointer, count);
        staged.make(frame, &self.request).and(Err(FAULT))
    }

    fn attach(&mut self, frame: &mut Staging, staged: &mut Staged, pointer: u64, count: u64) {
        match &mut self.envelope {
            Some(envelope) => staged.call.args[1] = envelope.seal(frame, pointer, count),
            None => staged.call.args[1..3].copy_from_slice(&[pointer, count]),
        }
    }

    fn piece(&mut self, frame: &mut Staging, done: usize) -> Outcome<Piece> {
        let mut staged = Staged::new(frame, &self.request)?;
        if let Some(envelope) = &mut self.envelope {
            envelope.send(frame, self.transfer.direction);
        }
        let vector =
            matches!(self.buffers, Buffers::Vector { .. }).then(|| frame.put_words([0; 2]));
        if self.aligned {
            frame.align_to_page();
        }
        let offered = self.next_size(frame, done, &mut staged)?;
        let data = self.lay_out(frame, done, offered);
        match vector {
            Some(vector) => {
                let entry = [data.pointer, offered as u64].map(u64::to_le_bytes);
                frame.window.put(vector.offset, entry.as_flattened());
                self.attach(frame, &mut staged, vector.pointer, 1);
            }
            None => self.attach(frame, &mut staged, data.pointer, offered as u64),
        }

        let moved = staged.make(frame, &self.request)? as usize;
        if self.transfer.direction == Direction::ToLinux {
            Lie::CountTooLong.unless(moved <= offered)?;
            return Ok(Piece {
                offered,
                moved,
                last: false,
            });
        }
        // With MSG_TRUNC the count is the message's, or that of bytes which were thrown away.
        let truncating = self.flags & MSG_TRUNC != 0;
        let is_of_message = truncating && !self.discards;
        Lie::CountTooLong.unless(moved <= if is_of_message { MAX_SIZE } else { offered })?;
        let last = match &self.envelope {
            Some(envelope) => envelope.receive(frame)?,
            None => arguments::receive(frame, &self.request, &staged, 0).map(|_| false)?,
        };
        let size = if self.discards {
            0
        } else {
            moved.min(data.valid)
        };
        let copied = self
            .buffers
            .walk(frame, done, size, |frame, offset, address, size| {
                frame
                    .window
                    .copy_to_program(data.offset + offset, address, size)
            });
        if copied < moved && !truncating {
            return Err(FAULT);
        }
        Ok(Piece {
            offered,
            moved,
            last,
        })
    }

    fn next_size(&self, frame: &Staging, done: usize, staged: &mut Staged) -> Outcome<usize> {
        let (wanted, room) = (self.total - done, frame.room() / PAGE * PAGE);
        let size = match (self.transfer.direction, self.kind) {
            (Direction::ToLinux, Some(Kind::MessageSocket)) if wanted > room => {
                return Err(Stop::Error(EMSGSIZE));
            }
            (Direction::ToLinux, Some(Kind::Pipe | Kind::StreamSocket)) => room.min(STREAM_PIECE),
            _ => room,
        };
        // Only the very last byte is urgent.
        if let (Some(at), Direction::ToLinux) = (self.transfer.flags, self.transfer.direction)
            && size < wanted
        {
            staged.call.args[usize::from(at)] &= !u64::from(MSG_OOB);
        }
        Ok(size.min(wanted))
    }

    fn lay_out(&self, frame: &mut Staging, done: usize, size: usize) -> BufferCopy {
        let fill = |frame: &mut Staging, slot: BufferCopy, size| {
            self.buffers
                .walk(frame, done, size, |frame, offset, address, size| {
                    frame
                        .window
                        .copy_from_program(slot.offset + offset, address, size)
                })
        };
        let whole = frame.remainder();
        let valid = match self.transfer.direction {
            Direction::ToLinux => fill(frame, whole, size),
            Direction::FromLinux => {
                self.buffers
                    .walk(frame, done, size, |frame, _, address, size| {
                        frame.memory.writable(address, size)
                    })
            }
        };
        if valid == size {
            return BufferCopy { valid, ..whole };
        }
        let start = frame.allocate_partial(valid);
        if self.transfer.direction == Direction::ToLinux {
            fill(frame, start, start.valid);
        }
        start
    }
}

/// The size of the data of the `struct msghdr` at `address`.
pub fn message_size(frame: &Staging, address: u64) -> Option<u64> {
    let (list, count) = Envelope::read(frame, address)?.buffers();
    let (total, _) = Buffers::Vector { list, count }.measure(frame, 0).ok()?;
    Some(total as u64)
}
