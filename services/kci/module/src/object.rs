//! A view of a relocatable ELF file whose sections all lie within it.

use elf::abi;
use elf::endian::LittleEndian;
use elf::file::{Class, FileHeader, parse_ident};
use elf::parse::{ParseAt, ParsingTable};
use elf::relocation::Rela;
use elf::section::SectionHeader;
use elf::symbol::Symbol;

use crate::refusal::{refusal, require};
use crate::{MAX_SECTIONS, Refusal};

pub type Entries<'a, Entry> = ParsingTable<'a, LittleEndian, Entry>;

/// Linux's `KSYM_NAME_LEN`, with room for the prefixes of sections and of exports' own symbols.
const MAX_NAME: usize = 1024;

pub struct Object<'a> {
    content: &'a [u8],
    sections: Entries<'a, SectionHeader>,
    section_names: &'a [u8],
    pub symbols: Entries<'a, Symbol>,
    symbol_names: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct Section<'a> {
    pub index: usize,
    pub name: &'a [u8],
    pub header: SectionHeader,
    /// Empty if the section takes no room in the file.
    pub bytes: &'a [u8],
}

impl<'a> Object<'a> {
    pub fn open(content: &'a [u8]) -> Result<Self, Refusal> {
        let header = file_header(content)?;
        let count = usize::from(header.e_shnum);
        require!(
            count <= MAX_SECTIONS,
            TooLarge,
            "it has {count} sections, and the limit is {MAX_SECTIONS}"
        );
        let size = SectionHeader::size_for(Class::ELF64);
        let table = slice(content, header.e_shoff, (count * size) as u64)
            .filter(|_| usize::from(header.e_shentsize) == size)
            .ok_or_else(|| refusal!(Malformed, "the file does not hold its section headers"))?;
        let mut object = Self {
            content,
            sections: entries(table),
            section_names: &[],
            symbols: entries(&[]),
            symbol_names: &[],
        };
        let first = object.sections.get(0);
        require!(
            first.is_ok_and(|it| it.sh_type == abi::SHT_NULL && it.sh_size == 0 && it.sh_addr == 0),
            Malformed,
            "section 0 is not the null section"
        );
        object.section_names = object.strings(header.e_shstrndx.into())?;

        let mut symbols = None;
        for index in 1..count {
            let section = object.section(index)?;
            if section.header.sh_type == abi::SHT_SYMTAB {
                let earlier = symbols.replace(section);
                require!(earlier.is_none(), Malformed, "it has two symbol tables");
            }
        }
        let symbols = symbols.ok_or_else(|| {
            refusal!(
                Malformed,
                "it has no symbols: strip a module only with --strip-debug"
            )
        })?;
        object.symbols = entries(symbols.bytes);
        object.symbol_names = object.strings(symbols.header.sh_link as usize)?;
        Ok(object)
    }

    fn strings(&self, index: usize) -> Result<&'a [u8], Refusal> {
        let header = self.sections.get(index).ok();
        let header = header.filter(|it| it.sh_type == abi::SHT_STRTAB);
        let bytes = header.and_then(|it| slice(self.content, it.sh_offset, it.sh_size));
        let bytes = bytes.filter(|it| it.last() == Some(&0));
        bytes.ok_or_else(|| refusal!(Malformed, "section {index} is not a string table"))
    }

    pub fn file_size(&self) -> usize {
        self.content.len()
    }

    pub fn section_count(&self) -> usize {
        self.sections.len()
    }

    pub fn section(&self, index: usize) -> Result<Section<'a>, Refusal> {
        let header = self.sections.get(index);
        let header = header.map_err(|_| refusal!(Malformed, "there is no section {index}"))?;
        let bytes = match header.sh_type {
            abi::SHT_NOBITS => Some(&[][..]),
            _ => slice(self.content, header.sh_offset, header.sh_size),
        };
        let bytes =
            bytes.ok_or_else(|| refusal!(Malformed, "section {index} lies outside the file"))?;
        let name = name_at(self.section_names, header.sh_name.into())
            .ok_or_else(|| refusal!(Malformed, "section {index} has no proper name"))?;
        Ok(Section {
            index,
            name,
            header,
            bytes,
        })
    }

    /// All but the null section. `open` has seen that none of them fails.
    pub fn sections(&self) -> impl Iterator<Item = Section<'a>> {
        (1..self.section_count()).filter_map(|index| self.section(index).ok())
    }

    pub fn find(&self, name: &str) -> Result<Option<Section<'a>>, Refusal> {
        let mut found = self.sections().filter(|it| it.name == name.as_bytes());
        let first = found.next();
        require!(
            found.next().is_none(),
            Malformed,
            "it has two {name} sections"
        );
        Ok(first)
    }

    /// The index of the section with the relocations of section `target`.
    pub fn find_relocations(&self, target: usize) -> Option<usize> {
        let mut headers = self.sections.iter();
        headers.position(|it| it.sh_type == abi::SHT_RELA && it.sh_info as usize == target)
    }

    pub fn symbol(&self, index: usize) -> Result<Symbol, Refusal> {
        let symbol = self.symbols.get(index);
        symbol.map_err(|_| refusal!(Malformed, "there is no symbol {index}"))
    }

    /// The section and the offset in it that a relocation points to.
    pub fn origin(&self, relocation: &Rela) -> Result<(usize, u64), Refusal> {
        let symbol = self.symbol(relocation.r_sym as usize)?;
        let offset = symbol.st_value.wrapping_add_signed(relocation.r_addend);
        Ok((symbol.st_shndx.into(), offset))
    }

    pub fn symbol_name(&self, symbol: &Symbol) -> Result<&'a [u8], Refusal> {
        name_at(self.symbol_names, symbol.st_name.into())
            .ok_or_else(|| refusal!(Malformed, "a symbol has no proper name"))
    }
}

impl<'a> Section<'a> {
    pub fn has_flag(&self, flag: u32) -> bool {
        self.header.sh_flags & u64::from(flag) != 0
    }

    pub fn relocations(&self) -> Entries<'a, Rela> {
        entries(self.bytes)
    }
}

fn file_header(content: &[u8]) -> Result<FileHeader<LittleEndian>, Refusal> {
    let header = content.split_at_checked(abi::EI_NIDENT);
    let header = header
        .and_then(|(ident, tail)| FileHeader::parse_tail(parse_ident(ident).ok()?, tail).ok());
    let header = header.ok_or_else(|| refusal!(Malformed, "it is not a little-endian ELF file"))?;
    require!(
        header.class == Class::ELF64 && header.e_machine == abi::EM_X86_64,
        WrongKernel,
        "it is not for x86-64, but for ELF machine {}",
        header.e_machine
    );
    require!(
        header.e_type == abi::ET_REL,
        Malformed,
        "it is a program or library, not a relocatable object"
    );
    Ok(header)
}

fn entries<Entry: ParseAt>(bytes: &[u8]) -> Entries<'_, Entry> {
    Entries::new(LittleEndian, Class::ELF64, bytes)
}

pub fn slice(bytes: &[u8], offset: u64, size: u64) -> Option<&[u8]> {
    bytes.get(offset as usize..)?.get(..size as usize)
}

/// The search for the NUL is bounded, since any number of names can share one long string.
pub fn name_at(strings: &[u8], offset: u64) -> Option<&[u8]> {
    let rest = strings.get(offset as usize..)?;
    let length = rest.iter().take(MAX_NAME).position(|&byte| byte == 0)?;
    rest.get(..length)
}
