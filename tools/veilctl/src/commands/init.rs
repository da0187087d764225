use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use p384::SecretKey;

use super::say;
use crate::project::{
    CONFIG_FILE, DISK_KEY_FILE, IDS_FILE, KEYS_FOLDER, MODULE_CERTIFICATE_FILE, MODULE_KEY_FILE,
    OWNER_KEY_FILE, OWNER_PUBLIC_KEY_FILE, ProjectOptions, RULES_FILE, SIGNER_KEY_FILE,
};
use crate::records::Records;
use crate::sealing_root::{self, Machine, SEALING_ROOT_FILE};
use crate::{config, files, git, keys, module_certificate, rules};

const IGNORED: [&str; 4] = ["/veil.boot/", "/veil.igvm", "/veil.initrd", "/veil.log/"];

#[derive(clap::Args)]
pub struct Options {
    /// By default the current folder
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,

    /// Make a missing root, disk key or signing key anew, though what the old one protected stays shut
    #[arg(long)]
    replace_lost_keys: bool,
}

/// Makes only what is missing, so a second run finishes one that was interrupted.
pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    ensure!(
        project.overrides.is_empty(),
        "init saves no --set; run it without, and then edit veil.toml"
    );
    let base = project.directory.clone().unwrap_or_default();
    let folder = base.join(options.folder.as_deref().unwrap_or(Path::new(".")));
    if !options.replace_lost_keys {
        refuse_lost_keys(&folder)?;
    }
    fs::create_dir_all(&folder)
        .and_then(|()| {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder.join(KEYS_FOLDER))
        })
        .with_context(|| format!("cannot make a project in {}", folder.display()))?;

    // Before any key exists, and beside the keys, where no rule from above can undo it.
    ignore(&folder.join(KEYS_FOLDER), &[git::ALL_KEYS])?;
    if !exists(&folder.join(CONFIG_FILE)) || !exists(&folder.join(git::IGNORE_FILE)) {
        ignore(&folder, &IGNORED.map(str::as_bytes))?;
    }
    make_pair(
        &folder.join(OWNER_KEY_FILE),
        &folder.join(OWNER_PUBLIC_KEY_FILE),
        |key| keys::to_pem(&key.public_key()),
    )?;
    make_pair(
        &folder.join(MODULE_KEY_FILE),
        &folder.join(MODULE_CERTIFICATE_FILE),
        module_certificate::issue,
    )?;
    make(&folder.join(SEALING_ROOT_FILE), sealing_root::create)?;
    make(&folder.join(DISK_KEY_FILE), sealing_root::create)?;
    make(&folder.join(SIGNER_KEY_FILE), |path| {
        keys::create_private(path).map(drop)
    })?;
    // A veil.toml that is there already may name other rules, or none.
    let config = files::Limit::TEXT.read_text(&folder.join(CONFIG_FILE));
    let names_rules = config.map_or(true, |it| it.contains(&format!("\"{RULES_FILE}\"")));
    let rules = names_rules.then_some((RULES_FILE, rules::TEMPLATE));
    for (name, text) in rules.into_iter().chain([(CONFIG_FILE, config::TEMPLATE)]) {
        make(&folder.join(name), |path| {
            files::create(path, text.as_bytes(), files::PUBLIC)
        })?;
    }
    Ok(())
}

/// Fails if a key is missing from a project that has used it. A new one
/// would open nothing, and would hide the loss.
fn refuse_lost_keys(folder: &Path) -> Result<()> {
    let (root, signer) = (folder.join(SEALING_ROOT_FILE), folder.join(SIGNER_KEY_FILE));
    let records = Records::in_project(folder.into());
    let refuse = |key: &Path, is_used: bool, sign: &str| {
        ensure!(
            !is_used,
            "{} is missing, though the project has {sign}, and a new key would open none of their \
             data. Restore it from a backup; if there is none, pass --replace-lost-keys",
            key.display()
        );
        Ok(())
    };
    if !exists(&root) {
        let has_run = |machine| !records.names(machine).is_empty();
        let is_for_emulators = !exists(&sealing_root::for_emulators(&root));
        let is_given =
            has_run(Machine::Hardware) || (is_for_emulators && has_run(Machine::Emulator));
        refuse(&root, is_given, "records of VMs")?;
        let has_approved = !records.approvals()?.is_empty() || !records.products()?.is_empty();
        refuse(&root, has_approved, "approved enclaves")?;
    }
    let disk_key = folder.join(DISK_KEY_FILE);
    if !exists(&disk_key) {
        refuse(&disk_key, records.has_used_disks()?, "encrypted disks")?;
        refuse(
            &disk_key,
            exists(&folder.join(IDS_FILE)),
            "images with disks",
        )?;
    }
    if !exists(&signer) {
        let mut signers = records
            .approvals()?
            .into_values()
            .filter_map(|it| it.signer);
        let has_signed = signers.any(|it| it.is_project) || !records.products()?.is_empty();
        refuse(&signer, has_signed, "signed manifests")?;
    }
    Ok(())
}

fn ignore(folder: &Path, rules: &[&[u8]]) -> Result<()> {
    if git::ignore(folder, rules)? {
        let file = folder.join(git::IGNORE_FILE);
        say(format_args!("added to {}", file.display()));
    }
    Ok(())
}

fn make_pair(
    private: &Path,
    public: &Path,
    publish: fn(&SecretKey) -> Result<String>,
) -> Result<()> {
    if exists(public) && !exists(private) {
        say(format_args!(
            "kept {}, and made no new key for it",
            public.display()
        ));
        return Ok(());
    }
    make(private, |path| keys::create_private(path).map(drop))?;
    make(public, |path| {
        let text = publish(&keys::read_private(private)?)?;
        files::create(path, text.as_bytes(), files::PUBLIC)
    })
}

fn make(path: &Path, create: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if exists(path) {
        say(format_args!(
            "kept {}, which already exists",
            path.display()
        ));
    } else {
        create(path)?;
        say(format_args!("wrote {}", path.display()));
    }
    Ok(())
}

/// A link counts even if it leads nowhere now: its key may be on a drive that is not mounted.
fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
