//! Strings, lists of strings, and directory entries.

use linux_raw_sys::errno::E2BIG;

use super::frame::{BufferCopy, FAULT, Outcome, PAGE, Staging, Stop, USER_END};
use crate::Lie;
use crate::bytes::u16_at;

/// Copies a string and nothing after it. One that is `limit` long goes without its end.
pub fn send_text(frame: &mut Staging, address: u64, limit: usize) -> BufferCopy {
    if address == 0 || address >= USER_END {
        return frame.bad(address);
    }
    let free = frame.remainder();
    let mut size = 0;
    let mut ended = false;
    while !ended && size < limit {
        let buffer = &mut [0; 128][..];
        let got = frame.memory.read(address + size as u64, buffer);
        let end = buffer[..got].iter().position(|&byte| byte == 0);
        ended = end.is_some();
        let piece = &buffer[..end.map_or(got, |end| end + 1).min(limit - size)];
        if got == 0 {
            return frame.bad(address);
        }
        if size + piece.len() <= free.valid {
            frame.window.put(free.offset + size, piece);
        }
        size += piece.len();
    }
    frame.allocate(size).unwrap_or(frame.bad(address))
}

const TEXT_ROOM: usize = 256;

pub fn expect_text(frame: &mut Staging, address: u64) -> BufferCopy {
    match frame.is_writable(address, 1) {
        true => frame.put(&[0; TEXT_ROOM]),
        false => frame.bad(address),
    }
}

pub fn receive_text(
    frame: &mut Staging,
    slot: BufferCopy,
    address: u64,
    most: usize,
) -> Outcome<()> {
    if slot.valid == 0 {
        return Err(FAULT);
    }
    let text = frame.get::<TEXT_ROOM>(slot.offset);
    let end = text[..=most].iter().position(|&byte| byte == 0);
    frame.write(address, &text[..=end.ok_or(Lie::BadString)?])
}

/// The arguments or the environment of `execve`.
pub fn send_texts(frame: &mut Staging, address: u64) -> Outcome<BufferCopy> {
    const MAX_ARG_STRLEN: usize = 32 * PAGE;
    const TOO_LONG: Stop = Stop::Error(E2BIG);
    let entry = |frame: &Staging, index: usize| {
        let at = address.saturating_add(8 * index as u64);
        frame.read(at).map(u64::from_le_bytes)
    };
    let mut count = 0;
    loop {
        match entry(frame, count) {
            None => return Ok(frame.bad(address)),
            Some(0) => break,
            Some(_) if 8 * count > frame.room() => return Err(TOO_LONG),
            Some(_) => count += 1,
        }
    }
    let list = frame.allocate(8 * (count + 1)).ok_or(TOO_LONG)?;
    for index in 0..count {
        let text = send_text(frame, entry(frame, index).unwrap_or(1), MAX_ARG_STRLEN);
        frame
            .window
            .put(list.offset + 8 * index, &text.pointer.to_le_bytes());
    }
    frame.window.put(list.offset + 8 * count, &[0; 8]);
    if frame.overflowed {
        Err(TOO_LONG)
    } else {
        Ok(list)
    }
}

/// Lets through only whole directory entries, each with a name that is one part of a path.
pub fn receive_entries(
    frame: &mut Staging,
    slot: BufferCopy,
    address: u64,
    size: usize,
    is_old: bool,
) -> Outcome<()> {
    /// FUSE's names are the longest, at 1,024 bytes.
    const MAX_ENTRY: usize = (19 + 1025_usize).next_multiple_of(8);
    // The type is in the header's last byte, or in the entry's.
    let (header, trailer) = if is_old { (18, 1) } else { (19, 0) };
    let broken_unless = |sound: bool| Lie::BadDirectoryEntry.unless(sound);
    let mut entry = [0; MAX_ENTRY];
    let mut done = 0;
    while done < size {
        broken_unless(size - done > header)?;
        let accessible = slot.valid.checked_sub(done + header).ok_or(FAULT)?;
        frame.window.get(slot.offset + done, &mut entry[..header]);
        let length = usize::from(u16_at(&entry, 16));
        broken_unless(length > header && length % 8 == 0 && length <= MAX_ENTRY.min(size - done))?;
        let rest = &mut entry[header..][..accessible.min(length - header)];
        frame.window.get(slot.offset + done + header, rest);
        let end = rest.iter().position(|&byte| byte == 0);
        let name = &rest[..end.ok_or(Lie::BadDirectoryEntry)?];
        broken_unless(!name.is_empty() && !name.contains(&b'/'))?;
        let written = header + name.len() + 1;
        broken_unless(written + trailer <= length)?;
        frame.write(address + done as u64, &entry[..written])?;
        done += length;
        if is_old {
            frame.write(address + done as u64 - 1, &entry[length - 1..length])?;
        }
    }
    Ok(())
}
