//! Locks on protected files, which Linux keeps on their handles.
//!
//! The program's own locks stop far past any file's end, and the bytes beyond serve the runtime. A real
//! `flock` could not, since on 9p and NFS it locks every byte.

use linux_raw_sys::general::*;
use spin::Once;
use zerocopy::IntoBytes;

use crate::descriptors::forward;
use crate::fs::locks::{self, Lock};
use crate::memory::user::Arg;
use crate::sys::cpu;
use crate::sys::errno::{EAGAIN, Result};

/// Whoever has the file open holds a lock on this byte.
const MARK: i64 = 1 << 62;
/// For `flock`.
const WHOLE: i64 = MARK + 2;
/// A family that shares a mapping of the file holds one of these bytes.
const MAPPERS: core::ops::Range<i64> = MARK + 4..MARK + (1 << 61);

static OWN_BYTE: Once<i64> = Once::new();

/// Before the first fork.
pub fn pick_own_byte() {
    OWN_BYTE.call_once(|| MAPPERS.start + 1 + (cpu::random() >> 4) as i64);
}

fn control(descriptor: u32, command: u32, mut lock: Lock) -> Result<Lock> {
    let [descriptor, command] = [descriptor, command].map(|it| Arg::Value(it.into()));
    forward::own(
        __NR_fcntl,
        &mut [descriptor, command, Arg::Out(lock.as_mut_bytes())],
    )
    .map(|_| lock)
}

/// With `F_RDLCK`, shows that the file is open. With `F_WRLCK`, fails if it is.
pub fn mark(handle: u32, kind: u32) -> Result<()> {
    control(handle, F_OFD_SETLK, Lock::new(kind, MARK, 1)).map(drop)
}

/// Shows that this family maps the file, and returns false if another does.
pub fn claim_mapping(handle: u32) -> Result<bool> {
    let own = *OWN_BYTE.wait();
    control(handle, F_OFD_SETLK, Lock::new(F_RDLCK, own, 1))?;
    for others in [MAPPERS.start..own, own + 1..MAPPERS.end] {
        let lock = Lock::new(F_WRLCK, others.start, others.end - others.start);
        if !control(handle, F_OFD_GETLK, lock)?.is(F_UNLCK) {
            return control(handle, F_OFD_SETLK, Lock::new(F_UNLCK, own, 1)).map(|_| false);
        }
    }
    Ok(true)
}

pub fn lock_range(handle: u32, command: u32, lock: &mut Lock) -> Result<()> {
    lock.start = lock.start.min(MARK - 1);
    lock.size = match lock.size {
        0 => MARK - lock.start,
        size => size.min(MARK - lock.start),
    };
    locks::in_linux(handle, command, lock)?;
    if lock.start.saturating_add(lock.size) == MARK {
        lock.size = 0;
    }
    Ok(())
}

pub fn lock_whole(handle: u32, kind: u32, waits: bool) -> Result<()> {
    let lock = |command, kind| locks::in_linux(handle, command, &mut Lock::new(kind, WHOLE, 1));
    match lock(F_OFD_SETLK, kind) {
        // As `flock` does, it lets go first. Otherwise two that upgrade would wait for each other.
        Err(EAGAIN) if waits => lock(F_OFD_SETLK, F_UNLCK).and_then(|()| lock(F_OFD_SETLKW, kind)),
        result => result,
    }
}
