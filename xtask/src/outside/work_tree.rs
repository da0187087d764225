//! An outside source tree that stays unpacked in the cache, so that its builds are incremental.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use veil_kbuild::Kbuild;

use crate::cache::{self, Key, Lock};
use crate::overlay::Overlay;
use crate::project::Project;
use crate::{files, progress};

pub struct Tarball {
    pub path: PathBuf,
    /// The file's hash, in hex.
    pub sha256: String,
}

impl Tarball {
    /// Hashes the file, unless it has been hashed before with this path, size and time.
    pub fn open(project: &Project, path: &Path) -> Result<Self> {
        let path = path::absolute(path)?;
        let context = || format!("cannot read the source tarball {}", path.display());
        let metadata = fs::metadata(&path).with_context(context)?;
        let identity = format!("{path:?} {} {:?}", metadata.len(), metadata.modified()?);
        let key = Key::new().bytes(identity);
        let memo = cache::result(project, "checksum", &key, |out| {
            files::write(&out.join("sha256"), sha256(&path).with_context(context)?)
        })?;
        let sha256 = files::read_text(&memo.join("sha256"))?;
        Ok(Self { path, sha256 })
    }
}

fn sha256(path: &Path) -> Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut hash = Sha256::new();
    while let chunk @ [_, ..] = reader.fill_buf()? {
        hash.update(chunk);
        let length = chunk.len();
        reader.consume(length);
    }
    Ok(hex::encode(hash.finalize()))
}

/// One tarball's source and build folders. No other xtask uses them while this value lives.
pub struct WorkTree {
    folder: PathBuf,
    _lock: Lock,
}

impl WorkTree {
    /// Where the work tree of `tarball` is, or will be.
    pub fn folder(project: &Project, name: &str, tarball: &Tarball) -> PathBuf {
        project.cache.join(name).join(&tarball.sha256[..16])
    }

    /// Unpacks `tarball`, less its top folder, unless that has been done.
    pub fn open(project: &Project, name: &str, tarball: &Tarball) -> Result<Self> {
        let tree = Self {
            folder: Self::folder(project, name, tarball),
            _lock: cache::lock(project, &format!("{name}-source"))?,
        };
        if !tree.source().exists() {
            let partial = tree.folder.join("unpacking");
            files::remove(&tree.folder)?;
            files::create_folder(&partial)?;
            let mut tar = Command::new("tar");
            tar.args(["--extract", "--strip-components=1", "--no-same-owner"]);
            tar.arg("--file").arg(&tarball.path).current_dir(&partial);
            progress::step(&format!("Unpacking {}", tarball.path.display()), &mut tar)?;
            fs::rename(&partial, tree.source())?;
        }
        files::create_folder(&tree.build())?;
        Ok(tree)
    }

    pub fn source(&self) -> PathBuf {
        self.folder.join("source")
    }

    pub fn build(&self) -> PathBuf {
        self.folder.join("build")
    }

    /// For a tree of Linux, with its objects in `output`.
    pub fn kbuild(&self, output: PathBuf) -> Kbuild {
        let source = self.source();
        Kbuild { source, output }
    }

    /// The tarball's versions of the files that any overlay has touched.
    fn originals(&self) -> PathBuf {
        self.folder.join("originals")
    }

    /// A folder with the tarball's versions of at least the files that `overlay` patches.
    pub fn originals_of(&self, overlay: &Overlay) -> Result<PathBuf> {
        self.save_originals(overlay.touched()?)?;
        Ok(self.originals())
    }

    /// Makes the source equal to the tarball plus `overlay`, writing only the files that differ.
    /// If a patch does not apply, the source stays as it was.
    pub fn sync(&self, overlay: &Overlay) -> Result<()> {
        let touched = self.save_originals(overlay.touched()?)?;
        let staging = self.folder.join("staging");
        files::create_folder(&staging)?;
        files::mirror(&self.originals(), &staging)?;
        overlay.apply(&staging)?;
        for name in touched {
            let (wanted, place) = (staging.join(&name), self.source().join(&name));
            match wanted.exists() {
                true => files::copy(&wanted, &place)?,
                false => files::remove(&place)?,
            }
        }
        Ok(())
    }

    /// Returns all files ever touched. Each is listed on disk before its first change, so an
    /// interrupted run cannot take a patched file for an original.
    fn save_originals(&self, mut touched: BTreeSet<PathBuf>) -> Result<BTreeSet<PathBuf>> {
        let list = self.folder.join("touched");
        let mut earlier = BTreeSet::new();
        if list.exists() {
            earlier.extend(files::read_text(&list)?.lines().map(PathBuf::from));
        }
        for name in touched.difference(&earlier) {
            let original = self.source().join(name);
            if original.exists() {
                files::copy(&original, &self.originals().join(name))?;
            }
        }
        touched.append(&mut earlier);
        let lines = touched.iter().map(|name| format!("{}\n", name.display()));
        files::write(&list, lines.collect::<String>())?;
        Ok(touched)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::process::CommandExt;

    fn tree(project: &Project) -> Result<WorkTree> {
        files::write(&project.root.join("top/old.c"), "one\n")?;
        let mut tar = Command::new("tar");
        tar.args(["-cf", "top.tar", "top"]);
        tar.current_dir(&project.root).run()?;
        let tarball = Tarball::open(project, &project.root.join("top.tar"))?;
        WorkTree::open(project, "top", &tarball)
    }

    fn overlay(project: &Project, from: &str, to: &str) -> Result<Overlay> {
        let folder = project.root.join("overlay");
        let patch = format!("--- a/old.c\n+++ b/old.c\n@@ -1 +1 @@\n-{from}\n+{to}\n");
        files::write(&folder.join("patches/hook.patch"), patch)?;
        files::write(&folder.join("files/new.c"), "new\n")?;
        Overlay::read(&folder)
    }

    #[test]
    fn a_changed_patch_rewrites_only_its_file() -> Result<()> {
        let (project, _folder) = Project::temporary()?;
        let tree = tree(&project)?;
        tree.sync(&overlay(&project, "one", "two")?)?;
        let before = File::open(tree.source().join("new.c"))?;
        tree.sync(&overlay(&project, "one", "three")?)?;
        assert_eq!(files::read_text(&tree.source().join("old.c"))?, "three\n");
        let after = fs::metadata(tree.source().join("new.c"))?;
        assert_eq!(before.metadata()?.ino(), after.ino());
        Ok(())
    }

    #[test]
    fn withdrawn_changes_are_undone() -> Result<()> {
        let (project, _folder) = Project::temporary()?;
        let tree = tree(&project)?;
        tree.sync(&overlay(&project, "one", "two")?)?;
        tree.sync(&Overlay::default())?;
        assert_eq!(files::read_text(&tree.source().join("old.c"))?, "one\n");
        assert!(!tree.source().join("new.c").exists());
        Ok(())
    }

    #[test]
    fn a_rejected_hunk_is_named_and_changes_nothing() -> Result<()> {
        let (project, _folder) = Project::temporary()?;
        let tree = tree(&project)?;
        let error = tree.sync(&overlay(&project, "other", "two")?).unwrap_err();
        let message = format!("{error:#}");
        assert!(message.contains("hook.patch does not apply"), "{message}");
        assert!(message.contains("old.c:1"), "{message}");
        assert!(!tree.source().join("new.c").exists());
        Ok(())
    }

    #[test]
    fn patches_apply_when_the_cache_is_inside_a_repository() -> Result<()> {
        let (project, folder) = Project::temporary()?;
        Command::new("git").arg("init").arg(folder.path()).read()?;
        let tree = tree(&project)?;
        tree.sync(&overlay(&project, "one", "two")?)?;
        assert_eq!(files::read_text(&tree.source().join("old.c"))?, "two\n");
        Ok(())
    }
}
