//! A data file. It is a series of groups, each a table of seals and the blocks that they open. A
//! group has room for two versions of each, and a new version goes to the *side* that is not in use.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::ops::Range;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::change::Direct;
use crate::cipher::{Cipher, Nonces, Seal, between};
use crate::content::{BLOCK, BLOCK_SIZE, Content, pieces};
use crate::{Error, Keys, NodeId, Part, Storage};

const GROUP_BLOCKS: u64 = (BLOCK_SIZE / size_of::<Pointer>()) as u64;
/// A table and its blocks, once.
const SIDE_SIZE: u64 = (1 + GROUP_BLOCKS) * BLOCK;
const MAX_CACHED_TABLES: usize = 128;
/// As many as a pointer can tell apart.
pub const MAX_VERSIONS: usize = 1 << 24;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Pointer {
    seal: Seal,
    /// 1 or 2, or 0 for a hole.
    side: u8,
    /// Whose key opens it: a place in the list of the versions that have written the directory.
    writer: [u8; 3],
}

const HOLE: Pointer = zerocopy::transmute!([0_u8; size_of::<Pointer>()]);

type Table = [Pointer; GROUP_BLOCKS as usize];

/// What is kept from call to call, while the index stays the same.
#[derive(Default)]
pub struct Cache {
    /// By node and group.
    tables: BTreeMap<(NodeId, u64), Box<Table>>,
    /// The one last used, with its node and its place in the list of versions.
    cipher: Option<((NodeId, usize), Cipher)>,
    /// For blocks on their way to and from the storage.
    buffer: Vec<u8>,
}

impl Cache {
    pub fn clear(&mut self) {
        self.tables.clear();
        self.cipher = None;
    }

    fn room(&mut self, size: usize) -> &mut [u8] {
        self.buffer.resize(size.max(self.buffer.len()), 0);
        &mut self.buffer[..size]
    }
}

/// Where in a data file: a group, and 0 for its table or 1 for its first block.
#[derive(Clone, Copy)]
struct Place(u64, u64);

impl Place {
    fn of_block(number: u64) -> Self {
        Self(number / GROUP_BLOCKS, 1 + number % GROUP_BLOCKS)
    }

    fn offset(self, side: u8) -> u64 {
        (2 * self.0 + u64::from(side == 2)) * SIDE_SIZE + self.1 * BLOCK
    }
}

pub struct DataFile<'a> {
    node: NodeId,
    keys: &'a mut Keys,
    /// It writes as the last.
    versions: &'a [u64],
    cache: &'a mut Cache,
    storage: &'a mut dyn Storage,
}

impl<'a> DataFile<'a> {
    pub fn new(
        keys: &'a mut Keys,
        versions: &'a [u64],
        node: NodeId,
        cache: &'a mut Cache,
        storage: &'a mut dyn Storage,
    ) -> Self {
        Self {
            node,
            keys,
            versions,
            cache,
            storage,
        }
    }

    /// Reads any range of a file. Beyond its end are zeros.
    pub fn read(&mut self, content: &Content, offset: u64, into: &mut [u8]) -> Result<(), Error> {
        let mut pointers = Table::new_zeroed();
        for (group, within, range) in pieces(offset, into.len(), GROUP_BLOCKS * BLOCK) {
            let (into, skip) = (&mut into[range], within % BLOCK_SIZE);
            let first = group * GROUP_BLOCKS + (within / BLOCK_SIZE) as u64;
            let pointers = &mut pointers[..(skip + into.len()).div_ceil(BLOCK_SIZE)];
            for (number, pointer) in (first..).zip(&mut *pointers) {
                *pointer = self.present(content, number)?;
            }
            self.load(Place::of_block(first), pointers, skip, into)?;
            content.amend(first * BLOCK + skip as u64, into);
        }
        Ok(())
    }

    /// Where a block's stored bytes are, or a hole if none of them count.
    fn present(&mut self, content: &Content, number: u64) -> Result<Pointer, Error> {
        match content.fresh.get(&number) {
            _ if content.patches.get(&number).is_some_and(|it| it.is_whole()) => Ok(HOLE),
            Some(fresh) if !fresh.is_cut => Ok(fresh.pointer),
            _ if number * BLOCK >= content.stored_size => Ok(HOLE),
            _ => self.indexed(content, number),
        }
    }

    /// What the index has for a block, even if the file has been cut since.
    fn indexed(&mut self, content: &Content, number: u64) -> Result<Pointer, Error> {
        let Place(group, slot) = Place::of_block(number);
        Ok(self.table(content, group)?[slot as usize - 1])
    }

    /// Writes whole blocks where the index has none. It does not sync them.
    pub fn write(
        &mut self,
        content: &Content,
        first: u64,
        blocks: &[u8],
    ) -> Result<Vec<Pointer>, Error> {
        let numbers = (first..).take(blocks.len() / BLOCK_SIZE);
        let mut pointers =
            Result::<Vec<_>, _>::from_iter(numbers.map(|it| self.indexed(content, it)))?;
        for (place, range) in by_group(first, pointers.len()) {
            self.save(
                place,
                &mut pointers[range.clone()],
                &blocks[bytes_of(range)],
            )?;
        }
        Ok(pointers)
    }

    /// Whether all the blocks of a direct write are there.
    pub fn has(&mut self, write: &Direct) -> Result<bool, Error> {
        for (place, range) in by_group(write.offset.div_ceil(BLOCK), write.pointers.len()) {
            match self.load(place, &write.pointers[range], 0, &mut []) {
                Err(Error::Damaged(_)) => return Ok(false),
                result => result?,
            }
        }
        Ok(true)
    }

    /// Writes all that has changed, durably. It counts once an index has the new tables. The records
    /// of fresh blocks must be durable, as it may overwrite what the index has in their place.
    pub fn store(&mut self, content: &mut Content) -> Result<(), Error> {
        let kept_blocks = content.stored_size.div_ceil(BLOCK);
        let mut changed = BTreeSet::from_iter(content.patches.keys().copied());
        if content.was_cut && kept_blocks > 0 {
            changed.insert(kept_blocks - 1);
        }
        let fresh = content.fresh.iter().filter(|it| !it.1.is_cut);
        let mut groups = BTreeSet::new();
        groups.extend((fresh.map(|it| it.0).chain(&changed)).map(|it| it / GROUP_BLOCKS));
        let kept_groups = kept_blocks.div_ceil(GROUP_BLOCKS);
        let mut tables = content.tables.clone();
        tables.split_off(&kept_groups);
        let mut plain = Vec::new();
        for &group in &groups {
            let mut table = match self.table(content, group) {
                Ok(table) => *table,
                // A damaged file can be written anew.
                Err(Error::Damaged(_)) if group >= kept_groups => Table::new_zeroed(),
                Err(error) => return Err(error),
            };
            let first = group * GROUP_BLOCKS;
            let mut is_changed = [false; GROUP_BLOCKS as usize];
            for ((number, pointer), is_changed) in (first..).zip(&mut table).zip(&mut is_changed) {
                *is_changed = changed.contains(&number);
                match content.fresh.get(&number) {
                    // Even a block that was cut stays until the journal is no longer needed.
                    Some(fresh) if *is_changed || !fresh.is_cut => *pointer = fresh.pointer,
                    _ if !*is_changed && number >= kept_blocks => *pointer = HOLE,
                    _ => {}
                }
            }
            for run in runs(&is_changed, |it| *it).filter(|it| is_changed[it.start]) {
                let number = first + run.start as u64;
                plain.resize(run.len() * BLOCK_SIZE, 0);
                self.read(content, number * BLOCK, &mut plain)?;
                self.save(Place::of_block(number), &mut table[run], &plain)?;
            }
            let mut pointer = [content.tables.get(&group).copied().unwrap_or(HOLE)];
            self.save(Place(group, 0), &mut pointer, table.as_bytes())?;
            tables.insert(group, pointer[0]);
        }
        if !groups.is_empty() {
            self.storage.sync(Part::Data(self.node))?;
        }
        *content = Content::stored(content.size, tables);
        Ok(())
    }

    /// Writes a file that is wholly in the index into the data file of `node`, durably, for a
    /// directory that only the version of `keys` has written.
    pub fn copy(
        &mut self,
        content: &Content,
        keys: &mut Keys,
        node: NodeId,
    ) -> Result<Content, Error> {
        let versions = [keys.version()];
        let (mut tables, mut plain) = (BTreeMap::new(), Vec::new());
        for &group in content.tables.keys() {
            let (old, mut table) = (*self.table(content, group)?, Table::new_zeroed());
            for run in runs(&old, |it| it.side != 0).filter(|it| old[it.start].side != 0) {
                let place = Place(group, 1 + run.start as u64);
                plain.resize(run.len() * BLOCK_SIZE, 0);
                self.load(place, &old[run.clone()], 0, &mut plain)?;
                let mut copy = DataFile::new(keys, &versions, node, self.cache, self.storage);
                copy.save(place, &mut table[run], &plain)?;
            }
            let mut pointer = [HOLE];
            let mut copy = DataFile::new(keys, &versions, node, self.cache, self.storage);
            copy.save(Place(group, 0), &mut pointer, table.as_bytes())?;
            tables.insert(group, pointer[0]);
        }
        if !tables.is_empty() {
            self.storage.sync(Part::Data(node))?;
        }
        Ok(Content::stored(content.size, tables))
    }

    fn table(&mut self, content: &Content, group: u64) -> Result<&Table, Error> {
        let Some(&pointer) = content.tables.get(&group) else {
            return Ok(&[HOLE; _]);
        };
        let key = (self.node, group);
        if !self.cache.tables.contains_key(&key) {
            let mut table = Box::new(Table::new_zeroed());
            self.load(Place(group, 0), &[pointer], 0, table.as_mut_bytes())?;
            if self.cache.tables.len() == MAX_CACHED_TABLES {
                self.cache.tables.pop_first();
            }
            self.cache.tables.insert(key, table);
        }
        Ok(&self.cache.tables[&key])
    }

    /// Checks adjacent blocks of one group, with one read for each side. `into` gets as many of their
    /// bytes as it has room for, from `skip` on.
    fn load(
        &mut self,
        first: Place,
        pointers: &[Pointer],
        skip: usize,
        into: &mut [u8],
    ) -> Result<(), Error> {
        let (part, end) = (Part::Data(self.node), skip + into.len());
        let wanted = |index: usize| {
            let Range { start, end: stop } = bytes_of(index..index + 1);
            start.clamp(skip, end) - skip..stop.clamp(skip, end) - skip
        };
        for (index, _) in pointers.iter().enumerate().filter(|it| it.1.side == 0) {
            into[wanted(index)].fill(0);
        }
        for side in [1, 2] {
            let on_side = pointers.iter().enumerate().filter(|it| it.1.side == side);
            let mut indices = on_side.clone().map(|it| it.0);
            let Some(low) = indices.next() else { continue };
            let size = (indices.next_back().unwrap_or(low) + 1 - low) * BLOCK_SIZE;
            let start = first.offset(side) + low as u64 * BLOCK;
            if self.storage.read(part, start, self.cache.room(size))? < size {
                return Err(Error::Damaged(part));
            }
            for (index, pointer) in on_side {
                let [a, b, c] = pointer.writer;
                let (cipher, buffer, _) = self.tools(u32::from_le_bytes([a, b, c, 0]) as usize)?;
                let block = &mut buffer[bytes_of(index - low..index - low + 1)];
                let context = (first.offset(side) + index as u64 * BLOCK).to_le_bytes();
                let into = &mut into[wanted(index)];
                let is_whole = into.len() == BLOCK_SIZE;
                let text = match is_whole {
                    true => between(block, into),
                    false => (&mut *block).into(),
                };
                if !cipher.open(&pointer.seal, &context, text) {
                    return Err(Error::Damaged(part));
                }
                if !is_whole {
                    let from = if index == 0 { skip } else { 0 };
                    into.copy_from_slice(&block[from..][..into.len()]);
                }
            }
        }
        Ok(())
    }

    /// Writes adjacent blocks of one group, each to the side that its pointer does not name, and
    /// updates the pointers.
    fn save(&mut self, first: Place, pointers: &mut [Pointer], blocks: &[u8]) -> Result<(), Error> {
        let (part, writer) = (Part::Data(self.node), self.versions.len() - 1);
        let [a, b, c, ..] = writer.to_le_bytes();
        self.cache.room(blocks.len());
        let (cipher, buffer, storage) = self.tools(writer)?;
        let mut nonces = Nonces::new(storage);
        for (index, pointer) in pointers.iter_mut().enumerate() {
            let side = if pointer.side == 1 { 2 } else { 1 };
            let context = (first.offset(side) + index as u64 * BLOCK).to_le_bytes();
            let range = bytes_of(index..index + 1);
            let text = between(&blocks[range.clone()], &mut buffer[range]);
            *pointer = Pointer {
                seal: cipher.seal(&mut nonces, &context, text),
                side,
                writer: [a, b, c],
            };
        }
        for run in runs(pointers, |it| it.side) {
            let offset = first.offset(pointers[run.start].side) + run.start as u64 * BLOCK;
            storage.write(part, offset, &buffer[bytes_of(run)])?;
        }
        Ok(())
    }

    /// The cipher of the version at this place in the list, with the buffer and the storage.
    fn tools(&mut self, writer: usize) -> Result<(&Cipher, &mut [u8], &mut dyn Storage), Error> {
        let Cache { cipher, buffer, .. } = self.cache;
        cipher.take_if(|it| it.0 != (self.node, writer));
        let (_, cipher) = match cipher {
            Some(recent) => recent,
            none => {
                let version = self.versions.get(writer);
                let version = version.ok_or(Error::Damaged(Part::Data(self.node)))?;
                let cipher = Cipher::of_data(self.keys.get(*version)?, self.node);
                none.insert(((self.node, writer), cipher))
            }
        };
        Ok((cipher, buffer, self.storage))
    }
}

fn bytes_of(blocks: Range<usize>) -> Range<usize> {
    blocks.start * BLOCK_SIZE..blocks.end * BLOCK_SIZE
}

/// Splits `count` blocks where groups meet.
fn by_group(first: u64, count: usize) -> impl Iterator<Item = (Place, Range<usize>)> {
    let pieces = pieces(first, count, GROUP_BLOCKS);
    pieces.map(|(group, within, range)| (Place(group, 1 + within as u64), range))
}

/// The stretches of `items` that have one `key`.
fn runs<T, K: PartialEq>(items: &[T], key: impl Fn(&T) -> K) -> impl Iterator<Item = Range<usize>> {
    let runs = items.chunk_by(move |one, next| key(one) == key(next));
    runs.scan(0, |end, run| {
        *end += run.len();
        Some(*end - run.len()..*end)
    })
}

/// Nothing beyond this is in use in the data file.
pub fn stored_length(content: &Content) -> u64 {
    let last = content.tables.last_key_value();
    last.map_or(0, |(group, _)| (group + 1) * 2 * SIDE_SIZE)
}
