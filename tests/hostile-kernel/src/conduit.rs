//! The kernel's powers, through tests/hostile-module/conduit.c.

#![allow(unsafe_code, reason = "maps the module's RAM, and calls it")]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{io, mem, ptr, slice};

use veil_abi::Level;

pub const RAM_SIZE: u64 = 4 << 20;
pub const MESSAGE_SIZE: usize = 16 << 10;
const LEVEL_0: i32 = 0x5600;

/// Addresses are physical.
pub struct Conduit {
    file: File,
    words: &'static [AtomicU64],
    pub base: u64,
}

impl Conduit {
    pub fn open() -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .write(true)
            .open("/proc/conduit")?;
        let (size, access) = (RAM_SIZE as usize, libc::PROT_READ | libc::PROT_WRITE);
        let descriptor = file.as_raw_fd();
        // SAFETY: a new mapping, which is never removed and only seen as atomics.
        let words = unsafe {
            match libc::mmap(
                ptr::null_mut(),
                size,
                access,
                libc::MAP_SHARED,
                descriptor,
                0,
            ) {
                libc::MAP_FAILED => return Err(io::Error::last_os_error()),
                start => slice::from_raw_parts(start.cast(), size / 8),
            }
        };
        let mut this = Self {
            file,
            words,
            base: 0,
        };
        this.call(Level::Linux, 0);
        this.base = this.words[0].load(Relaxed);
        Ok(this)
    }

    /// Sends the message at `address`, which the answer replaces.
    pub fn call(&self, level: Level, address: u64) {
        let (request, offset) = (LEVEL_0 + level as i32, address - self.base);
        // SAFETY: the module changes only the mapping, which is all atomics.
        let result = unsafe { libc::ioctl(self.file.as_raw_fd(), request as _, offset) };
        assert_eq!(result, 0, "{}", io::Error::last_os_error());
    }

    fn words_at(&self, address: u64) -> &[AtomicU64] {
        &self.words[(address - self.base) as usize / 8..]
    }

    /// The last word is padded with zeros.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        for (word, bytes) in self.words_at(address).iter().zip(bytes.chunks(8)) {
            let mut whole = [0; 8];
            whole[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_le_bytes(whole), Relaxed);
        }
    }

    pub fn read(&self, address: u64, words: usize) -> Vec<u64> {
        let words = self.words_at(address)[..words].iter();
        words.map(|word| word.load(Relaxed)).collect()
    }
}

pub fn stay_on_cpu(cpu: usize) {
    // SAFETY: zeros are an empty set, and the size that Linux gets is the set's.
    let result = unsafe {
        let mut set = mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set)
    };
    assert_eq!(result, 0, "CPU {cpu}: {}", io::Error::last_os_error());
}
