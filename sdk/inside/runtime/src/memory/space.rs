//! Keeps the gate's page tables in step with the list of mappings.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{MAP_32BIT, MAP_FIXED, MAP_FIXED_NOREPLACE};
use linux_raw_sys::prctl::PR_MDWE_NO_INHERIT;
use veil_abi::enc::inside::{MAP_NONE, MAP_OUTSIDE, MAP_PRIVATE, MAP_SHARED};
use veil_abi::enc::{PROT_EXECUTE, PROT_READ, PROT_WRITE};
use veil_window::Request;

use crate::memory::arena;
use crate::memory::regions::*;
use crate::sys::errno::*;
use crate::sys::layout::{PAGE, PROGRAM};
use crate::sys::sync::Mutex;
use crate::sys::{cpu, gate, outside, window};

/// Where `MAP_32BIT` mappings go.
const LOW: Range<u64> = 1 << 30..2 << 30;
/// Programs and their breaks lie below this, and other mappings above while there is room.
const ZONE_START: u64 = 0x5600_0000_0000;

pub struct Space {
    pub regions: Regions,
    /// What `brk` has given.
    pub heap: Range<u64>,
    /// The marks of new mappings.
    pub marks: u8,
    /// Whether a fork may have marks to heed.
    pub has_fork_marks: bool,
    /// Whether code that can be read is made execute-only.
    pub hides_code: bool,
    /// The flags of `PR_SET_MDWE`.
    pub code_rules: u64,
    /// Letting go of a source can take other locks, so it waits until this one is free.
    retired: Vec<Part>,
}

static SPACE: Mutex<Space> = Mutex::new(Space {
    regions: Regions::new(),
    heap: 0..0,
    marks: 0,
    has_fork_marks: false,
    hides_code: false,
    code_rules: 0,
    retired: Vec::new(),
});

/// `action` must not touch the program's memory.
pub fn with<T>(action: impl FnOnce(&mut Space) -> T) -> T {
    let mut space = SPACE.lock();
    let result = action(&mut space);
    let retired = core::mem::take(&mut space.retired);
    drop(space);
    for (part, kind) in retired {
        if let Some((offset, size)) = place_in_arena(&part, &kind) {
            arena::unmap_shared(offset, size);
        }
    }
    result
}

/// Where a new mapping is to go.
#[derive(Clone, Copy)]
pub struct Wish {
    pub address: u64,
    pub size: u64,
    /// Those of `mmap`.
    pub flags: u32,
}

impl Wish {
    pub fn anywhere(size: u64) -> Self {
        Self {
            address: 0,
            size,
            flags: 0,
        }
    }

    pub fn fixed(range: Range<u64>) -> Self {
        Self {
            address: range.start,
            size: range.end - range.start,
            flags: MAP_FIXED,
        }
    }
}

/// The pages of `size` bytes at `address`, if the program can have them.
pub fn pages(address: u64, size: u64) -> Option<Range<u64>> {
    let end = address.checked_add(size)?.checked_next_multiple_of(PAGE)?;
    (end <= PROGRAM.end).then_some(address..end)
}

pub fn aligned_pages(address: u64, size: u64) -> Result<Range<u64>> {
    require(address.is_multiple_of(PAGE), EINVAL)?;
    pages(address, size).ok_or(ENOMEM)
}

/// The offset and size in the arena of a part that is Linux's memory.
pub fn place_in_arena(part: &Range<u64>, kind: &Kind) -> Option<(u64, u64)> {
    let Backing::Outside { shift, .. } = kind.backing else {
        return None;
    };
    Some((part.start.wrapping_add(shift), part.end - part.start))
}

impl Space {
    /// Unmaps everything, and picks a new place for mappings.
    pub fn clear(&mut self) {
        self.unmap(PROGRAM).expect("to unmap");
        let top = PROGRAM.end - (cpu::random() % (1 << 28) + 1) * PAGE;
        self.regions.set_zone(ZONE_START..top);
        (self.heap, self.marks, self.has_fork_marks) = (0..0, 0, false);
        self.pass_on_code_rules();
    }

    pub fn pass_on_code_rules(&mut self) {
        if self.code_rules & u64::from(PR_MDWE_NO_INHERIT) != 0 {
            self.code_rules = 0;
        }
    }

    /// Fails if the program has forbidden itself to go from the `old` protection to the `new`.
    pub fn check_code(&self, old: u64, new: u64) -> Result<()> {
        let gains = new & PROT_EXECUTE != 0 && (new & PROT_WRITE != 0 || old & PROT_EXECUTE == 0);
        require(self.code_rules == 0 || !gains, EACCES)
    }

    /// What the gate gets for the program's `PROT_` bits.
    pub fn narrowed(&self, protection: u64) -> u64 {
        match protection == PROT_READ | PROT_EXECUTE && self.hides_code {
            true => PROT_EXECUTE,
            false => protection,
        }
    }

    pub fn check_unsealed(&self, range: Range<u64>) -> Result<()> {
        require(
            self.regions
                .within(range)
                .all(|it| it.1.marks & SEALED == 0),
            EPERM,
        )
    }

    pub fn choose(&self, wish: Wish) -> Result<Range<u64>> {
        let Wish { size, flags, .. } = wish;
        if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0 {
            let range = aligned_pages(wish.address, size)?;
            require(range.start >= PROGRAM.start, EPERM)?;
            let may_replace = flags & MAP_FIXED_NOREPLACE == 0;
            require(may_replace || self.regions.is_free(range.clone()), EEXIST)?;
            return self.check_unsealed(range.clone()).map(|()| range);
        }
        let hint = pages(wish.address & !(PAGE - 1), size);
        let is_usable =
            |it: &Range<u64>| it.start >= PROGRAM.start && self.regions.is_free(it.clone());
        let start = match hint.filter(is_usable) {
            Some(range) => Some(range.start),
            None if flags & MAP_32BIT != 0 => self.regions.gap(LOW, size),
            None => (self.regions.gap_in_zone(size)).or_else(|| self.regions.gap(PROGRAM, size)),
        };
        start.map(|start| start..start + size).ok_or(ENOMEM)
    }

    /// Gives the pages what a new mapping of this kind has.
    pub fn reset(&self, range: Range<u64>, kind: &Kind) -> Result<()> {
        let protection = self.narrowed(kind.protection);
        let (how, source) = match kind.backing {
            Backing::Zeros | Backing::Copy => (MAP_PRIVATE | protection, 0),
            Backing::Resident => (MAP_SHARED | protection, 0),
            Backing::Paged(_) => (MAP_NONE, 0),
            Backing::Outside { shift, .. } => (
                MAP_OUTSIDE | protection,
                window::process_address(range.start.wrapping_add(shift)),
            ),
        };
        gate::map_program(range, how, source)
    }

    pub fn map(&mut self, range: Range<u64>, protection: u64, backing: Backing) -> Result {
        let marks = self.marks;
        self.map_kind(
            range,
            Kind {
                protection,
                backing,
                marks,
            },
        )
    }

    pub fn map_kind(&mut self, range: Range<u64>, kind: Kind) -> Result {
        self.reset(range.clone(), &kind)?;
        self.record(range.clone(), kind);
        Ok(range.start)
    }

    /// Notes what the gate has in `range` by now.
    pub fn record(&mut self, range: Range<u64>, kind: Kind) {
        let replaced = self.regions.insert(range, kind);
        self.retired.extend(replaced);
    }

    /// `request` has Linux map something at the offset that it is given.
    pub fn map_outside(
        &mut self,
        range: Range<u64>,
        protection: u64,
        is_segment: bool,
        request: impl FnOnce(u64) -> Request,
    ) -> Result {
        let offset = arena::map_shared(range.end - range.start, request)?;
        let shift = offset.wrapping_sub(range.start);
        self.map(range, protection, Backing::Outside { shift, is_segment })
    }

    pub fn unmap(&mut self, range: Range<u64>) -> Result<()> {
        if !self.regions.is_free(range.clone()) {
            gate::map_program(range.clone(), MAP_NONE, 0)?;
            let removed = self.regions.remove(range);
            self.retired.extend(removed);
        }
        Ok(())
    }

    /// Changes the parts of `range` up to its first gap, and fails if it has one.
    pub fn change(
        &mut self,
        range: Range<u64>,
        mut change: impl FnMut(&Self, Range<u64>, &mut Kind) -> Result<()>,
    ) -> Result<()> {
        let mapped = range.start..self.regions.extent(range.clone(), |_| true);
        for (part, mut kind) in self.regions.parts(mapped.clone()) {
            change(self, part.clone(), &mut kind)?;
            self.regions.insert(part, kind);
        }
        require(mapped == range, ENOMEM)
    }

    pub fn mark(&mut self, range: Range<u64>, marks: u8, is_set: bool) -> Result<()> {
        self.change(range, |_, _, kind| {
            kind.marks = kind.marks & !marks | if is_set { marks } else { 0 };
            Ok(())
        })
    }

    pub fn protect(&mut self, range: Range<u64>, protection: u64) -> Result<()> {
        self.change(range, |space, part, kind| {
            if let Some((offset, size)) = place_in_arena(&part, kind) {
                require(protection & PROT_EXECUTE == 0, EACCES)?;
                outside::request(Request::Protect {
                    offset,
                    size,
                    protection,
                })?;
            }
            if let Backing::Paged(paged) = &kind.backing {
                require(paged.may_write || protection & PROT_WRITE == 0, EACCES)?;
            }
            kind.protection = protection;
            gate::protect_program(part, space.narrowed(protection))
        })
    }
}

pub fn kind_at(address: u64) -> Option<Kind> {
    with(|space| Some(space.regions.at(address)?.1.clone()))
}

pub fn is_executable(address: u64) -> bool {
    kind_at(address).is_some_and(|kind| kind.protection & PROT_EXECUTE != 0)
}
