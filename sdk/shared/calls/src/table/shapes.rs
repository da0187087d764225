//! The structures of fixed size, as x86-64 Linux lays them out.

use core::ops::Range;

use linux_raw_sys::general::{SIGEV_NONE, SIGEV_THREAD_ID, UTIME_NOW, UTIME_OMIT};

use crate::Lie;
use crate::bytes::{u32_at, u64_at};

pub const MAX_SIZE: usize = 392;

#[derive(Debug)]
pub struct Shape {
    pub size: usize,
    /// Zeroes what Linux does not read. Programs leave old contents of their stack there.
    pub scrub: fn(&mut [u8]),
    /// What Linux leaves as it was, in rising order.
    pub unwritten: &'static [Range<usize>],
    pub check: fn(&[u8]) -> Result<(), Lie>,
    /// Whether it consists of new file descriptors.
    pub descriptors: bool,
}

pub(super) const fn plain(size: usize) -> Shape {
    assert!(size <= MAX_SIZE);
    Shape {
        size,
        scrub: |_| {},
        unwritten: &[],
        check: |_| Ok(()),
        descriptors: false,
    }
}

pub(super) const fn checked(size: usize, check: fn(&[u8]) -> Result<(), Lie>) -> Shape {
    Shape {
        check,
        ..plain(size)
    }
}

pub(super) const fn scrubbed(size: usize, scrub: fn(&mut [u8])) -> Shape {
    Shape {
        scrub,
        ..plain(size)
    }
}

pub(super) fn keep_only<const N: usize>(bytes: &mut [u8], fields: [(usize, usize); N]) {
    let mut from = 0;
    for (start, end) in fields {
        bytes[from..start].fill(0);
        from = end;
    }
    bytes[from..].fill(0);
}

/// Zeroes what follows the end of a C string.
pub fn end_at_nul(text: &mut [u8]) {
    if let Some(end) = text.iter().position(|&byte| byte == 0) {
        text[end..].fill(0);
    }
}

/// Pairs of seconds and of fractions, of which a second has `PARTS`.
fn times<const PARTS: u64>(bytes: &[u8]) -> Result<(), Lie> {
    let possible = |time: &[u8]| u64_at(time, 0) as i64 >= 0 && u64_at(time, 8) < PARTS;
    Lie::BadTime.unless(bytes.chunks(16).all(possible))
}

fn size_at<const OFFSET: usize>(bytes: &[u8]) -> Result<(), Lie> {
    Lie::BadLength.unless(u64_at(bytes, OFFSET) as i64 >= 0)
}

const NANOS: u64 = 1_000_000_000;
const MICROS: u64 = 1_000_000;

pub const BYTE: Shape = plain(1);
pub const SHORT: Shape = plain(2);
pub const INT: Shape = plain(4);
pub const LONG: Shape = plain(8);
/// A start and a length.
pub const RANGE: Shape = plain(16);
pub const BYTE_COUNT: Shape = checked(4, |bytes| {
    Lie::BadLength.unless(u32_at(bytes, 0) as i32 >= 0)
});
pub const FD_PAIR: Shape = Shape {
    descriptors: true,
    ..plain(8)
};

pub const TIMESPEC: Shape = checked(16, times::<NANOS>);
pub const TIMEVAL: Shape = checked(16, times::<MICROS>);
pub const ITIMERSPEC: Shape = checked(32, times::<NANOS>);
pub const ITIMERVAL: Shape = checked(32, times::<MICROS>);
pub const TIMEZONE: Shape = plain(8);
pub const UTIMBUF: Shape = plain(16);
pub const FILE_TIMES: Shape = scrubbed(32, |bytes| {
    for time in bytes.chunks_mut(16) {
        if [UTIME_NOW, UTIME_OMIT]
            .map(u64::from)
            .contains(&u64_at(time, 8))
        {
            time[..8].fill(0);
        }
    }
});
pub const TMS: Shape = plain(32);
/// Linux reads the fields that the modes in the first one select.
pub const TIMEX: Shape = Shape {
    unwritten: &[0..8, 44..48, 116..120, 164..208],
    ..scrubbed(208, |bytes| {
        let modes = u32_at(bytes, 0);
        let field = |bits, start, size| (start, start + size * usize::from(modes & bits != 0));
        let fields = [
            (0, 4),
            field(0x1, 8, 8),
            field(0x2, 16, 8),
            field(0x4, 24, 8),
            field(0x8, 32, 8),
            field(0x10, 40, 4),
            field(0xa0, 48, 8),
            field(0x100, 72, 16),
            field(0x4000, 88, 8),
        ];
        keep_only(bytes, fields);
    })
};

pub const STAT: Shape = checked(144, size_at::<48>);
pub const STATX: Shape = checked(256, size_at::<40>);
pub const STATFS: Shape = plain(120);
pub const USTAT: Shape = plain(32);
pub const CACHESTAT: Shape = plain(40);
pub const FLOCK: Shape = Shape {
    unwritten: &[4..8, 28..32],
    ..scrubbed(32, |bytes| keep_only(bytes, [(0, 4), (8, 24)]))
};
/// The locks of open file descriptions insist on a zero `l_pid`, so Linux must see it.
pub const OFD_FLOCK: Shape = Shape {
    scrub: |bytes| keep_only(bytes, [(0, 4), (8, 28)]),
    ..FLOCK
};
pub const OWNER: Shape = plain(8);

pub const RLIMIT: Shape = plain(16);
pub const RUSAGE: Shape = checked(144, |bytes| times::<MICROS>(&bytes[..32]));
pub const SYSINFO: Shape = plain(112);
pub const UTSNAME: Shape = checked(390, |bytes| {
    Lie::BadString.unless(bytes.chunks(65).all(|name| name.contains(&0)))
});
pub const TASK_NAME: Shape = checked(16, |name| Lie::BadString.unless(name.contains(&0)));

pub const SIGSET: Shape = plain(8);
pub const SIGINFO: Shape = checked(128, |bytes| {
    Lie::ImpossibleResult.unless((1..=64).contains(&u32_at(bytes, 0)))
});
pub const QUEUED_SIGINFO: Shape = scrubbed(128, |bytes| keep_only(bytes, [(0, 12), (16, 32)]));
pub const CHILD_SIGINFO: Shape = Shape {
    unwritten: &[12..16, 28..128],
    ..plain(128)
};
pub const SIGEVENT: Shape = scrubbed(64, |bytes| match u32_at(bytes, 12) {
    SIGEV_NONE => keep_only(bytes, [(12, 16)]),
    SIGEV_THREAD_ID => keep_only(bytes, [(0, 20)]),
    _ => keep_only(bytes, [(0, 16)]),
});
pub const NOTIFY_COOKIE: Shape = plain(32);

pub const MQ_ATTR: Shape = plain(64);
pub const MQ_LIMITS: Shape = scrubbed(64, |bytes| keep_only(bytes, [(8, 24)]));
pub const MQ_FLAGS: Shape = scrubbed(64, |bytes| keep_only(bytes, [(0, 8)]));

/// Keeps only the owner and the mode of a `struct ipc64_perm`, which are all that `IPC_SET` reads.
fn ipc_owner(bytes: &mut [u8]) {
    keep_only(bytes, [(4, 12), (20, 24)]);
}
pub const SEMID_DS: Shape = scrubbed(104, ipc_owner);
pub const SHMID_DS: Shape = scrubbed(112, ipc_owner);
pub const MSQID_DS: Shape = scrubbed(120, |bytes| keep_only(bytes, [(4, 12), (20, 24), (88, 96)]));
