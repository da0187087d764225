//! The sections that list places in a module. Each field that points somewhere is empty in the
//! file, so it is read from its relocation.

use elf::relocation::Rela;

use crate::layout::Layout;
use crate::link::Pass;
use crate::object::{Entries, Object};
use crate::refusal::{refusal, require};
use crate::relocate::Kind;
use crate::{Format, Refusal};

#[derive(Clone, Copy, Default)]
pub struct Table {
    name: &'static str,
    section: usize,
    relocations: usize,
    entry_size: usize,
    /// How many of an entry's fields point somewhere. They come first, four bytes apart.
    pointers: usize,
    pub entries: usize,
}

pub struct Tables {
    pub returns: Table,
    pub alternatives: Table,
    pub exports: Table,
    pub gpl_exports: Table,
    pub jump_labels: Table,
    pub static_calls: Table,
}

impl Tables {
    pub fn find(
        object: &Object<'_>,
        layout: &Layout,
        format: &Format<'_>,
    ) -> Result<Self, Refusal> {
        let [alternative, export, jump_label, static_call] =
            format.entry_sizes.map(|it| it as usize);
        let find = |name, entry_size, pointers| {
            let section = object.find(name)?;
            let Some(section) = section.filter(|it| it.header.sh_size != 0) else {
                return Ok(Table::default());
            };
            let relocations = object.find_relocations(section.index).unwrap_or_default();
            require!(
                relocations != 0
                    && layout.place(section.index).is_some()
                    && section.header.sh_size == section.bytes.len() as u64
                    && section.bytes.len().is_multiple_of(entry_size),
                Malformed,
                "{name} is not a table of {entry_size}-byte entries with relocations"
            );
            Ok(Table {
                name,
                section: section.index,
                relocations,
                entry_size,
                pointers,
                entries: section.bytes.len() / entry_size,
            })
        };
        Ok(Self {
            returns: find(".return_sites", 4, 1)?,
            alternatives: find(".altinstructions", alternative, 2)?,
            exports: find("__ksymtab", export, 3)?,
            gpl_exports: find("__ksymtab_gpl", export, 3)?,
            jump_labels: find("__jump_table", jump_label, 3)?,
            static_calls: find(".static_call_sites", static_call, 2)?,
        })
    }
}

impl Table {
    pub fn relocations<'a>(&self, object: &Object<'a>) -> Result<Entries<'a, Rela>, Refusal> {
        Ok(object.section(self.relocations)?.relocations())
    }

    pub fn field_of(&self, relocation: &Rela) -> usize {
        relocation.r_offset as usize % self.entry_size / 4
    }

    pub fn bad_entry(&self, entry: usize, fault: &str) -> Refusal {
        refusal!(Malformed, "entry {entry} of {} {fault}", self.name)
    }
}

impl<'a> Pass<'a, '_> {
    pub(crate) fn entry_bytes(&self, table: &Table, entry: usize) -> Result<&'a [u8], Refusal> {
        let bytes = self.object.section(table.section)?.bytes;
        let bytes = bytes.chunks_exact(table.entry_size).nth(entry);
        bytes.ok_or_else(|| table.bad_entry(entry, "is missing"))
    }

    pub(crate) fn pointer(
        &mut self,
        table: &Table,
        entry: usize,
        field: usize,
    ) -> Result<Rela, Refusal> {
        let relocations = table.relocations(&self.object)?;
        let offset = (entry * table.entry_size + field * 4) as u64;
        let is_wanted = |it: &Rela| it.r_offset == offset;
        // GNU ld keeps them in order, though ELF does not ask for that.
        let in_order = relocations.get(entry * table.pointers + field).ok();
        let found = in_order.filter(is_wanted).or_else(|| {
            self.spend_on_entries(relocations.len());
            relocations.iter().find(is_wanted)
        });
        let is_relative =
            |it: &Rela| matches!(Kind::of(it), Ok(Some(Kind::Relative32 | Kind::Relative64)));
        let found = found.filter(is_relative);
        found.ok_or_else(|| table.bad_entry(entry, "lacks a relative relocation"))
    }

    /// The address that a field points to.
    pub(crate) fn follow(
        &mut self,
        table: &Table,
        entry: usize,
        field: usize,
    ) -> Result<u64, Refusal> {
        let relocation = self.pointer(table, entry, field)?;
        self.target(&relocation)
    }
}
