//! The table of modules, loaded or on their way in or out.

use alloc::format;
use alloc::vec::Vec;

use veil_abi::kci::{KCI_MAX_MODULES, KCI_REFUSED, KciProgress};
use veil_module::{Cause, Refusal};
use veil_service::{Error, Reply};

use crate::Facilities;
use crate::code::Code;
use crate::job::{Job, Task};
use crate::kernel::Kernel;
use crate::module::{Context, Identity, Module};

pub struct Modules {
    /// A module's number is its index plus one.
    slots: Vec<Option<Module>>,
    /// These count even what a full log has had to drop.
    pub approvals: u64,
    pub refusals: u64,
}

impl Modules {
    pub fn new() -> Self {
        Self {
            slots: Vec::with_capacity(KCI_MAX_MODULES),
            approvals: 0,
            refusals: 0,
        }
    }

    pub fn work(
        &mut self,
        mut job: Job<'_>,
        kernel: &Kernel,
        facilities: &Facilities,
    ) -> Result<KciProgress, Error> {
        if let (0, Task::Check { .. }) = (job.module, job.task) {
            let Some(index) = self.free_slot() else {
                let detail = format_args!("kci holds {KCI_MAX_MODULES} modules already");
                let refusal = Refusal::new(Cause::NoRoom, detail);
                let refusal = Identity::default().announce_refusal(refusal, facilities);
                self.refusals += 1;
                return Ok(job.progress(Err(refusal.into())));
            };
            self.slots[index] = Some(Module::default());
            job.module = index + 1;
        }

        // While it is worked on, a module is out of the table, which then holds just the others.
        let index = job.module.wrapping_sub(1);
        let module = self.slots.get_mut(index).and_then(Option::take);
        let mut module = module.ok_or(Error::BAD_REQUEST)?;
        let context = Context {
            facilities,
            kernel,
            others: self,
        };
        let was_loaded = module.is_loaded();
        let progress = module.work(&mut job, &context);
        self.approvals += u64::from(module.is_loaded() && !was_loaded);
        self.slots[index] = Some(module).filter(|module| !module.is_gone());
        self.refusals += u64::from(progress.is_ok_and(|progress| progress.state == KCI_REFUSED));
        progress
    }

    fn free_slot(&mut self) -> Option<usize> {
        if self.slots.len() < KCI_MAX_MODULES && self.slots.iter().all(Option::is_some) {
            self.slots.push(None);
        }
        self.slots.iter().position(Option::is_none)
    }

    pub fn all(&self) -> impl Iterator<Item = &Module> {
        self.slots.iter().flatten()
    }

    /// The code that may be linked against, called and patched: the kernel's first.
    pub fn approved<'a>(&'a self, kernel: &'a Kernel) -> impl Iterator<Item = &'a Code> {
        let modules = self.all().filter(|module| module.is_approved());
        [&kernel.code]
            .into_iter()
            .chain(modules.map(|module| &module.code))
    }

    pub fn approved_mut(&mut self) -> impl Iterator<Item = &mut Code> {
        let modules = self.slots.iter_mut().flatten();
        let approved = modules.filter(|module| module.is_approved());
        approved.map(|module| &mut module.code)
    }

    /// Each module of which ring 0 may be able to execute anything, with its number.
    pub fn loaded(&self) -> impl Iterator<Item = (usize, &Identity)> {
        (1..).zip(&self.slots).filter_map(|(number, slot)| {
            let module = slot.as_ref().filter(|module| module.is_loaded())?;
            Some((number, &module.identity))
        })
    }

    pub fn list(&self, after: usize, reply: &mut Reply<'_>) -> Result<(), Error> {
        for (number, identity) in self.loaded().filter(|&(number, _)| number > after) {
            let [name, hash, signer] = identity.fields();
            let line = format!("{number} {name} {hash} {signer}\n");
            if line.len() > reply.room() {
                break;
            }
            reply.push(line.as_bytes())?;
        }
        Ok(())
    }

    pub fn pages(&self) -> usize {
        self.all().map(Module::pages).sum()
    }
}
