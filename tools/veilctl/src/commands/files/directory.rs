//! An open protected directory, and the commands that work on its names.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use veil_files::{Change, Status, Volume};
use veil_manifest::path::normalize;
use veil_verifier::printable;

use super::folder::{Folder, explain};
use super::opening::{ChangeOptions, FolderOptions};
use crate::commands::print;
use crate::project::ProjectOptions;

/// The bits of a mode that are copied in and out. A program must not choose set-user-ID.
pub const PERMISSIONS: u32 = 0o777;

/// A path that is safe to print.
pub fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}

/// As the volume wants it.
pub fn inside(name: &Path) -> Vec<u8> {
    normalize(b"/", name.as_os_str().as_bytes()).split_off(1)
}

fn now() -> i64 {
    UNIX_EPOCH.elapsed().map_or(0, |it| it.as_nanos() as i64)
}

pub struct Directory {
    pub volume: Volume,
    pub folder: Folder,
}

impl Directory {
    pub fn find(&mut self, name: &Path) -> Result<Status> {
        let status = self.volume.find(&mut self.folder, &inside(name));
        status.map_err(|error| explain(name, error))
    }

    pub fn change(&mut self, name: &Path, change: Change) -> Result<Status> {
        let status = self.volume.change(&mut self.folder, change, now());
        status.map_err(|error| explain(name, error))
    }

    pub fn link_target(&self, name: &Path, link: &Status) -> Result<&Path> {
        let target = self.volume.link_target(link.node);
        let target = target.map_err(|error| explain(name, error))?;
        Ok(Path::new(OsStr::from_bytes(target)))
    }

    /// `top` and all beneath it, each by its path from there, a directory before its contents.
    pub fn walk(&mut self, top: Status) -> Result<Vec<(PathBuf, Status)>> {
        let (mut found, mut pending) = (Vec::new(), vec![(PathBuf::new(), top)]);
        let mut seen = BTreeSet::new();
        while let Some((path, status)) = pending.pop() {
            if status.is_directory() {
                ensure!(seen.insert(status.node), "the index has {path:?} twice");
                let entries = self.volume.list(&mut self.folder, status.node);
                let entries = entries.map_err(|error| explain(&path, error))?;
                for (name, child) in entries.into_iter().rev() {
                    let name = Path::new(OsStr::from_bytes(&name));
                    // The program had the key, and may not be trusted with the owner's disk.
                    let is_plain = name.file_name() == Some(name.as_os_str());
                    ensure!(is_plain, "the index has the name {name:?}");
                    pending.push((path.join(name), child));
                }
            }
            found.push((path, status));
        }
        Ok(found)
    }
}

/// Adds no slash for an empty `rest`.
pub fn join(base: &Path, rest: &Path) -> PathBuf {
    base.components().chain(rest.components()).collect()
}

pub fn list(project: &ProjectOptions, options: &FolderOptions, json: bool) -> Result<()> {
    let mut directory = options.open(project)?;
    let top = directory.find(Path::new("."))?;
    let mut entries = Vec::new();
    for (path, status) in directory.walk(top)?.into_iter().skip(1) {
        let target = status
            .is_link()
            .then(|| directory.link_target(&path, &status));
        entries.push((path, status, target.transpose()?));
    }
    if json {
        let entries = entries.iter().map(|(path, it, target)| {
            let mut entry = json!({"path": path.to_string_lossy(), "directory": it.is_directory(), "size": it.size});
            if let Some(target) = target {
                entry["target"] = target.to_string_lossy().into();
            }
            entry
        });
        return print(format_args!("{:#}", Value::from_iter(entries)));
    }
    entries.iter().try_for_each(|(path, status, target)| {
        let ending = match target {
            Some(target) => format!(" -> {}", shown(target)),
            None if status.is_directory() => "/".into(),
            None => String::new(),
        };
        print(format_args!("{:>12} {}{ending}", status.size, shown(path)))
    })
}

pub fn remove(project: &ProjectOptions, options: &ChangeOptions, name: &Path) -> Result<()> {
    options.change(project, false, |directory| {
        let path = inside(name);
        let change = match directory.find(name)?.is_directory() {
            true => Change::RemoveDirectory(&path),
            false => Change::RemoveFile(&path),
        };
        directory.change(name, change).map(drop)
    })
}
