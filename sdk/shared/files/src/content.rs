//! A file's bytes: what the last checkpoint stored, and what has been written over that since.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use core::iter;
use core::ops::Range;

use crate::blocks::Pointer;

pub const BLOCK_SIZE: usize = 4096;
pub const BLOCK: u64 = BLOCK_SIZE as u64;
type Block = [u8; BLOCK_SIZE];

#[derive(Default)]
pub struct Content {
    pub size: u64,
    /// The least size since the checkpoint. Beyond it, stored bytes do not count.
    pub stored_size: u64,
    pub was_cut: bool,
    /// By the number of their group. Where there is none, the file has a hole.
    pub tables: BTreeMap<u64, Pointer>,
    /// By the number of their block.
    pub patches: BTreeMap<u64, Box<Patch>>,
    /// Blocks that went straight to the data file, by their number. Patches lie over them.
    pub fresh: BTreeMap<u64, Fresh>,
}

pub struct Fresh {
    pub pointer: Pointer,
    /// Its bytes no longer count, but its room is not yet free.
    pub is_cut: bool,
}

/// New bytes for some of a block, so that a write need not read.
pub struct Patch {
    bytes: Block,
    /// A bit for each byte.
    written: [u64; BLOCK_SIZE / 64],
}

impl Patch {
    pub fn is_whole(&self) -> bool {
        self.written.iter().all(|&bits| bits == u64::MAX)
    }

    /// `bytes` are those of the block from `start` on.
    fn lay_over(&self, start: usize, bytes: &mut [u8]) {
        for (word, first, range) in pieces(start as u64, bytes.len(), 64) {
            let new = &self.bytes[start + range.start..][..range.len()];
            let old = &mut bytes[range];
            match self.written[word as usize] {
                0 => {}
                u64::MAX => old.copy_from_slice(new),
                bits => (0..old.len())
                    .filter(|it| bits >> (first + it) & 1 == 1)
                    .for_each(|it| old[it] = new[it]),
            }
        }
    }

    fn write(&mut self, range: Range<usize>, data: &[u8]) {
        self.bytes[range.clone()].copy_from_slice(data);
        for word in range.start / 64..range.end.div_ceil(64) {
            let start = range.start.saturating_sub(word * 64);
            let end = (range.end - word * 64).min(64);
            self.written[word] |= u64::MAX >> (64 - (end - start)) << start;
        }
    }
}

impl Content {
    /// Of a file that is wholly in the index.
    pub fn stored(size: u64, tables: BTreeMap<u64, Pointer>) -> Self {
        Self {
            size,
            stored_size: size,
            tables,
            ..Self::default()
        }
    }

    pub fn is_stored(&self) -> bool {
        !self.was_cut && self.patches.is_empty() && self.fresh.is_empty()
    }

    /// Turns what the data file has at `offset` into what the file has there now.
    pub fn amend(&self, offset: u64, bytes: &mut [u8]) {
        for (number, start, range) in pieces(offset, bytes.len(), BLOCK) {
            let valid = self.stored_size.saturating_sub(offset + range.start as u64);
            let bytes = &mut bytes[range];
            if valid < bytes.len() as u64 && !self.fresh.contains_key(&number) {
                bytes[valid as usize..].fill(0);
            }
            if let Some(patch) = self.patches.get(&number) {
                patch.lay_over(start, bytes);
            }
        }
    }

    /// Takes in whole blocks, from the one with the number `first` on.
    pub fn place(&mut self, first: u64, pointers: &[Pointer]) {
        self.size = self.size.max((first + pointers.len() as u64) * BLOCK);
        for (number, &pointer) in (first..).zip(pointers) {
            self.patches.remove(&number);
            self.fresh.insert(
                number,
                Fresh {
                    pointer,
                    is_cut: false,
                },
            );
        }
    }

    /// Gives the number of patches that it added.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> usize {
        let before = self.patches.len();
        self.size = self.size.max(offset + data.len() as u64);
        for (number, start, range) in pieces(offset, data.len(), BLOCK) {
            let patch = self.patches.entry(number).or_insert_with(|| {
                Box::new(Patch {
                    bytes: [0; _],
                    written: [0; _],
                })
            });
            patch.write(start..start + range.len(), &data[range]);
        }
        self.patches.len() - before
    }

    pub fn resize(&mut self, size: u64) {
        let mut straddles = false;
        for (&number, fresh) in self.fresh.range_mut(size / BLOCK..) {
            fresh.is_cut |= number * BLOCK >= size;
            straddles |= !fresh.is_cut;
            self.was_cut = true;
        }
        if straddles {
            self.write(size, &[0; BLOCK_SIZE][(size % BLOCK) as usize..]);
        }
        self.size = size;
        self.was_cut |= size < self.stored_size;
        self.stored_size = self.stored_size.min(size);
        self.patches.split_off(&size.div_ceil(BLOCK));
        if let Some(last) = self.patches.get_mut(&(size / BLOCK)) {
            last.bytes[(size % BLOCK) as usize..].fill(0);
        }
    }
}

/// Splits a range where multiples of `unit` fall. Each piece has the number of its unit, where it
/// starts in that, and its part of the range.
pub fn pieces(
    offset: u64,
    size: usize,
    unit: u64,
) -> impl Iterator<Item = (u64, usize, Range<usize>)> {
    let mut done = 0;
    iter::from_fn(move || {
        let next = offset + done as u64;
        let start = done;
        done = size.min(done + (unit - next % unit) as usize);
        (start < done).then_some((next / unit, (next % unit) as usize, start..done))
    })
}
