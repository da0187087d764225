//! The folder that a command works in, and the tree that veilctl was installed with.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::config::{Config, Override};

pub const CONFIG_FILE: &str = "veil.toml";
pub const RULES_FILE: &str = "audit.rules";
pub const IMAGE_FILE: &str = "veil.igvm";
pub const ROOT_FILE: &str = "veil.root";
pub const ROOT_RECORD_FILE: &str = "veil.root.json";
pub const IDS_FILE: &str = "veil.ids";
pub const DISKS_FOLDER: &str = "veil.disks";
/// Each run has a folder of its own there, since runs differ in their images.
pub const LOG_FOLDER: &str = "veil.log";
pub const BOOT_FOLDER: &str = "veil.boot";
pub const KEYS_FOLDER: &str = "keys";
pub const OWNER_KEY_FILE: &str = "keys/owner.key";
pub const OWNER_PUBLIC_KEY_FILE: &str = "keys/owner.pub";
pub const MODULE_KEY_FILE: &str = "keys/module.key";
pub const MODULE_CERTIFICATE_FILE: &str = "keys/module.crt";
pub const SIGNER_KEY_FILE: &str = "keys/signer.key";
pub const DISK_KEY_FILE: &str = "keys/disk.key";
pub const PRODUCTS_FILE: &str = "keys/products.json";
pub const STATE_FOLDER: &str = "veil.state";
pub const SIGNATURES_FILE: &str = "veil.signatures";

#[derive(clap::Args)]
pub struct ProjectOptions {
    /// The project's folder; by default the current one, or the nearest above it with a veil.toml
    #[arg(
        short = 'C',
        value_name = "DIR",
        global = true,
        help_heading = "Project"
    )]
    pub directory: Option<PathBuf>,

    /// From `--set`.
    #[arg(skip)]
    pub overrides: Vec<Override>,
}

pub struct Project {
    folder: PathBuf,
    pub config: Config,
    /// False outside any project, where the config has only defaults and overrides.
    exists: bool,
}

impl Project {
    pub fn open(options: &ProjectOptions) -> Result<Self> {
        let project = Self::open_or_default(options)?;
        project.require()?;
        Ok(project)
    }

    /// For commands that can do without a project, given the right options.
    pub fn open_or_default(options: &ProjectOptions) -> Result<Self> {
        let folder = match &options.directory {
            Some(folder) => {
                ensure!(folder.is_dir(), "-C: {} is not a folder", folder.display());
                folder.clone()
            }
            None => {
                let current = env::current_dir().context("cannot find the current folder")?;
                let found = current.ancestors().find(|it| it.join(CONFIG_FILE).exists());
                found.map(check_owner).transpose()?;
                found.unwrap_or(&current).to_owned()
            }
        };
        let file = folder.join(CONFIG_FILE);
        let exists = file.symlink_metadata().is_ok();
        let config = Config::load(exists.then_some(&file), &options.overrides)?;
        Ok(Self {
            folder,
            config,
            exists,
        })
    }

    pub fn exists(&self) -> bool {
        self.exists
    }

    pub fn require(&self) -> Result<()> {
        ensure!(
            self.exists,
            "there is no {CONFIG_FILE} in {}: name a project with -C DIR, or make one with `veilctl init DIR`",
            self.folder.display()
        );
        Ok(())
    }

    /// Paths in veil.toml start from the project's folder.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.folder.join(path)
    }
}

/// A project says which VMs to trust and which files to give them, so another user's is never
/// taken unasked. Root can change any file anyway.
fn check_owner(folder: &Path) -> Result<()> {
    let user = rustix::process::geteuid().as_raw();
    let behind_sudo = env::var("SUDO_UID").ok().filter(|_| user == 0);
    let trusted = [
        Some(0),
        Some(user),
        behind_sudo.and_then(|it| it.parse().ok()),
    ];
    let file = folder.join(CONFIG_FILE);
    for metadata in [file.symlink_metadata(), file.metadata(), folder.metadata()] {
        let owner = metadata.with_context(|| file.display().to_string())?.uid();
        ensure!(
            trusted.contains(&Some(owner)),
            "{} or its folder belongs to another user (uid {owner}); if you trust it, pass -C {}",
            file.display(),
            folder.display()
        );
    }
    Ok(())
}

pub const QEMU: &str = "libexec/veil/qemu-system-x86_64";

/// A file of the install tree, of which this program is `bin/veilctl`.
pub fn installed(name: &str) -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find veilctl's own file")?;
    let tree = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    let path = tree.join(name);
    ensure!(
        path.exists(),
        "{} is missing. Building or running a VM takes Veil's firmware, guest kernel and QEMU, \
         which `cargo install` does not bring: install Veil's .deb or tarball, or run `cargo xtask \
         install --prefix DIR` in its source. Without them, name a VM's launch digest with --digest",
        path.display()
    );
    Ok(path)
}
