//! The host's files behind the encrypted data disks.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use veil_disk::Disk;
use veil_disk::label::DATA_OFFSET;
use veil_launcher::RunOptions;

use crate::commands::say;
use crate::files::PRIVATE;
use crate::git;

/// One run's hold on a folder of disks.
#[derive(Default)]
pub struct Attached {
    /// The files that this run has made.
    made: Vec<PathBuf>,
    /// QEMU locks a file only once it has started, and another run could remove a blank one before.
    _lock: Option<File>,
}

/// Makes a blank file for each disk that has none. Whether to format it is for the guest to decide.
pub fn attach(disks: &[Disk], folder: &Path, options: &mut RunOptions) -> Result<Attached> {
    if disks.is_empty() {
        return Ok(Attached::default());
    }
    let lock = lock(folder).with_context(|| format!("cannot use {}", folder.display()))?;
    let file_of = |disk: &Disk| folder.join(format!("{}.img", disk.name));
    disks
        .iter()
        .try_for_each(|it| check_size(it, &file_of(it)))?;
    let mut made = Vec::new();
    for disk in disks {
        let path = file_of(disk);
        if path.symlink_metadata().is_err() {
            let created = create(folder, &path, disk.size);
            created.with_context(|| format!("cannot make {}", path.display()))?;
            say(format_args!("made the blank disk {}", path.display()));
            made.push(path.clone());
        }
        options.disk_names.insert(path.clone(), disk.name.clone());
        options.disk.push(path);
    }
    Ok(Attached {
        made,
        _lock: Some(lock),
    })
}

impl Attached {
    /// Removes the files that this run has made and the guest has left blank, so that none passes
    /// for a real disk. Returns whether there was any.
    pub fn remove_unused(self) -> bool {
        // Formatting starts there.
        let is_blank = |path: &Path| {
            let mut start = vec![0; DATA_OFFSET as usize];
            let read = File::open(path).and_then(|it| it.read_exact_at(&mut start, 0));
            read.is_ok() && start.iter().all(|&byte| byte == 0)
        };
        let unused = Vec::from_iter(self.made.iter().filter(|it| is_blank(it)));
        for path in &unused {
            let _ = fs::remove_file(path);
            say(format_args!(
                "the guest did not format {}, so that is removed. If the VM has had such a disk, put it there",
                path.display()
            ));
        }
        !unused.is_empty()
    }
}

/// The lock is on the folder itself, which may be read-only and hold only links to devices.
fn lock(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder)?;
    let lock = File::open(folder)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("another `veilctl run` has those disks; end it, or give this VM its own folder")
        }
        locked => Ok(locked.map(|()| lock)?),
    }
}

/// A device has whatever size its owner gave it.
fn check_size(disk: &Disk, path: &Path) -> Result<()> {
    let Some(size) = (path.metadata().ok()).and_then(|it| it.is_file().then_some(it.len())) else {
        return Ok(());
    };
    ensure!(
        size == disk.size,
        "{} has {size} bytes, but the [[disk]] {:?} has size = {}, and a disk keeps its first \
         size. Undo the change to either of them. To grow, add a larger disk, and copy the data \
         in the guest",
        path.display(),
        disk.name,
        disk.size
    );
    Ok(())
}

fn create(folder: &Path, path: &Path, size: u64) -> Result<()> {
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

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    const SIZE: u64 = 64 << 20;

    fn attach_all(folder: &Path, disks: &[(&str, u64)]) -> Result<Attached, String> {
        let disks = disks
            .iter()
            .map(|it| Disk::new(it.0, it.1, "/srv").unwrap());
        let matches = RunOptions::augment_args(Command::new("run")).get_matches_from(["run"]);
        let mut options = RunOptions::from_arg_matches(&matches).unwrap();
        attach(&Vec::from_iter(disks), folder, &mut options).map_err(|it| format!("{it:#}"))
    }

    #[test]
    fn no_second_run_gets_a_blank_file_that_the_first_may_remove() {
        let folder = tempfile::tempdir().unwrap();
        let attach = || attach_all(folder.path(), &[("data", SIZE)]);
        let (first, file) = (attach().unwrap(), folder.path().join("data.img"));
        let refusal = attach().err().unwrap();
        assert!(refusal.contains("another `veilctl run`"), "{refusal}");
        assert!(file.exists() && first.remove_unused() && !file.exists());

        let next = attach().unwrap();
        let disk = File::options().write(true).open(&file).unwrap();
        disk.write_all_at(b"label", DATA_OFFSET - 4096).unwrap();
        assert!(!next.remove_unused() && file.exists());
    }

    #[test]
    fn another_size_is_refused_before_anything_is_made() {
        let folder = tempfile::tempdir().unwrap();
        let file = File::create(folder.path().join("data.img")).unwrap();
        file.set_len(SIZE).unwrap();
        for size in [SIZE / 2, SIZE * 2] {
            let disks = [("logs", SIZE), ("data", size)];
            let refusal = attach_all(folder.path(), &disks).err().unwrap();
            assert!(refusal.contains("keeps its first size"), "{refusal}");
            assert_eq!(file.metadata().unwrap().len(), SIZE);
            assert!(!folder.path().join("logs.img").exists());
        }
        let same = attach_all(folder.path(), &[("data", SIZE)]).unwrap();
        assert!(!same.remove_unused());
    }
}
