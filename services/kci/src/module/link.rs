//! Makes a module's text and catalog from its checked file.

use veil_abi::kci::{KciPatch, KciPlacement};
use veil_module::{
    Cause, Counts, Item, Linker, MAX_SECTIONS, Part, Placement, Refusal, Surroundings,
};

use super::{Context, Module};
use crate::area::{Area, List};
use crate::catalog::{Catalog, Site};
use crate::code::{Code, Text};
use crate::job::{STEP_BYTES, Stop, incomplete_unless};
use crate::patch::Instruction;

pub struct Link(Linker);

fn items(counts: Counts) -> usize {
    counts.exports + counts.functions + counts.jump_labels + counts.static_calls
}

pub fn catalog_size(counts: Counts) -> usize {
    Catalog::size_for(items(counts), counts.export_name_bytes)
}

impl Link {
    /// Checks the placement, and reserves the module's areas.
    pub fn new(
        module: &mut Module,
        &KciPlacement {
            bases,
            sizes,
            per_cpu,
            sites,
            sections,
        }: &KciPlacement,
        context: &Context<'_>,
    ) -> Result<Self, Refusal> {
        let (kernel, frames) = (context.kernel.for_linking(), context.facilities.frames);
        // Parsed again, so that the heap need not hold the layout of every module that waits.
        let parsed = veil_module::Module::parse(&module.file[..module.length], &kernel)?;
        let counts = parsed.counts();
        let linker = Linker::new(parsed, &Placement { bases, per_cpu }, &kernel)?;

        for part in [Part::Text, Part::InitText, Part::ReadOnly] {
            let (given, needed) = (sizes[part as usize], linker.module().size(part));
            if given != needed as u64 {
                let detail = format_args!("{part:?} has {given} bytes, but needs {needed}");
                return Err(Refusal::new(Cause::BadPlacement, detail));
            }
        }
        for range in Part::ALL.map(|part| linker.range(part)) {
            if context
                .others
                .all()
                .any(|other| other.code.overlaps(&range))
            {
                let detail = format_args!("{range:#x?} overlaps the text of another module");
                return Err(Refusal::new(Cause::BadPlacement, detail));
            }
        }
        if sites > (counts.jump_labels + counts.static_calls) as u64
            || sections > MAX_SECTIONS as u64
        {
            let detail = "Linux names more patch sites or sections than the module has";
            return Err(Refusal::new(Cause::BadPlacement, detail));
        }

        let area = |part| Area::reserve(frames, linker.module().size(part));
        let text = |part| {
            let base = bases[part as usize];
            area(part).map(|area| Text { base, area })
        };
        module.code = Code {
            core: text(Part::Text)?,
            init: text(Part::InitText)?,
            catalog: Catalog::reserve(frames, items(counts), catalog_size(counts))?,
        };
        module.sites = List::reserve::<KciPatch>(frames, sites as usize)?;
        module.sections = List::reserve::<u64>(frames, sections as usize)?;
        module.read_only = area(Part::ReadOnly)?;
        Ok(Self(linker))
    }

    /// Otherwise the module's text and its data would disagree on where a section is.
    pub fn check_section(&self, index: usize, address: u64) -> Result<(), Refusal> {
        match self.0.section_address(index) {
            Some(expected) if expected != address => {
                let detail = format_args!("section {index} is at {address:#x}, not {expected:#x}");
                Err(Refusal::new(Cause::BadPlacement, detail))
            }
            _ => Ok(()),
        }
    }

    pub fn write_text(
        &mut self,
        content: &[u8],
        code: &mut Code,
        context: &Context<'_>,
    ) -> Result<(), Stop> {
        let mut text = veil_module::Text {
            core: &mut code.core.area,
            init: &mut code.init.area,
        };
        let catalog = &mut code.catalog;
        let mut recorder = Recorder { catalog, context };
        let kernel = context.kernel.for_linking();
        incomplete_unless(
            self.0
                .step(content, &kernel, &mut text, &mut recorder, STEP_BYTES)?,
        )
    }
}

/// Linux has set the module's sites in its own version of the text, and expects to find them so.
pub fn set_site(patch: KciPatch, code: &mut Code, context: &Context<'_>) -> Result<(), Refusal> {
    let refusal = || {
        let KciPatch { address, target } = patch;
        let detail = format_args!("no patch site at {address:#x} may lead to {target:#x}");
        Refusal::new(Cause::BadPlacement, detail)
    };
    let site = code.site(patch.address).ok_or_else(refusal)?;
    let is_function = |target| {
        code.has_function(target) || context.approved().any(|code| code.has_function(target))
    };
    let new = Instruction::new(site, patch, context.kernel, is_function).ok_or_else(refusal)?;
    let place = code.bytes_mut(patch.address, new.bytes().len());
    place.ok_or_else(refusal)?.copy_from_slice(new.bytes());
    Ok(())
}

struct Recorder<'a> {
    catalog: &'a mut Catalog,
    context: &'a Context<'a>,
}

impl Surroundings for Recorder<'_> {
    fn resolve(&mut self, name: &[u8]) -> Option<u64> {
        self.context.export(name)
    }

    fn found(&mut self, item: Item<'_>) -> Result<(), Refusal> {
        let (address, site) = match item {
            Item::Export { name, address } => return self.catalog.add_export(name, address),
            Item::Function { address } => return self.catalog.add_function(address),
            Item::Trampoline { address } => (address, Site::TailCall),
            Item::JumpLabel {
                address,
                target,
                size,
                ..
            } => (address, Site::JumpLabel { target, size }),
            Item::StaticCall {
                address,
                tail: false,
                ..
            } => (address, Site::Call),
            Item::StaticCall {
                address, condition, ..
            } => (address, Site::tail_call(condition)),
        };
        self.catalog.add_site(address, site)
    }
}
