//! The files of `--console` and `--stats`, which take the place only of their own kind.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::{Access, access};

/// A foreign image may print anything, so the file gets a first line to be known by.
const CONSOLE_HEADING: &str = "veil: the console of a VM\n";
/// Also how the firmware starts, and so a file without the heading.
const CONSOLE_START: &str = "veil: ";
const STATS_START: &str = "{\"switches\":";

/// A terminal or a pipe will do too. After a restart, the file keeps the earlier boots.
pub fn open_console(path: &Path, force: bool, is_restart: bool) -> Result<File> {
    let is_disk = fs::metadata(path).is_ok_and(|it| it.file_type().is_block_device());
    ensure!(!is_disk, "it is a disk");
    check_start(path, force, CONSOLE_START, "a VM's console")?;
    let mut file = match is_restart {
        true => File::options().create(true).append(true).open(path),
        false => File::create(path),
    }?;
    if file.metadata()?.is_file() {
        file.write_all(CONSOLE_HEADING.as_bytes())?;
    }
    Ok(file)
}

/// The emulator writes FILE.partial and renames it, which must not happen to a device or a link.
pub fn check_stats(path: &Path, force: bool) -> Result<()> {
    for path in [path, &path.with_added_extension("partial")] {
        match fs::symlink_metadata(path) {
            Ok(it) => ensure!(it.is_file(), "{} is not a regular file", path.display()),
            Err(_) => access(path.with_file_name("."), Access::WRITE_OK)?,
        }
        check_start(path, force, STATS_START, "a VM's counts")?;
    }
    Ok(())
}

fn check_start(path: &Path, force: bool, expected: &str, kind: &str) -> Result<()> {
    if path.is_file() && !force {
        let mut start = Vec::new();
        let file = File::open(path)?;
        file.take(expected.len() as u64).read_to_end(&mut start)?;
        ensure!(
            start.is_empty() || start == expected.as_bytes(),
            "{} exists, and is not {kind}; --force replaces it",
            path.display()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_file_stays_unless_it_is_forced() {
        let folder = tempfile::tempdir().unwrap();
        let [notes, stats] = ["s.partial", "s"].map(|name| folder.path().join(name));
        fs::write(&notes, "mine").unwrap();
        let console = |force| open_console(&notes, force, false).map(drop);
        for refusal in [
            console(false),
            check_stats(&notes, false),
            check_stats(&stats, false),
        ] {
            assert!(refusal.unwrap_err().to_string().contains("--force"));
        }
        assert_eq!(fs::read_to_string(&notes).unwrap(), "mine");
        console(true).unwrap();
        console(false).unwrap();
        assert_eq!(fs::read_to_string(&notes).unwrap(), CONSOLE_HEADING);
        open_console(Path::new("/dev/null"), false, false).unwrap();
    }
}
