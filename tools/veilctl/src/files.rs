//! Reading and writing files, with errors that name them.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tempfile::NamedTempFile;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// No file that a VM starts from can be larger.
const MAX_FILE: u64 = u32::MAX as u64;
const MAX_TEXT: u64 = 16 << 20;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, MAX_FILE)
}

pub fn read_small(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, MAX_TEXT)
}

pub fn read_text(path: &Path) -> Result<String> {
    to_text(path, &read_small(path)?)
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

fn read_at_most(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        let file = File::open(path)?;
        let mut bytes = Vec::new();
        let size = match file.metadata()?.len() {
            size if size > limit => size,
            _ => file.take(limit + 1).read_to_end(&mut bytes)? as u64,
        };
        ensure!(size <= limit, "it has more than {limit} bytes");
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Makes a file whole or not at all, and never in the place of another.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let create = || -> Result<()> {
        let file = write_beside(path, bytes, mode)?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path)
            .map_err(|failure| failure.error)?;
        Ok(())
    };
    create().with_context(|| format!("cannot create {}", path.display()))
}

/// Whoever reads the file meanwhile gets all of the old or all of the new.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let replace = || -> Result<()> {
        if let Ok(metadata) = fs::metadata(path) {
            ensure!(metadata.is_file(), "it is not a regular file");
            if fs::read(path).is_ok_and(|old| old == bytes) {
                return Ok(());
            }
        }
        write_beside(path, bytes, PUBLIC)?
            .persist(path)
            .map_err(|failure| failure.error)?;
        Ok(())
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

fn write_beside(path: &Path, bytes: &[u8], mode: u32) -> Result<NamedTempFile> {
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(path.parent().context("it is not a file's name")?)?;
    file.write_all(bytes)?;
    Ok(file)
}
