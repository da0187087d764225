//! Mapping, protecting and moving. Each takes a step at a time, and keeps its progress in the
//! thread's registers.

use veil_abi::enc::PROT_ALL;
use veil_abi::enc::gate::{EXIT_NEEDS_PAGE, EXIT_NEEDS_RECALL};
use veil_abi::enc::inside::{
    ERROR_BAD_REQUEST, FAMILY, MAP_ALIAS, MAP_COPY, MAP_FAMILY, MAP_NONE, MAP_OUTSIDE, MAP_PRIVATE,
    MAP_SHARED, OP_MAP, OP_MOVE, OP_MOVING, OP_PROTECT,
};
use veil_space::{Entry, Family, Kind, PAGE_SIZE, Registers, Space, range_end};

use crate::edit::{Change, Edit, STEP};
use crate::{Exit, Processor, Visit};

/// The operation's result, once it is finished.
pub type Progress = Result<Option<u64>, Exit>;

pub const REFUSED: Progress = Ok(Some(ERROR_BAD_REQUEST));

/// Leaves the pages below `next` out of the request.
pub fn advance(registers: &mut Registers, next: u64) {
    let size = next - registers.rdi;
    registers.rdi = next;
    registers.rsi -= size / PAGE_SIZE;
    registers.r10 = registers.r10.wrapping_add(size);
}

fn apply<P: Processor>(mut edit: Edit<'_, P>, registers: &mut Registers, how: Change) -> Progress {
    let end = registers.rdi + registers.rsi * PAGE_SIZE;
    for _ in 0..STEP {
        if registers.rdi == end || !edit.has_room() {
            break;
        }
        advance(registers, edit.change(registers.rdi..end, how)?);
    }
    Ok((registers.rdi == end).then_some(0))
}

/// Where a range ends, unless it is malformed or reaches into the family's area.
fn own_range_end<P: Processor>(space: &Space<P>, address: u64, pages: u64) -> Option<u64> {
    range_end(address, pages).filter(|&end| end <= FAMILY.start || space.family().is_none())
}

impl<P: Processor> Visit<P> {
    #[inline(never)]
    pub(crate) fn change(self, registers: &mut Registers) -> Progress {
        let space = &self.lock()?;
        let (op, start, pages) = (registers.rax, registers.rdi, registers.rsi);
        let (how, protection) = (registers.rdx & !PROT_ALL, registers.rdx & PROT_ALL);
        let Some(end) = own_range_end(space, start, pages) else {
            let is_within = start >= FAMILY.start && range_end(start, pages).is_some();
            if !is_within || (op, how) != (OP_MAP, MAP_NONE) {
                return REFUSED;
            }
            let (area, blank) = (self.lock_area(space)?, Change::Replace(Family::BLANK));
            return apply(Edit::new(self, &area, true), registers, blank);
        };
        let promise = |kind, offset| {
            Change::Replace(Entry::Promised {
                kind,
                protection,
                offset,
            })
        };
        let change = match (op, how) {
            (OP_MOVE | OP_MOVING, _) => return self.move_entries(space, registers),
            (OP_PROTECT, 0) => Change::Protect(protection),
            (OP_MAP, MAP_NONE) => Change::Replace(Entry::Empty),
            (OP_MAP, MAP_PRIVATE) => promise(Kind::Private, 0),
            (OP_MAP, MAP_SHARED) if self.is_open() => promise(Kind::Shared, 0),
            (OP_MAP, MAP_OUTSIDE) if self.is_open() && registers.r10.is_multiple_of(PAGE_SIZE) => {
                promise(Kind::Outside, registers.r10.wrapping_sub(start))
            }
            (OP_MAP, MAP_FAMILY) if (start..end) == FAMILY => return self.found_family(space),
            (OP_MAP, MAP_ALIAS) => return self.show(space, registers, Kind::Shared),
            (OP_MAP, MAP_COPY) => return self.show(space, registers, Kind::Copied),
            _ => return REFUSED,
        };
        apply(Edit::new(self, space, false), registers, change)
    }

    /// Goes over the range twice: to carry each entry across, and to unmap the old place. In one
    /// pass, a large promise would be cut into pages wherever the two places are aligned differently.
    #[inline(never)]
    fn move_entries(self, space: &Space<P>, registers: &mut Registers) -> Progress {
        if registers.rax == OP_MOVE {
            (registers.rax, registers.r10) = (OP_MOVING, 0);
        }
        let (from, to, size) = (registers.rdi, registers.rdx, registers.rsi * PAGE_SIZE);
        let done = &mut registers.r10;
        if own_range_end(space, to, registers.rsi).is_none()
            || from.abs_diff(to) < size
            || !done.is_multiple_of(PAGE_SIZE)
        {
            return REFUSED;
        }
        let mut edit = Edit::new(self, space, false);
        for _ in 0..STEP {
            if *done >= 2 * size || !edit.has_room() {
                break;
            }
            if let Some(cleared) = done.checked_sub(size) {
                let rest = from + cleared..from + size;
                *done = size + edit.change(rest, Change::Replace(Entry::Empty))? - from;
                continue;
            }
            let (source, target) = (from + *done, to + *done);
            let slot = space.find(source);
            let mut entry = slot.get();
            // Otherwise a vault could move what others see behind the sweep that closes it, or
            // choose the order in which its teardown lets go of shared frames.
            if !self.is_open() && entry.kind().is_some_and(|kind| kind != Kind::Private) {
                return REFUSED;
            }
            match &mut entry {
                // Linux keeps its records of these two by address.
                Entry::Evicted { .. } => return Err(Exit(EXIT_NEEDS_PAGE, [source, 0, 0])),
                Entry::Frame {
                    kind: Kind::Outside,
                    ..
                } => return Err(Exit(EXIT_NEEDS_RECALL, [source, from + size, 0])),
                Entry::Promised {
                    kind: Kind::Outside,
                    offset,
                    ..
                } => *offset = offset.wrapping_add(from).wrapping_sub(to),
                _ => (),
            }
            let end = to + (slot.end(source) - from).min(size);
            *done = edit.change(target..end, Change::Replace(entry))? - to;
            if let Entry::Frame { .. } = entry {
                edit.vacate(source);
            }
        }
        Ok((*done >= 2 * size).then_some(0))
    }
}
