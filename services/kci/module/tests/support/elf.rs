//! Writes relocatable ELF files.

use super::{ABSENT_FEATURE, PRESENT_FEATURE, STRUCT_SIZE, VERMAGIC};

pub const READ_ONLY: u64 = 2;
pub const WRITABLE: u64 = 3;
pub const CODE: u64 = 6;

pub const R_64: u32 = 1;
pub const R_PC32: u32 = 2;
pub const R_PLT32: u32 = 4;
pub const R_32: u32 = 10;
pub const R_32S: u32 = 11;
pub const R_PC64: u32 = 24;

const PROGBITS: u32 = 1;
const SYMTAB: u32 = 2;
const STRTAB: u32 = 3;
const RELA: u32 = 4;

#[derive(Clone, Default)]
pub struct Section {
    pub name: String,
    pub kind: u32,
    pub flags: u64,
    pub alignment: u64,
    pub bytes: Vec<u8>,
    /// For a section that takes no room in the file.
    pub size: Option<u64>,
    pub relocations: Vec<Relocation>,
    link: u32,
    info: u32,
}

#[derive(Clone)]
pub struct Relocation {
    offset: u64,
    kind: u32,
    symbol: usize,
    addend: i64,
}

#[derive(Clone, Default)]
struct Symbol {
    name: String,
    info: u8,
    section: usize,
    value: u64,
}

/// Each section has a symbol by its own name. Any other name that is not defined is an import.
#[derive(Clone)]
pub struct Elf {
    sections: Vec<Section>,
    symbols: Vec<Symbol>,
}

impl Elf {
    /// A module with no code.
    pub fn new(name: &str) -> Self {
        let mut elf = Self {
            sections: vec![Section::default()],
            symbols: vec![Symbol::default()],
        };
        let modinfo = format!("license=GPL\0name={name}\0vermagic={VERMAGIC}\0");
        elf.add(".modinfo", READ_ONLY, modinfo.as_bytes());
        elf.add(".gnu.linkonce.this_module", WRITABLE, &[0; STRUCT_SIZE]);
        elf
    }

    /// A module with one of everything.
    pub fn sample() -> Self {
        let mut elf = Self::new("sample");
        elf.add(
            ".text",
            CODE,
            b"\xe8\0\0\0\0\x66\x90\x90\x90\x90\x90\x90\x90\xe9\0\0\0\0",
        );
        elf.add(".init.text", CODE, b"\xb8\0\0\0\0\xc3");
        elf.add(".altinstr_replacement", CODE, b"\xe8\0\0\0\0");
        elf.add(".data..percpu", WRITABLE, &[0; 8]);
        elf.add(".data", WRITABLE, &[0; 16]);
        elf.relocate(".text", 1, R_PLT32, "kernel_trampoline", -4);
        elf.relocate(".text", 14, R_PLT32, "__x86_return_thunk", -4);
        elf.relocate(".init.text", 1, R_32S, ".data..percpu", 0);
        elf.relocate(".altinstr_replacement", 1, R_PLT32, "kernel_function", -4);
        elf.relocate(".data", 0, R_64, ".text", 0);
        elf.function("work", ".text", 0).export("work");
        elf.static_call(0, "kernel_key", 0)
            .jump_label(5, 13)
            .return_site(".text", 13);
        elf.alternative((7, 6), (0, 5), PRESENT_FEATURE, 0);
        elf.alternative((7, 6), (5, 0), ABSENT_FEATURE, 0);
        elf
    }

    pub fn add(&mut self, name: &str, flags: u64, bytes: &[u8]) -> &mut Section {
        self.define(name, 3, self.sections.len(), 0);
        self.sections.push_mut(Section {
            name: name.into(),
            kind: PROGBITS,
            flags,
            bytes: bytes.to_vec(),
            ..Section::default()
        })
    }

    fn index(&self, name: &str) -> Option<usize> {
        self.sections.iter().position(|it| it.name == name)
    }

    pub fn section(&mut self, name: &str) -> &mut Section {
        let index = self.index(name).expect(name);
        &mut self.sections[index]
    }

    /// `info` is ELF's binding and type. Gives the symbol's index.
    pub fn define(&mut self, name: &str, info: u8, section: usize, value: u64) -> usize {
        self.symbols.push(Symbol {
            name: name.into(),
            info,
            section,
            value,
        });
        self.symbols.len() - 1
    }

    pub fn function(&mut self, name: &str, section: &str, offset: u64) -> &mut Self {
        self.define(name, 0x12, self.index(section).expect(section), offset);
        self
    }

    pub fn relocate(
        &mut self,
        section: &str,
        offset: u64,
        kind: u32,
        to: &str,
        addend: i64,
    ) -> &mut Self {
        let symbol = self.symbols.iter().position(|it| it.name == to);
        let symbol = symbol.unwrap_or_else(|| self.define(to, 0x10, 0, 0));
        self.section(section).relocations.push(Relocation {
            offset,
            kind,
            symbol,
            addend,
        });
        self
    }

    /// Appends to a section, which it makes if need be. Gives the offset.
    fn append(&mut self, name: &str, flags: u64, bytes: &[u8]) -> u64 {
        if self.index(name).is_none() {
            self.add(name, flags, &[]);
        }
        let section = self.section(name);
        section.bytes.extend(bytes);
        (section.bytes.len() - bytes.len()) as u64
    }

    fn entry(&mut self, table: &str, flags: u64, pointers: &[(&str, i64)], rest: &[u8]) -> u64 {
        let offset = self.append(table, flags, &[&vec![0; pointers.len() * 4], rest].concat());
        for (field, (to, addend)) in (offset..).step_by(4).zip(pointers) {
            self.relocate(table, field, R_PC32, to, *addend);
        }
        offset
    }

    pub fn export(&mut self, symbol: &str) -> &mut Self {
        let strings = "__ksymtab_strings";
        let name = self.append(strings, READ_ONLY, format!("{symbol}\0").as_bytes()) as i64;
        let pointers = [
            (symbol, 0),
            (strings, name),
            (strings, name + symbol.len() as i64),
        ];
        self.entry("__ksymtab_gpl", READ_ONLY, &pointers, &[]);
        self
    }

    pub fn return_site(&mut self, section: &str, offset: i64) -> &mut Self {
        self.entry(".return_sites", READ_ONLY, &[(section, offset)], &[]);
        self
    }

    /// The site in .text and the replacement are each an offset and a size.
    pub fn alternative(
        &mut self,
        site: (i64, u8),
        replacement: (i64, u8),
        feature: u16,
        flags: u16,
    ) -> &mut Self {
        let pointers = [(".text", site.0), (".altinstr_replacement", replacement.0)];
        let rest = [
            feature.to_le_bytes(),
            flags.to_le_bytes(),
            [site.1, replacement.1],
        ];
        self.entry(
            ".altinstructions",
            READ_ONLY,
            &pointers,
            rest.as_flattened(),
        );
        self
    }

    /// Within .text, and for the key `kernel_key`.
    pub fn jump_label(&mut self, site: i64, target: i64) -> &mut Self {
        let pointers = [(".text", site), (".text", target)];
        let offset = self.entry("__jump_table", WRITABLE, &pointers, &[0; 8]);
        self.relocate("__jump_table", offset + 8, R_PC64, "kernel_key", 2)
    }

    pub fn static_call(&mut self, site: i64, key: &str, flags: i64) -> &mut Self {
        self.entry(
            ".static_call_sites",
            WRITABLE,
            &[(".text", site), (key, flags)],
            &[],
        );
        self
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut sections = self.sections.clone();
        let table = |name: &str, kind, bytes, link: usize, info: usize| Section {
            name: name.into(),
            kind,
            bytes,
            link: link as u32,
            info: info as u32,
            ..Section::default()
        };
        let (mut symbols, mut strings) = (Vec::new(), vec![0]);
        for symbol in &self.symbols {
            symbols.extend(intern(&mut strings, &symbol.name));
            symbols.extend([symbol.info, 0]);
            symbols.extend((symbol.section as u16).to_le_bytes());
            symbols.extend([symbol.value, 0].map(u64::to_le_bytes).as_flattened());
        }
        let symtab = sections.len();
        sections.push(table(".symtab", SYMTAB, symbols, symtab + 1, 0));
        sections.push(table(".strtab", STRTAB, strings, 0, 0));
        for (index, section) in self.sections.iter().enumerate() {
            let words = section.relocations.iter().flat_map(|it| {
                [
                    it.offset,
                    (it.symbol as u64) << 32 | u64::from(it.kind),
                    it.addend as u64,
                ]
            });
            let bytes: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
            if !bytes.is_empty() {
                sections.push(table(
                    &format!(".rela{}", section.name),
                    RELA,
                    bytes,
                    symtab,
                    index,
                ));
            }
        }
        sections.push(table(".shstrtab", STRTAB, Vec::new(), 0, 0));
        let mut strings = vec![0];
        let names: Vec<_> = sections
            .iter()
            .map(|it| intern(&mut strings, &it.name))
            .collect();
        sections.last_mut().unwrap().bytes = strings;

        let (mut file, mut headers) = (vec![0; 64], Vec::new());
        for (section, name) in sections.iter().zip(names) {
            file.resize(file.len().next_multiple_of(8), 0);
            let size = section.size.unwrap_or(section.bytes.len() as u64);
            let links = u64::from(section.info) << 32 | u64::from(section.link);
            let words = [
                section.flags,
                0,
                file.len() as u64,
                size,
                links,
                section.alignment,
                0,
            ];
            headers.extend([name, section.kind.to_le_bytes()].as_flattened());
            headers.extend(words.map(u64::to_le_bytes).as_flattened());
            file.extend(&section.bytes);
        }
        let (offset, count) = (file.len() as u64, sections.len() as u16);
        file[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
        file[16..21].copy_from_slice(&[1, 0, 62, 0, 1]);
        file[40..48].copy_from_slice(&offset.to_le_bytes());
        let sizes = [64, 0, 0, 64, count, count - 1].map(u16::to_le_bytes);
        file[52..64].copy_from_slice(sizes.as_flattened());
        [file, headers].concat()
    }
}

fn intern(strings: &mut Vec<u8>, name: &str) -> [u8; 4] {
    let offset = strings.len() as u32;
    strings.extend(name.bytes().chain([0]));
    offset.to_le_bytes()
}
