//! The third stage: the module's text, made from the signed file alone.

use core::ops::Range;

use elf::abi::{SHN_ABS, SHN_UNDEF, SHT_RELA};
use elf::relocation::Rela;

use crate::module::import;
use crate::object::Object;
use crate::patch::INT3;
use crate::refusal::{refusal, require};
use crate::{Item, Kernel, Module, PAGE_SIZE, Part, Placement, Refusal};

/// How many bytes could be copied in the time that one entry of a table takes.
const ENTRY_COST: usize = 64;

/// What the linker needs of its caller.
pub trait Surroundings {
    /// The address of a symbol that the kernel or an approved module exports.
    fn resolve(&mut self, name: &[u8]) -> Option<u64>;

    /// Hears of each item once, after the text is complete, in no particular order.
    fn found(&mut self, item: Item<'_>) -> Result<(), Refusal>;
}

/// The memory for [`Part::Text`] and [`Part::InitText`], each of exactly its size.
pub struct Text<'a> {
    pub core: &'a mut [u8],
    pub init: &'a mut [u8],
}

#[derive(Clone, Copy)]
enum Task {
    Fill(Part),
    Copy(usize),
    Relocate(usize),
    Returns,
    Alternatives,
    Exports,
    GplExports,
    Functions,
    JumpLabels,
    StaticCalls,
}

impl Task {
    fn next(self, sections: usize) -> Option<Self> {
        Some(match self {
            Self::Fill(Part::Text) => Self::Fill(Part::InitText),
            Self::Fill(_) => Self::Copy(1),
            Self::Copy(index) if index + 1 < sections => Self::Copy(index + 1),
            Self::Copy(_) => Self::Relocate(1),
            Self::Relocate(index) if index + 1 < sections => Self::Relocate(index + 1),
            Self::Relocate(_) => Self::Returns,
            Self::Returns => Self::Alternatives,
            Self::Alternatives => Self::Exports,
            Self::Exports => Self::GplExports,
            Self::GplExports => Self::Functions,
            Self::Functions => Self::JumpLabels,
            Self::JumpLabels => Self::StaticCalls,
            Self::StaticCalls => return None,
        })
    }
}

/// Writes every byte of a module's text, in steps. Jump labels and static calls are left as the
/// file has them, indirect calls stay on their retpolines, and LOCK prefixes stay.
pub struct Linker {
    module: Module,
    placement: Placement,
    task: Option<Task>,
    /// How many pages or entries of the task are done.
    done: usize,
}

impl Linker {
    /// Whether the parts overlap those of another module is for the caller to check.
    pub fn new(
        module: Module,
        placement: &Placement,
        kernel: &Kernel<'_>,
    ) -> Result<Self, Refusal> {
        module.layout.check(placement, kernel)?;
        Ok(Self {
            module,
            placement: *placement,
            task: Some(Task::Fill(Part::Text)),
            done: 0,
        })
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    /// Returns nothing for a section that is not loaded, or is per-CPU.
    pub fn section_address(&self, section: usize) -> Option<u64> {
        let layout = &self.module.layout;
        layout
            .place(section)
            .and(layout.address(section, &self.placement))
    }

    pub fn range(&self, part: Part) -> Range<u64> {
        self.module.layout.range(part, &self.placement)
    }

    /// Works for about as long as it takes to copy `budget` bytes, and says whether the text is
    /// complete. After a refusal, the text must never run.
    pub fn step(
        &mut self,
        content: &[u8],
        kernel: &Kernel<'_>,
        text: &mut Text<'_>,
        surroundings: &mut impl Surroundings,
        budget: usize,
    ) -> Result<bool, Refusal> {
        require!(
            [text.core.len(), text.init.len()] == Part::TEXTS.map(|it| self.module.size(it)),
            BadPlacement,
            "the memory for its text is not of the size that its sections need"
        );
        let mut pass = Pass {
            object: Object::open(content)?,
            module: &self.module,
            placement: &self.placement,
            kernel,
            texts: [text.core, text.init],
            surroundings,
            spent: 0,
        };
        while let Some(task) = self.task {
            if pass.spent > budget {
                return Ok(false);
            }
            pass.spend_on_entries(1);
            if pass.advance(task, self.done)? {
                self.done += 1;
            } else {
                (self.task, self.done) = (task.next(pass.object.section_count()), 0);
            }
        }
        Ok(true)
    }
}

/// All that one step works with.
pub(crate) struct Pass<'file, 'a> {
    pub object: Object<'file>,
    pub module: &'a Module,
    placement: &'a Placement,
    pub kernel: &'a Kernel<'a>,
    texts: [&'a mut [u8]; 2],
    pub surroundings: &'a mut dyn Surroundings,
    spent: usize,
}

impl Pass<'_, '_> {
    /// Does page or entry `index` of the task, or says that there is none.
    fn advance(&mut self, task: Task, index: usize) -> Result<bool, Refusal> {
        let tables = &self.module.tables;
        match task {
            Task::Fill(part) if index < self.module.size(part) / PAGE_SIZE => {
                let page = self.placement.bases[part as usize] + (index * PAGE_SIZE) as u64;
                self.code(page, PAGE_SIZE)?.fill(INT3);
                self.spent += PAGE_SIZE;
            }
            Task::Copy(section) if self.module.layout.is_text(section) => {
                return self.copy_page(section, index);
            }
            Task::Relocate(section) => return self.relocate_entry(section, index),
            Task::Returns if index < tables.returns.entries => self.patch_return(index)?,
            Task::Alternatives if index < tables.alternatives.entries => {
                self.apply_alternative(index)?;
            }
            Task::Exports if index < tables.exports.entries => {
                self.report_export(&tables.exports, index)?;
            }
            Task::GplExports if index < tables.gpl_exports.entries => {
                self.report_export(&tables.gpl_exports, index)?;
            }
            Task::Functions if index < self.object.symbols.len() => self.report_function(index)?,
            Task::JumpLabels if index < tables.jump_labels.entries => {
                self.report_jump_label(index)?;
            }
            Task::StaticCalls if index < tables.static_calls.entries => {
                self.report_static_call(index)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// An executable section with no bytes in the file keeps its INT3s.
    fn copy_page(&mut self, section: usize, page: usize) -> Result<bool, Refusal> {
        let Some(bytes) = self
            .object
            .section(section)?
            .bytes
            .chunks(PAGE_SIZE)
            .nth(page)
        else {
            return Ok(false);
        };
        let address = self
            .section_address(section)?
            .wrapping_add((page * PAGE_SIZE) as u64);
        self.code(address, bytes.len())?.copy_from_slice(bytes);
        self.spent += bytes.len();
        Ok(true)
    }

    fn relocate_entry(&mut self, section: usize, entry: usize) -> Result<bool, Refusal> {
        let section = self.object.section(section)?;
        let target = section.header.sh_info as usize;
        if section.header.sh_type != SHT_RELA || !self.module.layout.is_text(target) {
            return Ok(false);
        }
        let Ok(relocation) = section.relocations().get(entry) else {
            return Ok(false);
        };
        self.relocate(target, &relocation)?;
        Ok(true)
    }

    pub fn spend_on_entries(&mut self, entries: usize) {
        self.spent = self.spent.saturating_add(entries * ENTRY_COST);
    }

    /// The only way to the text, so nothing else can be written.
    pub fn code(&mut self, address: u64, size: usize) -> Result<&mut [u8], Refusal> {
        let mut texts = Part::TEXTS.into_iter().zip(&mut self.texts);
        let found = texts.find_map(|(part, text)| {
            let offset = address.checked_sub(self.placement.bases[part as usize])?;
            text.get_mut(offset as usize..)?.get_mut(..size)
        });
        found.ok_or_else(|| refusal!(Malformed, "a table names a place outside its text"))
    }

    pub fn section_address(&self, section: usize) -> Result<u64, Refusal> {
        let address = self.module.layout.address(section, self.placement);
        address.ok_or_else(|| refusal!(Malformed, "it uses section {section}, which is not loaded"))
    }

    /// The address of a relocation's symbol, plus its addend.
    pub fn target(&mut self, relocation: &Rela) -> Result<u64, Refusal> {
        let symbol = self.object.symbol(relocation.r_sym as usize)?;
        let value = match symbol.st_shndx {
            SHN_UNDEF if relocation.r_sym != 0 => {
                let name = self.object.symbol_name(&symbol)?;
                import(&symbol, name, self.surroundings.resolve(name))?
            }
            SHN_UNDEF | SHN_ABS => symbol.st_value,
            section => self
                .section_address(section.into())?
                .wrapping_add(symbol.st_value),
        };
        Ok(value.wrapping_add_signed(relocation.r_addend))
    }
}
