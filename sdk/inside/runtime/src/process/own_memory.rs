//! `process_vm_readv` and `process_vm_writev`, which reach only the caller's own process.

use alloc::vec;

use crate::memory::spans::Spans;
use crate::memory::user::PROGRAM;
use crate::process::thread;
use crate::sys::errno::{EFAULT, EINVAL, EPERM, Result, require, unless_moved};

pub fn copy(
    [id, local, local_count, remote, remote_count, flags]: [u64; 6],
    writes: bool,
) -> Result {
    require(flags == 0, EINVAL)?;
    let mut from = Spans::vector(PROGRAM, remote, remote_count)?;
    let mut to = Spans::vector(PROGRAM, local, local_count)?;
    let id = u64::from(id as u32);
    require(
        id == thread::PROCESS.get() || thread::live().any(|it| it.id.get() == id),
        EPERM,
    )?;
    if writes {
        core::mem::swap(&mut from, &mut to);
    }
    let (mut piece, mut done) = (vec![0; 16 << 10], 0);
    while let size @ 1.. = from.left().min(to.left()).min(piece.len() as u64) as usize {
        let read = from.gather(&mut piece[..size]);
        let written = to.scatter(&piece[..read]);
        done += written as u64;
        if written < size {
            return unless_moved(done, EFAULT);
        }
    }
    Ok(done)
}
