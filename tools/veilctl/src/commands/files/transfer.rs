//! Moving files into and out of a protected directory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use linux_raw_sys::errno::ENOENT;
use linux_raw_sys::general::{S_IFDIR, S_IFREG};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use veil_files::{Change, Error, MAX_WRITE, Status, Volume};
use veil_manifest::path::normalize;
use veil_verifier::printable;

use super::folder::{Folder, FolderOptions, explain};
use crate::commands::print;

/// A file is written under this name first, so that a failure leaves the old one.
const UNFINISHED: &[u8] = b".veilctl-unfinished";

/// As the volume wants it.
fn inside(name: &Path) -> Vec<u8> {
    normalize(b"/", name.as_os_str().as_bytes()).split_off(1)
}

fn now() -> i64 {
    UNIX_EPOCH.elapsed().map_or(0, |it| it.as_nanos() as i64)
}

struct Directory<'a>(&'a mut Volume, &'a mut Folder);

impl Directory<'_> {
    fn find(&mut self, name: &Path) -> Result<Status> {
        let status = self.0.find(self.1, &inside(name));
        status.map_err(|error| explain(name, error))
    }

    fn change(&mut self, name: &Path, change: Change) -> Result<Status> {
        let status = self.0.change(self.1, change, now());
        status.map_err(|error| explain(name, error))
    }

    fn make_directories(&mut self, name: &Path) -> Result<()> {
        let path = inside(name);
        if self.0.find(self.1, &path) == Err(Error::Errno(ENOENT)) {
            self.make_directories(name.parent().unwrap_or(name))?;
            self.change(name, Change::Create(&path, S_IFDIR | 0o755))?;
        }
        Ok(())
    }

    fn put(&mut self, source: &Path, name: &Path) -> Result<()> {
        let unreadable = || format!("cannot read {}", source.display());
        let file = File::open(source).with_context(unreadable)?;
        let metadata = file.metadata()?;
        if !metadata.is_dir() {
            return self.write(file, name, metadata.permissions().mode() & 0o777);
        }
        self.make_directories(name)?;
        for entry in fs::read_dir(source).with_context(unreadable)? {
            let entry = entry.with_context(unreadable)?;
            self.put(&entry.path(), &name.join(entry.file_name()))?;
        }
        Ok(())
    }

    fn write(&mut self, mut source: impl Read, name: &Path, permissions: u32) -> Result<()> {
        self.make_directories(name.parent().unwrap_or(name))?;
        let _ = self.change(name, Change::RemoveFile(UNFINISHED));
        let file = self.change(name, Change::Create(UNFINISHED, S_IFREG | permissions))?;
        let mut fill = || loop {
            let mut piece = Vec::new();
            (&mut source)
                .take(MAX_WRITE as u64)
                .read_to_end(&mut piece)?;
            if piece.is_empty() {
                return self.change(name, Change::Rename(UNFINISHED, &inside(name)));
            }
            self.change(name, Change::Append(file.node, &piece))?;
        };
        let written = fill();
        if written.is_err() {
            let _ = self.change(name, Change::RemoveFile(UNFINISHED));
        }
        written.map(drop)
    }

    fn read(&mut self, name: &Path, file: &Status, out: &mut impl Write) -> Result<()> {
        let mut piece = vec![0; MAX_WRITE];
        for offset in (0..file.size).step_by(MAX_WRITE) {
            let count = self.0.read(self.1, file.node, offset, &mut piece);
            out.write_all(&piece[..count.map_err(|error| explain(name, error))?])?;
        }
        Ok(out.flush()?)
    }

    /// `top` and all beneath it, each by its path from there, a directory before its contents.
    fn walk(&mut self, top: Status) -> Result<Vec<(PathBuf, Status)>> {
        let (mut found, mut pending) = (Vec::new(), vec![(PathBuf::new(), top)]);
        while let Some((path, status)) = pending.pop() {
            if status.is_directory() {
                let entries = self.0.list(self.1, status.node);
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
fn join(base: &Path, rest: &Path) -> PathBuf {
    base.components().chain(rest.components()).collect()
}

pub fn put(options: &FolderOptions, source: &Path, name: Option<&Path>) -> Result<()> {
    let is_input = source == "-";
    let own_name = source.file_name().filter(|_| !is_input).map(Path::new);
    let name = name.or(own_name).context("give the NAME to store it as")?;
    options.change(|volume, folder| match is_input {
        true => Directory(volume, folder).write(io::stdin(), name, 0o644),
        false => Directory(volume, folder).put(source, name),
    })
}

pub fn get(options: &FolderOptions, name: &Path, destination: Option<&Path>) -> Result<()> {
    let (mut volume, mut folder) = options.open()?;
    let mut directory = Directory(&mut volume, &mut folder);
    let top = directory.find(name)?;
    let Some(destination) = destination else {
        let shown = name.display();
        ensure!(
            !top.is_directory(),
            "{shown} is a directory: give a DESTINATION"
        );
        return directory.read(name, &top, &mut io::stdout());
    };
    for (path, status) in directory.walk(top)? {
        let place = join(destination, &path);
        let unwritable = || format!("cannot write {}", place.display());
        if status.is_directory() {
            fs::create_dir_all(&place).with_context(unwritable)?;
        } else {
            let beside = place.parent().with_context(unwritable)?;
            let mut file = NamedTempFile::new_in(beside).with_context(unwritable)?;
            directory.read(&join(name, &path), &status, &mut file)?;
            file.persist(&place).with_context(unwritable)?;
        }
    }
    Ok(())
}

pub fn list(options: &FolderOptions, json: bool) -> Result<()> {
    let (mut volume, mut folder) = options.open()?;
    let mut directory = Directory(&mut volume, &mut folder);
    let top = directory.find(Path::new("."))?;
    let mut entries = directory.walk(top)?.into_iter().skip(1);
    if json {
        let entries = entries.map(|(path, it)| {
            json!({"path": path.to_string_lossy(), "directory": it.is_directory(), "size": it.size})
        });
        return print(format_args!("{:#}", Value::from_iter(entries)));
    }
    entries.try_for_each(|(path, status)| {
        let path = printable(path.as_os_str().as_bytes());
        let slash = if status.is_directory() { "/" } else { "" };
        print(format_args!("{:>12} {path}{slash}", status.size))
    })
}

pub fn remove(options: &FolderOptions, name: &Path) -> Result<()> {
    options.change(|volume, folder| {
        let (mut directory, path) = (Directory(volume, folder), inside(name));
        let change = match directory.find(name)?.is_directory() {
            true => Change::RemoveDirectory(&path),
            false => Change::RemoveFile(&path),
        };
        directory.change(name, change).map(drop)
    })
}
