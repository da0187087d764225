//! The devices that programs trust to keep their secrets, or to be unpredictable.

use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_family::Target;

use crate::descriptors::handle::Handle;
use crate::descriptors::report;
use crate::fs::node::{DEVICE, Node};
use crate::fs::status::{self, Stat};
use crate::memory::mapping::Order;
use crate::memory::spans::Spans;
use crate::sys::cpu;
use crate::sys::errno::{ENODEV, Result, opaque, require};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Null,
    Zero,
    Random,
    Urandom,
    /// As `Null`, in the place of a standard input that the manifest does not name.
    Withheld,
}

impl Device {
    pub const ALL: [Self; 5] = [
        Self::Null,
        Self::Zero,
        Self::Random,
        Self::Urandom,
        Self::Withheld,
    ];

    /// Its path, and its minor number.
    pub fn name(self) -> (&'static [u8], u64) {
        match self {
            Self::Null | Self::Withheld => (b"/dev/null", 3),
            Self::Zero => (b"/dev/zero", 5),
            Self::Random => (b"/dev/random", 8),
            Self::Urandom => (b"/dev/urandom", 9),
        }
    }

    pub fn is_random(self) -> bool {
        matches!(self, Self::Random | Self::Urandom)
    }

    /// Whether Linux says that it has this device open there.
    pub fn is_at(self, descriptor: u32) -> bool {
        let special = 1 << 8 | self.name().1;
        Stat::of_linuxs(descriptor).is_ok_and(|it| it.is(S_IFCHR) && it.special_device == special)
    }
}

impl Node for Device {
    fn format(&self) -> u32 {
        S_IFCHR
    }

    fn status(&self) -> Result<Stat> {
        let (_, minor) = self.name();
        let mut status = Stat::new(status::Device::Fixed, minor, S_IFCHR | 0o666, 0);
        status.special_device = 1 << 8 | minor;
        Ok(status)
    }

    fn path(&self) -> Result<Vec<u8>> {
        Ok(self.name().0.into())
    }

    fn target(&self) -> Target {
        Target::Other([DEVICE, *self as u64, 0])
    }

    /// Linux's own supplies the number, and answers `poll`.
    fn open(&self, flags: u32) -> Result<Handle> {
        let access = if self.is_random() {
            flags & O_ACCMODE
        } else {
            O_RDWR
        };
        let path = if *self == Self::Zero {
            Self::Null
        } else {
            *self
        }
        .name()
        .0;
        Handle::open(path, access | flags & O_CLOEXEC).map_err(opaque)
    }

    fn read(&self, _: u32, _: u64, _: u64, into: &mut Spans) -> Result {
        match self {
            Self::Null => Ok(0),
            Self::Zero => into.fill_all(|_| {}),
            Self::Random | Self::Urandom => into.fill_all(cpu::fill_randomly),
            Self::Withheld => {
                let cause = "it reads as empty unless the manifest has `stdin = true`";
                report::complain(b"standard input", cause);
                Ok(0)
            }
        }
    }

    fn write(&self, _: Option<u64>, from: &mut Spans) -> Result<(u64, u64)> {
        Ok((0, from.left()))
    }

    fn map(&self, _: u32, order: &Order, _: bool) -> Result {
        require(*self == Self::Zero, ENODEV).and_then(|()| order.map_zeros())
    }
}
