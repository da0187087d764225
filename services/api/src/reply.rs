use core::fmt;

use zerocopy::{Immutable, IntoBytes};

use crate::Error;

/// The answer to a call. Only what was added to it reaches the caller, and only on success.
pub struct Reply<'a> {
    buffer: &'a mut [u8],
    size: usize,
}

impl<'a> Reply<'a> {
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, size: 0 }
    }

    /// Adds the bytes of `value`, or nothing if they do not all fit.
    pub fn push<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        let bytes = value.as_bytes();
        let room = self.buffer[self.size..].get_mut(..bytes.len());
        room.ok_or(Error::TOO_LARGE)?.copy_from_slice(bytes);
        self.size += bytes.len();
        Ok(())
    }

    /// How many more bytes fit.
    pub fn room(&self) -> usize {
        self.buffer.len() - self.size
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.size]
    }
}

impl fmt::Write for Reply<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.push(text.as_bytes()).map_err(|_| fmt::Error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_does_not_fit_adds_nothing() {
        let mut buffer = [0xff; 6];
        let mut reply = Reply::new(&mut buffer);
        assert_eq!(reply.push(&0x0403_0201_u32), Ok(()));
        assert_eq!(reply.push(&0_u32), Err(Error::TOO_LARGE));
        assert_eq!((reply.bytes(), reply.room()), (&[1, 2, 3, 4][..], 2));
    }
}
