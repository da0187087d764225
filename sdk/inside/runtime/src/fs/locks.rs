//! Locks on ranges of files, as `fcntl` takes them.

use linux_raw_sys::general::*;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::descriptors::forward;
use crate::memory::user::Arg;
use crate::sys::errno::{EINVAL, EOVERFLOW, Result, require};

/// `struct flock`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Lock {
    pub kind: u16,
    pub whence: u16,
    padding: u32,
    pub start: i64,
    /// With 0 it has no end.
    pub size: i64,
    pub process: u32,
    more_padding: u32,
}

impl Lock {
    pub fn new(kind: u32, start: i64, size: i64) -> Self {
        Self {
            kind: kind as u16,
            start,
            size,
            ..Self::new_zeroed()
        }
    }

    pub fn is(&self, kind: u32) -> bool {
        u32::from(self.kind) == kind
    }

    /// The same lock, counted from the file's start and upwards. `origin` is what its `whence` stands for.
    pub fn absolute(&self, origin: u64) -> Result<Self> {
        require(u32::from(self.kind) <= F_UNLCK, EINVAL)?;
        let start = self.start.checked_add(origin as i64).ok_or(EOVERFLOW)?;
        let lowest = start.saturating_add(self.size.min(0));
        require(lowest >= 0, EINVAL)?;
        start.checked_add(self.size.max(1) - 1).ok_or(EOVERFLOW)?;
        Ok(Self::new(self.kind.into(), lowest, self.size.abs()))
    }
}

pub fn is_query(command: u32) -> bool {
    matches!(command, F_GETLK | F_OFD_GETLK)
}

pub fn is_by_opening(command: u32) -> bool {
    matches!(command, F_OFD_GETLK..=F_OFD_SETLKW)
}

pub fn in_linux(descriptor: u32, command: u32, lock: &mut Lock) -> Result<()> {
    let [descriptor, command] = [descriptor, command].map(|it| Arg::Value(it.into()));
    forward::pass(
        __NR_fcntl,
        &mut [descriptor, command, Arg::Out(lock.as_mut_bytes())],
    )
    .map(drop)
}
