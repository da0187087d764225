//! From a project to its image.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha384};
use veil_abi::config::{self, BootConfig, PublicKey};
use veil_abi::layout;
use veil_formats::settings::{GUEST_BOOT, GUEST_ROOT};
use veil_igvm::{Image, LaunchDigest, Ovmf, Policy, Program, Trusted};
use veil_module::signature::Algorithm;
use zerocopy::FromZeros;

use crate::files::{Limit, Output};
use crate::linux::{BootFile, Linux};
use crate::modules::certificates::{self, Certificate};
use crate::project::{Project, installed};
use crate::{keys, ovmf, root_disk};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Monitor {
    Present,
    /// Linux is a plain SNP guest.
    Absent,
}

pub struct Built {
    pub igvm: Vec<u8>,
    /// Everything that the digest depends on, a line each.
    pub inputs: Vec<String>,
}

impl Built {
    pub fn digest(&self) -> Result<LaunchDigest> {
        Ok(veil_igvm::measure(&self.igvm)?.digest)
    }
}

/// Takes a place for an image, where only an image of Veil may be already.
pub fn claim(path: &Path, force: bool) -> Result<Output> {
    Output::claim(path, force, Limit::IMAGE, "an image of Veil", |old| {
        veil_igvm::config(old).is_ok_and(|it| it.is_some())
    })
}

pub fn build(project: &Project, linux: &Linux, monitor: Monitor) -> Result<Built> {
    project.require()?;
    let mut inputs = Inputs::default();
    let firmware = |name| installed(&format!("share/veil/firmware/{name}.elf"));
    let is_rsa = |it: &Certificate| it.key.public.algorithm() == Algorithm::Rsa;
    let trusted = match monitor {
        Monitor::Absent => None,
        Monitor::Present => {
            let services = match &project.config.firmware.services {
                Some(path) => project.path(path),
                // RSA is trusted only by the VMs that need it.
                None if linux.certificates.iter().any(is_rsa) => firmware("services-rsa")?,
                None => firmware("services")?,
            };
            Some(Trusted {
                monitor: inputs.program("monitor", &firmware("monitor")?, layout::MONITOR)?,
                gate: inputs.program("gate", &firmware("gate")?, layout::GATE)?,
                services: inputs.program("services", &services, layout::SERVICES)?,
            })
        }
    };
    let ovmf = inputs.ovmf(project, linux)?;
    let image = Image {
        trusted,
        loader: inputs.program("loader", &firmware("loader")?, layout::LOADER)?,
        config: boot_config(project, linux, monitor, ovmf.as_ref(), &mut inputs)?,
        ovmf,
        policy: Policy {
            debug: project.config.policy.debug,
        },
    };
    Ok(Built {
        igvm: image.serialize()?,
        inputs: inputs.0,
    })
}

fn boot_config(
    project: &Project,
    linux: &Linux,
    monitor: Monitor,
    ovmf: Option<&Ovmf>,
    inputs: &mut Inputs,
) -> Result<Box<BootConfig>> {
    let config = &project.config;
    let mut boot = Box::new(BootConfig::new_zeroed());
    boot.kernel = inputs.boot_file("kernel", &linux.kernel);
    let initrd_name = if config.guest.run.is_empty() {
        "initrd"
    } else {
        "initrd with guest.run"
    };
    boot.initrd = inputs.boot_file(initrd_name, &linux.initrd);

    let command_line = &linux.command_line;
    put_text(&mut boot.command_line, command_line).context("guest.command_line")?;
    inputs.0.push(format!("command line: {command_line}"));

    boot.owner_key = inputs.key("keys.owner", &project.path(&config.keys.owner))?;
    for (place, path) in boot.reader_keys.iter_mut().zip(&config.keys.readers.0) {
        *place = inputs.key("keys.readers", &project.path(path))?;
    }
    boot.reader_key_count = config.keys.readers.0.len() as u8;

    let mut settings = config.settings();
    if config.log.enabled {
        settings.extend(linux.rules.settings());
    }
    settings.extend(root_disk::setting(command_line).map(|it| format!("{GUEST_ROOT}={it}")));
    settings.extend(ovmf.map(|it| format!("{GUEST_BOOT}={}", ovmf::setting(it))));
    inputs.0.push(format!("settings: {}", settings.join(" ")));
    for certificate in &linux.certificates {
        inputs.0.push(format!("kci.certificates: {certificate}"));
    }
    if config.kci.enabled {
        settings.push(certificates::setting(&linux.certificates));
    }
    put_text(&mut boot.settings, &settings.join("\n"))
        .context("kci.certificates, kci.deny and firmware.settings")?;
    if monitor == Monitor::Present {
        boot.service_memory = config.service_memory();
        boot.service_cpus = config.service_cpus();
        inputs.0.push(format!(
            "memory for services: {} bytes",
            boot.service_memory
        ));
    }
    Ok(boot)
}

/// Leaves at least one NUL behind the text.
fn put_text(field: &mut [u8], text: &str) -> Result<()> {
    ensure!(
        text.len() < field.len(),
        "too long: with Veil's own part it has {} bytes, and the image has room for {}",
        text.len(),
        field.len() - 1
    );
    field[..text.len()].copy_from_slice(text.as_bytes());
    Ok(())
}

/// Reads the image's files, and notes each so that two builds can be compared.
#[derive(Default)]
struct Inputs(Vec<String>);

impl Inputs {
    fn note(&mut self, name: &str, path: &Path, bytes: &[u8]) -> [u8; 48] {
        let hash = Sha384::digest(bytes);
        let start = hex::encode(&hash[..8]);
        self.0
            .push(format!("{name}: {} (SHA-384 {start}...)", path.display()));
        hash.into()
    }

    fn program(&mut self, name: &str, path: &Path, room: Range<u64>) -> Result<Program> {
        let bytes = Limit::IMAGE.read(path).context(name.to_owned())?;
        self.note(name, path, &bytes);
        Program::load(&bytes, room).with_context(|| format!("{name}: {}", path.display()))
    }

    fn ovmf(&mut self, project: &Project, linux: &Linux) -> Result<Option<Ovmf>> {
        let Some(path) = ovmf::path(project)? else {
            return Ok(None);
        };
        let bytes = Limit::IMAGE.read(&path).context("guest.ovmf")?;
        self.note("OVMF", &path, &bytes);
        let ovmf = ovmf::prepare(&bytes, &project.config, linux).map(Some);
        ovmf.with_context(|| format!("guest.ovmf: {}", path.display()))
    }

    fn boot_file(&mut self, name: &str, file: &BootFile) -> config::BootFile {
        config::BootFile {
            size: file.bytes.len() as u64,
            sha384: self.note(name, &file.source, &file.bytes),
        }
    }

    fn key(&mut self, name: &str, path: &Path) -> Result<PublicKey> {
        let point = keys::to_point(&keys::read_public(path).context(name.to_owned())?);
        self.0.push(format!(
            "{name}: {} (point {}...)",
            path.display(),
            hex::encode(&point[..8])
        ));
        Ok(point)
    }
}
