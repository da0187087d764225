//! Packages of the install tree, and its installation.

mod deb;
pub mod guest_tools;
mod licences;
mod sources;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;
use veil_deb::{Deb, EPOCH};

use crate::parts::{self, INSTALL_TREE, Part};
use crate::process::CommandExt;
use crate::project::Project;
use crate::rust::{self, Company};
use crate::{cache, files, progress};

pub const PACKAGES: &[&str] = &["dpkg-dev", "help2man"];

const VERSION: &str = env!("CARGO_PKG_VERSION");
const TOP: &str = concat!("veil-", env!("CARGO_PKG_VERSION"));

/// Below a prefix, these hold nothing but Veil's files.
const OWN_FOLDERS: [&str; 3] = ["libexec/veil", "share/doc/veil", "share/veil"];

/// Files at the top of the checkout that go with the manual.
const DOCUMENTS: [&str; 5] = [
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "LICENSE-GPL-2.0",
    "README.md",
    "SECURITY.md",
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/veilctl"),
    ("fish", "share/fish/vendor_completions.d/veilctl.fish"),
    ("zsh", "share/zsh/site-functions/_veilctl"),
];

/// Files of packaging/, and their places below the prefix.
const SERVICE_FILES: [(&str, &str); 5] = [
    ("veil-vm@.service", "lib/systemd/system/veil-vm@.service"),
    ("veil-vm.sysusers", "lib/sysusers.d/veil-vm.conf"),
    (
        "veil-watch.service",
        "lib/systemd/system/veil-watch.service",
    ),
    ("veil-watch.sysusers", "lib/sysusers.d/veil-watch.conf"),
    ("watch.toml", "share/doc/veil/watch.toml"),
];

#[derive(clap::Args)]
pub struct Contents {
    /// Save time: take veilctl unoptimised, and build no OVMF
    #[arg(long)]
    quick: bool,
}

pub fn dist(project: &Project, contents: &Contents) -> Result<()> {
    let staged = stage(project, &build(project, contents)?)?;
    let out = project.target("dist");
    let guest_tools = out.join(guest_tools::DEB.file_name());
    files::copy(&project.installed(guest_tools::FILE), &guest_tools)?;
    for package in pack(staged, &out)?.iter().chain([&guest_tools]) {
        println!("{}", package.display());
    }
    Ok(())
}

/// Makes the packages and the installation that the tests try.
pub fn build_fixtures(project: &Project) -> Result<()> {
    let staged = stage(project, &project.installed("bin/veilctl"))?;
    install_tree(&staged.path().join(TOP), &project.fixture("prefix"))?;
    pack(staged, &project.fixture("dist")).map(drop)
}

pub fn install(project: &Project, contents: &Contents, prefix: &Path) -> Result<()> {
    // A prefix that cannot be written should fail before the long build.
    files::create_folder(prefix)?;
    tempfile::tempfile_in(prefix).with_context(|| format!("cannot write {}", prefix.display()))?;

    let staged = stage(project, &build(project, contents)?)?;
    install_tree(&staged.path().join(TOP), prefix)?;
    println!("{}", prefix.join("bin/veilctl").display());
    Ok(())
}

fn install_tree(tree: &Path, prefix: &Path) -> Result<()> {
    copy_tree(tree, prefix)?;
    // A module left from an older kernel would be signed and measured with the new ones.
    for folder in OWN_FOLDERS {
        let (wanted, present) = (tree.join(folder), prefix.join(folder));
        for stale in files::list(&present)?.difference(&files::list(&wanted)?) {
            fs::remove_file(present.join(stale))?;
        }
    }
    Ok(())
}

/// Fills the install tree, and returns the veilctl that goes with it.
fn build(project: &Project, contents: &Contents) -> Result<PathBuf> {
    let mut parts = [&INSTALL_TREE[..], &[Part::Modules, Part::GuestTools]].concat();
    if contents.quick {
        parts::build(project, &parts, Company::Alone)?;
        return Ok(project.installed("bin/veilctl"));
    }
    parts.retain(|part| *part != Part::Tools);
    parts.push(Part::Ovmf);
    parts::build(project, &parts, Company::Alone)?;
    let mut cargo = rust::cargo(project);
    cargo.args(["build", "--release", "--package=veilctl"]);
    rust::compile("veilctl", &mut cargo)?;
    Ok(project.target("release/veilctl"))
}

/// Returns a folder whose [`TOP`] has the install tree, and what only an installation needs.
fn stage(project: &Project, veilctl: &Path) -> Result<TempDir> {
    progress::say("Packaging the install tree");
    let staged = tempfile::tempdir_in(project.target(""))?;
    let out = &staged.path().join(TOP);
    {
        let _lock = cache::lock(project, "linux-install")?;
        copy_tree(&project.installed(""), out)?;
    }
    let program = out.join("bin/veilctl");
    files::copy(veilctl, &program)?;
    Command::new("strip").arg(&program).read()?;

    let pages = out.join("share/man/man1");
    files::create_folder(&pages)?;
    Command::new(&program).arg("manual").arg(&pages).read()?;
    for page in files::list(&project.root.join("packaging/man"))? {
        let source = project.root.join("packaging/man").join(&page);
        files::copy(&source, &pages.join(page))?;
    }
    for (shell, place) in COMPLETIONS {
        let script = Command::new(&program).args(["completions", shell]).read()?;
        files::write(&out.join(place), script)?;
    }

    for (name, place) in SERVICE_FILES {
        files::copy(&project.root.join("packaging").join(name), &out.join(place))?;
    }

    let documents = out.join("share/doc/veil");
    copy_tree(&project.root.join("docs"), &documents.join("docs"))?;
    for name in DOCUMENTS {
        files::copy(&project.root.join(name), &documents.join(name))?;
    }
    licences::write(project, &[], &documents)?;
    sources::write(project, &documents)?;
    Ok(staged)
}

/// Makes the tarball and the Debian package, in `out`.
fn pack(work: TempDir, out: &Path) -> Result<[PathBuf; 2]> {
    files::create_folder(out)?;
    let tarball = out.join(format!("{TOP}-x86_64.tar.gz"));
    let partial = work.path().join("partial.tar.gz");
    tar(work.path(), &partial).arg(TOP).read()?;
    fs::rename(partial, &tarball)?;

    let root = work.path().join("root");
    let usr = root.join("usr");
    files::create_folder(&root)?;
    fs::rename(work.path().join(TOP), &usr)?;
    // Debian's zsh looks elsewhere for what packages bring.
    let zsh = usr.join("share/zsh");
    fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;
    let package = Deb {
        name: "veil",
        section: "admin",
        description: &[
            "security monitor for AMD SEV-SNP virtual machines",
            "Veil runs above Linux inside a confidential VM, and keeps its promises after",
            "the kernel has fallen. This package has the firmware, a guest kernel, the",
            "owner's command veilctl, and a QEMU that uses KVM or emulates SEV-SNP.",
        ],
        fields: &[
            deb::dependencies(&programs(&usr)?)?,
            "Recommends: curl, gcc, libelf1, libssl3, make".into(),
            "Suggests: cryptsetup-bin, linux-source-6.12, mmdebstrap, squashfs-tools-ng, uidmap"
                .into(),
        ],
    };
    let file = out.join(package.file_name());
    deb::build(&package, &root, &file)?;
    Ok([tarball, file])
}

/// The ELF files that run outside the VM.
fn programs(tree: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for folder in ["bin", "libexec"].map(|name| tree.join(name)) {
        for path in files::list(&folder)?.iter().map(|name| folder.join(name)) {
            if files::read(&path)?.starts_with(b"\x7fELF") {
                found.push(path);
            }
        }
    }
    Ok(found)
}

/// Tar, for an archive that depends only on the names, contents and modes of files in `folder`.
fn tar(folder: &Path, archive: &Path) -> Command {
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--mode=a+rX,go-w"]);
    tar.args(["--owner=0", "--group=0", "--numeric-owner"]);
    tar.arg(format!("--mtime=@{EPOCH}"));
    tar.arg("--file").arg(archive).current_dir(folder);
    tar
}

/// Adds the files and symbolic links below `from` to `to`.
fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    for name in files::list(from)? {
        let (source, place) = (from.join(&name), to.join(&name));
        if source.is_symlink() {
            files::link(&fs::read_link(&source)?, &place)?;
        } else {
            files::copy(&source, &place)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn an_installation_replaces_veils_older_files_and_no_others() -> Result<()> {
        let (tree, prefix) = (tempfile::tempdir()?, tempfile::tempdir()?);
        files::write(&tree.path().join("share/veil/new.ko"), "")?;
        symlink("new.ko", tree.path().join("share/veil/link"))?;
        for name in ["bin/other", "share/veil/link", "share/veil/old.ko"] {
            files::write(&prefix.path().join(name), "")?;
        }
        install_tree(tree.path(), prefix.path())?;
        let expected = ["bin/other", "share/veil/link", "share/veil/new.ko"];
        let expected = expected.map(PathBuf::from).into();
        assert_eq!(files::list(prefix.path())?, expected);
        assert!(prefix.path().join("share/veil/link").is_symlink());
        Ok(())
    }
}
