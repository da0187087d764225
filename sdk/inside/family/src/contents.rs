//! The bytes of a file in memory.

use alloc::collections::BTreeMap;
use core::ops::Range;

use linux_raw_sys::general::{F_SEAL_FUTURE_WRITE, F_SEAL_GROW, F_SEAL_SHRINK, F_SEAL_WRITE};

use crate::chunks::{CHUNK, PAGE};
use crate::errno::{EFAULT, EFBIG, EIO, ENOSPC, EPERM, Result, require};
use crate::{Family, Id};

const MAX_SIZE: u64 = i64::MAX as u64;
const NO_WRITING: u32 = F_SEAL_WRITE | F_SEAL_FUTURE_WRITE;

#[derive(Default)]
pub struct Contents {
    pub size: u64,
    pub pages: u64,
    pub seals: u32,
    /// Counts the calls that have changed it or mapped it.
    pub version: u64,
    /// For a mirror: the member that is storing, loading or writing it, or 0.
    pub keeper: Option<Id>,
    /// By their numbers: the address, and a bit for each page that counts against the volume.
    pub chunks: BTreeMap<u64, (u64, u16)>,
}

/// The parts of `bytes` that lie in one chunk each: its number, and the range in it.
pub fn pieces(bytes: Range<u64>) -> impl Iterator<Item = (u64, Range<u64>)> {
    let numbers = bytes.start / CHUNK..bytes.end.div_ceil(CHUNK);
    let pieces = numbers.map(move |number| (number, within(&bytes, number)));
    pieces.filter(|(_, part)| !part.is_empty())
}

fn within(bytes: &Range<u64>, number: u64) -> Range<u64> {
    let place = |offset: u64| offset.saturating_sub(number * CHUNK).min(CHUNK);
    place(bytes.start)..place(bytes.end)
}

fn bits(pages: Range<u64>) -> u16 {
    (((1_u32 << pages.end) - 1) >> pages.start << pages.start) as u16
}

fn touched(part: &Range<u64>) -> u16 {
    bits(part.start / PAGE..part.end.div_ceil(PAGE))
}

impl Family {
    /// Shows `copy` the file's bytes in order, as an address or as a hole, with their number. It returns
    /// how many it took. Returns the total, which is short at the file's end or if `copy` was.
    pub fn read(
        &mut self,
        node: Id,
        offset: u64,
        size: u64,
        mut copy: impl FnMut(Option<u64>, u64) -> u64,
    ) -> Result {
        let contents = self.contents(node)?;
        let end = offset.saturating_add(size).min(contents.size);
        let mut next = offset;
        while next < end {
            let (address, used) = *contents.chunks.get(&(next / CHUNK)).unwrap_or(&(0, 0));
            let page = next % CHUNK / PAGE;
            let is_there = used >> page & 1 != 0;
            let run = (if is_there { used } else { !used } >> page).trailing_ones();
            let size = (u64::from(run) * PAGE - next % PAGE).min(end - next);
            let copied = copy(is_there.then_some(address + next % CHUNK), size);
            require(copied > 0 || next > offset, EFAULT)?;
            next += copied;
            if copied < size {
                break;
            }
        }
        Ok(next - offset)
    }

    /// Has `copy` fill the bytes from `offset` on, or else those after the file's end. Returns where
    /// they went.
    pub fn write(
        &mut self,
        node: Id,
        offset: Option<u64>,
        size: u64,
        now: i64,
        mut copy: impl FnMut(u64, u64) -> u64,
    ) -> Result<(u64, u64)> {
        let contents = self.contents(node)?;
        let start = offset.unwrap_or(contents.size);
        require(start < MAX_SIZE, EFBIG)?;
        let end = start.saturating_add(size).min(MAX_SIZE);
        let forbidden = NO_WRITING | if end > contents.size { F_SEAL_GROW } else { 0 };
        require(contents.seals & forbidden == 0, EPERM)?;
        let (mut done, mut error) = (0, EFAULT);
        for (number, part) in pieces(start..end) {
            let Ok((address, room)) = self
                .claim(node, number, &part)
                .inspect_err(|it| error = *it)
            else {
                break;
            };
            let copied = copy(address + part.start, room);
            done += copied;
            if copied < part.end - part.start {
                break;
            }
        }
        require(done > 0, error)?;
        let contents = self.contents(node)?;
        (contents.size, contents.version) = (contents.size.max(start + done), contents.version + 1);
        self.node(node)?.modified(now);
        Ok((start, done))
    }

    /// Charges the pages of `part` to the volume, as far as they fit. Returns the chunk's address, and
    /// how many of the bytes have a page.
    pub(crate) fn claim(&mut self, node: Id, number: u64, part: &Range<u64>) -> Result<(u64, u64)> {
        let volume = self.node(node)?.volume;
        let known = self.contents(node)?.chunks.get(&number).copied();
        let used = known.map_or(0, |it| it.1);
        let needed = |end| u64::from((touched(&(part.start..end)) & !used).count_ones());
        if needed(part.end) > self.volumes[volume].free_pages {
            self.reap();
        }
        let mut end = part.end;
        while needed(end) > self.volumes[volume].free_pages {
            end = (end - 1) / PAGE * PAGE;
            require(end > part.start, ENOSPC)?;
        }
        self.contents(node)?;
        let address = known.map_or_else(|| self.chunks.take(), |it| Ok(it.0))?;
        self.volumes[volume].free_pages -= needed(end);
        let contents = self.contents(node)?;
        contents.pages += needed(end);
        let used = used | touched(&(part.start..end));
        contents.chunks.insert(number, (address, used));
        Ok((address, end - part.start))
    }

    /// Makes sure that these bytes can be written, as `fallocate` does.
    pub fn reserve(&mut self, node: Id, bytes: Range<u64>) -> Result<()> {
        let volume = self.node(node)?.volume;
        let pages = (bytes.end - bytes.start) / PAGE;
        let room = self.volumes[volume].free_pages;
        let room = room.saturating_add(self.contents(node)?.pages);
        require(pages <= room, ENOSPC)?;
        pieces(bytes).try_for_each(|(number, part)| {
            let (_, room) = self.claim(node, number, &part)?;
            require(room == part.end - part.start, ENOSPC)
        })
    }

    pub fn resize(&mut self, node: Id, size: u64, now: i64) -> Result<()> {
        let contents = self.contents(node)?;
        let old = contents.size;
        let forbidden = match size.cmp(&old) {
            core::cmp::Ordering::Less => F_SEAL_SHRINK,
            core::cmp::Ordering::Equal => 0,
            core::cmp::Ordering::Greater => F_SEAL_GROW,
        };
        require(contents.seals & forbidden == 0, EPERM)?;
        (contents.size, contents.version) = (size, contents.version + 1);
        self.node(node)?.modified(now);
        match size > old {
            // A mapping can have written past the end.
            true => self.clear(node, old..old.next_multiple_of(PAGE)),
            false => self.clear(node, size..MAX_SIZE + 1),
        }
    }

    pub fn punch_hole(&mut self, node: Id, bytes: Range<u64>) -> Result<()> {
        require(self.contents(node)?.seals & NO_WRITING == 0, EPERM)?;
        self.clear(node, bytes)
    }

    /// Zeroes bytes, and frees their pages unless a mapping would go on showing the old ones.
    pub(crate) fn clear(&mut self, node: Id, bytes: Range<u64>) -> Result<()> {
        let area = self.chunks.area;
        self.spoil_leaves(node, &bytes);
        let it = self.node(node)?;
        // A mirror's chunk is in memory wholly or not at all.
        let (volume, is_mapped) = (
            it.volume,
            it.mappings > 0 || it.links > 0 && it.contents()?.keeper.is_some(),
        );
        let contents = it.contents()?;
        let numbers = bytes.start / CHUNK..bytes.end.div_ceil(CHUNK);
        let mut freed = 0;
        let emptied = contents
            .chunks
            .extract_if(numbers, |number, (address, used)| {
                let part = within(&bytes, *number);
                let whole = part.start.div_ceil(PAGE)..part.end / PAGE;
                let gone = if is_mapped {
                    0
                } else {
                    bits(whole.clone()) & *used
                };
                *used &= !gone;
                freed += u64::from(gone.count_ones());
                for page in
                    (0..CHUNK / PAGE).filter(|page| (*used & touched(&part)) >> page & 1 != 0)
                {
                    let (start, end) =
                        (part.start.max(page * PAGE), part.end.min((page + 1) * PAGE));
                    area.zero(*address + start..*address + end);
                }
                if gone != 0 && *used != 0 {
                    area.discard(*address + whole.start * PAGE..*address + whole.end * PAGE);
                }
                *used == 0
            });
        let emptied = alloc::vec::Vec::from_iter(emptied.map(|(_, (address, _))| address));
        contents.pages -= freed;
        self.volumes[volume].free_pages += freed;
        self.chunks.give_back(emptied);
        Ok(())
    }

    /// Gives the page at `offset` a place, for a mapping. Returns the offset, address and size of the
    /// run of pages around it.
    pub fn pages_around(&mut self, node: Id, offset: u64) -> Result<(u64, u64, u64)> {
        let size = self.contents(node)?.size;
        require(offset / PAGE < size.div_ceil(PAGE), EIO)?;
        let (number, page) = (offset / CHUNK, offset % CHUNK / PAGE);
        self.claim(node, number, &(page * PAGE..(page + 1) * PAGE))?;
        let (address, used) = self.contents(node)?.chunks[&number];
        let used = used & touched(&within(&(0..size), number));
        let first = page + 1 - u64::from((used << (15 - page)).leading_ones());
        let count = u64::from((used >> first).trailing_ones());
        let start = first * PAGE;
        Ok((number * CHUNK + start, address + start, count * PAGE))
    }

    /// Returns the first offset from `offset` on that is in data, or in a hole.
    pub fn find(&mut self, node: Id, offset: u64, data: bool) -> Result<Option<u64>> {
        let contents = self.contents(node)?;
        let mut page = offset / PAGE;
        while page * PAGE < contents.size {
            let number = page * PAGE / CHUNK;
            match contents.chunks.range(number..).next() {
                Some((&next, _)) if next > number && data => page = next * CHUNK / PAGE,
                None if data => break,
                found => {
                    let used = found.filter(|it| *it.0 == number).map_or(0, |it| it.1.1);
                    if (used >> (page % 16) & 1 != 0) == data {
                        return Ok(Some(offset.max(page * PAGE)));
                    }
                    page += 1;
                }
            }
        }
        Ok((!data).then_some(contents.size))
    }

    pub fn version(&mut self, node: Id) -> Result {
        Ok(self.contents(node)?.version)
    }

    /// The number of the first chunk from `number` on that is in memory.
    pub fn next_chunk(&mut self, node: Id, number: u64) -> Option<u64> {
        Some(*self.contents(node).ok()?.chunks.range(number..).next()?.0)
    }
}
