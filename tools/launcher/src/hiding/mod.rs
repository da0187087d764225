//! Keeps the project's private keys out of the folders that the guest is shown.
//!
//! QEMU gets a mount namespace of its own, with a copy of each such folder in which the keys are
//! covered. It cannot rename what is covered, so the guest cannot move a key to where the next
//! run would not look.

mod mounts;
mod namespace;

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::mounts::Mounts;
pub use self::namespace::Namespace;
use crate::RunOptions;

/// How a user gets past any refusal here.
pub const ADVICE: &str = "share only a folder that holds no key, or pass --allow-key-access";

/// The files and folders of the project that the guest must not misuse.
#[derive(Clone, Debug, Default)]
pub struct Private {
    pub keys: Vec<PathBuf>,
    /// What the guest may read, but not change.
    pub read_only: Vec<PathBuf>,
}

/// A folder as the guest is to see it. The sets hold paths from the folder.
#[derive(Debug, Default, PartialEq)]
pub struct View {
    folder: PathBuf,
    hidden: BTreeSet<PathBuf>,
    read_only: BTreeSet<PathBuf>,
    /// Folders on the way to either, which must not be renamed.
    fixed: BTreeSet<PathBuf>,
}

/// The views that differ from the folders themselves.
#[derive(Debug, Default, PartialEq)]
pub struct Views {
    pub share: Option<View>,
    pub host_root: Option<View>,
}

impl Views {
    pub fn new(options: &RunOptions, private: &Private) -> Result<Self> {
        if options.allow_key_access || (options.share.is_none() && !options.host_root) {
            return Ok(Self::default());
        }
        let mounts = Mounts::of_this_process()?;
        let share = options.share.as_ref();
        let share = share.map(|it| View::of_share(it, private, &mounts).context("--share"));
        let host_root = options.host_root.then(|| View::of_root(private, &mounts));
        let is_needed = |view: &View| !view.hidden.is_empty() || !view.read_only.is_empty();
        Ok(Self {
            share: share.transpose()?.filter(is_needed),
            host_root: host_root.transpose().context("--host-root")?,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.share.is_none() && self.host_root.is_none()
    }

    /// Says what is missing from the share, where the user may look for it.
    pub fn remark(&self) -> Option<String> {
        let hidden = &self.share.as_ref()?.hidden;
        let names = Vec::from_iter(hidden.iter().map(|it| format!("{it:?}")));
        (!names.is_empty()).then(|| format!("--share: the guest sees {} empty", names.join(", ")))
    }
}

impl View {
    fn of_share(folder: &Path, private: &Private, mounts: &Mounts) -> Result<Self> {
        let folder = folder.canonicalize()?;
        let mut keys = mounts.ways_to(&private.keys);
        let linked = Vec::from_iter(keys.iter().filter_map(|it| with_hard_links(it)));
        if !linked.is_empty() {
            find_links(&folder, &linked, &mut keys);
        }
        let mut view = Self::hiding(folder, keys, mounts)?;
        view.read_only = view.within(mounts.ways_to(&private.read_only));
        let covered = view.hidden.iter().chain(&view.read_only);
        let above = covered.flat_map(|it| it.ancestors().skip(1));
        view.fixed = above.filter(|it| *it != "").map(PathBuf::from).collect();
        Ok(view)
    }

    fn of_root(private: &Private, mounts: &Mounts) -> Result<Self> {
        let keys = mounts.ways_to(&private.keys);
        for key in &keys {
            ensure!(
                with_hard_links(key).is_none(),
                "{} has a hard link elsewhere, which cannot be hidden; remove that, or pass \
                 --allow-key-access",
                key.display()
            );
        }
        Self::hiding("/".into(), keys, mounts)
    }

    fn hiding(folder: PathBuf, mut keys: BTreeSet<PathBuf>, mounts: &Mounts) -> Result<Self> {
        // It shows the memory of veilctl, which holds keys, and that of the VM itself.
        keys.extend(mounts.of_proc());
        ensure!(
            !keys.iter().any(|key| folder.starts_with(key)),
            "{} is a place of private keys; {ADVICE}",
            folder.display()
        );
        let mut view = Self {
            folder,
            ..Self::default()
        };
        view.hidden = view.within(keys);
        Ok(view)
    }

    /// Those in the folder that are not beneath another, or beneath anything hidden.
    fn within(&self, paths: BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
        let mut found = BTreeSet::<PathBuf>::new();
        for path in paths.iter().flat_map(|it| it.strip_prefix(&self.folder)) {
            if !found
                .iter()
                .chain(&self.hidden)
                .any(|it| path.starts_with(it))
            {
                found.insert(path.into());
            }
        }
        found
    }
}

fn with_hard_links(path: &Path) -> Option<Metadata> {
    let metadata = fs::metadata(path).ok();
    metadata.filter(|it| it.is_file() && it.nlink() > 1)
}

fn is_same(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

fn find_links(folder: &Path, files: &[Metadata], found: &mut BTreeSet<PathBuf>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(it) if it.is_dir() => find_links(&entry.path(), files, found),
            Ok(it) if files.iter().any(|file| is_same(file, &it)) => {
                found.insert(entry.path());
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
