//! Copies each kind of argument out and back.

use linux_raw_sys::errno::{EINTR, ERANGE};
use linux_raw_sys::general::{PATH_MAX, SIGEV_THREAD};

use super::frame::{BufferCopy, FAULT, Outcome, Staging};
use super::{Request, Staged, lists, polling, records, sockets};
use crate::Lie;
use crate::bytes::{u32_at, u64_at};
use crate::table::shapes::{NOTIFY_COOKIE, SIGEVENT, SIGSET, TIMESPEC};
use crate::table::{Arg, Content, Extent, Shape};

pub fn send(
    frame: &mut Staging,
    request: &Request,
    staged: &mut Staged,
    index: usize,
) -> Outcome<()> {
    let address = request.args[index];
    let arg = |index: u8| request.args[usize::from(index)];
    let slot = match request.form.args[index] {
        Arg::Unused | Arg::Reserved => return Ok(()),
        Arg::Int | Arg::Uint | Arg::Flags | Arg::Long | Arg::Fd => return Ok(()),
        // These are laid out with the argument to which they belong.
        Arg::Data(_) | Arg::Length | Arg::OtherSet | Arg::Body => return Ok(()),
        Arg::Path | Arg::Text => lists::send_text(frame, address, PATH_MAX as usize),
        Arg::ShortText(limit) => lists::send_text(frame, address, limit.into()),
        Arg::TextOut(_) => lists::expect_text(frame, address),
        Arg::Record(record) => records::send(frame, request, staged, record, address)?,
        Arg::TextList => lists::send_texts(frame, address)?,
        Arg::In(shape) | Arg::InOut(shape) | Arg::Countdown(shape) => {
            frame.send_shape(shape, address)
        }
        Arg::Mask => frame.send_shape(&SIGSET, address),
        Arg::Out(shape) | Arg::OutIfFound(shape) => frame.expect_shape(shape, address),
        // If a signal keeps the sleep from starting, all of it remains.
        Arg::Remainder(of) if frame.is_writable(address, TIMESPEC.size) => {
            frame.send_shape(&TIMESPEC, arg(of))
        }
        Arg::Remainder(_) => frame.bad(address),
        Arg::Array(extent) => match extent.size(arg(extent.count)) {
            Some(size) if size <= frame.room() => frame.input(address, size),
            _ => send_header(frame, address, extent.header.into()),
        },
        Arg::Filled(extent, _) => {
            let count = &mut staged.call.args[usize::from(extent.count)];
            expect_filled(frame, address, extent, count)
        }
        Arg::Address(length) => sockets::send_address(frame, address, arg(length)),
        Arg::AddressOut(length) | Arg::OptionOut(length) => {
            let (value, length_slot, stated) = sockets::expect_sized(frame, address, arg(length));
            staged.set(length.into(), length_slot);
            staged.stated = stated;
            value
        }
        Arg::PollList(count) => polling::send_list(frame, address, arg(count) as usize),
        Arg::Sets => {
            polling::send_sets(frame, request, staged);
            return Ok(());
        }
        Arg::MaskPair => match frame.read::<16>(address) {
            Some(pair) => {
                let mask = frame.send_shape(&SIGSET, u64_at(&pair, 0));
                frame.put_words([mask.pointer, u64_at(&pair, 8)])
            }
            None => frame.bad(address),
        },
        Arg::Interest => polling::send_interest(frame, request, staged),
        Arg::Notification => send_notification(frame, address),
    };
    staged.set(index, slot);
    Ok(())
}

/// Copies back the outputs of a call that returned `value`, and returns the program's result.
pub fn receive(frame: &mut Staging, request: &Request, staged: &Staged, value: u64) -> Outcome {
    let mut result = value;
    for (index, kind) in request.form.args.iter().enumerate() {
        let (address, slot) = (request.args[index], staged.slots[index]);
        match *kind {
            Arg::Out(shape) | Arg::InOut(shape) => frame.receive_shape(shape, slot, address)?,
            Arg::OutIfFound(shape) if value > 0 => frame.receive_shape(shape, slot, address)?,
            Arg::Countdown(shape) => count_down(frame, shape, slot, address)?,
            Arg::TextOut(most) => lists::receive_text(frame, slot, address, most.into())?,
            Arg::Record(record) => {
                records::receive(frame, record, slot, address, staged.body, true)?;
            }
            Arg::Filled(extent, content) => {
                let offered = staged.call.args[usize::from(extent.count)];
                let count = match content {
                    Content::BytesOrSize | Content::Names if offered == 0 => continue,
                    Content::BytesIfAllFit if value > offered || address == 0 => continue,
                    Content::BytesThatFit if address == 0 => continue,
                    Content::BytesThatFit => value.min(offered),
                    Content::Everything | Content::SizedStructure => offered,
                    _ => value,
                };
                Lie::CountTooLong.unless(count <= (offered as i64).max(0) as u64)?;
                let size = extent.size(count).ok_or(Lie::CountTooLong)?;
                result =
                    receive_filled(frame, request, content, slot, address, size)?.unwrap_or(value);
            }
            Arg::AddressOut(length) | Arg::OptionOut(length) => {
                let sized = sockets::Sized {
                    address,
                    slot,
                    stated: staged.stated,
                };
                let (length, is_address) =
                    (usize::from(length), matches!(kind, Arg::AddressOut(_)));
                let (at, length) = (request.args[length], staged.slots[length]);
                sockets::receive_sized(frame, sized, at, length, is_address)?;
            }
            Arg::PollList(_) => polling::receive_list(frame, slot, address, Some(value))?,
            Arg::Sets => polling::receive_sets(frame, request, staged, value)?,
            Arg::Interest => polling::settle_interest(frame, request, staged, true),
            _ => {}
        }
    }
    Ok(result)
}

pub fn receive_after_error(
    frame: &mut Staging,
    request: &Request,
    staged: &Staged,
    errno: u32,
) -> Outcome<()> {
    for (index, kind) in request.form.args.iter().enumerate() {
        let (address, slot) = (request.args[index], staged.slots[index]);
        let is_answered = request.form.answers_with == Some(errno);
        match (*kind, errno) {
            (Arg::Out(shape) | Arg::InOut(shape), _) if is_answered => {
                frame.receive_shape(shape, slot, address)?;
            }
            (Arg::Record(record), _) if is_answered => {
                records::receive(frame, record, slot, address, staged.body, false)?;
            }
            (Arg::Remainder(of), EINTR) if address != 0 => {
                let left = time_left(frame, &TIMESPEC, slot, request.args[usize::from(of)])?;
                frame.write(address, &left.ok_or(FAULT)?)?;
            }
            (Arg::Countdown(shape), EINTR) => {
                count_down(frame, shape, slot, address)?;
            }
            (Arg::PollList(_), EINTR) => polling::receive_list(frame, slot, address, None)?,
            (Arg::Interest, _) => polling::settle_interest(frame, request, staged, false),
            // The length now says how much room is needed.
            (Arg::Length, ERANGE) => frame.deliver(slot, address, slot.valid)?,
            _ => {}
        }
    }
    Ok(())
}

/// A time that Linux left alone is the program's own, and need not be in its normal form.
fn time_left(
    frame: &mut Staging,
    shape: &Shape,
    slot: BufferCopy,
    given: u64,
) -> Result<Option<[u8; 16]>, Lie> {
    let left = (slot.valid != 0).then(|| frame.get(slot.offset));
    match left {
        Some(time) if left != frame.read(given) => (shape.check)(&time).map(|()| left),
        _ => Ok(left),
    }
}

fn count_down(
    frame: &mut Staging,
    shape: &Shape,
    slot: BufferCopy,
    address: u64,
) -> Result<(), Lie> {
    if let Some(left) = time_left(frame, shape, slot, address)? {
        // Linux does not mind a limit in read-only memory.
        frame.memory.write(address, &left);
    }
    Ok(())
}

/// Copies only the header of an array that does not fit. Linux reads it before it refuses the size.
fn send_header(frame: &mut Staging, address: u64, size: usize) -> BufferCopy {
    frame.overflowed = true;
    let header = &mut [0; 8][..size];
    if size == 0 || !frame.read_into(address, header) {
        return frame.bad(address);
    }
    let slot = frame.allocate_partial(size);
    frame.window.put(slot.offset, &header[..slot.valid]);
    slot
}

/// Lowers `count` to what the window holds.
fn expect_filled(frame: &mut Staging, address: u64, extent: Extent, count: &mut u64) -> BufferCopy {
    if (*count as i64) < 0 {
        return frame.bad(address);
    }
    let fitting = frame.room().saturating_sub(extent.header.into()) / usize::from(extent.unit);
    *count = (*count).min(fitting as u64);
    match extent.size(*count) {
        Some(size) => frame.output(address, size),
        None => frame.bad(address),
    }
}

/// Returns a count if the program's is not Linux's.
fn receive_filled(
    frame: &mut Staging,
    request: &Request,
    content: Content,
    slot: BufferCopy,
    address: u64,
    size: usize,
) -> Outcome<Option<u64>> {
    let needed = match content {
        // The last entry's padding may lie beyond what Linux could write.
        Content::DirectoryEntries => size.saturating_sub(7),
        Content::SizedStructure => size.min(4),
        _ => size,
    };
    if needed > slot.valid {
        return Err(FAULT);
    }
    match content {
        Content::SizedStructure if size >= 4 => {
            let stated = frame.get(slot.offset);
            let length = u32::from_le_bytes(stated) as usize;
            Lie::BadLength.unless((4..=size).contains(&length))?;
            let rest = BufferCopy {
                offset: slot.offset + 4,
                valid: slot.valid - 4,
                ..slot
            };
            frame.deliver(rest, address + 4, length - 4)?;
            frame.write(address, &stated)?;
        }
        Content::Bytes
        | Content::BytesOrSize
        | Content::BytesIfAllFit
        | Content::BytesThatFit
        | Content::Everything
        | Content::SizedStructure => frame.deliver(slot, address, size)?,
        Content::Names if size == 0 => {}
        Content::Terminated | Content::Names => {
            let last = size.checked_sub(1).ok_or(Lie::BadString)?;
            Lie::BadString.unless(frame.get(slot.offset + last) == [0])?;
            frame.deliver(slot, address, last)?;
            frame.write(address + last as u64, &[0])?;
        }
        Content::DirectoryEntries | Content::OldDirectoryEntries => {
            let is_old = content == Content::OldDirectoryEntries;
            lists::receive_entries(frame, slot, address, size, is_old)?;
        }
        Content::EpollEvents => {
            let poller = request.args[0] as u32;
            return polling::receive_events(frame, poller, slot, address, size).map(Some);
        }
    }
    Ok(None)
}

fn send_notification(frame: &mut Staging, address: u64) -> BufferCopy {
    let Some(mut event) = frame.read::<{ SIGEVENT.size }>(address) else {
        return frame.bad(address);
    };
    (SIGEVENT.scrub)(&mut event);
    if u32_at(&event, 12) == SIGEV_THREAD {
        let cookie = frame.send_shape(&NOTIFY_COOKIE, u64_at(&event, 0));
        event[..8].copy_from_slice(&cookie.pointer.to_le_bytes());
    }
    frame.put(&event)
}
