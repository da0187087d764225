//! The program's memory, which the runtime reaches only by instructions that survive a fault.
//!
//! Touching it can bring in a page of a file. So no caller may hold the lock of the address space, of
//! the descriptors or of a protected directory. Under the family's lock such a page counts as bad.

#![allow(unsafe_code, reason = "copies through pointers that may be bad")]

use alloc::vec::Vec;
use core::ops::Range;

use veil_abi::enc::PROT_WRITE;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::space;
use crate::sys::errno::{EFAULT, EINVAL, ENAMETOOLONG, Result, require};
use crate::sys::layout::{FAMILY_PAGES, PAGE};
use crate::sys::machine::{REACH, guarded_copy, guarded_load, guarded_swap};
use crate::sys::window::Data;

/// An argument of a call that the runtime makes for itself.
pub enum Arg<'a> {
    /// A number, or a pointer into the program.
    Value(u64),
    In(&'a [u8]),
    Out(&'a mut [u8]),
}

/// The memory that the pointers of one call may refer to.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// Buffers of the runtime's, and whether each is writable.
    lent: &'a [(Range<u64>, bool)],
    pub has_program: bool,
}

pub const PROGRAM: View = View {
    lent: &[],
    has_program: true,
};
pub const NOTHING: View = View {
    lent: &[],
    has_program: false,
};

impl View<'_> {
    /// Gives `action` the first six arguments as numbers, and a view that admits all their buffers, and
    /// the program's memory if this one does.
    pub fn lend<T>(self, arguments: &mut [Arg], action: impl FnOnce([u64; 6], View) -> T) -> T {
        let mut lent: [(Range<u64>, bool); 8] = Default::default();
        for (place, argument) in lent.iter_mut().zip(arguments) {
            let (start, size, is_writable) = match argument {
                Arg::Value(value) => (*value, 0, false),
                Arg::In(bytes) => (bytes.as_ptr() as u64, bytes.len(), false),
                Arg::Out(bytes) => (bytes.as_mut_ptr() as u64, bytes.len(), true),
            };
            *place = (start..start + size as u64, is_writable);
        }
        let view = View {
            lent: &lent,
            ..self
        };
        action(core::array::from_fn(|index| lent[index].0.start), view)
    }

    /// How many of `size` bytes at `address` a copy may try.
    fn reach(self, address: u64, size: usize, writing: bool) -> usize {
        let admits = |(range, is_writable): &&(Range<u64>, bool)| {
            range.contains(&address) && (*is_writable || !writing)
        };
        let end = match self.lent.iter().find(admits) {
            Some((range, _)) => range.end,
            None if self.has_program => REACH.max(address),
            None => address,
        };
        size.min((end - address) as usize)
    }

    /// Returns the number of bytes before the first bad one, as all the copies do.
    ///
    /// # Safety
    /// The runtime must not rely on the `size` bytes at `to`.
    pub unsafe fn copy_out(self, to: u64, address: u64, size: usize) -> usize {
        let size = self.reach(address, size, false);
        // SAFETY: the caller's promise.
        size - unsafe { guarded_copy(to, address, size) }
    }

    pub fn copy_in(self, address: u64, from: u64, size: usize) -> usize {
        let size = self.reach(address, size, true);
        // SAFETY: it writes to the program's memory, or to a buffer that was lent for that.
        size - unsafe { guarded_copy(address, from, size) }
    }

    pub fn copy_to_window(self, data: &Data, offset: usize, address: u64, size: usize) -> usize {
        // SAFETY: the destination is in the window.
        unsafe { self.copy_out(data.place(offset, size), address, size) }
    }

    pub fn copy_to_family(self, to: u64, address: u64, size: usize) -> usize {
        assert!(FAMILY_PAGES.contains(&to) && size as u64 <= FAMILY_PAGES.end - to);
        // SAFETY: the runtime relies on nothing in those pages.
        unsafe { self.copy_out(to, address, size) }
    }

    pub fn read(self, address: u64, into: &mut [u8]) -> Result<()> {
        let copied = veil_calls::Memory::read(&self, address, into);
        require(copied == into.len(), EFAULT)
    }

    pub fn write(self, address: u64, from: &[u8]) -> Result<()> {
        let copied = veil_calls::Memory::write(&self, address, from);
        require(copied == from.len(), EFAULT)
    }

    pub fn get<T: FromBytes + IntoBytes>(self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn put<T: IntoBytes + Immutable>(self, address: u64, value: &T) -> Result<()> {
        self.write(address, value.as_bytes())
    }
}

impl veil_calls::Memory for View<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> usize {
        // SAFETY: the destination is `into`.
        unsafe { self.copy_out(into.as_mut_ptr() as u64, address, into.len()) }
    }

    fn write(&self, address: u64, from: &[u8]) -> usize {
        self.copy_in(address, from.as_ptr() as u64, from.len())
    }

    fn writable(&self, address: u64, size: usize) -> usize {
        let size = self.reach(address, size, true);
        if size == 0 || self.lent.iter().any(|it| it.0.contains(&address) && it.1) {
            return size;
        }
        let range = address..address + size as u64;
        let end = space::with(|it| {
            it.regions
                .extent(range, |it| it.protection & PROT_WRITE != 0)
        });
        (end - address) as usize
    }
}

pub fn read(address: u64, into: &mut [u8]) -> Result<()> {
    PROGRAM.read(address, into)
}

pub fn write(address: u64, from: &[u8]) -> Result<()> {
    PROGRAM.write(address, from)
}

pub fn get<T: FromBytes + IntoBytes>(address: u64) -> Result<T> {
    PROGRAM.get(address)
}

pub fn put<T: IntoBytes + Immutable>(address: u64, value: &T) -> Result<()> {
    PROGRAM.put(address, value)
}

/// For an argument that may be null.
pub fn get_if<T: FromBytes + IntoBytes>(address: u64) -> Result<Option<T>> {
    (address != 0).then(|| get(address)).transpose()
}

/// For an argument that may be null.
pub fn put_if<T: IntoBytes + Immutable>(address: u64, value: &T) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    put(address, value)
}

/// A C string without its NUL, which must be among the first `limit` bytes.
pub fn string(address: u64, limit: usize) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    while text.len() < limit {
        let next = address.checked_add(text.len() as u64).ok_or(EFAULT)?;
        let mut piece = [0; 128];
        let size = piece.len().min(limit - text.len());
        let piece = &mut piece[..size.min((PAGE - next % PAGE) as usize)];
        let copied = veil_calls::Memory::read(&PROGRAM, next, piece);
        require(copied > 0, EFAULT)?;
        let end = piece[..copied].iter().position(|byte| *byte == 0);
        text.extend(&piece[..end.unwrap_or(copied)]);
        if end.is_some() {
            return Ok(text);
        }
    }
    Err(ENAMETOOLONG)
}

fn check_word(address: u64) -> Result<()> {
    require(address.is_multiple_of(4), EINVAL)?;
    require(address < REACH, EFAULT)
}

pub fn load_atomically(address: u64) -> Result<u32> {
    check_word(address)?;
    // SAFETY: it only reads.
    let result = unsafe { guarded_load(address) };
    result.try_into().map_err(|_| EFAULT)
}

/// Stores what `change` makes of the word, unless that is nothing. Gives the word as it was.
pub fn update_atomically(address: u64, change: impl Fn(u32) -> Option<u32>) -> Result<u32> {
    let mut old = load_atomically(address)?;
    while let Some(new) = change(old) {
        // SAFETY: the word is in the program's memory.
        let seen = unsafe { guarded_swap(address, old, new) };
        let seen = seen.try_into().map_err(|_| EFAULT)?;
        if seen == old {
            break;
        }
        old = seen;
    }
    Ok(old)
}
