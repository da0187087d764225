//! Brings in the pages of files when they are first touched.

use alloc::vec;
use alloc::vec::Vec;

use veil_abi::enc::inside::{MAP_ALIAS, MAP_COPY};
use veil_abi::enc::{PROT_EXECUTE, PROT_READ, PROT_WRITE};
use veil_family::{CHUNK, Family, Id};

use crate::memory::regions::{Backing, Paged};
use crate::memory::source::{Home, Source};
use crate::memory::space::{self, Space};
use crate::sys::errno::{EIO, Result, require};
use crate::sys::layout::PAGE;
use crate::sys::{area, boot, family, gate};

/// Bits of a page fault's error code.
const BY_WRITE: u64 = 1 << 1;
const BY_FETCH: u64 = 1 << 4;

/// Returns whether the access can be tried again. An error means that the file has no such page.
pub fn mend(address: u64, error_code: u64) -> Result<bool> {
    let needed = match error_code {
        _ if error_code & BY_WRITE != 0 => PROT_WRITE,
        _ if error_code & BY_FETCH != 0 => PROT_EXECUTE,
        _ => PROT_READ | PROT_WRITE,
    };
    loop {
        let missing = space::with(|space| match space.regions.at(address) {
            Some((_, kind)) if space.narrowed(kind.protection) & needed == 0 => Err(Ok(false)),
            Some((_, kind)) if let Backing::Paged(paged) = &kind.backing => {
                match install(space, address, paged) {
                    Ok(false) => Ok(paged.clone()),
                    result => Err(result),
                }
            }
            _ => Err(Ok(false)),
        });
        match missing {
            Ok(paged) => load(&*paged.source, address.wrapping_add(paged.shift))?,
            Err(result) => return result,
        }
    }
}

/// Maps the pages around `address`. Returns false if the family does not have them yet.
fn install(space: &Space, address: u64, paged: &Paged) -> Result<bool> {
    let (region, kind) = space.regions.at(address).expect("the caller has found it");
    let how = if paged.is_shared { MAP_ALIAS } else { MAP_COPY } | space.narrowed(kind.protection);
    let (home, offset) = (paged.source.home(), address.wrapping_add(paged.shift));
    family::with(|family| {
        let Some((first, place, size)) = run_around(family, home, offset)? else {
            return Ok(false);
        };
        let before = (offset - first).min(address - region.start);
        let after = (first + size - offset).min(region.end - address);
        let source = place + (offset - first - before);
        gate::map_program(address - before..address + after, how, source).map(|()| true)
    })
}

/// The offset, address and size of the pages that the family has around `offset`.
fn run_around(family: &mut Family, home: Home, offset: u64) -> Result<Option<(u64, u64, u64)>> {
    let number = offset / CHUNK;
    match home {
        Home::Cache(file) => {
            let block = family.block(file, number);
            let run =
                block.map(|(place, size)| (number * CHUNK, place, size.next_multiple_of(PAGE)));
            Ok(run.filter(|(first, _, size)| offset < first + size))
        }
        Home::Mirror(node) if family.next_chunk(node, number) != Some(number) => Ok(None),
        Home::Node(node) | Home::Mirror(node) => family.pages_around(node, offset).map(Some),
    }
}

/// Gives the family the block that holds `offset`.
fn load(source: &dyn Source, offset: u64) -> Result<()> {
    let (Home::Cache(file), number) = (source.home(), offset / CHUNK) else {
        return source.mirror_block(offset / CHUNK);
    };
    let mut block = vec![0; CHUNK as usize];
    let size = source.read_block(number, &mut block)?;
    require(offset % CHUNK < (size as u64).next_multiple_of(PAGE), EIO)?;
    family::with(|family| family.keep_block(file, number, &block[..size]).map(drop))
}

/// Reads from a file in memory, and returns less only at its end.
pub fn read_node(node: Id, offset: u64, into: &mut [u8]) -> Result<usize> {
    let (wanted, mut done) = (into.len() as u64, 0);
    let copy = |address: Option<u64>, size: u64| {
        let part = &mut into[done..][..size as usize];
        match address {
            Some(address) => area::read(address, part),
            None => part.fill(0),
        }
        done += part.len();
        size
    };
    family::with(|family| family.read(node, offset, wanted, copy)).map(|it| it as usize)
}

/// Reads from a source that is not mirrored, and returns less only at its end.
pub fn read(source: &dyn Source, offset: u64, into: &mut [u8]) -> Result<usize> {
    let file = match source.home() {
        Home::Node(node) | Home::Mirror(node) => return read_node(node, offset, into),
        Home::Cache(file) => file,
    };
    let (mut done, mut block) = (0, Vec::new());
    while done < into.len() {
        let (number, skipped) = (
            (offset + done as u64) / CHUNK,
            ((offset + done as u64) % CHUNK) as usize,
        );
        let rest = &mut into[done..];
        let kept = family::with(|family| {
            let (address, size) = family.block(file, number)?;
            let count = (size as usize).saturating_sub(skipped).min(rest.len());
            area::read(address + skipped as u64, &mut rest[..count]);
            Some(count)
        });
        let count = match kept {
            Some(count) => count,
            None => {
                block.resize(CHUNK as usize, 0);
                let size = source.read_block(number, &mut block)?;
                // A sandbox has every block at hand already.
                if !boot::is_vault() {
                    family::with(|family| family.keep_block(file, number, &block[..size]))?;
                }
                let count = size.saturating_sub(skipped).min(rest.len());
                rest[..count].copy_from_slice(&block[skipped..skipped + count]);
                count
            }
        };
        done += count;
        if skipped + count < CHUNK as usize {
            break;
        }
    }
    Ok(done)
}
