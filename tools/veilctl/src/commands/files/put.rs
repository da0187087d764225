//! Encrypting the owner's files into a protected directory.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use linux_raw_sys::errno::ENOENT;
use linux_raw_sys::general::{O_NOFOLLOW, O_NONBLOCK, S_IFDIR, S_IFREG};
use veil_files::{Change, Error, MAX_FILE_SIZE, MAX_WRITE, NodeId};

use super::directory::{Directory, PERMISSIONS, inside, join, shown};
use super::folder::explain;
use super::opening::ChangeOptions;
use crate::project::ProjectOptions;

/// A file is written under this name first, so that a failure leaves the old one. The next `put`
/// removes what a killed one left there, so nothing may be stored under it.
const UNFINISHED: &str = ".veilctl-unfinished-8c1f5b7e03d94a62";

pub fn run(
    project: &ProjectOptions,
    options: &ChangeOptions,
    source: &Path,
    name: Option<&Path>,
) -> Result<()> {
    let is_input = source == "-";
    let own_name = source.file_name().filter(|_| !is_input).map(Path::new);
    let name = name.or(own_name).context("give the NAME to store it as")?;
    check_name(name)?;
    if is_input {
        return options.change(project, true, |directory| {
            directory.write(io::stdin(), name, 0o600)
        });
    }
    let entries = survey(source, name, options.folder())?;
    options.change(project, true, |directory| {
        for (path, metadata) in &entries {
            let (place, name) = (join(source, path), join(name, path));
            let permissions = metadata.mode() & PERMISSIONS;
            if metadata.is_dir() {
                directory.make_directories(&name, permissions)?;
                continue;
            }
            if metadata.is_symlink() {
                let target = fs::read_link(&place).with_context(|| unreadable(&place))?;
                directory.link(&target, &name)?;
                continue;
            }
            // Only what the user named is followed or may be a pipe, whatever has changed meanwhile.
            let flags = if place == source {
                0
            } else {
                O_NOFOLLOW | O_NONBLOCK
            };
            let file = File::options()
                .read(true)
                .custom_flags(flags as i32)
                .open(&place);
            directory.write(
                file.with_context(|| unreadable(&place))?,
                &name,
                permissions,
            )?;
        }
        Ok(())
    })
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {}", shown(path))
}

fn check_name(name: &Path) -> Result<()> {
    ensure!(
        inside(name).split(|&byte| byte == b'/').next() != Some(UNFINISHED.as_bytes()),
        "veilctl keeps the name {UNFINISHED} for itself: give another"
    );
    Ok(())
}

/// Lists `source` and all beneath it, a directory before its contents. It refuses what cannot be
/// stored as it is, before anything has changed.
fn survey(source: &Path, name: &Path, folder: &Path) -> Result<Vec<(PathBuf, Metadata)>> {
    let identity = |it: &Metadata| (it.dev(), it.ino());
    let folder = fs::metadata(folder).ok().as_ref().map(identity);
    let (mut found, mut pending) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(path) = pending.pop() {
        let (place, is_top) = (join(source, &path), found.is_empty());
        let metadata = if is_top {
            place.metadata()
        } else {
            place.symlink_metadata()
        };
        let metadata = metadata.with_context(|| unreadable(&place))?;
        let kind = metadata.file_type();
        let refusal = match () {
            _ if Some(identity(&metadata)) == folder => Some("the protected directory itself"),
            _ if kind.is_file() && metadata.len() > MAX_FILE_SIZE => {
                Some("over 1 TiB, the limit for a protected file")
            }
            _ if kind.is_file() || kind.is_dir() || kind.is_symlink() => None,
            _ if kind.is_fifo() && is_top => None,
            _ => Some("a pipe, a socket or a device"),
        };
        if let Some(refusal) = refusal {
            bail!("cannot store {}: it is {refusal}", shown(&place));
        }
        check_name(&join(name, &path))?;
        if kind.is_dir() {
            for entry in fs::read_dir(&place).with_context(|| unreadable(&place))? {
                pending.push(path.join(entry.with_context(|| unreadable(&place))?.file_name()));
            }
        }
        found.push((path, metadata));
    }
    Ok(found)
}

impl Directory {
    fn make_directories(&mut self, name: &Path, permissions: u32) -> Result<()> {
        let path = inside(name);
        match self.volume.find(&mut self.folder, &path) {
            Ok(found) if found.is_link() => bail!("{} is a symbolic link", shown(name)),
            Ok(found) => ensure!(found.is_directory(), "{} is a file", shown(name)),
            Err(Error::Errno(ENOENT)) => {
                self.make_parent(name)?;
                self.change(name, Change::Create(&path, S_IFDIR | permissions))?;
            }
            Err(error) => return Err(explain(name, error)),
        }
        Ok(())
    }

    fn make_parent(&mut self, name: &Path) -> Result<()> {
        self.make_directories(name.parent().unwrap_or(name), 0o755)
    }

    fn link(&mut self, target: &Path, name: &Path) -> Result<()> {
        let create = Change::Symlink(UNFINISHED.as_bytes(), target.as_os_str().as_bytes());
        self.replace(name, create, |_, _| Ok(()))
    }

    fn write(&mut self, mut source: impl Read, name: &Path, permissions: u32) -> Result<()> {
        let create = Change::Create(UNFINISHED.as_bytes(), S_IFREG | permissions);
        let mut piece = Vec::new();
        self.replace(name, create, |directory, node| {
            loop {
                piece.clear();
                let read = (&mut source).take(MAX_WRITE as u64).read_to_end(&mut piece);
                if read.with_context(|| unreadable(name))? == 0 {
                    return Ok(());
                }
                directory.change(name, Change::Append(node, &piece))?;
            }
        })
    }

    /// Gives `name` to what `create` makes at [`UNFINISHED`], once that is filled.
    fn replace(
        &mut self,
        name: &Path,
        create: Change,
        fill: impl FnOnce(&mut Self, NodeId) -> Result<()>,
    ) -> Result<()> {
        let unfinished = UNFINISHED.as_bytes();
        self.make_parent(name)?;
        let _ = self.change(name, Change::RemoveFile(unfinished));
        let file = self.change(name, create)?;
        let written = fill(self, file.node)
            .and_then(|()| self.change(name, Change::Rename(unfinished, &inside(name))));
        if written.is_err() {
            let _ = self.change(name, Change::RemoveFile(unfinished));
        }
        written.map(drop)
    }
}
