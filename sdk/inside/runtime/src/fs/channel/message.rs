//! What `sendmsg` and `recvmsg` carry besides data.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::UIO_MAXIOV;
use linux_raw_sys::net::{SCM_RIGHTS, SOL_SOCKET};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::spans::Spans;
use crate::memory::user::View;
use crate::sys::errno::{EMSGSIZE, ENOBUFS, Result, require};

/// More control data than this would not fit Linux's `optmem_max` either.
const MAX_CONTROL: u64 = 128 << 10;
/// Of a `struct mmsghdr`.
pub const LISTED_SIZE: u64 = 64;

/// `struct msghdr`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub name: u64,
    pub name_size: u32,
    pub padding: u32,
    pub vector: u64,
    pub count: u64,
    pub control: u64,
    pub control_size: u64,
    pub flags: u32,
    pub more_padding: u32,
}

impl Header {
    pub fn spans<'a>(&self, view: View<'a>) -> Result<Spans<'a>> {
        require(self.count <= UIO_MAXIOV.into(), EMSGSIZE)?;
        Spans::vector(view, self.vector, self.count)
    }

    pub fn read_control(&self, view: View) -> Result<Vec<u8>> {
        require(self.control_size <= MAX_CONTROL, ENOBUFS)?;
        let mut control = vec![0; self.control_size as usize];
        view.read(self.control, &mut control).map(|()| control)
    }

    pub fn room_for_control(&self) -> usize {
        if self.control == 0 {
            0
        } else {
            self.control_size.min(MAX_CONTROL) as usize
        }
    }
}

/// The descriptors that control messages pass, in their order.
pub fn descriptors(mut control: &[u8]) -> Vec<u32> {
    let mut found = Vec::new();
    while let Ok(([length, kind], _)) = <[u64; 2]>::read_from_prefix(control)
        && let Some(data) = control.get(16..length as usize)
    {
        if kind == u64::from(SCM_RIGHTS) << 32 | u64::from(SOL_SOCKET) {
            found.extend(data.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it)));
        }
        control = control
            .get((length as usize).next_multiple_of(8)..)
            .unwrap_or_default();
    }
    found
}
