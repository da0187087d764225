//! The structures whose head says how large the rest is, and sometimes where.

use core::ops::Range;

use linux_raw_sys::general::{
    _LINUX_CAPABILITY_VERSION_1, _LINUX_CAPABILITY_VERSION_2, _LINUX_CAPABILITY_VERSION_3,
};

use super::form::Index;
use super::shapes::{INT, LONG, Shape, end_at_nul, keep_only, plain, scrubbed};
use crate::bytes::{u16_at, u32_at};

#[derive(Debug)]
pub struct Record {
    pub head: &'static Shape,
    /// The part of the head that Linux may change.
    pub answer: Range<usize>,
    pub place: Place,
    /// The body's size, by the program's head. It is 0 for a size that Linux refuses.
    pub room: fn(&[u8]) -> usize,
    /// Linux reads no more of the body than this.
    pub read: usize,
    /// The body starts with a command, and only this one has a known size. Others get `EOPNOTSUPP`.
    pub command: Option<u32>,
    /// How much of the body Linux has written, by the head that it left and by the room.
    pub written: fn(&[u8], usize) -> usize,
}

/// Where a record's body is.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    AfterHead,
    /// The head points to it, at this offset.
    Pointer(usize),
    Argument(Index),
}

const fn input(head: &'static Shape, place: Place, room: fn(&[u8]) -> usize) -> Record {
    Record {
        head,
        answer: 0..0,
        place,
        room,
        read: usize::MAX,
        command: None,
        written: |_, _| 0,
    }
}

const fn output(
    head: &'static Shape,
    answer: Range<usize>,
    place: Place,
    room: fn(&[u8]) -> usize,
    written: fn(&[u8], usize) -> usize,
) -> Record {
    Record {
        head,
        answer,
        place,
        room,
        read: 0,
        command: None,
        written,
    }
}

/// The 32-bit count at `offset`, or 0 if that is above `most`.
fn count(head: &[u8], offset: usize, most: u32) -> usize {
    let count = u32_at(head, offset);
    if count <= most { count as usize } else { 0 }
}

fn first_word(head: &[u8]) -> usize {
    count(head, 0, i32::MAX as u32)
}

fn all_of_first_word(head: &[u8], _: usize) -> usize {
    u32_at(head, 0) as usize
}

fn capability_sets(head: &[u8]) -> usize {
    match u32_at(head, 0) {
        _LINUX_CAPABILITY_VERSION_1 => 12,
        _LINUX_CAPABILITY_VERSION_2 | _LINUX_CAPABILITY_VERSION_3 => 24,
        _ => 0,
    }
}

/// In place of a version that it does not know, Linux writes its own.
pub const CAPABILITIES_OUT: Record = output(
    &LONG,
    0..4,
    Place::Argument(1),
    capability_sets,
    |_, room| room,
);
pub const CAPABILITIES_IN: Record = Record {
    answer: 0..4,
    ..input(&LONG, Place::Argument(1), capability_sets)
};

/// A size of 0 stands for that of the first version.
pub const SCHED_ATTR: Record = Record {
    answer: 0..4,
    ..input(&INT, Place::AfterHead, |head| match u32_at(head, 0) {
        0 => 44,
        size @ 48..=4096 => size as usize - 4,
        _ => 0,
    })
};
pub const MOUNT_REQUEST: Record = input(&INT, Place::AfterHead, |head| {
    count(head, 0, 4096).saturating_sub(4)
});

fn handle_size(head: &[u8]) -> usize {
    count(head, 0, 128)
}
pub const HANDLE_IN: Record = input(&LONG, Place::AfterHead, handle_size);
pub const HANDLE_OUT: Record = output(
    &scrubbed(8, |head| head[4..].fill(0)),
    0..8,
    Place::AfterHead,
    handle_size,
    all_of_first_word,
);

/// The size of the buffer in that argument, and afterwards that of its contents.
const fn size_of_argument(buffer: Index) -> Record {
    let place = Place::Argument(buffer);
    output(&INT, 0..4, place, first_word, all_of_first_word)
}
pub const MODULE_IDS: Record = size_of_argument(0);
pub const SECURITY_CONTEXTS: Record = size_of_argument(1);
/// The buffer starts with the ID of the security module that is asked.
pub const SECURITY_CONTEXT: Record = Record {
    read: 8,
    ..SECURITY_CONTEXTS
};

/// Linux writes the whole words that fit, and gives the size of all.
pub const MEMBERSHIPS: Record = Record {
    written: |head, room| first_word(head).min(room / 4 * 4),
    ..size_of_argument(3)
};
/// Its length counts instructions.
pub const FILTER_OUT: Record = Record {
    room: |head| 8 * first_word(head).min(4096),
    written: |head, room| usize::from(room != 0) * 8 * first_word(head),
    ..size_of_argument(3)
};
pub const FILTER_IN: Record = input(
    &scrubbed(16, |head| head[2..].fill(0)),
    Place::Pointer(8),
    |head| 8 * usize::from(u16_at(head, 0)),
);
pub const INTERFACES: Record = output(
    &scrubbed(16, |head| head[4..].fill(0)),
    0..4,
    Place::Pointer(8),
    first_word,
    all_of_first_word,
);

/// `ETHTOOL_GDRVINFO`, by which `ip` tells what kind an interface is of.
pub const DRIVER_INFO: Record = Record {
    read: 4,
    command: Some(3),
    ..output(
        &scrubbed(40, |head| {
            head[15..].fill(0);
            end_at_nul(head);
        }),
        0..0,
        Place::Pointer(16),
        |_| 196,
        |_, room| room,
    )
};

fn uuid_size(head: &[u8]) -> usize {
    if u32_at(head, 0) < 16 { 0 } else { 16 }
}
pub const UUID_IN: Record = input(&LONG, Place::AfterHead, uuid_size);
pub const UUID_OUT: Record = output(&LONG, 0..4, Place::AfterHead, uuid_size, |_, room| room);

/// With no room for extents, Linux only counts them.
pub const EXTENT_MAP: Record = output(
    &scrubbed(32, |head| keep_only(head, [(0, 20), (24, 28)])),
    16..24,
    Place::AfterHead,
    |head| 56 * count(head, 24, u32::MAX / 56),
    |head, room| usize::from(room != 0) * 56 * u32_at(head, 20) as usize,
);
pub const SPACE_MAP: Record = output(
    &scrubbed(192, |head| keep_only(head, [(0, 4), (8, 12), (16, 192)])),
    4..16,
    Place::AfterHead,
    |head| 64 * count(head, 8, u32::MAX / 64),
    |head, room| usize::from(room != 0) * 64 * u32_at(head, 12) as usize,
);
pub const DUPLICATES: Record = Record {
    written: |_, room| room,
    ..input(&plain(24), Place::AfterHead, |head| {
        match usize::from(u16_at(head, 16)) {
            count @ ..=127 => 32 * count,
            _ => 0,
        }
    })
};
/// Linux takes the partition's start, length and number, and ignores its names.
pub const PARTITION: Record = Record {
    read: 20,
    ..input(
        &scrubbed(24, |head| head[4..].fill(0)),
        Place::Pointer(16),
        |_| 152,
    )
};
pub const ZONES: Record = output(
    &scrubbed(16, |head| head[12..].fill(0)),
    8..16,
    Place::AfterHead,
    |head| 64 * u32_at(head, 8) as usize,
    |head, _| 64 * u32_at(head, 8) as usize,
);
pub const ENTROPY: Record = input(&LONG, Place::AfterHead, |head| {
    count(head, 4, i32::MAX as u32)
});
