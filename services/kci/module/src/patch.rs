//! What Linux rewrites when it loads a module: returns, and instructions with alternatives.

use crate::Refusal;
use crate::link::Pass;
use crate::relocate::Kind;

pub const INT3: u8 = 0xcc;
pub const CALL: u8 = 0xe8;
pub const JMP32: u8 = 0xe9;
pub const JMP8: u8 = 0xeb;
/// The encodings that the processor manuals recommend, by length less one.
pub const NOPS: [&[u8]; 8] = [
    &[0x90],
    &[0x66, 0x90],
    &[0x0f, 0x1f, 0x00],
    &[0x0f, 0x1f, 0x40, 0x00],
    &[0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x66, 0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x0f, 0x1f, 0x80, 0x00, 0x00, 0x00, 0x00],
    &[0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
];
const PLAIN_RETURN: [u8; 5] = [0xc3, INT3, INT3, INT3, INT3];

/// Far more alternatives than any site has. It bounds the work for one entry.
const MAX_NESTING: usize = 32;
const ALT_FLAG_NOT: u16 = 1;
const ALT_FLAG_DIRECT_CALL: u16 = 2;

/// The fields of Linux's `struct alt_instr` that follow its two pointers.
struct Alternative {
    feature: u16,
    flags: u16,
    site_size: usize,
    replacement_size: usize,
}

impl Pass<'_, '_> {
    /// The compiler makes each return a jump to `__x86_return_thunk`, which must not stay in use.
    pub(crate) fn patch_return(&mut self, entry: usize) -> Result<(), Refusal> {
        let table = &self.module.tables.returns;
        let site = self.follow(table, entry, 0)?;
        let thunk = self.kernel.return_thunk;
        let code = self.code(site, PLAIN_RETURN.len())?;
        if code[0] != JMP32 {
            return Err(table.bad_entry(entry, "is not a jump"));
        }
        match thunk {
            Some(thunk) => self.write_field(Kind::Relative32, site + 1, thunk.wrapping_sub(4))?,
            None => code.copy_from_slice(&PLAIN_RETURN),
        }
        Ok(())
    }

    pub(crate) fn apply_alternative(&mut self, entry: usize) -> Result<(), Refusal> {
        let table = &self.module.tables.alternatives;
        let alternative = self.alternative(entry)?;
        let site = self.follow(table, entry, 0)?;
        let site_size = self.site_size(entry, site)?;
        self.code(site, site_size)?;
        let size = alternative.replacement_size;
        if size > site_size {
            return Err(table.bad_entry(entry, "has a replacement that does not fit"));
        }
        let has_feature = self.kernel.has_feature(alternative.feature);
        let has_feature =
            has_feature.ok_or_else(|| table.bad_entry(entry, "names an unknown CPU feature"))?;
        // A call through pv_ops works as it is. Its direct form would need Linux's present data.
        if has_feature == (alternative.flags & ALT_FLAG_NOT != 0)
            || alternative.flags & ALT_FLAG_DIRECT_CALL != 0
        {
            return Ok(());
        }

        let mut buffer = [0; u8::MAX as usize];
        let (replacement, padding) = buffer[..site_size].split_at_mut(size);
        if size != 0 {
            self.fetch_replacement(entry, site, replacement)?;
        }
        for piece in padding.chunks_mut(NOPS.len()) {
            piece.copy_from_slice(NOPS[piece.len() - 1]);
        }
        self.code(site, site_size)?
            .copy_from_slice(&buffer[..site_size]);
        Ok(())
    }

    fn alternative(&self, entry: usize) -> Result<Alternative, Refusal> {
        let bytes = self.entry_bytes(&self.module.tables.alternatives, entry)?;
        Ok(Alternative {
            feature: u16::from_le_bytes([bytes[8], bytes[9]]),
            flags: u16::from_le_bytes([bytes[10], bytes[11]]),
            site_size: bytes[12].into(),
            replacement_size: bytes[13].into(),
        })
    }

    /// Nested alternatives are neighbours with one site, and the outer ones may have padded it.
    fn site_size(&mut self, entry: usize, site: u64) -> Result<usize, Refusal> {
        let table = &self.module.tables.alternatives;
        let mut size = self.alternative(entry)?.site_size;
        let earlier: &mut dyn Iterator<Item = usize> = &mut (0..entry).rev();
        for neighbours in [earlier, &mut (entry + 1..table.entries)] {
            for other in neighbours.take(MAX_NESTING) {
                self.spend_on_entries(1);
                if self.follow(table, other, 0)? != site {
                    break;
                }
                size = size.max(self.alternative(other)?.site_size);
            }
        }
        Ok(size)
    }

    /// Copies a replacement, and corrects the distances in it for `site`. Replacements have a
    /// section of their own, so each distance to the outside has a relocation, and no instruction
    /// needs decoding.
    fn fetch_replacement(&mut self, entry: usize, site: u64, to: &mut [u8]) -> Result<(), Refusal> {
        let table = &self.module.tables.alternatives;
        let [site_pointer, pointer] = [0, 1].map(|field| self.pointer(table, entry, field));
        let (pointer, site_section) = (pointer?, self.object.origin(&site_pointer?)?.0);
        let (section, start) = self.object.origin(&pointer)?;
        if section == site_section || !self.module.layout.is_text(section) {
            return Err(table.bad_entry(entry, "has a replacement in the wrong section"));
        }
        let address = self.target(&pointer)?;
        to.copy_from_slice(self.code(address, to.len())?);

        self.spend_on_entries(self.object.section_count());
        let Some(relocations) = self.object.find_relocations(section) else {
            return Ok(());
        };
        let relocations = self.object.section(relocations)?.relocations();
        self.spend_on_entries(relocations.len());
        let shift = address.wrapping_sub(site) as i64;
        for relocation in relocations {
            let offset = relocation.r_offset.wrapping_sub(start) as usize;
            if offset >= to.len() || Kind::of(&relocation)? != Some(Kind::Relative32) {
                continue;
            }
            let (target_section, target) = self.object.origin(&relocation)?;
            let distance = target.wrapping_add(4).wrapping_sub(start);
            let stays_inside = target_section == section && distance <= to.len() as u64;
            let became_return = to[offset.saturating_sub(1)..].starts_with(&PLAIN_RETURN);
            if !stays_inside && !became_return {
                move_distance(&mut to[offset..], shift)
                    .ok_or_else(|| table.bad_entry(entry, "has an operand that cannot move"))?;
            }
        }
        Ok(())
    }
}

fn move_distance(code: &mut [u8], shift: i64) -> Option<()> {
    let field = code.first_chunk_mut()?;
    let distance = shift.checked_add(i32::from_le_bytes(*field).into())?;
    *field = i32::try_from(distance).ok()?.to_le_bytes();
    Some(())
}
