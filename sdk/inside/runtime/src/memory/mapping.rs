//! Making, protecting and removing mappings.

use alloc::sync::Arc;
use alloc::vec;
use core::any::Any;
use core::ops::Range;

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::PR_GET_MDWE;
use veil_abi::enc::{PROT_ALL, PROT_EXECUTE};
use veil_family::{CHUNK, Caller};
use veil_window::Request;

use crate::memory::regions::*;
use crate::memory::source::{Held, Home, Label, Source};
use crate::memory::space::{self, Wish, aligned_pages, pages};
use crate::memory::{paging, user};
use crate::sys::boot;
use crate::sys::errno::*;
use crate::sys::gate::READ_WRITE;
use crate::sys::layout::{PAGE, PROGRAM};

/// The arguments of `mmap`, checked as far as they can be without the file.
#[derive(Clone, Copy)]
pub struct Order {
    pub wish: Wish,
    pub protection: u64,
    pub is_shared: bool,
    pub position: u64,
}

impl Order {
    pub fn new([address, size, protection, flags, _, position]: [u64; 6]) -> Result<Self> {
        /// Those that `MAP_SHARED_VALIDATE` knows, with the sizes of huge pages.
        const KNOWN: u32 = 0x7c07_f9ff;
        let flags = flags as u32;
        require(size > 0 && position.is_multiple_of(PAGE), EINVAL)?;
        let size = pages(0, size).ok_or(ENOMEM)?.end;
        let is_anonymous = flags & MAP_ANONYMOUS != 0;
        let is_shared = match flags & MAP_TYPE {
            MAP_PRIVATE => false,
            MAP_SHARED => true,
            MAP_SHARED_VALIDATE if !is_anonymous => {
                require(flags & !KNOWN == 0, EOPNOTSUPP).map(|()| true)?
            }
            _ => return Err(EINVAL),
        };
        require(
            flags & MAP_HUGETLB == 0,
            if is_anonymous { ENOMEM } else { EINVAL },
        )?;
        let is_reachable = position.checked_add(size).is_some_and(|end| end as i64 > 0);
        require(is_anonymous || is_reachable, EOVERFLOW)?;
        space::with(|space| space.check_code(protection, protection))?;
        Ok(Self {
            wish: Wish {
                address,
                size,
                flags,
            },
            protection: protection & PROT_ALL,
            is_shared,
            position: if is_anonymous { 0 } else { position },
        })
    }

    pub fn private(wish: Wish, protection: u64, position: u64) -> Self {
        Self {
            wish,
            protection,
            is_shared: false,
            position,
        }
    }

    pub fn writes(&self) -> bool {
        self.protection & u64::from(PROT_WRITE) != 0
    }

    fn place(&self, backing: impl FnOnce(u64) -> Backing) -> Result {
        let start = space::with(|space| {
            let range = space.choose(self.wish)?;
            let locked = if self.wish.flags & MAP_LOCKED != 0 {
                LOCKED
            } else {
                0
            };
            let kind = Kind {
                protection: self.protection,
                backing: backing(range.start),
                marks: space.marks | locked,
            };
            space.map_kind(range, kind)
        })?;
        if self.wish.flags & (MAP_POPULATE | MAP_NONBLOCK) == MAP_POPULATE {
            let _ = populate(start..start + self.wish.size, false);
        }
        Ok(start)
    }

    pub fn map_zeros(&self) -> Result {
        // A sandbox cannot fork, so nothing there could tell shared memory from private.
        if !self.is_shared || boot::is_vault() {
            return self.place(|_| Backing::Zeros);
        }
        let label = Label {
            path: "/dev/zero (deleted)".into(),
            ..Label::default()
        };
        let size = self.wish.size;
        let held = Held::new(true, label, |it| {
            Ok(it.make_nameless(size, 0, Caller::default()))
        })?;
        Self {
            position: 0,
            ..*self
        }
        .map(Arc::new(held), true)
    }

    /// `may_write` says whether a shared mapping can ever be writable.
    pub fn map(&self, source: Arc<dyn Source>, may_write: bool) -> Result {
        let may_write = may_write || !self.is_shared;
        require(may_write || !self.writes(), EACCES)?;
        if boot::is_vault() {
            let is_fixed = matches!(source.home(), Home::Cache(_));
            require(is_fixed || !self.is_shared, ENODEV)?;
            return self.map_copy(&*source);
        }
        self.place(|start| {
            Backing::Paged(Paged {
                source: source.clone(),
                shift: self.position.wrapping_sub(start),
                is_shared: self.is_shared,
                may_write,
            })
        })
    }

    /// A sandbox must have all its pages before a secret can select one.
    fn map_copy(&self, source: &dyn Source) -> Result {
        let writable = Self {
            protection: READ_WRITE,
            ..*self
        };
        let start = writable.place(|_| Backing::Copy)?;
        let mut piece = vec![0; CHUNK.min(self.wish.size) as usize];
        for done in (0..self.wish.size).step_by(piece.len()) {
            let piece = &mut piece[..CHUNK.min(self.wish.size - done) as usize];
            let size = paging::read(source, self.position + done, piece)?;
            user::write(start + done, &piece[..size])?;
            if size < piece.len() {
                break;
            }
        }
        space::with(|space| space.protect(start..start + self.wish.size, self.protection))
            .map(|()| start)
    }

    /// Linux can read and change these pages at any time.
    pub fn map_linuxs(&self, descriptor: u32) -> Result {
        space::with(|space| self.map_linuxs_in(space, descriptor))
    }

    pub fn map_linuxs_in(&self, space: &mut space::Space, descriptor: u32) -> Result {
        require(self.protection & PROT_EXECUTE == 0, EOPNOTSUPP)?;
        let range = space.choose(self.wish)?;
        space.map_outside(range, self.protection, false, |offset| Request::Map {
            offset,
            size: self.wish.size,
            protection: self.protection,
            descriptor: descriptor.into(),
            position: self.position,
        })
    }
}

/// Touches each page, as the program would.
pub fn populate(range: Range<u64>, writing: bool) -> Result<()> {
    range
        .step_by(PAGE as usize)
        .try_for_each(|page| match writing {
            true => user::update_atomically(page, Some).map(drop),
            false => user::load_atomically(page).map(drop),
        })
}

pub fn munmap(address: u64, size: u64) -> Result {
    require(size > 0, EINVAL)?;
    let range = aligned_pages(address, size).map_err(|_| EINVAL)?;
    space::with(|space| {
        // A sandbox gets the very pages of a pinned file, which must stay for its next mapping.
        if space
            .regions
            .at(address)
            .is_some_and(|it| it.1.backing == Backing::Resident)
        {
            return Ok(0);
        }
        space.check_unsealed(range.clone())?;
        space.unmap(range).map(|()| 0)
    })
}

pub fn mprotect(address: u64, size: u64, protection: u64) -> Result {
    let mut range = aligned_pages(address, size)?;
    let grows_down = u64::from(PROT_GROWSDOWN);
    require(
        protection & !(PROT_ALL | grows_down | u64::from(PROT_SEM)) == 0,
        EINVAL,
    )?;
    space::with(|space| {
        if protection & grows_down != 0 {
            range.start = space.regions.at(address).ok_or(ENOMEM)?.0.start;
        }
        space.check_unsealed(range.clone())?;
        (space.regions.within(range.clone()))
            .try_for_each(|it| space.check_code(it.1.protection, protection))?;
        space.protect(range, protection & PROT_ALL).map(|()| 0)
    })
}

/// `PR_SET_MDWE` and `PR_GET_MDWE`.
pub fn code_rules([option, rules, a, b, c, _]: [u64; 6]) -> Result {
    require(a | b | c == 0, EINVAL)?;
    space::with(|space| {
        if option as u32 == PR_GET_MDWE {
            return require(rules == 0, EINVAL).map(|()| space.code_rules);
        }
        require(matches!(rules, 0 | 1 | 3), EINVAL)?;
        require([0, rules].contains(&space.code_rules), EPERM)?;
        space.code_rules = rules;
        Ok(0)
    })
}

pub fn mseal(address: u64, size: u64, flags: u64) -> Result {
    require(flags == 0 && address.checked_add(size).is_some(), EINVAL)?;
    let range = aligned_pages(address, size)?;
    space::with(|space| {
        require(space.regions.is_mapped(range.clone()), ENOMEM)?;
        space.mark(range, SEALED, true).map(|()| 0)
    })
}

/// `shmdt`. Returns the segment's ID if it is the family's.
pub fn detach(address: u64) -> Result<Option<u32>> {
    space::with(|space| {
        let (region, kind) = space.regions.at(address).ok_or(EINVAL)?;
        let backing = kind.backing.clone();
        let segment = match &backing {
            Backing::Outside {
                is_segment: true, ..
            } if region.start == address => None,
            Backing::Paged(paged) if address.wrapping_add(paged.shift) == 0 => {
                let held = (&*paged.source as &dyn Any).downcast_ref::<Held>();
                Some(held.and_then(|it| it.segment).ok_or(EINVAL)?)
            }
            _ => return Err(EINVAL),
        };
        let end = (space.regions).extent(address..PROGRAM.end, |it| it.backing == backing);
        space.unmap(address..end).map(|()| segment)
    })
}

/// Has this process's pages of a file, from `size` on, fault again.
pub fn forget_pages(home: Home, size: u64) {
    space::with(|space| {
        for (part, kind) in space.regions.within(PROGRAM) {
            if let Backing::Paged(paged) = &kind.backing
                && paged.source.home() == home
            {
                let kept = size
                    .next_multiple_of(PAGE)
                    .saturating_sub(part.start.wrapping_add(paged.shift));
                if kept < part.end - part.start {
                    let _ = space.reset(part.start + kept..part.end, kind);
                }
            }
        }
    });
}
