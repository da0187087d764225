//! Which of the project's files a guest must not read or change.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use veil_launcher::{Private, RunOptions};
use veil_manifest::source::{Launch, signature_path};
use zeroize::Zeroizing;

use crate::config::OvmfChoice;
use crate::files::Limit;
use crate::linux::Linux;
use crate::project::{
    BOOT_FOLDER, CONFIG_FILE, IDS_FILE, IMAGE_FILE, KEYS_FOLDER, LOG_FOLDER, Project, ROOT_FILE,
    ROOT_RECORD_FILE, SIGNATURES_FILE, STATE_FOLDER, installed,
};
use crate::records::Records;
use crate::{git, kernel, keys};

/// Fails if a key would reach the guest as its initrd or disk. An earlier guest may have left a
/// link to one in a share.
pub fn of_project(project: &Project, linux: &Linux, launch: &RunOptions) -> Result<Private> {
    if !project.exists() || launch.allow_key_access {
        return Ok(Private::default());
    }
    let mut private = list(project);
    (private.read_only).extend(approved_files(project, launch.share.as_deref())?);
    for given in launch.disk.iter().chain([&linux.initrd.source]) {
        check_absent(project, given)
            .map_err(|it| anyhow!("{it}, which a guest gets only with --allow-key-access"))?;
    }
    Ok(private)
}

/// Fails if a file or folder is, or holds, one of the project's keys or secrets, or a copy of one.
pub fn check_absent(project: &Project, given: &Path) -> Result<()> {
    let (private, Ok(place)) = (list(project), given.canonicalize()) else {
        return Ok(());
    };
    let paths = private.keys.iter().chain(&private.hidden);
    let paths = Vec::from_iter(paths.flat_map(fs::canonicalize));
    let verb = if place.is_dir() { "holds" } else { "is" };
    ensure!(
        (paths.iter()).all(|it| !place.starts_with(it) && !it.starts_with(&place)),
        "{} {verb} a private key or a secret of the project",
        given.display()
    );
    let files = paths.iter().filter(|it| it.is_file());
    let secrets = Vec::from_iter(files.flat_map(|it| Limit::KEY.read(it)).map(Zeroizing::new));
    let mut pending = vec![place];
    while let Some(path) = pending.pop() {
        let unreadable = || format!("cannot read {}", path.display());
        let metadata = path.symlink_metadata().with_context(unreadable)?;
        if metadata.is_dir() {
            let entries = fs::read_dir(&path).with_context(unreadable)?;
            pending.extend(entries.flatten().map(|it| it.path()));
        }
        let is_copy_of = |secret: &Zeroizing<Vec<u8>>| {
            metadata.len() == secret.len() as u64 && fs::read(&path).is_ok_and(|it| it == **secret)
        };
        ensure!(
            !metadata.is_file() || metadata.len() == 0 || !secrets.iter().any(is_copy_of),
            "{} is a private key or a secret of the project",
            path.display()
        );
    }
    Ok(())
}

fn list(project: &Project) -> Private {
    let secrets = project.config.secret.0.iter();
    let secrets = secrets.flat_map(|it| it.file.iter().chain(&it.emulator_file));
    let folders = [KEYS_FOLDER, STATE_FOLDER].map(|it| project.path(it));
    Private {
        keys: key_files(project),
        hidden: secrets.map(|it| project.path(it)).chain(folders).collect(),
        read_only: trusted_files(project),
    }
}

/// What decides the next guest's image or the verdict on it, and what tells on this guest.
fn trusted_files(project: &Project) -> Vec<PathBuf> {
    let config = &project.config;
    let initrd = Path::new(IMAGE_FILE).with_extension("initrd");
    let fixed = [
        CONFIG_FILE,
        IDS_FILE,
        IMAGE_FILE,
        ROOT_FILE,
        ROOT_RECORD_FILE,
        SIGNATURES_FILE,
        BOOT_FOLDER,
        LOG_FOLDER,
    ];
    // The first keeps keys out of the repository, whose hooks run as the owner.
    let fixed = fixed.into_iter().chain([git::IGNORE_FILE, ".git"]);
    let ovmf = match &config.guest.ovmf {
        OvmfChoice::File(path) => Some(path),
        _ => None,
    };
    let named = [&initrd, &config.keys.owner]
        .into_iter()
        .chain(&config.keys.readers.0)
        .chain(&config.kci.certificates)
        .chain(&config.policy.certs)
        .chain(&config.policy.crls)
        .chain(&config.guest.kernel)
        .chain(&config.guest.initrd)
        .chain(&config.firmware.services)
        .chain(config.image.iter().flat_map(|it| &it.files))
        .chain(ovmf);
    let all = fixed.map(Path::new).chain(named.map(PathBuf::as_path));
    let all = all.chain(config.log.rules()).map(|it| project.path(it));
    let image = config.guest.kernel.as_ref().map(|it| project.path(it));
    let all = all.chain(image.and_then(|it| kernel::folder_of(&it).map(Path::to_owned)));
    let veils = ["bin/veilctl", "libexec/veil", "share/veil"];
    all.chain(veils.into_iter().flat_map(installed)).collect()
}

/// What the next approval will read again: each approved file, its signature, and what it pins in the share.
fn approved_files(project: &Project, share: Option<&Path>) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for (name, approval) in Records::of(project).approvals()? {
        let file = project.path(name);
        if approval.contents.is_some() {
            files.push(signature_path(&file));
            if let (Some(share), Ok(launch)) = (share, Launch::new(Some(&file), None)) {
                let pinned = launch.manifest().pinned.into_iter();
                files.extend(
                    pinned.filter_map(|it| Some(share.join(it.0.strip_prefix("/mnt/share/")?))),
                );
            }
        }
        files.push(file);
    }
    Ok(files)
}

/// Each is named by itself, since it may be a link to a file elsewhere.
fn key_files(project: &Project) -> Vec<PathBuf> {
    let config = &project.config;
    let named = [&config.keys.owner]
        .into_iter()
        .chain(&config.keys.readers.0);
    let named = Vec::from_iter(
        named
            .chain(&config.kci.certificates)
            .map(|it| project.path(it)),
    );
    let halves = named.iter().map(|it| it.with_extension("key"));
    let folders = [".", KEYS_FOLDER].map(|it| fs::read_dir(project.path(it)));
    let listed = folders
        .into_iter()
        .flatten()
        .flatten()
        .flatten()
        .map(|it| it.path());
    let mut keys = Vec::from_iter(listed.chain(halves).chain(named.iter().cloned()));
    keys.retain(|it| it.is_file() && is_private(it));
    keys.push(project.path(&config.kci.signing_key));
    keys
}

fn is_private(path: &Path) -> bool {
    let starts_one = |line: &[u8]| {
        let line = line
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(line)
            .trim_ascii();
        line.starts_with(b"-----BEGIN ") && line.ends_with(b"PRIVATE KEY-----")
    };
    path.extension().is_some_and(|it| it == "key")
        || Limit::KEY.read(path).is_ok_and(|bytes| {
            bytes.split(|&byte| byte == b'\n').any(starts_one)
                || (keys::is_der(&bytes) && keys::read_private(path).is_ok())
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::project::ProjectOptions;

    const SETTINGS: &str = r#"
        version = 1
        guest = { kernel = "1", initrd = "2", ovmf = "3" }
        keys = { owner = "4", readers = ["5"] }
        kci = { certificates = ["6"], signing_key = "signing" }
        policy = { crls = ["7"], certs = ["10"] }
        log.rules = "8"
        image.files = "11"
        firmware.services = "9"
        secret = [{ name = "a", enclave = "m", file = "real", emulator_file = "trial" }]
    "#;

    #[test]
    fn each_file_that_the_settings_name_is_guarded_before_it_exists() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(CONFIG_FILE), SETTINGS).unwrap();
        let options = ProjectOptions {
            directory: Some(folder.path().into()),
            overrides: Vec::new(),
        };
        let private = list(&Project::open(&options).unwrap());
        for (paths, names) in [
            (private.keys, "signing"),
            (private.hidden, "real trial keys veil.state"),
            (
                private.read_only,
                "1 2 3 4 5 6 7 8 9 10 11 veil.log veil.initrd veil.root veil.root.json",
            ),
        ] {
            for name in names.split(' ') {
                assert!(paths.contains(&folder.path().join(name)), "{name}");
            }
        }
    }
}
