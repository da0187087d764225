//! A sandbox's standard input and output, which are its client's.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::*;

use crate::fs::node::{Node, Ref};
use crate::fs::nodes::device::Device;
use crate::fs::opened;
use crate::fs::status::Stat;
use crate::memory::mapping::Order;
use crate::memory::spans::Spans;
use crate::memory::{space, user};
use crate::sys::errno::{EFAULT, ENOSPC, Result, require, unless_moved};
use crate::sys::gate::READ_WRITE;
use crate::sys::sync::Mutex;

/// Input and output each start with their size.
pub const SIZE_FIELD: u64 = 8;

/// Both lie in the program's own address space.
struct Input {
    address: u64,
    size: u64,
}

struct Output {
    address: u64,
    capacity: u64,
    used: Mutex<u64>,
}

/// They get the numbers from 0 to 2, since no other descriptor is open.
pub fn open(input: u64, size: u64, output: u64, capacity: u64) -> Result<()> {
    let streams: [(Ref, u32); 3] = [
        (
            Arc::new(Input {
                address: input,
                size,
            }),
            O_RDONLY,
        ),
        (
            Arc::new(Output {
                address: output,
                capacity,
                used: Mutex::new(0),
            }),
            O_WRONLY,
        ),
        (Arc::new(Device::Null), O_WRONLY),
    ];
    streams
        .into_iter()
        .try_for_each(|(node, flags)| opened::open(node, flags).map(drop))
}

impl Node for Input {
    fn format(&self) -> u32 {
        S_IFREG
    }

    fn status(&self) -> Result<Stat> {
        let mut status = Stat::of_path(&self.path()?, S_IFREG | 0o444);
        status.size = self.size;
        Ok(status)
    }

    fn path(&self) -> Result<Vec<u8>> {
        Ok("/dev/stdin".into())
    }

    fn size(&self) -> Result {
        Ok(self.size)
    }

    fn read(&self, _: u32, offset: u64, size: u64, into: &mut Spans) -> Result {
        unless_moved(into.scatter_from(self.address + offset, size), EFAULT)
    }

    fn map(&self, _: u32, order: &Order, _: bool) -> Result {
        let start = Order::private(order.wish, READ_WRITE, 0).map_zeros()?;
        let size = self
            .size
            .saturating_sub(order.position)
            .min(order.wish.size);
        user::PROGRAM.copy_in(
            start,
            self.address + order.position.min(self.size),
            size as usize,
        );
        space::with(|space| space.protect(start..start + order.wish.size, order.protection))
            .map(|()| start)
    }
}

impl Node for Output {
    fn format(&self) -> u32 {
        S_IFIFO
    }

    fn status(&self) -> Result<Stat> {
        Ok(Stat::of_path(&self.path()?, S_IFIFO | 0o222))
    }

    fn path(&self) -> Result<Vec<u8>> {
        Ok("/dev/stdout".into())
    }

    fn write(&self, _: Option<u64>, from: &mut Spans) -> Result<(u64, u64)> {
        let (mut used, mut piece) = (self.used.lock(), [0; 1024]);
        require(*used < self.capacity, ENOSPC)?;
        let start = *used;
        while let size @ 1.. = from.gather(&mut piece[..(self.capacity - *used).min(1024) as usize])
        {
            user::write(self.address + SIZE_FIELD + *used, &piece[..size])?;
            *used += size as u64;
        }
        user::put(self.address, &*used)?;
        unless_moved(*used - start, EFAULT).map(|count| (0, count))
    }
}
