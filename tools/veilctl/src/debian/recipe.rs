//! From `[image]` to a file system, by Debian's own tools.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use veil_deb::EPOCH;

use super::ids;
use super::signing::copy_archive;
use super::tool::{Tool, finish, finish_or_stop};
use crate::config::{Image, Name};
use crate::files::Output;
use crate::kernel::Kernel;
use crate::linux::kernel_for_modules;
use crate::modules::certificates;
use crate::modules::signer::Signer;
use crate::private;
use crate::project::{IDS_FILE, Project};

const MMDEBSTRAP: Tool = Tool("mmdebstrap", "mmdebstrap");
const TAR2SQFS: Tool = Tool("tar2sqfs", "squashfs-tools-ng");
const TAR: Tool = Tool("tar", "tar");

const BASE_PACKAGES: [&str; 5] = ["acl", "dbus", "kmod", "systemd-sysv", "udev"];
const DISK_PACKAGES: [&str; 2] = ["cryptsetup-bin", "e2fsprogs"];
/// What goes into the root's /tmp, where the first of them runs.
const INPUTS: [&str; 5] = [
    "finish.sh",
    "acls.sh",
    "accounts.sh",
    "setup.sh",
    "files.tar",
];
/// These go there too, if the image has data disks or dkms.
const IDS: &str = "ids";
const HEADERS: &str = "headers.deb";

pub struct Recipe<'a> {
    project: &'a Project,
    image: &'a Image,
    /// The kernel for which dkms builds, if the image has that.
    kernel: Option<Kernel>,
    /// Holds the [`INPUTS`].
    folder: TempDir,
}

impl<'a> Recipe<'a> {
    pub fn new(project: &'a Project, image: &'a Image) -> Result<Self> {
        let folder = (tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o700))
            .tempdir())
        .context("cannot make a temporary folder")?;
        let [script, acls, accounts, setup, archive] = INPUTS.map(|it| folder.path().join(it));
        fs::write(script, include_str!("finish.sh"))?;
        fs::write(acls, include_str!("acls.sh"))?;
        fs::write(accounts, include_str!("accounts.sh"))?;
        fs::write(setup, &image.setup)?;
        let archive = File::create(archive)?;
        if let Some(files) = &image.files {
            pack(project, &project.path(files), archive).context("image.files")?;
        }
        let is_dkms = |it: &Name| it.0.split(['=', '/']).any(|it| it.ends_with("dkms"));
        let kernel = (image.packages.iter().any(is_dkms)).then(|| kernel_for_modules(project));
        Ok(Self {
            project,
            image,
            kernel: kernel.transpose()?,
            folder,
        })
    }

    fn has_disks(&self) -> bool {
        !self.project.config.disk.0.is_empty()
    }

    fn packages(&self) -> impl Iterator<Item = &str> {
        let chosen = self.image.packages.iter().map(|it| &*it.0);
        let for_disks = DISK_PACKAGES.into_iter().filter(|_| self.has_disks());
        let for_dkms = self.kernel.iter().flat_map(|_| Kernel::BUILD_PACKAGES);
        (BASE_PACKAGES.into_iter().chain(for_disks).chain(for_dkms)).chain(chosen)
    }

    /// Covers all that decides the file system, but for the packages' contents.
    pub fn hash(&self) -> Result<String> {
        let names = [&*self.image.suite.0].into_iter().chain(self.packages());
        let names = names.chain(self.image.mirrors.iter().map(String::as_str));
        let mut hash = Sha256::new_with_prefix(Vec::from_iter(names).join(" "));
        if let Some(kernel) = &self.kernel {
            hash.update(kernel.origin()?);
            (certificates::of_project(self.project)?.iter()).for_each(|it| hash.update(&it.der));
        }
        if self.has_disks() {
            hash.update(ids::read(self.project)?);
        }
        let mut buffer = vec![0; 1 << 16];
        for name in INPUTS {
            let mut file = File::open(self.folder.path().join(name))?;
            hash.update(file.metadata()?.len().to_le_bytes());
            while let size @ 1.. = file.read(&mut buffer)? {
                hash.update(&buffer[..size]);
            }
        }
        Ok(hex::encode(hash.finalize()))
    }

    pub fn write_file_system(&self, disk: &Path) -> Result<()> {
        let (mut install, signer) = (self.mmdebstrap()?, self.signer()?);
        let release = self
            .kernel
            .as_ref()
            .map(Kernel::release)
            .transpose()?
            .unwrap_or_default();
        let (archive, archive_end) = io::pipe()?;
        let mut pack = TAR2SQFS.command();
        pack.args([
            "--quiet",
            "--force",
            "--exportable",
            "--dev-block-size=4096",
        ]);
        pack.args(["--compressor=zstd", "--comp-extra=level=3"]);
        let packer = TAR2SQFS.start(pack.arg(path::absolute(disk)?).stdin(archive));
        drop(pack);
        let packer = packer?;
        let (installed, signed) = thread::scope(|scope| -> Result<_> {
            let mut signing = None;
            match &signer {
                None => install.stdout(archive_end),
                Some(signer) => {
                    let (unsigned, end) = io::pipe()?;
                    signing =
                        Some(scope.spawn(|| copy_archive(unsigned, archive_end, signer, &release)));
                    install.stdout(end)
                }
            };
            let installer = MMDEBSTRAP.start(&mut install);
            drop(install);
            let installed = installer.and_then(finish_or_stop);
            let signed = signing.map_or(Ok(()), |it| it.join().expect("signing panicked"));
            Ok((installed, signed))
        })?;
        installed.and(signed).and(finish(packer))
    }

    fn signer(&self) -> Result<Option<Signer>> {
        let key = self.project.path(&self.project.config.kci.signing_key);
        let new = || {
            Signer::new(
                &key,
                &certificates::of_project(self.project)?,
                "kci.certificates",
            )
        };
        let signer = self.kernel.as_ref().map(|_| new()).transpose();
        signer.context("cannot sign dkms's modules with kci.signing_key")
    }

    /// Keeps the numbers of the new root's users and groups, for all later ones.
    pub fn save_ids(&self) -> Result<()> {
        if !self.has_disks() {
            return Ok(());
        }
        let ids = fs::read(self.folder.path().join(IDS))?;
        Output::claim_unread(&self.project.path(IDS_FILE), true, "", || true)?.write(&ids)
    }

    /// Writes the inputs that only a real build needs, and returns the names of all.
    fn complete_inputs(&self) -> Result<Vec<&'static str>> {
        let mut names = Vec::from(INPUTS);
        if let Some(kernel) = &self.kernel {
            kernel.package_headers(&self.folder.path().join(HEADERS))?;
            names.push(HEADERS);
        }
        if self.has_disks() {
            fs::write(self.folder.path().join(IDS), ids::read(self.project)?)?;
            names.push(IDS);
        }
        Ok(names)
    }

    /// Without root it works in a user namespace, which can read none of our files. So they are
    /// uploaded.
    fn mmdebstrap(&self) -> Result<Command> {
        let mode = match rustix::process::geteuid().is_root() {
            true => "--mode=root",
            false => "--mode=unshare",
        };
        let mut command = MMDEBSTRAP.command();
        command.current_dir(&self.folder).process_group(0).arg(mode);
        command.args(["--variant=minbase", "--architectures=amd64", "--format=tar"]);
        command.args(self.packages().map(|it| format!("--include={it}")));
        let upload = |it| format!("--customize-hook=upload {it} /tmp/{it}");
        command.args(self.complete_inputs()?.into_iter().map(upload));
        command.arg("--customize-hook=chroot \"$1\" sh /tmp/finish.sh");
        if self.has_disks() {
            command.arg(format!("--customize-hook=download /tmp/{IDS} {IDS}"));
        }
        command.args(["--", &self.image.suite.0, "-"]);
        command.args(&self.image.mirrors);
        Ok(command)
    }
}

/// The archive depends only on names, contents and modes. Git keeps no mode for the group, so that
/// loses its right to write.
fn pack(project: &Project, files: &Path, archive: File) -> Result<()> {
    fs::read_dir(files).with_context(|| format!("cannot read {}", files.display()))?;
    private::check_absent(project, files)?;
    let mut tar = TAR.command();
    tar.args(["--create", "--format=gnu", "--sort=name", "--mode=go-w"]);
    tar.args([
        "--owner=0",
        "--group=0",
        "--numeric-owner",
        "--hard-dereference",
    ]);
    tar.arg(format!("--mtime=@{EPOCH}"));
    finish(TAR.start(tar.arg(".").current_dir(files).stdout(archive))?)
}
