//! Where each section goes, by the format that the kernel has described. Linux relocates the
//! module's data by its own layout, so the two are compared.

use alloc::vec::Vec;
use core::ops::Range;

use elf::abi::{SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE, SHT_NULL};

use crate::object::{Object, Section};
use crate::refusal::{refusal, require};
use crate::{Format, Kernel, MAX_FILE_SIZE, PAGE_SIZE, Refusal};

const SHF_RO_AFTER_INIT: u32 = 0x0020_0000;

/// The allocations that make up a module, numbered as in Linux's `enum mod_mem_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Text,
    Data,
    ReadOnly,
    ReadOnlyAfterInit,
    InitText,
    InitData,
    InitReadOnly,
}

impl Part {
    pub const ALL: [Self; 7] = [
        Self::Text,
        Self::Data,
        Self::ReadOnly,
        Self::ReadOnlyAfterInit,
        Self::InitText,
        Self::InitData,
        Self::InitReadOnly,
    ];
    pub(crate) const TEXTS: [Self; 2] = [Self::Text, Self::InitText];

    fn of(section: &Section<'_>, format: &Format<'_>) -> Option<Self> {
        let is_among = |names: &[u8]| {
            let mut names = names.split(|&byte| byte == 0);
            names.any(|it| !it.is_empty() && it == section.name)
        };
        if !section.has_flag(SHF_ALLOC) || is_among(format.unloaded_sections) {
            return None;
        }
        let is_sealed = section.has_flag(SHF_RO_AFTER_INIT) || is_among(format.sealed_sections);
        let (core, init) = if section.has_flag(SHF_EXECINSTR) {
            (Self::Text, Self::InitText)
        } else if !section.has_flag(SHF_WRITE) {
            (Self::ReadOnly, Self::InitReadOnly)
        } else if is_sealed {
            (Self::ReadOnlyAfterInit, Self::InitData)
        } else {
            (Self::Data, Self::InitData)
        };
        let is_init = section.name.starts_with(b".init");
        Some(if is_init { init } else { core })
    }
}

/// The addresses that Linux proposes. They end up in instructions, so none is taken unchecked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The address of each [`Part`]. An empty part may have zero.
    pub bases: [u64; 7],
    pub per_cpu: u64,
}

/// A section's part and its offset there, packed to keep the table small.
#[derive(Clone, Copy)]
struct Place(u32);

impl Place {
    const NOWHERE: Self = Self(u32::MAX);
    const PART_SHIFT: u32 = 29;

    fn new(part: Part, offset: u64) -> Self {
        const { assert!(MAX_FILE_SIZE < 1 << Self::PART_SHIFT) };
        Self((part as u32) << Self::PART_SHIFT | offset as u32)
    }

    fn unpack(self) -> Option<(Part, u64)> {
        let part = Part::ALL.get((self.0 >> Self::PART_SHIFT) as usize)?;
        Some((*part, (self.0 % (1 << Self::PART_SHIFT)).into()))
    }
}

pub struct Layout {
    places: Vec<Place>,
    sizes: [u64; 7],
    per_cpu: Option<PerCpu>,
}

struct PerCpu {
    index: usize,
    size: u64,
    alignment: u64,
}

impl Layout {
    pub fn new(object: &Object<'_>, format: &Format<'_>) -> Result<Self, Refusal> {
        // Linux gives a special place only to the first section of such a name.
        object.find(".data..ro_after_init")?;
        object.find("__versions")?;
        let per_cpu = object.find(".data..percpu")?;
        let per_cpu = per_cpu.filter(|it| it.has_flag(SHF_ALLOC));
        let mut layout = Self {
            places: alloc::vec![Place::NOWHERE; object.section_count()],
            sizes: [0; 7],
            per_cpu: None,
        };
        for section in object.sections() {
            let name = section.name.escape_ascii();
            require!(
                !(section.has_flag(SHF_WRITE) && section.has_flag(SHF_EXECINSTR)),
                Malformed,
                "section {name} is both writable and executable"
            );
            let Some(part) = Part::of(&section, format) else {
                continue;
            };
            let (size, alignment) = (section.header.sh_size, section.header.sh_addralign.max(1));
            require!(
                alignment.is_power_of_two() && section.header.sh_type != SHT_NULL,
                Malformed,
                "section {name} has an impossible alignment or type"
            );
            if per_cpu.is_some_and(|it| it.index == section.index) {
                layout.per_cpu = Some(PerCpu {
                    index: section.index,
                    size,
                    alignment: alignment.min(PAGE_SIZE as u64),
                });
                continue;
            }
            let offset = layout.sizes[part as usize].next_multiple_of(alignment);
            let end = offset.checked_add(size);
            let end = end.filter(|&end| end <= MAX_FILE_SIZE as u64);
            layout.sizes[part as usize] = end.ok_or_else(|| {
                let limit = MAX_FILE_SIZE >> 20;
                refusal!(
                    TooLarge,
                    "section {name} would end more than {limit} MiB into memory"
                )
            })?;
            layout.places[section.index] = Place::new(part, offset);
        }
        Ok(layout)
    }

    pub fn size(&self, part: Part) -> usize {
        (self.sizes[part as usize] as usize).next_multiple_of(PAGE_SIZE)
    }

    /// `None` for a section that is not loaded, or is per-CPU.
    pub fn place(&self, section: usize) -> Option<(Part, u64)> {
        self.places.get(section)?.unpack()
    }

    pub fn is_text(&self, section: usize) -> bool {
        self.place(section)
            .is_some_and(|(part, _)| Part::TEXTS.contains(&part))
    }

    /// The placement must have passed [`Self::check`].
    pub fn address(&self, section: usize, placement: &Placement) -> Option<u64> {
        if let Some(per_cpu) = self.per_cpu.as_ref().filter(|it| it.index == section) {
            return Some(if per_cpu.size == 0 {
                0
            } else {
                placement.per_cpu
            });
        }
        let (part, offset) = self.place(section)?;
        Some(placement.bases[part as usize] + offset)
    }

    pub fn range(&self, part: Part, placement: &Placement) -> Range<u64> {
        let base = placement.bases[part as usize];
        base..base.saturating_add(self.size(part) as u64)
    }

    pub fn check(&self, placement: &Placement, kernel: &Kernel<'_>) -> Result<(), Refusal> {
        for part in Part::ALL {
            let Range { start, end } = self.range(part, placement);
            if end == 0 {
                continue;
            }
            require!(
                start % PAGE_SIZE as u64 == 0,
                BadPlacement,
                "{part:?} at {start:#x} is not aligned to a page"
            );
            require!(
                fits(start, self.size(part) as u64, &kernel.module_area),
                BadPlacement,
                "{part:?} at {start:#x} lies outside the module area"
            );
            for &other in &Part::ALL[..part as usize] {
                let taken = self.range(other, placement);
                require!(
                    start.max(taken.start) >= end.min(taken.end),
                    BadPlacement,
                    "{part:?} at {start:#x} overlaps {other:?}"
                );
            }
        }
        if let Some(per_cpu) = self.per_cpu.as_ref().filter(|it| it.size != 0) {
            let start = placement.per_cpu;
            require!(
                start.is_multiple_of(per_cpu.alignment)
                    && fits(start, per_cpu.size, &kernel.per_cpu_area),
                BadPlacement,
                "per-CPU data at {start:#x} is misaligned, or lies outside the area for modules"
            );
        }
        Ok(())
    }
}

fn fits(start: u64, size: u64, area: &Range<u64>) -> bool {
    area.start <= start && start.checked_add(size).is_some_and(|end| end <= area.end)
}
