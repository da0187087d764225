//! Decrypting files of a protected directory onto the owner's disk.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use veil_files::{MAX_WRITE, Status};

use super::directory::{Directory, PERMISSIONS, join, shown};
use super::folder::explain;
use super::opening::FolderOptions;
use crate::project::ProjectOptions;

pub fn run(
    project: &ProjectOptions,
    options: &FolderOptions,
    name: &Path,
    to: Option<&Path>,
    force: bool,
) -> Result<()> {
    let mut directory = options.open(project)?;
    let top = directory.find(name)?;
    let Some(to) = to else {
        ensure!(
            !top.is_directory(),
            "{} is a directory: give a DESTINATION",
            shown(name)
        );
        if top.is_link() {
            let target = shown(directory.link_target(name, &top)?);
            bail!(
                "{} is a symbolic link to {target}: name that, or give a DESTINATION",
                shown(name)
            );
        }
        return directory.read(name, &top, &mut io::stdout());
    };
    // A link that the user named is followed. The names beneath it are the program's choice.
    let target = to
        .canonicalize()
        .ok()
        .filter(|_| to.is_symlink() && !top.is_link());
    let to = target.as_deref().unwrap_or(to);
    let entries = directory.walk(top)?;
    for (path, status) in &entries {
        let place = join(to, path);
        check_place(&place, status, force).with_context(|| unwritable(&place))?;
    }
    let (links, others): (Vec<_>, Vec<_>) = entries.iter().partition(|it| it.1.is_link());
    let mut made = Vec::new();
    for (path, status) in others {
        let (place, mode) = (join(to, path), status.mode & PERMISSIONS);
        if !status.is_directory() {
            directory.copy_out(&join(name, path), status, &place, force)?;
        } else if !place.is_dir() {
            let created = DirBuilder::new()
                .recursive(true)
                .mode(mode | 0o700)
                .create(&place);
            created.with_context(|| unwritable(&place))?;
            made.push((place, mode));
        }
    }
    // These come last, so that nothing goes through one even where two names are the same to the disk.
    for (path, status) in links {
        let (place, target) = (
            join(to, path),
            directory.link_target(&join(name, path), status)?,
        );
        make_link(target, &place, force).with_context(|| unwritable(&place))?;
    }
    // A read-only directory can become so only once it is filled.
    for (place, mode) in made.iter().rev().filter(|(_, mode)| mode & 0o700 != 0o700) {
        let mode = fs::metadata(place)?.mode() & (mode | !0o700);
        fs::set_permissions(place, Permissions::from_mode(mode))
            .with_context(|| unwritable(place))?;
    }
    Ok(())
}

fn unwritable(place: &Path) -> String {
    format!("cannot write {}", shown(place))
}

fn make_link(target: &Path, place: &Path, force: bool) -> Result<()> {
    if !force {
        return Ok(symlink(target, place)?);
    }
    let folder = place.parent().context("it is not a file's name")?;
    let link = tempfile::Builder::new().make_in(folder, |it| symlink(target, it))?;
    Ok(link.persist(place).map_err(|it| it.error)?)
}

fn check_place(place: &Path, status: &Status, force: bool) -> Result<()> {
    let there = match place.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        there => there?,
    };
    match (there.is_symlink(), status.is_directory()) {
        (true, _) if status.is_link() => ensure!(force, "it exists; --force replaces it"),
        (true, _) => bail!("it is a symbolic link"),
        (_, true) => ensure!(there.is_dir(), "it exists, and is not a directory"),
        (_, false) => {
            ensure!(there.is_file(), "it is not a regular file");
            ensure!(force, "it exists; --force replaces it");
        }
    }
    Ok(())
}

impl Directory {
    fn read(&mut self, name: &Path, file: &Status, out: &mut impl Write) -> Result<()> {
        let mut piece = vec![0; MAX_WRITE];
        for offset in (0..file.size).step_by(MAX_WRITE) {
            let count = self
                .volume
                .read(&mut self.folder, file.node, offset, &mut piece);
            let written = out.write_all(&piece[..count.map_err(|error| explain(name, error))?]);
            written.with_context(|| unwritable(name))?;
        }
        Ok(out.flush()?)
    }

    /// The file appears whole or not at all, with its mode less the umask.
    fn copy_out(&mut self, name: &Path, status: &Status, place: &Path, force: bool) -> Result<()> {
        let failed = || unwritable(place);
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(status.mode & PERMISSIONS))
            .tempfile_in(place.parent().with_context(failed)?)
            .with_context(failed)?;
        self.read(name, status, &mut file)?;
        let kept = if force && place.exists() {
            file.as_file().sync_all().with_context(failed)?;
            file.persist(place)
        } else {
            file.persist_noclobber(place)
        };
        kept.map(drop).map_err(|it| it.error).with_context(failed)
    }
}
