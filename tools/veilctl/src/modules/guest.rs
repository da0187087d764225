//! The modules of a kernel with Veil's patches. They are kept unsigned, and each project signs
//! them on their way into its initrd.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha384};
use veil_module::signature::HashKind;

use super::certificates::Certificate;
use super::signer::Signer;
use crate::files::{self, Limit, Output, walk};
use crate::kernel::Kernel;
use crate::linux::Entry;
use crate::project::{Project, SIGNATURES_FILE};

/// The modules' folder. The archive has no entry for `lib`, which in many initrds is a link.
const IN_THE_GUEST: &str = "lib/modules";
const VERSION: u32 = 1;

/// The modules' signatures, with which someone who lacks the private key gets the same digest.
#[derive(Debug, Serialize, Deserialize)]
pub struct Signatures {
    version: u32,
    /// The certificate's fingerprint.
    signer: String,
    /// What follows each module, in hex, by the module's hash.
    trailers: BTreeMap<String, String>,
}

impl Signatures {
    fn parse(text: &str) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_str(text)?;
        let version = &value["version"];
        ensure!(
            *version == VERSION,
            "this veilctl reads version {VERSION}, not {version}"
        );
        Ok(serde_json::from_value(value)?)
    }

    fn load(project: &Project, certificates: &[Certificate]) -> Result<Self> {
        let path = project.path(SIGNATURES_FILE);
        let signatures = Self::parse(&Limit::TEXT.read_text(&path)?);
        let signatures = signatures.with_context(|| path.display().to_string())?;
        let mut fingerprints = certificates.iter().map(|it| it.key.fingerprint.to_string());
        ensure!(
            fingerprints.any(|it| it == signatures.signer),
            "kci.certificates lacks the signer of {}",
            path.display()
        );
        Ok(signatures)
    }

    /// Reserves the project's file of signatures for writing.
    pub fn claim(project: &Project, force: bool) -> Result<Output> {
        let path = project.path(SIGNATURES_FILE);
        Output::claim(&path, force, Limit::TEXT, "a list of signatures", |old| {
            files::to_text(&path, old).is_ok_and(|text| Self::parse(&text).is_ok())
        })
    }

    pub fn save(&self, output: Output) -> Result<()> {
        output.write((serde_json::to_string_pretty(self)? + "\n").as_bytes())
    }
}

pub fn add_modules(
    project: &Project,
    kernel: &Kernel,
    certificates: &[Certificate],
    entries: &mut Vec<Entry>,
) -> Result<Signatures> {
    let key = project.path(&project.config.kci.signing_key);
    let no_key = || {
        format!(
            "cannot sign the guest's modules without {}; to reach a VM without that key, use \
             --digest, or the {SIGNATURES_FILE} that `veilctl build` wrote for its image",
            key.display()
        )
    };
    let signer = key
        .exists()
        .then(|| Signer::new(&key, certificates, "kci.certificates"));
    let signer = signer
        .transpose()
        .context("cannot sign the guest's modules with kci.signing_key")?;
    let mut signatures = match &signer {
        Some(signer) => Signatures {
            version: VERSION,
            signer: signer.certificate.key.fingerprint.to_string(),
            trailers: BTreeMap::new(),
        },
        None => Signatures::load(project, certificates).with_context(no_key)?,
    };

    let config = &project.config;
    let root = kernel.modules(config.guest.all_modules || config.has_root_disk())?;
    let paths = walk(&root)?;
    let read = |path: &PathBuf| -> Result<_> {
        let bytes = (!path.is_dir())
            .then(|| Limit::MODULE.read(path))
            .transpose()?;
        let module = bytes.as_deref().filter(|_| is_module(path));
        let hash = module.map(|it| hex::encode(Sha384::digest(it)));
        let trailer =
            (signer.as_ref().zip(module)).map(|(it, module)| it.trailer(module, HashKind::Sha384));
        Ok((bytes, hash, trailer.transpose()?))
    };
    for (path, file) in paths.iter().zip(map_on_all_cores(&paths, read)) {
        let name = Path::new(IN_THE_GUEST).join(path.strip_prefix(&root)?);
        let name = name.to_string_lossy();
        let name = name.trim_end_matches('/');
        let (Some(mut bytes), hash, trailer) = file? else {
            entries.push(Entry::folder(name));
            continue;
        };
        if let Some(hash) = hash {
            (signatures.trailers).extend(trailer.map(|it| (hash.clone(), hex::encode(it))));
            let trailer = signatures
                .trailers
                .get(&hash)
                .and_then(|it| hex::decode(it).ok());
            let trailer = trailer.with_context(|| format!("{SIGNATURES_FILE} lacks this {name}"));
            bytes.extend(trailer.with_context(no_key)?);
        }
        entries.push(Entry::file(name, 0o644, bytes));
    }
    Ok(signatures)
}

/// Keeps the order. Signing is most of what a run does before its VM starts.
fn map_on_all_cores<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let shares = items.chunks(items.len().div_ceil(cores).max(1));
    let do_share = &|share: &[T]| Vec::from_iter(share.iter().map(&work));
    thread::scope(|scope| {
        let start = |share| scope.spawn(move || do_share(share));
        let threads = Vec::from_iter(shares.map(start)).into_iter();
        Vec::from_iter(threads.flat_map(|it| it.join().expect("signing panicked")))
    })
}

/// Any one of the modules, which shows what the kernel asks of them all.
pub fn sample(kernel: &Kernel) -> Result<Vec<u8>> {
    let root = kernel.modules(false)?;
    let found = walk(&root)?.into_iter().find(|path| is_module(path));
    Limit::MODULE.read(&found.with_context(|| format!("{} holds no module", root.display()))?)
}

fn is_module(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "ko")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_signatures_is_read_and_another_is_named() {
        let sample = include_str!("../../tests/samples/veil-1.signatures");
        let signatures = Signatures::parse(sample).unwrap();
        let trailer = hex::decode(signatures.trailers.values().next().unwrap()).unwrap();
        assert!(trailer.ends_with(veil_module::signature::MARKER));
        let error = Signatures::parse(r#"{"version": 2}"#).unwrap_err();
        assert!(error.to_string().ends_with("version 1, not 2"), "{error}");
    }
}
