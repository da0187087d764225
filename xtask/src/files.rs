//! File operations that name the path when they fail, and never show a reader half a file.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

pub const PLAIN: u32 = 0o644;
pub const EXECUTABLE: u32 = 0o755;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

/// Removes a file or a whole folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let outcome = match path.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    };
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Makes `place` a symbolic link to `target`.
pub fn link(target: &Path, place: &Path) -> Result<()> {
    create_folder(place.parent().unwrap_or(place))?;
    let _ = fs::remove_file(place);
    let linked = std::os::unix::fs::symlink(target, place);
    linked.with_context(|| format!("cannot create {}", place.display()))
}

/// [`EXECUTABLE`] or [`PLAIN`], so that the umask of whoever made the file does not matter.
pub fn mode(path: &Path) -> Result<u32> {
    let metadata = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    let executable = metadata.permissions().mode() & 0o100 != 0;
    Ok(if executable { EXECUTABLE } else { PLAIN })
}

/// Replaces `path` atomically. If it already has these contents it is left alone, time included.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_with_mode(path, contents.as_ref(), PLAIN)
}

pub fn write_with_mode(path: &Path, contents: &[u8], new_mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == contents) && mode(path)? == new_mode {
        return Ok(());
    }
    let folder = path.parent().context("a file needs a folder")?;
    create_folder(folder)?;
    let replace = || -> Result<()> {
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        let permissions = Permissions::from_mode(new_mode);
        file.as_file().set_permissions(permissions)?;
        // Closed first: a program that is open for writing cannot be started.
        Ok(file.into_temp_path().persist(path)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Copies a file in the manner of [`write`].
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    write_with_mode(to, &read(from)?, mode(from)?)
}

/// Makes the folder `to` hold exactly the files of `from`.
pub fn mirror(from: &Path, to: &Path) -> Result<()> {
    let wanted = list(from)?;
    for file in &wanted {
        copy(&from.join(file), &to.join(file))?;
    }
    let present = list(to)?;
    let mut surplus = present.difference(&wanted);
    surplus.try_for_each(|file| remove(&to.join(file)))
}

/// All that lies below `folder` and is not itself a folder, as relative paths.
/// A missing folder is empty, since git does not keep empty ones.
pub fn list(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut found = BTreeSet::new();
    let mut pending = Vec::from_iter(folder.exists().then(|| folder.to_owned()));
    while let Some(current) = pending.pop() {
        let entries = fs::read_dir(&current);
        for entry in entries.with_context(|| format!("cannot list {}", current.display()))? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                pending.push(entry.path());
            } else {
                found.insert(entry.path().strip_prefix(folder)?.to_owned());
            }
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn only_new_contents_replace_a_file() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("new/file");
        write(&path, "one")?;
        let reader = fs::File::open(&path)?;
        write(&path, "one")?;
        assert_eq!(fs::metadata(&path)?.ino(), reader.metadata()?.ino());
        write(&path, "two")?;
        assert_eq!(read_text(&path)?, "two");
        assert_eq!(std::io::read_to_string(reader)?, "one");
        Ok(())
    }

    #[test]
    fn a_mirror_keeps_modes_and_loses_surplus_files() -> Result<()> {
        let (from, to) = (tempfile::tempdir()?, tempfile::tempdir()?);
        write_with_mode(&from.path().join("bin/tool"), b"", EXECUTABLE)?;
        write(&to.path().join("stale"), "")?;
        mirror(from.path(), to.path())?;
        assert_eq!(list(to.path())?, [PathBuf::from("bin/tool")].into());
        assert_eq!(mode(&to.path().join("bin/tool"))?, EXECUTABLE);
        Ok(())
    }
}
