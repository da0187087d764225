//! The life of one module: checked, linked, running, and given back.

mod identity;
mod link;

use alloc::boxed::Box;

use veil_abi::kci::{KCI_MAX_FILE_SIZE, KciPlacement, KciProgress};
use veil_module::{Cause, Refusal, Verifier};
use veil_service::{Error, PAGE_SIZE};

pub use self::identity::Identity;
use self::link::Link;
use crate::Facilities;
use crate::area::{Area, Contents, List};
use crate::code::Code;
use crate::job::{Job, Offer, STEP_BYTES, Stop, Task};
use crate::kernel::Kernel;
use crate::modules::Modules;

pub struct Context<'a> {
    pub facilities: &'a Facilities,
    pub kernel: &'a Kernel,
    pub others: &'a Modules,
}

impl Context<'_> {
    fn approved(&self) -> impl Iterator<Item = &Code> {
        self.others.approved(self.kernel)
    }

    fn export(&self, name: &[u8]) -> Option<u64> {
        self.approved().find_map(|code| code.catalog.export(name))
    }
}

#[derive(Default)]
#[expect(
    clippy::large_enum_variant,
    reason = "every slot has room for a verifier, so that checking allocates none"
)]
enum Stage {
    #[default]
    New,
    Checking(Option<Verifier>),
    Checked,
    Linking(Box<Link>),
    /// The text is complete, and is becoming executable.
    Granting,
    Running,
    Leaving(Option<Refusal>),
    Gone,
}

#[derive(Default)]
pub struct Module {
    stage: Stage,
    pub identity: Identity,
    was_approved: bool,
    /// Linux cannot write this copy, so what is linked is what was checked.
    file: Area,
    /// The file's size and, once it is checked, how much of it is signed.
    length: usize,
    catalog_size: usize,
    pub code: Code,
    sites: List,
    sections: List,
    read_only: Area,
}

impl Module {
    pub fn work(&mut self, job: &mut Job<'_>, context: &Context<'_>) -> Result<KciProgress, Error> {
        let offer = &mut job.offer;
        let outcome = match (job.task, &self.stage) {
            (_, Stage::Leaving(_)) => Ok(()),
            (Task::Check { size }, Stage::New | Stage::Checking(_)) => {
                self.check(size, offer, context)
            }
            // A linker is too large for the heap to hold many.
            (Task::Link(_), Stage::Checked) if context.others.all().any(Self::is_linking) => {
                return Err(Error::BUSY);
            }
            (Task::Link(placement), Stage::Checked | Stage::Linking(_) | Stage::Granting) => {
                self.link(&placement, offer, context)
            }
            (Task::EndInit, Stage::Running) => self.code.init.area.give_back(),
            (Task::Release, _) => {
                if !self.was_approved && context.facilities.host.can_announce_routine() {
                    self.identity
                        .announce_verdict("withdrawn", context.facilities);
                }
                self.stage = Stage::Leaving(None);
                Ok(())
            }
            _ => return Err(Error::BAD_REQUEST),
        };
        let outcome = match outcome {
            Err(Stop::Refused(refusal)) => {
                let refusal = self.identity.announce_refusal(refusal, context.facilities);
                self.stage = Stage::Leaving(Some(refusal));
                self.leave(context.facilities)
            }
            _ if matches!(self.stage, Stage::Leaving(_)) => self.leave(context.facilities),
            outcome => outcome,
        };
        let mut progress = job.progress(outcome);
        if matches!(self.stage, Stage::Checked) {
            progress.length = self.length as u32;
            progress.catalog_pages = self.catalog_size.div_ceil(PAGE_SIZE) as u32;
        }
        Ok(progress)
    }

    fn check(
        &mut self,
        size: u64,
        offer: &mut Offer<'_>,
        context: &Context<'_>,
    ) -> Result<(), Stop> {
        let Facilities { frames, trust, .. } = context.facilities;
        if matches!(self.stage, Stage::New) {
            if size > KCI_MAX_FILE_SIZE {
                let limit = KCI_MAX_FILE_SIZE >> 20;
                let detail =
                    format_args!("the file has {size} bytes, and the limit is {limit} MiB");
                return Err(Refusal::new(Cause::TooLarge, detail).into());
            }
            self.length = size as usize;
            self.file = Area::reserve(*frames, self.length)?;
            self.stage = Stage::Checking(None);
        }
        if let Stage::Checking(verifier) = &mut self.stage {
            self.file.fill(offer, Contents::Kept)?;
            let file = &self.file[..self.length];
            let verifier = verifier.get_or_insert_with(|| Verifier::new(trust, file));
            let checked = verifier
                .step(trust, file, STEP_BYTES)
                .ok_or(Stop::Incomplete)?;
            self.identity.hash = Some(checked.hash);
            let approval = checked.outcome?;
            self.identity.signer = Some(approval.signer);
            self.length = approval.length;
        }

        let content = &self.file[..self.length];
        let parsed = veil_module::Module::parse(content, &context.kernel.for_linking())?;
        self.identity.name = Some(parsed.name().into());
        parsed.check_imports(content, |name| context.export(name).is_some())?;
        self.catalog_size = link::catalog_size(parsed.counts());
        self.stage = Stage::Checked;
        Ok(())
    }

    fn link(
        &mut self,
        placement: &KciPlacement,
        offer: &mut Offer<'_>,
        context: &Context<'_>,
    ) -> Result<(), Stop> {
        if matches!(self.stage, Stage::Checked) {
            self.stage = Stage::Linking(Box::new(Link::new(self, placement, context)?));
        }
        if let Stage::Linking(link) = &mut self.stage {
            self.code.core.area.fill(offer, Contents::Kept)?;
            self.code.init.area.fill(offer, Contents::Kept)?;
            self.code.catalog.area.fill(offer, Contents::Zeroed)?;
            self.sites.area.fill(offer, Contents::Kept)?;
            self.sections.area.fill(offer, Contents::Kept)?;
            (self.sections).visit(|index, address| link.check_section(index, address))?;
            link.write_text(&self.file[..self.length], &mut self.code, context)?;
            self.sites
                .visit(|_, patch| link::set_site(patch, &mut self.code, context))?;
            if !context.facilities.host.can_announce() {
                return Err(identity::no_room_for_verdict().into());
            }
            // Last, since a refusal wipes what was taken, and Linux needs this to back out.
            self.read_only.fill(offer, Contents::Kept)?;

            self.identity
                .announce_verdict("approved", context.facilities);
            self.was_approved = true;
            self.stage = Stage::Granting;
        }
        self.code.core.area.allow_execution()?;
        self.code.init.area.allow_execution()?;
        self.sites.area.give_back()?;
        self.sections.area.give_back()?;
        self.file.give_back()?;
        self.stage = Stage::Running;
        Ok(())
    }

    fn leave(&mut self, facilities: &Facilities) -> Result<(), Stop> {
        self.code.core.area.give_back()?;
        self.code.init.area.give_back()?;
        self.code.catalog.area.give_back()?;
        self.sites.area.give_back()?;
        self.sections.area.give_back()?;
        self.read_only.give_back()?;
        self.file.give_back()?;
        if self.was_approved {
            self.identity.announce_unload(facilities);
        }
        match core::mem::replace(&mut self.stage, Stage::Gone) {
            Stage::Leaving(Some(refusal)) => Err(refusal.into()),
            _ => Ok(()),
        }
    }

    fn is_linking(&self) -> bool {
        matches!(self.stage, Stage::Linking(_))
    }

    pub fn is_approved(&self) -> bool {
        matches!(self.stage, Stage::Granting | Stage::Running)
    }

    /// Also while it leaves, since Linux could stop halfway through that.
    pub fn is_loaded(&self) -> bool {
        self.was_approved
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.stage, Stage::Gone)
    }

    pub fn pages(&self) -> usize {
        let others = [
            &self.file,
            &self.sites.area,
            &self.sections.area,
            &self.read_only,
        ];
        self.code.pages() + others.map(Area::pages).iter().sum::<usize>()
    }
}
