//! Runs kci's own checks on modules, with made-up addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use veil_module::{
    Approval, Cause, Fingerprint, Format, Item, Kernel, Linker, MAX_FILE_SIZE, Module, ModuleHash,
    Part, Placement, Refusal, Surroundings, Text, Trust, Verifier,
};

use super::guest;
use crate::files::Limit;
use crate::linux::BootFile;

const KERNEL_TEXT: u64 = 0xffff_ffff_8100_0000;
const MODULE_AREA: Range<u64> = 0xffff_ffff_c000_0000..0xffff_ffff_ff00_0000;
const PER_CPU_AREA: Range<u64> = 0..1 << 30;
/// Every CPU feature, so that nearly every alternative is applied, and so checked.
const FEATURES: [u32; 32] = [u32::MAX; 32];
const BUILT_IN: &str = "vmlinux";

pub struct Verdict {
    /// The module's hash, unless the file was too large to read.
    pub hash: Option<ModuleHash>,
    /// Its signer, once the signature has passed.
    pub signer: Option<Fingerprint>,
    pub outcome: Result<Approved, Refusal>,
}

impl Verdict {
    /// What the service says of a file over [`MAX_FILE_SIZE`].
    pub fn too_large() -> Self {
        let detail = format!("the file is over the limit of {} MiB", MAX_FILE_SIZE >> 20);
        Self {
            hash: None,
            signer: None,
            outcome: Err(Refusal::new(Cause::TooLarge, detail)),
        }
    }
}

pub struct Approved {
    pub name: String,
    /// The modules that must be loaded before it.
    pub needs: BTreeSet<String>,
}

/// What is known of the kernel without a VM.
enum Target {
    Veils {
        vermagic: Vec<u8>,
        struct_size: usize,
    },
    /// Of another kernel, only the release.
    Other { release: Vec<u8> },
}

pub struct Rehearsal {
    trust: Trust,
    target: Target,
    /// Who exports each symbol: the kernel, one of its modules, or one that was approved here.
    exporters: BTreeMap<Vec<u8>, String>,
}

impl Rehearsal {
    pub fn new(trust: Trust, kernel: &BootFile) -> Result<Self> {
        let (target, exporters) = if let Some(known) = kernel.with_veils_patches() {
            let sample = guest::sample(&known)?;
            let (vermagic, struct_size) = Module::built_for(&sample)?;
            let vermagic = vermagic.to_vec();
            (
                Target::Veils {
                    vermagic,
                    struct_size,
                },
                exports(&known.headers()?)?,
            )
        } else {
            let release = kernel.kernel_release()?.to_vec();
            (Target::Other { release }, BTreeMap::new())
        };
        Ok(Self {
            trust,
            target,
            exporters,
        })
    }

    pub fn knows_the_kernel(&self) -> bool {
        matches!(self.target, Target::Veils { .. })
    }

    /// Returns kci's verdict. Later modules may use the exports of one that is approved.
    pub fn judge(&mut self, file: &[u8]) -> Verdict {
        let mut verifier = Verifier::new(&self.trust, file);
        let checked = loop {
            if let Some(checked) = verifier.step(&self.trust, file, usize::MAX) {
                break checked;
            }
        };
        Verdict {
            hash: Some(checked.hash),
            signer: checked.outcome.as_ref().ok().map(|it| it.signer),
            outcome: checked
                .outcome
                .and_then(|Approval { length, .. }| self.link(&file[..length])),
        }
    }

    fn link(&mut self, content: &[u8]) -> Result<Approved, Refusal> {
        let (vermagic, module_struct_size) = match &self.target {
            Target::Veils {
                vermagic,
                struct_size,
            } => (vermagic.clone(), *struct_size),
            Target::Other { release } => {
                let (vermagic, struct_size) = Module::built_for(content)?;
                let options = vermagic.iter().skip_while(|&&byte| byte != b' ');
                (
                    release.iter().chain(options).copied().collect(),
                    struct_size,
                )
            }
        };
        let kernel = Kernel {
            vermagic: &vermagic,
            module_struct_size,
            format: Format::LINUX_6_12,
            features: &FEATURES,
            return_thunk: Some(KERNEL_TEXT),
            module_area: MODULE_AREA,
            per_cpu_area: PER_CPU_AREA,
        };
        let module = Module::parse(content, &kernel)?;
        let name = module.name().to_owned();
        let mut symbols = Symbols {
            rehearsal: self,
            needs: BTreeSet::new(),
            exports: Vec::new(),
        };
        module.check_imports(content, |name| symbols.resolve(name).is_some())?;

        let [mut core, mut init] = [Part::Text, Part::InitText].map(|it| vec![0; module.size(it)]);
        let placement = Placement {
            bases: Part::ALL.map(|it| MODULE_AREA.start + it as u64 * MAX_FILE_SIZE as u64),
            per_cpu: PER_CPU_AREA.start,
        };
        let mut linker = Linker::new(module, &placement, &kernel)?;
        let mut text = Text {
            core: &mut core,
            init: &mut init,
        };
        while !linker.step(content, &kernel, &mut text, &mut symbols, usize::MAX)? {}

        let Symbols { needs, exports, .. } = symbols;
        self.exporters
            .extend(exports.into_iter().map(|symbol| (symbol, name.clone())));
        Ok(Approved { name, needs })
    }
}

struct Symbols<'a> {
    rehearsal: &'a Rehearsal,
    needs: BTreeSet<String>,
    exports: Vec<Vec<u8>>,
}

impl Surroundings for Symbols<'_> {
    fn resolve(&mut self, name: &[u8]) -> Option<u64> {
        let exporter = self.rehearsal.exporters.get(name);
        self.needs
            .extend(exporter.filter(|it| *it != BUILT_IN).cloned());
        (exporter.is_some() || !self.rehearsal.knows_the_kernel()).then_some(KERNEL_TEXT)
    }

    fn found(&mut self, item: Item<'_>) -> Result<(), Refusal> {
        if let Item::Export { name, .. } = item {
            self.exports.push(name.to_vec());
        }
        Ok(())
    }
}

/// Each line of Kbuild's list has a checksum, a symbol and its module's path, between tabs.
fn exports(headers: &Path) -> Result<BTreeMap<Vec<u8>, String>> {
    let path = headers.join("Module.symvers");
    let text = Limit::TEXT.read_text(&path)?;
    let exports = text.lines().map(|line| {
        let mut fields = line.split('\t').skip(1);
        let (symbol, module) = (fields.next()?, fields.next()?.rsplit('/').next()?);
        Some((symbol.into(), module.replace('-', "_")))
    });
    let exports: Option<_> = exports.collect();
    exports.with_context(|| format!("{} is damaged", path.display()))
}
