//! The calls that advise on, lock and write back memory that is mapped.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::*;
use veil_window::Request;

use crate::memory::mapping::populate;
use crate::memory::regions::*;
use crate::memory::source::Home;
use crate::memory::space::{self, Space, aligned_pages, pages, place_in_arena};
use crate::memory::user;
use crate::sys::errno::*;
use crate::sys::layout::{PAGE, PROGRAM};
use crate::sys::{family, outside};

pub fn madvise(address: u64, size: u64, advice: u32) -> Result {
    // The rest promise what an enclave cannot do. Programs take the error to mean an older kernel.
    let is_known = matches!(advice, MADV_NORMAL..=MADV_DONTNEED | MADV_FREE..=MADV_DOFORK)
        || matches!(advice, MADV_HUGEPAGE..=MADV_DONTNEED_LOCKED);
    require(is_known && address.checked_add(size).is_some(), EINVAL)?;
    let range = aligned_pages(address, size)?;
    let is_mapped = space::with(|space| {
        for (part, kind) in space.regions.parts(range.clone()) {
            advise(space, part, &kind, advice)?;
        }
        Ok(space.regions.is_mapped(range.clone()))
    })?;
    require(is_mapped, ENOMEM)?;
    if let MADV_POPULATE_READ | MADV_POPULATE_WRITE = advice {
        populate(range, advice == MADV_POPULATE_WRITE)?;
    }
    Ok(0)
}

fn advise(space: &mut Space, part: Range<u64>, kind: &Kind, advice: u32) -> Result<()> {
    let is_anonymous = kind.backing == Backing::Zeros;
    let is_writable = kind.protection & u64::from(PROT_WRITE) != 0;
    if let MADV_DONTNEED | MADV_FREE | MADV_REMOVE | MADV_COLD | MADV_PAGEOUT = advice {
        require(kind.marks & LOCKED == 0, EINVAL)?;
    }
    if let MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE | MADV_DONTFORK | MADV_WIPEONFORK =
        advice
    {
        require(
            kind.marks & SEALED == 0 || is_writable || !is_anonymous,
            EPERM,
        )?;
    }
    match (advice, &kind.backing) {
        (MADV_FREE | MADV_WIPEONFORK, _) if !is_anonymous => Err(EINVAL),
        (MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE, Backing::Zeros | Backing::Paged(_)) => {
            space.reset(part, kind)
        }
        // What was there first is gone.
        (MADV_DONTNEED | MADV_DONTNEED_LOCKED, Backing::Copy) => require(!is_writable, EINVAL),
        (MADV_REMOVE, Backing::Paged(paged)) => {
            require(paged.is_shared && paged.may_write, EACCES)?;
            let Home::Node(node) = paged.source.home() else {
                return Err(EOPNOTSUPP);
            };
            let bytes = part.start.wrapping_add(paged.shift)..part.end.wrapping_add(paged.shift);
            family::with(|family| family.punch_hole(node, bytes))
        }
        (MADV_REMOVE, Backing::Outside { .. }) => Err(EOPNOTSUPP),
        (MADV_REMOVE, _) => Err(EINVAL),
        (MADV_DONTFORK | MADV_DOFORK, _) => {
            space.has_fork_marks = true;
            space.mark(part, NOT_FORKED, advice == MADV_DONTFORK)
        }
        (MADV_WIPEONFORK | MADV_KEEPONFORK, _) => {
            space.has_fork_marks = true;
            space.mark(part, WIPED_BY_FORK, advice == MADV_WIPEONFORK)
        }
        (MADV_POPULATE_READ, _) => require(kind.protection & u64::from(PROT_READ) != 0, EINVAL),
        (MADV_POPULATE_WRITE, _) => require(is_writable, EINVAL),
        _ => Ok(()),
    }
}

/// In the child of a fork.
pub fn heed_fork_marks() {
    space::with(|space| {
        space.marks = 0;
        space.pass_on_code_rules();
        if !space.has_fork_marks {
            return;
        }
        for (part, kind) in space.regions.parts(PROGRAM) {
            match kind.marks {
                marks if marks & NOT_FORKED != 0 => space.unmap(part),
                marks if marks & WIPED_BY_FORK != 0 => space.reset(part, &kind),
                marks if marks & LOCKED != 0 => space.mark(part, LOCKED, false),
                _ => Ok(()),
            }
            .expect("to change what is mapped");
        }
    });
}

pub fn msync(address: u64, size: u64, flags: u32) -> Result {
    let both = MS_ASYNC | MS_SYNC;
    require(
        flags & !(both | MS_INVALIDATE) == 0 && flags & both != both,
        EINVAL,
    )?;
    let range = aligned_pages(address, size)?;
    let (is_mapped, parts) =
        space::with(|it| (it.regions.is_mapped(range.clone()), it.regions.parts(range)));
    for (part, kind) in parts {
        require(
            flags & MS_INVALIDATE == 0 || kind.marks & LOCKED == 0,
            EBUSY,
        )?;
        if let Some((offset, size)) = place_in_arena(&part, &kind) {
            let flags = flags.into();
            outside::request(Request::Sync {
                offset,
                size,
                flags,
            })?;
        }
        store(part, &kind, flags & MS_SYNC != 0)?;
    }
    require(is_mapped, ENOMEM).map(|()| 0)
}

fn store(part: Range<u64>, kind: &Kind, is_durable: bool) -> Result<()> {
    let Backing::Paged(
        paged @ Paged {
            is_shared: true, ..
        },
    ) = &kind.backing
    else {
        return Ok(());
    };
    let bytes = part.start.wrapping_add(paged.shift)..part.end.wrapping_add(paged.shift);
    paged.source.store(bytes, is_durable)
}

/// `mlock` and `munlock`. Nothing is pinned: Linux can take a page only in encrypted form.
pub fn lock(address: u64, size: u64, is_locked: bool) -> Result {
    address.checked_add(size).ok_or(EINVAL)?;
    let range = pages(address & !(PAGE - 1), size + address % PAGE).ok_or(ENOMEM)?;
    space::with(|space| {
        space.has_fork_marks = true;
        space.mark(range, LOCKED, is_locked).map(|()| 0)
    })
}

pub fn mlockall(flags: u32) -> Result {
    let which = flags & !MCL_ONFAULT;
    require(
        which != 0 && which & !(MCL_CURRENT | MCL_FUTURE) == 0,
        EINVAL,
    )?;
    lock_all(
        which & MCL_FUTURE != 0,
        (which & MCL_CURRENT != 0).then_some(true),
    )
}

pub fn lock_all(future: bool, current: Option<bool>) -> Result {
    space::with(|space| {
        space.marks = if future { LOCKED } else { 0 };
        space.has_fork_marks = true;
        for (part, kind) in space.regions.parts(PROGRAM) {
            space.mark(part, LOCKED, current.unwrap_or(kind.marks & LOCKED != 0))?;
        }
        Ok(0)
    })
}

/// Every mapped page counts as resident.
pub fn mincore(address: u64, size: u64, vector: u64) -> Result {
    let range = aligned_pages(address, size)?;
    require(
        space::with(|it| it.regions.is_mapped(range.clone())),
        ENOMEM,
    )?;
    let count = (range.end - range.start) / PAGE;
    let resident = [1; 256];
    for done in (0..count).step_by(resident.len()) {
        let size = resident.len().min((count - done) as usize);
        user::write(vector.wrapping_add(done), &resident[..size])?;
    }
    Ok(0)
}

/// Writes back the process's shared mappings of protected files, before it ends.
pub fn store_all() {
    let is_mirror = |kind: &Kind| matches!(&kind.backing, Backing::Paged(it) if matches!(it.source.home(), Home::Mirror(_)));
    let mirrors: Vec<Part> = space::with(|space| {
        let parts = space.regions.within(PROGRAM).filter(|it| is_mirror(it.1));
        parts.map(|(part, kind)| (part, kind.clone())).collect()
    });
    for (part, kind) in mirrors {
        let _ = store(part, &kind, false);
    }
}
