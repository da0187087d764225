//! The relocations of x86-64 that Linux accepts in a module.

use elf::abi;
use elf::relocation::Rela;

use crate::Refusal;
use crate::link::Pass;
use crate::object::{Object, Section, slice};
use crate::refusal::{refusal, require};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Absolute64,
    Unsigned32,
    Signed32,
    Relative32,
    Relative64,
}

impl Kind {
    /// `None` for a relocation that does nothing.
    pub fn of(relocation: &Rela) -> Result<Option<Self>, Refusal> {
        Ok(Some(match relocation.r_type {
            abi::R_X86_64_NONE => return Ok(None),
            abi::R_X86_64_64 => Self::Absolute64,
            abi::R_X86_64_32 => Self::Unsigned32,
            abi::R_X86_64_32S => Self::Signed32,
            abi::R_X86_64_PC32 | abi::R_X86_64_PLT32 => Self::Relative32,
            abi::R_X86_64_PC64 => Self::Relative64,
            other => return Err(refusal!(Malformed, "it has a relocation of type {other}")),
        }))
    }

    fn size(self) -> usize {
        match self {
            Self::Absolute64 | Self::Relative64 => 8,
            Self::Unsigned32 | Self::Signed32 | Self::Relative32 => 4,
        }
    }

    /// What makes the field at `place` refer to `target`, if it can.
    fn encode(self, target: u64, place: u64) -> Option<u64> {
        let value = match self {
            Self::Relative32 | Self::Relative64 => target.wrapping_sub(place),
            Self::Absolute64 | Self::Unsigned32 | Self::Signed32 => target,
        };
        let fits = match self {
            Self::Absolute64 | Self::Relative64 => true,
            Self::Unsigned32 => u32::try_from(value).is_ok(),
            Self::Signed32 | Self::Relative32 => i32::try_from(value as i64).is_ok(),
        };
        fits.then_some(value)
    }
}

/// Also covers the relocations of data, which Linux applies without checking their bounds.
pub fn check_all(object: &Object<'_>) -> Result<(), Refusal> {
    let mut total = 0;
    for section in object.sections() {
        if !matches!(section.header.sh_type, abi::SHT_REL | abi::SHT_RELA) {
            continue;
        }
        let target = object.section(section.header.sh_info as usize)?;
        if !target.has_flag(abi::SHF_ALLOC) {
            continue;
        }
        let name = section.name.escape_ascii();
        require!(
            section.header.sh_type == abi::SHT_RELA,
            Malformed,
            "section {name} has relocations without addends"
        );
        // Sections that share their bytes could multiply the work.
        total += section.bytes.len();
        require!(
            total <= object.file_size(),
            Malformed,
            "section {name} overlaps another"
        );
        for relocation in section.relocations() {
            check(object, &relocation, &target)?;
        }
    }
    Ok(())
}

fn check(object: &Object<'_>, relocation: &Rela, target: &Section<'_>) -> Result<(), Refusal> {
    let Some(kind) = Kind::of(relocation)? else {
        return Ok(());
    };
    let (offset, symbol) = (relocation.r_offset, relocation.r_sym as usize);
    let field = slice(target.bytes, offset, kind.size() as u64);
    require!(
        symbol < object.symbols.len() && field.is_some_and(|it| it.iter().all(|&byte| byte == 0)),
        Malformed,
        "the relocation at {}+{offset:#x} has no symbol, or no empty field there",
        target.name.escape_ascii()
    );
    Ok(())
}

impl Pass<'_, '_> {
    pub(crate) fn relocate(&mut self, section: usize, relocation: &Rela) -> Result<(), Refusal> {
        let Some(kind) = Kind::of(relocation)? else {
            return Ok(());
        };
        let place = self
            .section_address(section)?
            .wrapping_add(relocation.r_offset);
        let target = self.target(relocation)?;
        self.write_field(kind, place, target)
    }

    pub(crate) fn write_field(
        &mut self,
        kind: Kind,
        place: u64,
        target: u64,
    ) -> Result<(), Refusal> {
        // The addresses would tell any reader of the message where the kernel lies.
        let value = kind.encode(target, place).ok_or_else(|| {
            refusal!(
                Malformed,
                "a relocation overflows: compile with -mcmodel=kernel"
            )
        })?;
        let field = self.code(place, kind.size())?;
        field.copy_from_slice(&value.to_le_bytes()[..kind.size()]);
        Ok(())
    }
}
