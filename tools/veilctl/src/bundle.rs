//! A folder with all that a host needs to run a VM, and with no key.
//!
//! It has no list of its files: the image names the others by their hashes.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha384};
use veil_abi::config::{BootConfig, BootFile};
use veil_disk::Disk;
use veil_formats::settings::GUEST_HOST_ACCESS;

use crate::config::OvmfChoice;
use crate::debian::{self, Tree};
use crate::files::{Limit, Output};
use crate::image;
use crate::linux::Linux;
use crate::project::{IMAGE_FILE, Project, ROOT_FILE};

pub const KERNEL_FILE: &str = "kernel";
pub const INITRD_FILE: &str = "initrd";

pub struct Bundle {
    pub igvm: Vec<u8>,
    pub kernel: Vec<u8>,
    /// Empty if there is none.
    pub initrd: Vec<u8>,
    /// That of an `[image]`.
    pub root_disk: Option<PathBuf>,
    pub data_disks: Vec<Disk>,
    pub uefi_command_line: Option<String>,
    pub has_host_access: bool,
}

fn read_image(folder: &Path) -> Result<(Vec<u8>, Box<BootConfig>)> {
    let path = folder.join(IMAGE_FILE);
    let igvm = Limit::IMAGE.read(&path)?;
    let config = veil_igvm::check(&igvm).and_then(|()| veil_igvm::config(&igvm));
    let config = config.and_then(|it| it.context("it is not an image of Veil"));
    Ok((igvm, config.with_context(|| path.display().to_string())?))
}

fn is_measured(file: &BootFile, bytes: &[u8]) -> bool {
    file.sha384 == *Sha384::digest(bytes)
}

impl Bundle {
    pub fn of_project(project: &Project, igvm: Vec<u8>, linux: Linux) -> Result<Self> {
        let guest = &project.config.guest;
        Ok(Self {
            igvm,
            kernel: linux.kernel.bytes,
            initrd: linux.initrd.bytes,
            root_disk: debian::current_disk(project)?,
            data_disks: project.config.disk.0.clone(),
            uefi_command_line: (guest.ovmf != OvmfChoice::None).then_some(linux.command_line),
            has_host_access: guest.host_access,
        })
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let (igvm, config) = read_image(folder)?;
        let check = |path: &Path, belongs: bool| {
            ensure!(
                belongs,
                "{} does not belong to the {IMAGE_FILE} beside it; copy the whole bundle again",
                path.display()
            );
            Ok(())
        };
        let read = |name, limit: Limit, measured| {
            let path = folder.join(name);
            let bytes = limit.read(&path)?;
            check(&path, is_measured(measured, &bytes)).map(|()| bytes)
        };
        let command_line = CStr::from_bytes_until_nul(&config.command_line)?.to_str()?;
        let root_disk = (command_line.contains(debian::MARK)).then(|| folder.join(ROOT_FILE));
        if let Some(path) = &root_disk {
            check(path, command_line.contains(&Tree::of(path)?.command_line()))?;
        }
        Ok(Self {
            igvm,
            kernel: read(KERNEL_FILE, Limit::IMAGE, &config.kernel)?,
            initrd: read(INITRD_FILE, Limit::LARGE, &config.initrd)?,
            root_disk,
            data_disks: Disk::all_in(command_line).map_err(anyhow::Error::msg)?,
            uefi_command_line: (config.ovmf.size != 0).then(|| command_line.into()),
            has_host_access: config.setting(GUEST_HOST_ACCESS) == Some("true"),
        })
    }

    /// Replaces only an earlier bundle's files, unless it has `force`, and leaves all others.
    pub fn write(&self, folder: &Path, force: bool) -> Result<()> {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let earlier = read_image(folder).ok().map(|it| it.1);
        let claim = |name, new: &[u8], old: Option<&BootFile>| {
            // An interrupted run has left new files beside the old image.
            let is_ours = |it: &[u8]| it == new || old.is_some_and(|old| is_measured(old, it));
            let path = folder.join(name);
            Output::claim(&path, force, Limit::LARGE, "a bundle's file", is_ours)
        };
        let earlier = earlier.as_deref();
        let kernel = claim(KERNEL_FILE, &self.kernel, earlier.map(|it| &it.kernel))?;
        let initrd = claim(INITRD_FILE, &self.initrd, earlier.map(|it| &it.initrd))?;
        let image = image::claim(&folder.join(IMAGE_FILE), force)?;
        if let Some(disk) = &self.root_disk {
            let output = Tree::claim(&folder.join(ROOT_FILE), force)?;
            let mut copy = output.open_beside()?;
            io::copy(&mut File::open(disk)?, copy.as_file_mut())
                .with_context(|| format!("cannot copy {}", disk.display()))?;
            output.replace_with(copy)?;
        }
        kernel.write(&self.kernel)?;
        initrd.write(&self.initrd)?;
        image.write(&self.igvm)
    }
}
