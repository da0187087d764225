//! `brk` and `mremap`.

use core::ops::Range;

use linux_raw_sys::general::*;
use veil_window::Request;

use crate::memory::regions::{Backing, Kind};
use crate::memory::space::{self, Space, Wish, pages, place_in_arena};
use crate::sys::errno::{EFAULT, EINVAL, ENOMEM, Result, require};
use crate::sys::gate::READ_WRITE;
use crate::sys::layout::PAGE;
use crate::sys::{cpu, gate};

/// The heap of `brk` starts at a random place above `address`.
pub fn set_break(address: u64) {
    let start = address.next_multiple_of(PAGE) + cpu::random() % 0x2000 * PAGE;
    space::with(|space| space.heap = start..start);
}

pub fn brk(wanted: u64) -> u64 {
    space::with(|space| {
        let heap = space.heap.clone();
        let old_end = heap.end.next_multiple_of(PAGE);
        let is_moved = match pages(0, wanted).map(|pages| pages.end) {
            Some(_) if wanted < heap.start || heap.start == 0 => false,
            Some(end) if end <= old_end => space.unmap(end..old_end).is_ok(),
            Some(end) => {
                space.regions.is_free(old_end..end + PAGE)
                    && space.map(old_end..end, READ_WRITE, Backing::Zeros).is_ok()
            }
            None => false,
        };
        if is_moved {
            space.heap.end = wanted;
        }
        space.heap.end
    })
}

pub fn mremap(address: u64, old_size: u64, size: u64, flags: u32, target: u64) -> Result {
    let has = |flag| flags & flag != 0;
    let must_move = has(MREMAP_FIXED | MREMAP_DONTUNMAP);
    let is_known = flags & !(MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP) == 0;
    require(is_known && (has(MREMAP_MAYMOVE) || !must_move), EINVAL)?;
    require(!has(MREMAP_DONTUNMAP) || old_size == size, EINVAL)?;
    require(address.is_multiple_of(PAGE) && size > 0, EINVAL)?;
    let old = pages(address, old_size).ok_or(EFAULT)?;
    let size = pages(0, size)
        .ok_or(if must_move { EINVAL } else { ENOMEM })?
        .end;
    let kept = address..old.end.min(address + size);

    space::with(|space| {
        let (region, kind) = space.regions.at(address).ok_or(EFAULT)?;
        let kind = kind.clone();
        space.check_unsealed(address..old.end.max(address + 1))?;
        if !must_move && kept.end == address + size {
            return space.unmap(kept.end..old.end).map(|()| address);
        }
        // With no old size, the call makes a second mapping of the same pages.
        require(!old.is_empty() || kind.is_shared(), EINVAL)?;
        require(kept.end <= region.end, EFAULT)?;
        require(kind.backing != Backing::Resident, ENOMEM)?;
        let has_room =
            pages(address, size).is_some_and(|it| space.regions.is_free(old.end..it.end));
        let new = if must_move {
            let is_apart = target.saturating_add(size) <= old.start || old.end <= target;
            require(
                target.is_multiple_of(PAGE) && is_apart && pages(target, size).is_some(),
                EINVAL,
            )?;
            let flags = if has(MREMAP_FIXED) { MAP_FIXED } else { 0 };
            space.choose(Wish {
                address: target,
                size,
                flags,
            })?
        } else if has_room {
            address..address + size
        } else {
            require(has(MREMAP_MAYMOVE), ENOMEM)?;
            space.choose(Wish::anywhere(size))?
        };
        relocate(space, kept.clone(), &kind, new.clone())?;
        match new.start == address {
            true => {}
            false if !has(MREMAP_DONTUNMAP) => space.unmap(old)?,
            false => space.reset(kept, &kind)?,
        }
        Ok(new.start)
    })
}

/// Makes `to` begin with the pages of `from`, and go on as their mapping would.
fn relocate(space: &mut Space, from: Range<u64>, kind: &Kind, to: Range<u64>) -> Result<()> {
    if let Some((from, _)) = place_in_arena(&from, kind) {
        let size = to.end - to.start;
        let request = |offset| Request::MapAgain { offset, size, from };
        return space
            .map_outside(to, kind.protection, false, request)
            .map(drop);
    }
    let mut kind = kind.clone();
    if let Backing::Paged(paged) = &mut kind.backing {
        paged.shift = paged.shift.wrapping_add(from.start).wrapping_sub(to.start);
    }
    let added = to.start + (from.end - from.start)..to.end;
    if to.start != from.start && !from.is_empty() {
        gate::move_program(from, to.start)?;
    }
    if !added.is_empty() {
        space.reset(added, &kind)?;
    }
    space.record(to, kind);
    Ok(())
}
