//! Socket addresses, options, message headers and control messages.

use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{
    __NR_clock_gettime, __NR_recvmsg, __NR_sendmsg, __NR_setsockopt, CLOCK_MONOTONIC, UIO_MAXIOV,
};
use linux_raw_sys::net::{
    AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, AF_UNSPEC, MSG_DONTWAIT, SCM_RIGHTS, SOL_SOCKET,
};

use super::frame::{BufferCopy, FAULT, Outcome, Staging, Stop, in_user};
use super::{Request, dispatch, transfer};
use crate::bytes::{u16_at, u32_at, u64_at};
use crate::table::shapes::{TIMESPEC, end_at_nul};
use crate::table::{Arg, Direction};
use crate::{Call, Lie, Origin};

const MAX_ADDRESS: usize = 128;
/// Options and control messages get no more room than this.
const MAX_VALUE: usize = 16 << 10;

pub fn send_address(frame: &mut Staging, address: u64, length: u64) -> BufferCopy {
    let mut buffer = [0; MAX_ADDRESS];
    let length = length as usize;
    if address == 0 || length > MAX_ADDRESS || !frame.read_into(address, &mut buffer[..length]) {
        return frame.bad(address);
    }
    // Programs pass a whole `sockaddr_storage` or `sockaddr_un` of which they filled in the start.
    match u32::from(u16_at(&buffer, 0)) {
        AF_UNSPEC | AF_INET => buffer[8..].fill(0),
        AF_INET6 => buffer[28..].fill(0),
        AF_UNIX if buffer[2] != 0 => end_at_nul(&mut buffer[2..]),
        AF_NETLINK => {
            buffer[2..4].fill(0);
            buffer[12..].fill(0);
        }
        _ => {}
    }
    frame.put(&buffer[..length])
}

/// A buffer of which the program stated the size, and Linux states how much it has for it.
#[derive(Clone, Copy, Default)]
pub struct Sized {
    pub address: u64,
    pub slot: BufferCopy,
    pub stated: u32,
}

impl Sized {
    /// A negative size stays as it is, for Linux to refuse.
    fn expect(frame: &mut Staging, address: u64, stated: u32) -> Self {
        let (slot, stated) = match usize::try_from(stated as i32) {
            Ok(size) => (
                frame.output(address, size.min(MAX_VALUE)),
                size.min(MAX_VALUE) as u32,
            ),
            Err(_) => (frame.bad(address), stated),
        };
        Self {
            address,
            slot,
            stated,
        }
    }

    /// `length` may exceed the room, in which case the address was cut.
    fn receive_address(self, frame: &mut Staging, length: u32) -> Outcome<()> {
        Lie::BadLength.unless(length as usize <= MAX_ADDRESS)?;
        let mut buffer = [0; MAX_ADDRESS];
        let size = length.min(self.stated) as usize;
        if size > self.slot.valid {
            return Err(FAULT);
        }
        frame.window.get(self.slot.offset, &mut buffer[..size]);
        Lie::BadLength.unless(match u32::from(u16_at(&buffer, 0)) {
            _ if size < 2 => true,
            AF_INET => length == 16,
            AF_INET6 => length == 28,
            // A path that fills `sun_path` is counted with a NUL after it.
            AF_UNIX => length <= 111,
            _ => true,
        })?;
        frame.write(self.address, &buffer[..size])
    }
}

/// Returns the buffer's slot, the length's, and the length.
pub fn expect_sized(
    frame: &mut Staging,
    address: u64,
    length_at: u64,
) -> (BufferCopy, BufferCopy, u32) {
    match frame.read(length_at) {
        Some(stated) if frame.is_writable(length_at, 4) => {
            let sized = Sized::expect(frame, address, u32::from_le_bytes(stated));
            (
                sized.slot,
                frame.put(&sized.stated.to_le_bytes()),
                sized.stated,
            )
        }
        _ => (frame.bad(address), frame.bad(length_at), 0),
    }
}

pub fn receive_sized(
    frame: &mut Staging,
    sized: Sized,
    length_at: u64,
    length: BufferCopy,
    is_address: bool,
) -> Outcome<()> {
    // With no room for a peer's address, `accept` and `recvfrom` leave the length alone.
    if is_address && sized.address == 0 && (length.valid == 0 || sized.stated != 0) {
        return Ok(());
    }
    if length.valid == 0 {
        return Err(FAULT);
    }
    let length = u32::from_le_bytes(frame.get(length.offset));
    if is_address {
        sized.receive_address(frame, length)?;
    } else {
        Lie::BadLength.unless(length <= sized.stated)?;
        frame.deliver(sized.slot, sized.address, length as usize)?;
    }
    frame.write(length_at, &length.to_le_bytes())
}

/// Makes `call`, a `setsockopt` or `getsockopt`, for another option and with none of its value.
pub fn ask_for_option(frame: &mut Staging, call: &Call, option: u64) -> Outcome {
    const ROOM: usize = 64;
    let int = |value| Arg::Int.significant(value);
    let cut = |length: i32| length.min(ROOM as i32);
    let [descriptor, level, _, address, length, _] = call.args;
    frame.clear();
    let value = match frame.read::<1>(address) {
        Some(_) => frame.put(&[0; ROOM]),
        None => frame.bad(address),
    };
    let length = match frame.read(length).map(i32::from_le_bytes) {
        _ if call.number == __NR_setsockopt.into() => cut(length as i32) as u64,
        Some(stated) => frame.put(&cut(stated).to_le_bytes()).pointer,
        None => frame.bad(length).pointer,
    };
    let args = [int(descriptor), int(level), option, value.pointer, length];
    frame.ask(Call::new(call.number as u32, &args))
}

// The fields of `struct msghdr`.
const NAME: usize = 0;
const NAME_LENGTH: usize = 8;
const BUFFERS: usize = 16;
const BUFFER_COUNT: usize = 24;
const CONTROL: usize = 32;
const CONTROL_LENGTH: usize = 40;
const FLAGS: usize = 48;
const HEADER: usize = 56;
/// The size of `struct cmsghdr`.
const CONTROL_HEADER: usize = 16;

/// A `struct msghdr`, but for its data.
pub struct Envelope {
    address: u64,
    given: [u8; HEADER],
    header: BufferCopy,
    name: Sized,
    control: BufferCopy,
    control_length: u64,
}

impl Envelope {
    pub fn read(frame: &Staging, address: u64) -> Option<Self> {
        Some(Self {
            address,
            given: frame.read(address)?,
            header: BufferCopy::default(),
            name: Sized::default(),
            control: BufferCopy::default(),
            control_length: 0,
        })
    }

    pub fn buffers(&self) -> (u64, u64) {
        (
            u64_at(&self.given, BUFFERS),
            u64_at(&self.given, BUFFER_COUNT),
        )
    }

    pub fn drop_control(&mut self) {
        self.given[CONTROL..FLAGS].fill(0);
    }

    /// Lays out all but the header's own fields.
    pub fn send(&mut self, frame: &mut Staging, direction: Direction) {
        self.header = frame.put(&[0; HEADER]);
        let name = u64_at(&self.given, NAME);
        let stated = match u32_at(&self.given, NAME_LENGTH) as i32 {
            _ if name == 0 => 0,
            length => length.min(MAX_ADDRESS as i32),
        };
        let (control, length) = (
            u64_at(&self.given, CONTROL),
            u64_at(&self.given, CONTROL_LENGTH),
        );
        if direction == Direction::ToLinux {
            self.name.slot = send_address(frame, name, stated as u64);
            self.name.stated = stated as u32;
            self.control_length = length;
            self.control = send_control(frame, control, length as usize);
        } else {
            self.name = Sized::expect(frame, name, stated as u32);
            self.control_length = length.min(MAX_VALUE as u64);
            self.control = frame.output(control, self.control_length as usize);
        }
    }

    /// Writes the header, and returns its address.
    pub fn seal(&self, frame: &mut Staging, buffers: u64, count: u64) -> u64 {
        let (name, control) = (self.name.slot.pointer, self.control.pointer);
        let fields = [
            name,
            self.name.stated.into(),
            buffers,
            count,
            control,
            self.control_length,
        ];
        frame.window.put(
            self.header.offset,
            fields.map(u64::to_le_bytes).as_flattened(),
        );
        self.header.pointer
    }

    /// Tells whether control messages came.
    pub fn receive(&self, frame: &mut Staging) -> Outcome<bool> {
        let answer = frame.get::<HEADER>(self.header.offset);
        let field = |frame: &Staging, at: usize, size: usize| {
            frame.write(self.address + at as u64, &answer[at..at + size])
        };
        let length = u64_at(&answer, CONTROL_LENGTH);
        Lie::BadControlMessage.unless(length <= self.control_length)?;
        receive_control(
            frame,
            self.control,
            u64_at(&self.given, CONTROL),
            length as usize,
        )?;
        if self.name.address != 0 {
            self.name
                .receive_address(frame, u32_at(&answer, NAME_LENGTH))?;
            field(frame, NAME_LENGTH, 4)?;
        }
        field(frame, CONTROL_LENGTH, 8)?;
        field(frame, FLAGS, 4)?;
        Ok(length != 0)
    }
}

/// Copies each control message without the padding after it.
fn send_control(frame: &mut Staging, address: u64, size: usize) -> BufferCopy {
    let fits = address != 0 && in_user(address, size) && size <= frame.room() / 4;
    let Some(slot) = fits.then(|| frame.allocate(size)).flatten() else {
        return frame.bad(address);
    };
    for done in (0..size).step_by(64) {
        frame
            .window
            .put(slot.offset + done, &[0; 64][..64.min(size - done)]);
    }
    let mut done = 0;
    while done + CONTROL_HEADER <= size {
        let Some(header) = frame.read::<CONTROL_HEADER>(address + done as u64) else {
            return frame.bad(address);
        };
        frame.window.put(slot.offset + done, &header);
        let length = u64_at(&header, 0) as usize;
        if length < CONTROL_HEADER || length > size - done {
            // Linux refuses this one.
            break;
        }
        let (start, data) = (done + CONTROL_HEADER, length - CONTROL_HEADER);
        if frame
            .window
            .copy_from_program(slot.offset + start, address + start as u64, data)
            < data
        {
            return frame.bad(address);
        }
        done += length.next_multiple_of(8);
    }
    slot
}

fn receive_control(
    frame: &mut Staging,
    slot: BufferCopy,
    address: u64,
    size: usize,
) -> Outcome<()> {
    const SCM_PIDFD: u32 = 4;
    let mut done = 0;
    while done < size {
        Lie::BadControlMessage.unless(size - done >= CONTROL_HEADER)?;
        let start = done + CONTROL_HEADER;
        let accessible = slot.valid.checked_sub(start).ok_or(FAULT)?;
        let header = frame.get::<CONTROL_HEADER>(slot.offset + done);
        let length = u64_at(&header, 0) as usize;
        Lie::BadControlMessage.unless((CONTROL_HEADER..=size - done).contains(&length))?;
        frame.write(address + done as u64, &header)?;
        let body = BufferCopy {
            offset: slot.offset + start,
            valid: accessible,
            ..slot
        };
        let (to, data) = (address + start as u64, length - CONTROL_HEADER);
        match (u32_at(&header, 8), u32_at(&header, 12)) {
            _ if data > accessible => return Err(FAULT),
            (SOL_SOCKET, kind @ (SCM_RIGHTS | SCM_PIDFD)) => {
                Lie::BadControlMessage.unless(data % 4 == 0)?;
                for at in (0..data).step_by(4) {
                    let descriptor = i32::from_le_bytes(frame.get(body.offset + at));
                    // In place of a pidfd there can be an error.
                    if kind == SCM_RIGHTS || descriptor >= 0 {
                        frame.made(descriptor as u64, Origin::New)?;
                    }
                    frame.write(to + at as u64, &descriptor.to_le_bytes())?;
                }
            }
            _ => frame.deliver(body, to, data)?,
        }
        done += length.next_multiple_of(8);
    }
    Ok(())
}

/// `sendmmsg` and `recvmmsg`, which Linux too makes one message at a time.
pub fn each_message(frame: &mut Staging, request: &Request, direction: Direction) -> Outcome {
    const MSG_WAITFORONE: u64 = 0x10000;
    const ENTRY: u64 = 64;
    let [descriptor, list, count, flags, limit_at, _] = request.args;
    let deadline = match limit_at {
        0 => None,
        _ => Some(
            duration(&frame.read(limit_at).ok_or(FAULT)?).ok_or(Stop::Error(EINVAL))? + now(frame)?,
        ),
    };
    let (number, count) = match direction {
        Direction::ToLinux => (__NR_sendmsg, count.min(UIO_MAXIOV.into())),
        Direction::FromLinux => (__NR_recvmsg, count),
    };
    if count == 0 {
        return transfer::socket_type(frame, descriptor).map(|_| 0);
    }
    let mut done = 0;
    while done < count {
        let entry = list.saturating_add(done * ENTRY);
        let hurry = done != 0 && flags & MSG_WAITFORONE != 0 && direction == Direction::FromLinux;
        let flags = flags & !MSG_WAITFORONE | if hurry { MSG_DONTWAIT.into() } else { 0 };
        let moved =
            dispatch(frame, &Call::new(number, &[descriptor, entry, flags])).and_then(|size| {
                frame.write(entry + HEADER as u64, &(size as u32).to_le_bytes())?;
                Ok(size)
            });
        let size = match moved {
            Err(Stop::Error(_)) if done != 0 => break,
            outcome => outcome?,
        };
        done += 1;
        // After a part of one message, the next would leave a hole in the stream.
        if direction == Direction::ToLinux && Some(size) != transfer::message_size(frame, entry) {
            break;
        }
        if let Some(deadline) = deadline {
            let left = deadline.saturating_sub(now(frame)?);
            let time = [left / NANOS, left % NANOS].map(|part| (part as u64).to_le_bytes());
            frame.write(limit_at, time.as_flattened())?;
            if left == 0 {
                break;
            }
        }
    }
    Ok(done)
}

const NANOS: u128 = 1_000_000_000;

fn duration(time: &[u8; TIMESPEC.size]) -> Option<u128> {
    (TIMESPEC.check)(time).ok()?;
    Some(u128::from(u64_at(time, 0)) * NANOS + u128::from(u64_at(time, 8)))
}

fn now(frame: &mut Staging) -> Outcome<u128> {
    frame.clear();
    let time = frame.put_words([0; 2]);
    frame.ask(Call::new(
        __NR_clock_gettime,
        &[CLOCK_MONOTONIC.into(), time.pointer],
    ))?;
    Ok(duration(&frame.get(time.offset)).ok_or(Lie::BadTime)?)
}
