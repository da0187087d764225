//! Reading files within limits, and writing them without loss. Each error names its file.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tempfile::NamedTempFile;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// The most bytes that one kind of input may have. docs/configuration.md lists them all.
#[derive(Clone, Copy)]
pub struct Limit {
    what: &'static str,
    bytes: u64,
}

impl Limit {
    pub const KEY: Self = Self::new("a key, state or signature", 1 << 20);
    pub const TEXT: Self = Self::new("a file of settings, certificates or evidence", 16 << 20);
    pub const IMAGE: Self = Self::new("an image, a kernel or firmware", 512 << 20);
    pub const MODULE: Self = Self::new("a module", 1 << 30);
    pub const LARGE: Self = Self::new("an initrd or a program", 2000 << 20);
    /// Its size shows only once it has been read into memory.
    const STREAM: Self = Self::new("a pipe or a device", 64 << 20);

    /// `what` completes "the limit for ...".
    pub const fn new(what: &'static str, bytes: u64) -> Self {
        Self { what, bytes }
    }

    pub fn read(self, path: &Path) -> Result<Vec<u8>> {
        let read = || {
            let file = File::open(path)?;
            let metadata = file.metadata()?;
            self.check(metadata.len())?;
            match metadata.is_file() {
                true => self.read_sized(file, metadata.len()),
                false if self.bytes <= Self::STREAM.bytes => self.read_from(file),
                false => Self::STREAM.read_from(file),
            }
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn read_text(self, path: &Path) -> Result<String> {
        to_text(path, &self.read(path)?)
    }

    /// Reads a stream, such as standard input, to its end.
    pub fn read_from(self, source: impl Read) -> Result<Vec<u8>> {
        self.read_sized(source, self.bytes.min(Self::STREAM.bytes))
    }

    /// A buffer that grew would take twice the room, and leave copies of a key behind.
    fn read_sized(self, source: impl Read, expected: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(expected as usize + 1)?;
        self.check(source.take(self.bytes + 1).read_to_end(&mut bytes)? as u64)?;
        Ok(bytes)
    }

    fn check(self, size: u64) -> Result<()> {
        let Self { what, bytes } = self;
        let limit = match bytes.is_multiple_of(1 << 20) {
            true => format!("{} MiB", bytes >> 20),
            false => format!("{bytes} bytes"),
        };
        ensure!(size <= bytes, "it is over {limit}, the limit for {what}");
        Ok(())
    }
}

/// Gives the same text however an editor marked its start and the ends of its lines.
pub fn to_text(path: &Path, bytes: &[u8]) -> Result<String> {
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()]
            .split(|&byte| byte == b'\n')
            .count();
        anyhow!("{}:{line}: not UTF-8 text", path.display())
    })?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Makes a file whole or not at all, and never in the place of another.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let create = || -> Result<()> {
        let mut file = open_beside(path, mode)?;
        file.as_file_mut().write_all(bytes)?;
        // The bytes are on the disk before they get their name, so a crash leaves no file cut short.
        file.as_file().sync_all()?;
        file.persist_noclobber(path)
            .map_err(|failure| failure.error)?;
        Ok(())
    };
    create().with_context(|| format!("cannot create {}", path.display()))
}

/// Makes a file that only its user can read, and that git leaves out.
pub fn create_key(path: &Path, bytes: &[u8]) -> Result<()> {
    if path.symlink_metadata().is_err() {
        crate::git::ignore_key(path)?;
    }
    create(path, bytes, PRIVATE)
}

/// The folder and all below it, in an order that no file system can change.
pub fn walk(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = vec![folder.to_owned()];
    let entries = fs::read_dir(folder);
    for entry in entries.with_context(|| format!("cannot list {}", folder.display()))? {
        match entry?.path() {
            path if path.is_dir() => found.extend(walk(&path)?),
            path => found.push(path),
        }
    }
    found.sort();
    Ok(found)
}

/// A place where writing loses nothing of the user's.
pub struct Output {
    /// Past any links, which stay.
    place: PathBuf,
    /// Those of the file that is there.
    permissions: Option<Permissions>,
}

impl Output {
    /// Takes a place that is free, or holds an empty file or one that `is_ours` knows as `kind`.
    /// With `force` any regular file will do, but never a folder, a device or a pipe.
    pub fn claim(
        path: &Path,
        force: bool,
        limit: Limit,
        kind: &str,
        is_ours: impl FnOnce(&[u8]) -> bool,
    ) -> Result<Self> {
        let is_ours = || limit.read(path).is_ok_and(|it| is_ours(&it));
        Self::claim_unread(path, force, kind, is_ours)
    }

    /// The same, for a file that may be too large to read.
    pub fn claim_unread(
        path: &Path,
        force: bool,
        kind: &str,
        is_ours: impl FnOnce() -> bool,
    ) -> Result<Self> {
        let claim = || {
            let metadata = match fs::metadata(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    ensure!(!path.is_symlink(), "it is a link that leads nowhere");
                    return Ok((path.to_owned(), None));
                }
                metadata => metadata?,
            };
            ensure!(metadata.is_file(), "it is not a regular file");
            if !force && metadata.len() > 0 && !is_ours() {
                bail!("it exists, and is not {kind}; --force replaces it");
            }
            Ok((path.canonicalize()?, Some(metadata.permissions())))
        };
        let (place, permissions) =
            claim().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { place, permissions })
    }

    /// Whoever reads the file meanwhile gets all of the old or all of the new. Its mode stays.
    pub fn write(self, bytes: &[u8]) -> Result<()> {
        let size = Limit::new("", bytes.len() as u64);
        if self.place.is_file() && size.read(&self.place).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        let mut file = self.open_beside()?;
        (file.as_file_mut().write_all(bytes)).with_context(|| self.failure())?;
        self.replace_with(file)
    }

    /// Returns an empty file to fill, for [`Self::replace_with`].
    pub fn open_beside(&self) -> Result<NamedTempFile> {
        let mode = self.permissions.as_ref().map_or(PUBLIC, |_| PRIVATE);
        open_beside(&self.place, mode).with_context(|| self.failure())
    }

    pub fn replace_with(self, file: NamedTempFile) -> Result<()> {
        let replace = || {
            if let Some(permissions) = self.permissions.clone() {
                file.as_file().set_permissions(permissions)?;
            }
            file.as_file().sync_all()?;
            file.persist(&self.place).map_err(|failure| failure.error)
        };
        replace().map(drop).with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.place.display())
    }
}

fn open_beside(path: &Path, mode: u32) -> Result<NamedTempFile> {
    // tempfile's own errors have the random name, which would make each a new alarm of `watch`.
    let open = |it: &Path| {
        File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(it)
    };
    let folder = path.parent().context("it is not a file's name")?;
    Ok(tempfile::Builder::new().make_in(folder, open)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fails_twice_fails_with_the_same_words() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("missing/file");
        let fail = || format!("{:#}", create(&path, b"", PUBLIC).unwrap_err());
        assert_eq!(fail(), fail());
    }
}
