use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use veil_formats::settings::VERIFIED_ROOT;

use super::{print, say};
use crate::image::{self, Monitor};
use crate::linux::{self, Linux, LinuxOptions};
use crate::modules::guest::Signatures;
use crate::project::{
    IMAGE_FILE, OWNER_KEY_FILE, OWNER_PUBLIC_KEY_FILE, Project, ProjectOptions, ROOT_FILE,
};
use crate::records::Records;
use crate::{debian, keys, root_disk};

#[derive(clap::Args)]
pub struct Options {
    /// Write the image here, and not to the project's veil.igvm
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Replace files that veilctl did not write
    #[arg(long)]
    pub force: bool,

    /// Print JSON, with everything that the digest depends on
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    pub image: ImageOptions,
}

#[derive(clap::Args)]
pub struct ImageOptions {
    #[command(flatten)]
    pub linux: LinuxOptions,

    /// Make Linux a plain SNP guest at VMPL0, with no monitor or services
    #[arg(long)]
    pub no_monitor: bool,
}

impl ImageOptions {
    pub fn monitor(&self) -> Monitor {
        if self.no_monitor {
            Monitor::Absent
        } else {
            Monitor::Present
        }
    }
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    let project = Project::open(project)?;
    check_project(&project, options.image.monitor())?;
    // Someone who only checks the digest may have the disk's record alone.
    if project.path(ROOT_FILE).exists() {
        debian::current_disk(&project)?;
    }
    let linux = Linux::load(&project, &options.image.linux)?;
    for warning in &linux.rules.warnings {
        say(format_args!("warning: {warning}"));
    }
    let built = image::build(&project, &linux, options.image.monitor())?;
    let output = options
        .output
        .clone()
        .unwrap_or_else(|| project.path(IMAGE_FILE));

    // Every place is claimed before any is written, so a refusal changes nothing.
    let image = image::claim(&output, options.force)?;
    let signatures = linux
        .signatures
        .as_ref()
        .map(|it| Signatures::claim(&project, options.force).map(|output| (it, output)));
    let signatures = signatures.transpose()?;

    // With its additions, the measured initrd exists nowhere else, and a host will need it.
    let mut initrd = linux.initrd.source;
    if !linux.initrd.bytes.is_empty() {
        let combined = output.with_extension("initrd");
        ensure!(
            combined != output && combined.canonicalize().ok() != initrd.canonicalize().ok(),
            "{} is where the completed initrd goes: name the image with --output",
            combined.display()
        );
        linux::claim_initrd(&combined, options.force)?.write(&linux.initrd.bytes)?;
        say(format_args!("wrote {}", combined.display()));
        initrd = combined;
    }
    if let Some((signatures, output)) = signatures {
        signatures.save(output)?;
    }
    image.write(&built.igvm)?;
    say(format_args!("wrote {}", output.display()));

    let digest = built.digest()?;
    if options.json {
        return print(json!({
            "digest": digest.to_string(),
            "image": output.to_string_lossy(),
            "kernel": linux.kernel.source.to_string_lossy(),
            "initrd": initrd.to_string_lossy(),
            "command_line": linux.command_line,
            "inputs": built.inputs,
        }));
    }
    print(digest)
}

/// Fails if the image would not be what its owner means.
pub fn check_project(project: &Project, monitor: Monitor) -> Result<()> {
    project.require()?;
    check_owner_key(project)?;
    check_deny_list(project, monitor)?;
    check_disks(project)?;
    check_root(project)
}

fn check_disks(project: &Project) -> Result<()> {
    let config = &project.config;
    ensure!(
        config.disk.0.is_empty() || (config.image.is_some() && config.handover.enabled),
        "a [[disk]] needs an [image], and handover.enabled"
    );
    let names = Vec::from_iter(config.disk.0.iter().map(|it| it.name.clone()));
    let records = Records::of(project);
    // The records of a project with no disk need not even be readable.
    let mut vms = records.vms().filter(|_| !names.is_empty());
    vms.try_for_each(|(machine, vm)| records.check_not_renamed(machine, &vm, &names))
}

/// Without host access the image is meant for a host that is not trusted.
fn check_root(project: &Project) -> Result<()> {
    let guest = &project.config.guest;
    let root = root_disk::setting(&project.config.command_line(""));
    ensure!(
        root.is_none_or(|it| it == VERIFIED_ROOT) || guest.host_access || guest.unverified_root,
        "guest.host_access is off, but the host could change the root disk, and so be root in the \
         guest. Put the disk under dm-verity; or, if this is meant, set guest.unverified_root = true"
    );
    Ok(())
}

/// Fails if the image would load modules that `kci.deny` lists.
fn check_deny_list(project: &Project, monitor: Monitor) -> Result<()> {
    let kci = &project.config.kci;
    ensure!(
        kci.deny.is_empty() || (kci.enabled && monitor == Monitor::Present),
        "kci is off, so the modules in kci.deny would load; \
         to allow that, pass --set 'kci.deny=[]'"
    );
    Ok(())
}

/// An owner who replaced only one half of the key would start a VM that locks them out.
fn check_owner_key(project: &Project) -> Result<()> {
    let [private, public] = [OWNER_KEY_FILE, OWNER_PUBLIC_KEY_FILE].map(|name| project.path(name));
    if project.config.keys.owner != Path::new(OWNER_PUBLIC_KEY_FILE) || !private.exists() {
        return Ok(());
    }
    let key = keys::read_private(&private)?.public_key();
    ensure!(
        public.exists() && key == keys::read_public(&public)?,
        "{1} does not hold the public half of {0}; to make that key the owner's, run \
         `veilctl key public {0} > {1}`",
        private.display(),
        public.display()
    );
    Ok(())
}
