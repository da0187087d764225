//! The kernel and initrd that the host hands to the loader.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use cpio::newc;

use crate::files;
use crate::project::{Project, installed};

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
    /// With `guest.run` added. Empty if there is none.
    pub initrd: BootFile,
    /// Whether both come from the install tree.
    pub is_default: bool,
}

impl Linux {
    pub fn load(project: &Project, options: &LinuxOptions) -> Result<Self> {
        let guest = &project.config.guest;
        let choose = |option: &Option<PathBuf>, key: &Option<PathBuf>| {
            option.clone().or_else(|| Some(project.path(key.as_ref()?)))
        };
        let kernel = choose(&options.kernel, &guest.kernel);
        let initrd = choose(&options.initrd, &guest.initrd);
        let is_default = kernel.is_none() && initrd.is_none();

        let kernel = read(kernel, "share/veil/guest/bzImage").context("kernel")?;
        check_kernel(&kernel.bytes).with_context(|| kernel.source.display().to_string())?;
        let mut initrd = read(initrd, "share/veil/guest/initrd.img").context("initrd")?;
        if !guest.run.is_empty() {
            append_script(&mut initrd.bytes, &guest.run)?;
        }
        Ok(Self {
            kernel,
            initrd,
            is_default,
        })
    }
}

fn read(chosen: Option<PathBuf>, default: &str) -> Result<BootFile> {
    let source = chosen.map_or_else(|| installed(default), Ok)?;
    let bytes = files::read(&source)?;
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

/// Linux unpacks one archive after another, if each starts at a multiple of four bytes.
fn append_script(initrd: &mut Vec<u8>, script: &str) -> Result<()> {
    // The zeros also tell Linux's LZ4 reader that a compressed archive has ended.
    initrd.resize(initrd.len().next_multiple_of(4) + 4, 0);
    let entries = [
        ("etc", 0o40755, ""),
        ("etc/veil", 0o40755, ""),
        ("etc/veil/run", 0o100755, script),
    ];
    for (name, mode, text) in entries {
        let mut entry = newc::Builder::new(name)
            .mode(mode)
            .write(&mut *initrd, text.len().try_into()?);
        entry.write_all(text.as_bytes())?;
        entry.finish()?;
    }
    newc::trailer(initrd)?;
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
