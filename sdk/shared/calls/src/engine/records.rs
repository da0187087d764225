//! Structures with a head and a body.

use linux_raw_sys::errno::EOPNOTSUPP;

use super::frame::{BufferCopy, FAULT, Outcome, Staging, Stop, in_user};
use super::{Request, Staged};
use crate::Lie;
use crate::bytes::u64_at;
use crate::table::shapes::MAX_SIZE;
use crate::table::{Place, Record};

/// The body of a call's record. Its address and room are the program's, and never Linux's.
#[derive(Clone, Copy, Default)]
pub struct Body {
    address: u64,
    room: usize,
    slot: BufferCopy,
}

/// Lays out the record at `address`, and returns the slot of its head.
pub fn send(
    frame: &mut Staging,
    request: &Request,
    staged: &mut Staged,
    record: &Record,
    address: u64,
) -> Outcome<BufferCopy> {
    let head = &mut [0; MAX_SIZE][..record.head.size];
    let is_readable = address != 0 && frame.read_into(address, head);
    let room = if is_readable { (record.room)(head) } else { 0 };
    let (body_at, lead) = match record.place {
        Place::AfterHead => (address.wrapping_add(head.len() as u64), head.len()),
        Place::Pointer(offset) => (u64_at(head, offset), 0),
        Place::Argument(index) => (request.args[usize::from(index)], 0),
    };
    let copy = send_body(frame, body_at, lead, room, room.min(record.read));
    if let Some((command, copy)) = record.command.zip(copy.filter(|_| is_readable)) {
        if frame.read(body_at) != Some(command.to_le_bytes()) {
            return Err(Stop::Error(EOPNOTSUPP));
        }
        // Another thread may have changed it after it was copied.
        frame.window.put(copy.offset, &command.to_le_bytes());
    }
    let slot = copy.unwrap_or(frame.bad(body_at));
    staged.body = Body {
        address: body_at,
        room,
        slot,
    };
    (record.head.scrub)(head);
    match record.place {
        Place::AfterHead if is_readable && copy.is_some() => {
            frame.window.put(slot.offset - lead, head);
            return Ok(BufferCopy {
                pointer: slot.pointer - lead as u64,
                offset: slot.offset - lead,
                valid: lead,
            });
        }
        Place::AfterHead => return Ok(frame.bad(address)),
        Place::Pointer(offset) => head[offset..][..8].copy_from_slice(&slot.pointer.to_le_bytes()),
        Place::Argument(index) => staged.set(index.into(), slot),
    }
    Ok(if is_readable {
        frame.put(head)
    } else {
        frame.bad(address)
    })
}

/// Makes `room` with `lead` bytes to spare before it, and copies the first `sent` bytes there.
fn send_body(
    frame: &mut Staging,
    address: u64,
    lead: usize,
    room: usize,
    sent: usize,
) -> Option<BufferCopy> {
    if address == 0 || !in_user(address, room) {
        return None;
    }
    let whole = frame.allocate(lead + room)?;
    let offset = whole.offset + lead;
    let is_copied = sent == 0 || frame.window.copy_from_program(offset, address, sent) == sent;
    is_copied.then_some(BufferCopy {
        pointer: whole.pointer + lead as u64,
        offset,
        valid: room,
    })
}

/// Copies back the head from `slot`, and the body too if the call `succeeded`.
pub fn receive(
    frame: &mut Staging,
    record: &Record,
    slot: BufferCopy,
    address: u64,
    body: Body,
    succeeded: bool,
) -> Outcome<()> {
    let head = &mut [0; MAX_SIZE][..record.head.size];
    if slot.valid < head.len() {
        return if succeeded { Err(FAULT) } else { Ok(()) };
    }
    frame.window.get(slot.offset, head);
    if succeeded && body.address != 0 {
        let size = (record.written)(head, body.room);
        Lie::BadLength.unless(size <= body.room)?;
        frame.deliver(body.slot, body.address, size)?;
    }
    let (at, answer) = (
        address + record.answer.start as u64,
        &head[record.answer.clone()],
    );
    // A head that Linux leaves alone may be in read-only memory.
    let former = &mut [0; MAX_SIZE][..answer.len()];
    if answer.is_empty() || frame.read_into(at, former) && former == answer {
        return Ok(());
    }
    frame.write(at, answer)
}
