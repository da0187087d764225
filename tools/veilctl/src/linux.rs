//! The kernel and initrd that the host hands to the loader.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cpio::newc;
use veil_abi::log::LOG_RULES_PATH;
use veil_formats::settings::VERIFIED_ROOT;

use crate::debian::Record;
use crate::files::{Limit, Output};
use crate::kernel::{self, Kernel};
use crate::modules::certificates::{self, Certificate};
use crate::modules::guest::{self, Signatures};
use crate::project::{Project, installed};
use crate::root_disk;
use crate::rules::Rules;

const DEFAULT_KERNEL: &str = "share/veil/guest/bzImage";
/// Where the kernel finds the certificates when it checks modules itself.
const CERTIFICATES: &str = "etc/veil/module-certificates.der";
const FIRST_FOLDERS: [&str; 2] = ["etc", "etc/veil"];

#[derive(clap::Args)]
pub struct LinuxOptions {
    /// Another bzImage than the project's
    #[arg(long, value_name = "FILE", global = true)]
    pub kernel: Option<PathBuf>,

    /// Another initrd than the project's
    #[arg(long, value_name = "FILE", global = true)]
    pub initrd: Option<PathBuf>,
}

pub struct BootFile {
    pub source: PathBuf,
    pub bytes: Vec<u8>,
}

pub struct Linux {
    pub kernel: BootFile,
    /// What goes with that kernel, if it has Veil's patches.
    pub patched: Option<Kernel>,
    /// With the certificates, the signed modules, the rules and `guest.run`. Empty if there is none.
    pub initrd: BootFile,
    pub command_line: String,
    /// Whether both come from the install tree.
    pub is_default: bool,
    pub certificates: Vec<Certificate>,
    pub rules: Rules,
    /// Of the modules that were added.
    pub signatures: Option<Signatures>,
}

impl Linux {
    pub fn load(project: &Project, options: &LinuxOptions) -> Result<Self> {
        let guest = &project.config.guest;
        let initrd = choose(project, &options.initrd, &guest.initrd);
        let is_default = options.kernel.is_none() && guest.kernel.is_none() && initrd.is_none();
        let mut linux = Self {
            rules: Rules::of_project(project)?,
            kernel: load_kernel(project, &options.kernel)?,
            patched: None,
            initrd: read(initrd, "share/veil/guest/initrd.img", Limit::LARGE).context("initrd")?,
            command_line: command_line(project)?,
            is_default,
            certificates: Vec::new(),
            signatures: None,
        };
        linux.patched = linux.kernel.with_veils_patches();
        // A foreign image can be run from outside any project, where there are no keys.
        if project.exists() {
            linux.certificates = certificates::of_project(project)?;
        }
        let rules = linux.rules.to_bytes();
        let needs_initrd = !guest.run.is_empty() || !rules.is_empty();
        if (project.exists() && !linux.initrd.bytes.is_empty()) || needs_initrd {
            linux.complete_initrd(project, rules)?;
        }
        Ok(linux)
    }

    fn complete_initrd(&mut self, project: &Project, rules: Vec<u8>) -> Result<()> {
        let config = &project.config;
        let mut entries = Vec::from(FIRST_FOLDERS.map(Entry::folder));
        if !config.guest.run.is_empty() {
            let script = config.guest.run.clone().into_bytes();
            entries.push(Entry::file("etc/veil/run", 0o755, script));
        }
        if config.guest.run_early {
            entries.push(Entry::file("etc/veil/run-early", 0o644, Vec::new()));
        }
        if !rules.is_empty() {
            let name = LOG_RULES_PATH.trim_start_matches('/');
            entries.push(Entry::file(name, 0o600, rules));
        }
        let certificates = self.certificates.iter().flat_map(|it| it.der.clone());
        entries.push(Entry::file(CERTIFICATES, 0o644, certificates.collect()));
        if project.exists()
            && config.kci.add_modules
            && let Some(kernel) = &self.patched
        {
            let signatures = guest::add_modules(project, kernel, &self.certificates, &mut entries)?;
            self.signatures = Some(signatures);
        }
        append(&mut self.initrd.bytes, &entries)
    }
}

impl BootFile {
    /// Knows the install tree's kernel, a copy of it, and what `veilctl kernel` wrote.
    pub fn with_veils_patches(&self) -> Option<Kernel> {
        let own = kernel::folder_of(&self.source).map(|it| Kernel::Own(it.into()));
        own.or_else(|| {
            let veils = read(None, DEFAULT_KERNEL, Limit::IMAGE).ok()?;
            (veils.bytes == self.bytes).then_some(Kernel::Installed)
        })
    }

    pub fn kernel_release(&self) -> Result<&[u8]> {
        let source = self.source.display();
        release(&self.bytes).with_context(|| format!("{source}: its header names no release"))
    }
}

fn command_line(project: &Project) -> Result<String> {
    let config = &project.config;
    if config.image.is_none() {
        return Ok(config.command_line(""));
    }
    let line = config.command_line(&Record::of(project)?.tree.command_line());
    ensure!(
        root_disk::setting(&line) == Some(VERIFIED_ROOT),
        "guest.command_line names a root disk, and so does [image]; remove one"
    );
    Ok(line)
}

pub fn load_kernel(project: &Project, option: &Option<PathBuf>) -> Result<BootFile> {
    let chosen = choose(project, option, &project.config.guest.kernel);
    let kernel = read(chosen, DEFAULT_KERNEL, Limit::IMAGE).context("kernel")?;
    check_kernel(&kernel.bytes).with_context(|| kernel.source.display().to_string())?;
    Ok(kernel)
}

/// The project's kernel, for building modules for it.
pub fn kernel_for_modules(project: &Project) -> Result<Kernel> {
    let kernel = load_kernel(project, &None)?.with_veils_patches();
    kernel.context("guest.kernel is not from Veil or `veilctl kernel`, so its headers are unknown")
}

fn choose(project: &Project, option: &Option<PathBuf>, key: &Option<PathBuf>) -> Option<PathBuf> {
    option.clone().or_else(|| Some(project.path(key.as_ref()?)))
}

fn read(chosen: Option<PathBuf>, default: &str, limit: Limit) -> Result<BootFile> {
    let source = chosen.map_or_else(|| installed(default), Ok)?;
    let bytes = limit.read(&source)?;
    Ok(BootFile { source, bytes })
}

/// Finds now what the loader would refuse at boot. Linux's Documentation/arch/x86/boot.rst has the
/// offsets.
fn check_kernel(bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"\x7fELF") {
        bail!("this is an ELF file such as vmlinux, not a bzImage such as arch/x86/boot/bzImage");
    }
    let header = bytes
        .first_chunk::<0x238>()
        .filter(|it| &it[0x202..0x206] == b"HdrS");
    let header = header.context("not a bzImage: there is no \"HdrS\" at offset 0x202")?;
    let [minor, major] = [header[0x206], header[0x207]];
    ensure!(
        (major, minor) >= (2, 12),
        "the boot protocol at offset 0x206 is {major}.{minor:02}, and 2.12 or later is needed"
    );
    ensure!(
        header[0x236] & 1 != 0,
        "not a 64-bit kernel, by its flags at offset 0x236"
    );
    ensure!(
        header[0x234] != 0,
        "not a relocatable kernel, by its flag at offset 0x234"
    );

    let setup_size = (u64::from(header[0x1f1]) + 1) * 512;
    let paragraphs =
        u32::from_le_bytes([header[0x1f4], header[0x1f5], header[0x1f6], header[0x1f7]]);
    let size = setup_size + u64::from(paragraphs) * 16;
    ensure!(
        (bytes.len() as u64).next_multiple_of(16) >= size,
        "the kernel is cut short: it ends at byte {} of {size}",
        bytes.len()
    );
    Ok(())
}

/// What `uname -r` will say. The header points to a text that starts with it.
fn release(kernel: &[u8]) -> Option<&[u8]> {
    let offset = u16::from_le_bytes(*kernel.get(0x20e..)?.first_chunk()?);
    let text = kernel.get(usize::from(offset) + 0x200..);
    text.filter(|_| offset != 0)?
        .split(|byte| b" \0".contains(byte))
        .next()
}

/// A file or folder that is added to the initrd.
pub struct Entry {
    name: String,
    mode: u32,
    bytes: Vec<u8>,
}

impl Entry {
    pub fn folder(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            mode: 0o40755,
            bytes: Vec::new(),
        }
    }

    pub fn file(name: impl Into<String>, permissions: u32, bytes: Vec<u8>) -> Self {
        Self {
            name: name.into(),
            mode: 0o100000 | permissions,
            bytes,
        }
    }
}

/// Takes a place for a completed initrd, where only another may be already.
pub fn claim_initrd(path: &Path, force: bool) -> Result<Output> {
    // No other program writes these two folders with every number and time zero.
    let mark = pack(&FIRST_FOLDERS.map(Entry::folder))?;
    let kind = "an initrd that veilctl completed";
    Output::claim(path, force, Limit::LARGE, kind, |old| {
        memchr::memmem::rfind(old, &mark).is_some()
    })
}

fn pack(entries: &[Entry]) -> Result<Vec<u8>> {
    let mut archive = Vec::new();
    for Entry { name, mode, bytes } in entries {
        let mut entry = newc::Builder::new(name)
            .mode(*mode)
            .write(&mut archive, bytes.len().try_into()?);
        entry.write_all(bytes)?;
        entry.finish()?;
    }
    Ok(archive)
}

/// Linux unpacks one archive after another, if each starts at a multiple of four bytes.
fn append(initrd: &mut Vec<u8>, entries: &[Entry]) -> Result<()> {
    let mut archive = pack(entries)?;
    newc::trailer(&mut archive)?;
    // The initrd may be the complete one that `veilctl build` wrote.
    if !initrd.ends_with(&archive) {
        // The zeros also tell Linux's LZ4 reader that a compressed archive has ended.
        initrd.resize(initrd.len().next_multiple_of(4) + 4, 0);
        initrd.extend(archive);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kernel_with(offset: usize, byte: u8) -> Vec<u8> {
        let mut kernel = vec![0; 2048];
        kernel[0x1f1] = 1;
        kernel[0x1f4] = 64;
        kernel[0x202..0x208].copy_from_slice(b"HdrS\x0f\x02");
        kernel[0x234] = 1;
        kernel[0x236] = 1;
        kernel[offset] = byte;
        kernel
    }

    #[test]
    fn a_kernel_that_cannot_boot_is_refused_with_place_and_cause() {
        check_kernel(&kernel_with(0, 0)).unwrap();
        for (kernel, cause) in [
            (Vec::new(), "no \"HdrS\" at offset 0x202"),
            (b"\x7fELF".to_vec(), "vmlinux"),
            (kernel_with(0x203, 0), "no \"HdrS\" at offset 0x202"),
            (kernel_with(0x206, 9), "0x206 is 2.09"),
            (kernel_with(0x234, 0), "not a relocatable kernel"),
            (kernel_with(0x236, 0), "not a 64-bit kernel"),
            (kernel_with(0x1f4, 65), "ends at byte 2048 of 2064"),
        ] {
            let message = check_kernel(&kernel).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
