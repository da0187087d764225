//! The host's files behind the encrypted data disks.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use veil_disk::Disk;
use veil_disk::label::DATA_OFFSET;
use veil_launcher::RunOptions;

use crate::commands::say;
use crate::files::PRIVATE;
use crate::git;

/// Makes a blank file for each disk that has none. Whether to format it is for the guest to decide.
/// Returns the files that it has made.
pub fn attach(disks: &[Disk], folder: &Path, options: &mut RunOptions) -> Result<Vec<PathBuf>> {
    let mut blank = Vec::new();
    for disk in disks {
        let path = folder.join(format!("{}.img", disk.name));
        if path.symlink_metadata().is_err() {
            let made = create(folder, &path, disk.size);
            made.with_context(|| format!("cannot make {}", path.display()))?;
            say(format_args!("made the blank disk {}", path.display()));
            blank.push(path.clone());
        }
        options.disk_names.insert(path.clone(), disk.name.clone());
        options.disk.push(path);
    }
    Ok(blank)
}

/// Removes those of the files that the guest has left blank, so that none passes for a real disk.
/// Returns whether there was any.
pub fn remove_unused(made: &[PathBuf]) -> bool {
    // Formatting starts there.
    let is_blank = |path: &Path| {
        let mut start = vec![0; DATA_OFFSET as usize];
        let read = File::open(path).and_then(|it| it.read_exact_at(&mut start, 0));
        read.is_ok() && start.iter().all(|&byte| byte == 0)
    };
    let unused = Vec::from_iter(made.iter().filter(|it| is_blank(it)));
    for path in &unused {
        let _ = fs::remove_file(path);
        say(format_args!(
            "the guest did not format {}, so that is removed. If the VM has had such a disk, put it there",
            path.display()
        ));
    }
    !unused.is_empty()
}

fn create(folder: &Path, path: &Path, size: u64) -> Result<()> {
    fs::create_dir_all(folder)?;
    git::ignore(folder, &[b"*.img"])?;
    let mut options = File::options();
    let file = options
        .write(true)
        .create_new(true)
        .mode(PRIVATE)
        .open(path)?;
    Ok(file
        .set_len(size)
        .inspect_err(|_| drop(fs::remove_file(path)))?)
}
