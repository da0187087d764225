//! The lock, and what the service remembers of the kernel.
//!
//! The measured kernel locks itself before it runs anything else, so the service believes what it
//! says then, and nothing that it says later.

use veil_abi::kci::{
    KCI_ITEM_CALL, KCI_ITEM_EXPORT, KCI_ITEM_FUNCTION, KCI_ITEM_JUMP_LABEL, KCI_ITEM_TAIL_CALL,
    KCI_MODULE_FORMAT, KciItem, KciKernel,
};
use veil_module::{Cause, Format, Refusal};
use veil_service::{Frames, PAGE_SIZE};

use crate::Facilities;
use crate::area::{Area, Contents, List};
use crate::catalog::{Catalog, Site};
use crate::code::{Code, Text};
use crate::job::{Job, Offer, Stop, Task, incomplete_unless};

pub struct Kernel {
    pub facts: KciKernel,
    pub code: Code,
    trampoline: Area,
    read_only: Area,
    items: List,
    /// Where to go on taking ring 0's right to execute, until that is done.
    unlocked_from: Option<u64>,
}

impl Kernel {
    /// Only the first call's description counts.
    pub fn lock(
        kernel: &mut Option<Self>,
        job: &mut Job<'_>,
        facilities: &Facilities,
    ) -> Result<(), Stop> {
        if let (None, Task::Lock(facts)) = (&kernel, job.task) {
            *kernel = Some(Self::new(facts.get(), facilities.frames)?);
        }
        let kernel = kernel.as_mut().ok_or(Stop::Incomplete)?;
        kernel.advance(&mut job.offer, facilities.frames)?;
        let KciKernel {
            text_pages,
            read_only_pages,
            ..
        } = kernel.facts;
        facilities.announce(format_args!(
            "op=lock text_pages={text_pages} read_only_pages={read_only_pages}"
        ));
        Ok(())
    }

    fn new(facts: KciKernel, frames: Frames) -> Result<Self, Refusal> {
        if facts.module_format != KCI_MODULE_FORMAT || !format(&facts).has_room_for_all_fields() {
            let detail = "this Veil does not know the kernel's format of modules";
            return Err(Refusal::new(Cause::WrongKernel, detail));
        }
        let (size, items) = (|pages| pages as usize * PAGE_SIZE, facts.items as usize);
        let code = Code {
            core: Text {
                base: facts.text,
                area: Area::reserve(frames, size(facts.text_pages))?,
            },
            init: Text::default(),
            catalog: Catalog::reserve(frames, items, size(facts.catalog_pages))?,
        };
        Ok(Self {
            facts,
            code,
            trampoline: Area::reserve(frames, size(facts.trampoline_pages))?,
            read_only: Area::reserve(frames, size(facts.read_only_pages))?,
            items: List::reserve::<KciItem>(frames, items)?,
            unlocked_from: Some(0),
        })
    }

    fn advance(&mut self, offer: &mut Offer<'_>, frames: Frames) -> Result<(), Stop> {
        self.code.core.area.fill(offer, Contents::RunningCode)?;
        self.trampoline.fill(offer, Contents::RunningCode)?;
        self.read_only.fill(offer, Contents::Kept)?;
        self.code.catalog.area.fill(offer, Contents::Zeroed)?;
        self.items.area.fill(offer, Contents::Kept)?;
        let catalog = &mut self.code.catalog;
        self.items
            .visit(|_, item| add(catalog, item, &self.read_only))?;
        self.items.area.give_back()?;
        // The only error is that another vCPU is changing a frame.
        if let Some(Ok(next)) = self.unlocked_from.map(|from| frames.lock_execution(from)) {
            self.unlocked_from = next;
        }
        incomplete_unless(self.is_locked())
    }

    pub fn is_locked(&self) -> bool {
        self.unlocked_from.is_none()
    }

    pub fn return_thunk(&self) -> Option<u64> {
        Some(self.facts.return_thunk).filter(|&thunk| thunk != 0)
    }

    pub fn for_linking(&self) -> veil_module::Kernel<'_> {
        let facts = &self.facts;
        veil_module::Kernel {
            vermagic: facts
                .vermagic
                .split(|&byte| byte == 0)
                .next()
                .unwrap_or_default(),
            module_struct_size: facts.module_struct_size as usize,
            format: format(facts),
            features: &facts.features,
            return_thunk: self.return_thunk(),
            module_area: facts.module_area_start..facts.module_area_end,
            per_cpu_area: facts.per_cpu_start..facts.per_cpu_end,
        }
    }

    pub fn pages(&self) -> usize {
        let others = [&self.trampoline, &self.read_only, &self.items.area];
        self.code.pages() + others.map(Area::pages).iter().sum::<usize>()
    }
}

fn format(facts: &KciKernel) -> Format<'_> {
    Format {
        entry_sizes: facts.entry_sizes,
        unloaded_sections: &facts.unloaded_sections,
        sealed_sections: &facts.sealed_sections,
    }
}

fn add(catalog: &mut Catalog, item: KciItem, read_only: &[u8]) -> Result<(), Refusal> {
    let malformed = || Refusal::new(Cause::Malformed, format_args!("the kernel lists {item:x?}"));
    let site = match (item.kind, item.detail) {
        (KCI_ITEM_FUNCTION, _) => return catalog.add_function(item.address),
        (KCI_ITEM_EXPORT, length) => {
            let rest = read_only.get(item.value as usize..).unwrap_or_default();
            let name = rest.get(..length as usize).ok_or_else(malformed)?;
            return catalog.add_export(name, item.address);
        }
        (KCI_ITEM_JUMP_LABEL, size @ (2 | 5)) => Site::JumpLabel {
            target: item.value,
            size: size as u8,
        },
        (KCI_ITEM_CALL, 0) => Site::Call,
        (KCI_ITEM_TAIL_CALL, 0) => Site::TailCall,
        (KCI_ITEM_TAIL_CALL, condition @ 0x80..=0x8f) => Site::tail_call(Some(condition as u8)),
        _ => return Err(malformed()),
    };
    catalog.add_site(item.address, site)
}
