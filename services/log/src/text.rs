//! The text of a record that VMPL1 writes itself.

use core::fmt;

pub const MAX_SIZE: usize = 1024;
/// Enough for the uid and pid with which an event ends.
const TAIL_SIZE: usize = 64;

/// Keeps the start and the end of a text that is too long.
pub struct Text {
    buffer: [u8; MAX_SIZE],
    size: usize,
    pub is_cut: bool,
}

impl Text {
    pub fn of(content: fmt::Arguments) -> Self {
        let mut text = Self {
            buffer: [0; _],
            size: 0,
            is_cut: false,
        };
        text.is_cut |= fmt::write(&mut text, content).is_err();
        text
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.size]
    }
}

impl fmt::Write for Text {
    fn write_str(&mut self, part: &str) -> fmt::Result {
        for byte in part.bytes() {
            if self.size == MAX_SIZE {
                self.buffer[MAX_SIZE - TAIL_SIZE..].copy_within(1.., 0);
                (self.size, self.is_cut) = (MAX_SIZE - 1, true);
            }
            self.buffer[self.size] = byte;
            self.size += 1;
        }
        Ok(())
    }
}
