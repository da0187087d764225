//! What `stat` and its kin say of a file that the runtime serves.

use linux_raw_sys::general::*;
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::descriptors::forward;
use crate::memory::user::Arg;
use crate::sys::errno::Result;
use crate::sys::layout::PAGE;

pub const NANOSECONDS: i64 = 1_000_000_000;
const BLOCK_SIZE: u64 = PAGE;

/// The file systems that the runtime serves.
#[derive(Clone, Copy)]
pub enum Device {
    /// Pinned files, and those that the runtime makes up.
    Fixed,
    Protected(usize),
    Memory(usize),
}

impl Device {
    /// Major number 0, with minors far above those that Linux gives to file systems.
    pub fn number(self) -> u64 {
        let minor = match self {
            Self::Fixed => 0xf_f000,
            Self::Protected(index) => 0xf_f001 + index as u64,
            Self::Memory(index) => 0xe_0000 + index as u64,
        };
        minor >> 8 << 20 | minor & 0xff
    }
}

/// Splits a `dev_t` into its major and minor numbers.
pub fn split(device: u64) -> [u32; 2] {
    [device >> 8 & 0xfff, device >> 12 & !0xff | device & 0xff].map(|it| it as u32)
}

/// Nanoseconds since 1970, as a `timespec`.
pub fn timespec(time: i64) -> [i64; 2] {
    [time.div_euclid(NANOSECONDS), time.rem_euclid(NANOSECONDS)]
}

/// A `struct statfs`, for a file system in memory with these pages, free pages and free names.
pub fn file_system([pages, free_pages, free_names]: [u64; 3], device: Device) -> [u64; 15] {
    const ST_VALID: u64 = 0x20;
    let known = [
        TMPFS_MAGIC.into(),
        PAGE,
        pages,
        free_pages,
        free_pages,
        pages,
        free_names,
        device.number(),
        NAME_MAX.into(),
        PAGE,
        ST_VALID,
    ];
    core::array::from_fn(|index| known.get(index).copied().unwrap_or(0))
}

/// `struct stat`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Stat {
    pub device: u64,
    pub number: u64,
    pub links: u64,
    pub mode: u32,
    /// The user and the group.
    pub owner: [u32; 2],
    padding: u32,
    pub special_device: u64,
    pub size: u64,
    block_size: u64,
    pub blocks: u64,
    /// Of access, modification and change: seconds and nanoseconds.
    pub times: [[i64; 2]; 3],
    reserved: [u64; 3],
}

/// `struct statx`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Extended {
    mask: u32,
    block_size: u32,
    attributes: u64,
    links: u32,
    owner: [u32; 2],
    mode: u32,
    number: u64,
    size: u64,
    blocks: u64,
    attributes_mask: u64,
    /// Of access, birth, change and modification.
    times: [[i64; 2]; 4],
    special_device: [u32; 2],
    device: [u32; 2],
    reserved: [u64; 14],
}

const _: () = assert!(size_of::<Stat>() == size_of::<stat>() && size_of::<Extended>() == 256);

impl Stat {
    pub fn new(device: Device, number: u64, mode: u32, size: u64) -> Self {
        Self {
            device: device.number(),
            number,
            links: 1,
            mode,
            size,
            block_size: BLOCK_SIZE,
            blocks: size.div_ceil(512),
            ..Self::new_zeroed()
        }
    }

    /// For a file that the runtime makes up, and that has no number but what its path gives.
    pub fn of_path(path: &[u8], mode: u32) -> Self {
        let (number, _) = u64::read_from_prefix(&Sha256::digest(path)).expect("it has 32 bytes");
        Self::new(Device::Fixed, number, mode, 0)
    }

    /// What Linux says of a descriptor.
    pub fn of_linuxs(descriptor: u32) -> Result<Self> {
        let mut status = Self::new_zeroed();
        let out = Arg::Out(status.as_mut_bytes());
        forward::own(__NR_fstat, &mut [Arg::Value(descriptor.into()), out])?;
        Ok(status)
    }

    pub fn is(&self, kind: u32) -> bool {
        self.mode & S_IFMT == kind
    }

    pub fn extended(&self) -> Extended {
        let [accessed, modified, changed] = self.times;
        Extended {
            mask: STATX_BASIC_STATS,
            block_size: BLOCK_SIZE as u32,
            links: self.links as u32,
            owner: self.owner,
            mode: self.mode,
            number: self.number,
            size: self.size,
            blocks: self.blocks,
            times: [accessed, [0; 2], changed, modified],
            special_device: split(self.special_device),
            device: split(self.device),
            ..Extended::new_zeroed()
        }
    }
}
