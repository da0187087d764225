//! The buffers of a call that reads or writes.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::UIO_MAXIOV;
use veil_calls::Memory;
use zerocopy::IntoBytes;

use crate::memory::user::View;
use crate::sys::errno::{EFAULT, EINVAL, Result, require, unless_moved};

/// As Linux's.
pub const MAX_TRANSFER: u64 = 0x7fff_f000;
/// Linux's `TASK_SIZE_MAX`. The runtime's own buffers lie below it too.
const ADDRESS_END: u64 = veil_abi::enc::ADDRESS_END;

/// Addresses and sizes, used up from the front.
pub struct Spans<'a> {
    view: View<'a>,
    next: [u64; 2],
    /// Last first.
    later: Vec<[u64; 2]>,
    left: u64,
}

impl<'a> Spans<'a> {
    pub fn flat(view: View<'a>, address: u64, size: u64) -> Result<Self> {
        require(address.saturating_add(size) <= ADDRESS_END, EFAULT)?;
        Ok(Self {
            view,
            next: [address, size],
            later: Vec::new(),
            left: size.min(MAX_TRANSFER),
        })
    }

    pub fn vector(view: View<'a>, address: u64, count: u64) -> Result<Self> {
        require(count <= UIO_MAXIOV.into(), EINVAL)?;
        let mut later = vec![[0_u64; 2]; count as usize];
        view.read(address, later.as_mut_bytes())?;
        require(later.iter().all(|[_, size]| *size as i64 >= 0), EINVAL)?;
        let fits = |[address, size]: &[u64; 2]| address.saturating_add(*size) <= ADDRESS_END;
        require(later.iter().all(fits), EFAULT)?;
        later.reverse();
        Ok(Self {
            view,
            next: [0; 2],
            left: later
                .iter()
                .map(|[_, size]| size)
                .sum::<u64>()
                .min(MAX_TRANSFER),
            later,
        })
    }

    pub fn left(&self) -> u64 {
        self.left
    }

    /// Has `copy` handle the next `size` bytes, given each piece's address, its offset among them and
    /// its size, until it handles less than a piece. It allocates nothing.
    fn advance(&mut self, size: u64, mut copy: impl FnMut(u64, u64, usize) -> usize) -> u64 {
        let (size, mut done) = (size.min(self.left), 0);
        while done < size {
            let [address, length] = self.next;
            if length == 0 {
                self.next = self.later.pop().expect("bytes are left");
                continue;
            }
            let wanted = length.min(size - done);
            let copied = copy(address, done, wanted as usize) as u64;
            (self.next, done) = ([address + copied, length - copied], done + copied);
            if copied < wanted {
                break;
            }
        }
        self.left -= done;
        done
    }

    /// Copies the next bytes into `into`, and returns their number.
    pub fn gather(&mut self, into: &mut [u8]) -> usize {
        let view = self.view;
        let size = into.len() as u64;
        let copy =
            |address, at, size| Memory::read(&view, address, &mut into[at as usize..][..size]);
        self.advance(size, copy) as usize
    }

    /// Fills the next bytes from `from`, and returns their number.
    pub fn scatter(&mut self, from: &[u8]) -> usize {
        self.scatter_from(from.as_ptr() as u64, from.len() as u64) as usize
    }

    pub fn scatter_from(&mut self, from: u64, size: u64) -> u64 {
        let view = self.view;
        self.advance(size, |address, at, size| {
            view.copy_in(address, from + at, size)
        })
    }

    pub fn gather_to_family(&mut self, to: u64, size: u64) -> u64 {
        let view = self.view;
        self.advance(size, |address, at, size| {
            view.copy_to_family(to + at, address, size)
        })
    }

    /// Fills up to `size` bytes with what `make` writes to a buffer, again and again.
    pub fn fill(&mut self, size: u64, make: impl Fn(&mut [u8])) -> u64 {
        let (size, mut done) = (size.min(self.left), 0);
        while done < size {
            let piece = &mut [0; 512][..(size - done).min(512) as usize];
            make(piece);
            let copied = self.scatter(piece);
            done += copied as u64;
            if copied < piece.len() {
                break;
            }
        }
        done
    }

    /// As [`Spans::fill`] for all that is left, with the result of a call.
    pub fn fill_all(&mut self, make: impl Fn(&mut [u8])) -> Result {
        match (self.fill(u64::MAX, make), self.left) {
            (done, 0) => Ok(done),
            (done, _) => unless_moved(done, EFAULT),
        }
    }

    /// How many of the next `size` bytes can be written.
    pub fn writable(&self, size: u64) -> u64 {
        let (size, mut done) = (size.min(self.left), 0);
        for [address, length] in [&self.next].into_iter().chain(self.later.iter().rev()) {
            let wanted = (*length).min(size - done);
            let room = self.view.writable(*address, wanted as usize) as u64;
            done += room;
            if room < wanted || done == size {
                break;
            }
        }
        done
    }

    /// Brings in the page at which a copy under the family's lock has stopped. Fails if it is bad.
    pub fn touch(&self, writing: bool) -> Result<()> {
        self.view.get::<u8>(self.next[0])?;
        require(!writing || self.writable(1) == 1, EFAULT)
    }
}
