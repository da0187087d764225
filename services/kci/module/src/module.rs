//! The second stage: is what was signed a sound module for this kernel?

use alloc::string::String;

use elf::abi::{SHF_ALLOC, SHN_ABS, SHN_COMMON, SHN_UNDEF, SHT_NOBITS, STB_WEAK};
use elf::symbol::Symbol;

use crate::layout::Layout;
use crate::object::Object;
use crate::refusal::{refusal, require};
use crate::tables::Tables;
use crate::{Counts, Kernel, Part, Refusal, items, relocate};

/// Linux's `MODULE_NAME_LEN`, less the NUL.
const MAX_NAME: usize = 55;
const THIS_MODULE: &str = ".gnu.linkonce.this_module";

/// Lists of places that Linux would rewrite, and the service does not.
const UNSUPPORTED: [(&[u8], &str); 6] = [
    (b"__mcount_loc", "ftrace"),
    (b"__patchable_function_entries", "ftrace"),
    (b".call_sites", "call depth tracking"),
    (b".cfi_sites", "FineIBT"),
    (b".ibt_endbr_seal", "indirect branch tracking"),
    (b".klp.", "live patching"),
];

pub struct Module {
    name: String,
    counts: Counts,
    pub(crate) layout: Layout,
    pub(crate) tables: Tables,
}

impl Module {
    /// `content` is what the signature covers. This reads each symbol and relocation once.
    pub fn parse(content: &[u8], kernel: &Kernel<'_>) -> Result<Self, Refusal> {
        let object = Object::open(content)?;
        let name = name(&object)?;
        check_kernel(&object, kernel)?;
        check_patching(&object)?;
        let layout = Layout::new(&object, &kernel.format)?;
        check_symbols(&object)?;
        relocate::check_all(&object)?;
        let tables = Tables::find(&object, &layout, &kernel.format)?;
        Ok(Self {
            name,
            counts: items::count(&object, &layout, &tables)?,
            layout,
            tables,
        })
    }

    /// What a module asks of a kernel: its `vermagic`, and its size of `struct module`.
    pub fn built_for(content: &[u8]) -> Result<(&[u8], usize), Refusal> {
        built_for(&Object::open(content)?)
    }

    /// Letters, digits and punctuation other than quotes, `=` and commas.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// In whole pages. Linux adds its symbol tables to the two parts for data.
    pub fn size(&self, part: Part) -> usize {
        self.layout.size(part)
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Finds a missing symbol before Linux allocates anything.
    pub fn check_imports(
        &self,
        content: &[u8],
        mut is_exported: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), Refusal> {
        let object = Object::open(content)?;
        for symbol in object.symbols.iter().skip(1).filter(Symbol::is_undefined) {
            let name = object.symbol_name(&symbol)?;
            import(&symbol, name, is_exported(name).then_some(0))?;
        }
        Ok(())
    }
}

/// The value of an undefined symbol, given what the lookup found.
pub(crate) fn import(symbol: &Symbol, name: &[u8], found: Option<u64>) -> Result<u64, Refusal> {
    let is_optional = symbol.st_bind() == STB_WEAK || name == b"_GLOBAL_OFFSET_TABLE_";
    found
        .or(is_optional.then_some(symbol.st_value))
        .ok_or_else(|| {
            let name = name.escape_ascii();
            refusal!(
                UnknownSymbol,
                "neither the kernel nor a loaded module exports {name}"
            )
        })
}

fn modinfo<'a>(object: &Object<'a>, key: &str) -> Result<Option<&'a [u8]>, Refusal> {
    let section = object.find(".modinfo")?;
    let section = section.ok_or_else(|| refusal!(Malformed, "it has no .modinfo section"))?;
    let mut entries = section.bytes.split(|&byte| byte == 0);
    Ok(entries.find_map(|it| it.strip_prefix(key.as_bytes())?.strip_prefix(b"=")))
}

fn name(object: &Object<'_>) -> Result<String, Refusal> {
    let name = modinfo(object, "name")?.unwrap_or_default();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"'=,".contains(byte);
    require!(
        (1..=MAX_NAME).contains(&name.len()) && name.iter().all(is_plain),
        Malformed,
        ".modinfo gives no proper name"
    );
    Ok(name.iter().copied().map(char::from).collect())
}

fn built_for<'a>(object: &Object<'a>) -> Result<(&'a [u8], usize), Refusal> {
    let vermagic = modinfo(object, "vermagic")?;
    let vermagic = vermagic.ok_or_else(|| refusal!(Malformed, ".modinfo gives no vermagic"))?;
    let section = object.find(THIS_MODULE)?;
    let section = section.filter(|it| it.has_flag(SHF_ALLOC) && it.header.sh_type != SHT_NOBITS);
    let section = section.ok_or_else(|| refusal!(Malformed, "it has no {THIS_MODULE} section"))?;
    Ok((vermagic, section.bytes.len()))
}

fn check_kernel(object: &Object<'_>, kernel: &Kernel<'_>) -> Result<(), Refusal> {
    let (vermagic, struct_size) = built_for(object)?;
    require!(
        vermagic == kernel.vermagic,
        WrongKernel,
        "it was built for [{}], and the kernel is [{}]",
        vermagic.trim_ascii().escape_ascii(),
        kernel.vermagic.trim_ascii().escape_ascii()
    );
    require!(
        struct_size == kernel.module_struct_size,
        WrongKernel,
        "it was built with another config: struct module has {struct_size} bytes, not {}",
        kernel.module_struct_size
    );
    Ok(())
}

fn check_patching(object: &Object<'_>) -> Result<(), Refusal> {
    let livepatch = modinfo(object, "livepatch")?;
    require!(livepatch.is_none(), Unsupported, "it is a live patch");
    for section in object.sections().filter(|it| it.header.sh_size != 0) {
        if let Some((_, feature)) = UNSUPPORTED.iter().find(|it| section.name.starts_with(it.0)) {
            let name = section.name.escape_ascii();
            return Err(refusal!(
                Unsupported,
                "it was built for {feature} (section {name})"
            ));
        }
    }
    Ok(())
}

fn check_symbols(object: &Object<'_>) -> Result<(), Refusal> {
    for symbol in object.symbols.iter().skip(1) {
        let name = object.symbol_name(&symbol)?;
        let is_sound = match symbol.st_shndx {
            SHN_UNDEF | SHN_ABS => true,
            SHN_COMMON => name.starts_with(b"__gnu_lto"),
            index => usize::from(index) < object.section_count(),
        };
        let name = name.escape_ascii();
        require!(
            is_sound,
            Malformed,
            "symbol {name} is common, or lies in no section"
        );
    }
    Ok(())
}
