//! Linux's own files, as the runtime uses them for itself.

use alloc::format;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::mem;

use linux_raw_sys::general::*;

use crate::descriptors::file::File;
use crate::descriptors::{forward, table};
use crate::memory::user::Arg;
use crate::sys::errno::{EIO, Result, require};

pub fn terminated(path: &[u8]) -> Vec<u8> {
    [path, b"\0"].concat()
}

/// Makes a call whose first argument is a path.
pub fn on_path(number: u32, path: &[u8], values: [u64; 2]) -> Result {
    let [a, b] = values.map(Arg::Value);
    forward::own(number, &mut [Arg::In(&terminated(path)), a, b])
}

/// What Linux says is the path of a descriptor, or with `AT_FDCWD` of the working directory.
pub fn claimed_path(descriptor: i32) -> Result<Vec<u8>> {
    let mut path = vec![0; PATH_MAX as usize];
    let (buffer, room) = (Arg::Out(&mut path), Arg::Value(PATH_MAX.into()));
    let size = match descriptor {
        AT_FDCWD => forward::own(__NR_getcwd, &mut [buffer, room])?.saturating_sub(1),
        _ => {
            let link = format!("/proc/self/fd/{descriptor}\0");
            forward::own(__NR_readlink, &mut [Arg::In(link.as_bytes()), buffer, room])?
        }
    };
    path.truncate(size as usize);
    Ok(path)
}

/// Returns fewer bytes only at the end.
pub fn read_at(descriptor: u32, offset: u64, into: &mut [u8]) -> Result<usize> {
    let mut done = 0;
    while let rest @ [_, ..] = &mut into[done..] {
        let place = offset.saturating_add(done as u64);
        let [file, size, place] = [descriptor.into(), rest.len() as u64, place].map(Arg::Value);
        match forward::own(__NR_pread64, &mut [file, Arg::Out(rest), size, place])? {
            0 => break,
            count => done += count as usize,
        }
    }
    Ok(done)
}

pub fn write_at(descriptor: u32, offset: u64, from: &[u8]) -> Result<()> {
    let mut done = 0;
    while let rest @ [_, ..] = &from[done..] {
        let place = offset.saturating_add(done as u64);
        let [file, size, place] = [descriptor.into(), rest.len() as u64, place].map(Arg::Value);
        let count = forward::own(__NR_pwrite64, &mut [file, Arg::In(rest), size, place])?;
        require(count > 0, EIO)?;
        done += count as usize;
    }
    Ok(())
}

/// Shows `each` the names in a directory of Linux's, until it returns true. Returns whether it did.
pub fn find_name(descriptor: u32, mut each: impl FnMut(&[u8]) -> bool) -> Result<bool> {
    /// Where a `linux_dirent64` has its length and its name.
    const LENGTH: usize = 16;
    const NAME: usize = 19;
    let mut page = [0; 2048];
    loop {
        let [file, room] = [descriptor.into(), page.len() as u64].map(Arg::Value);
        let size = forward::own(__NR_getdents64, &mut [file, Arg::Out(&mut page), room])?;
        let mut entries = page.get(..size as usize).unwrap_or_default();
        if entries.is_empty() {
            return Ok(false);
        }
        while let Some(&[low, high]) = entries.get(LENGTH..LENGTH + 2) {
            let entry = entries.split_off(..usize::from(u16::from_le_bytes([low, high])));
            let name = entry.and_then(|it| it.get(NAME..)?.split(|&it| it == 0).next());
            if each(name.ok_or(EIO)?) {
                return Ok(true);
            }
        }
    }
}

/// Returns those of `events`, and of the ones that always count, that a descriptor has. It waits for one
/// for up to `milliseconds`, or with -1 until a signal comes.
pub fn poll(descriptor: u32, events: u32, milliseconds: i32) -> Result<u32> {
    let mut entry = (u64::from(events) << 32 | u64::from(descriptor)).to_le_bytes();
    let arguments = &mut [
        Arg::Out(&mut entry),
        Arg::Value(1),
        Arg::Value(milliseconds as u64),
    ];
    forward::pass(__NR_poll, arguments)?;
    Ok((u64::from_le_bytes(entry) >> 48) as u32)
}

/// A descriptor that is closed when dropped.
pub struct Handle(u32);

impl Handle {
    pub fn open(path: &[u8], flags: u32) -> Result<Self> {
        on_path(__NR_open, path, [flags.into(), 0o600]).map(Self::of)
    }

    /// One that only takes up a number. Like a regular file, it is always ready. `flags` may have
    /// `O_CLOEXEC`.
    pub fn placeholder(flags: u32) -> Result<Self> {
        forward::plain(__NR_eventfd2, [1, (flags & O_CLOEXEC).into()]).map(Self::of)
    }

    pub fn of(descriptor: u64) -> Self {
        Self(descriptor as u32)
    }

    pub fn descriptor(&self) -> u32 {
        self.0
    }

    pub fn keep(self) -> u64 {
        mem::ManuallyDrop::new(self).0.into()
    }

    /// Gives the descriptor to the program, as one of `file`.
    pub fn serve(self, file: impl File) -> u64 {
        table::attach(self.0, Arc::new(file));
        self.keep()
    }

    pub fn call(&self, number: u32, value: u64) -> Result {
        forward::plain(number, [self.0.into(), value])
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.call(__NR_close, 0);
    }
}
