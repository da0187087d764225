//! What the long tests of real guests need from Debian, in target/veil-test/debian/.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::apt::{self, Apt};
use crate::cache::{self, Key};
use crate::process::CommandExt;
use crate::project::Project;
use crate::{files, linux, ovmf, progress, setup};

pub const PACKAGES: &[&str] = &[
    "debootstrap",
    "e2fsprogs",
    "linux-source-6.12",
    "mmdebstrap",
    "openssh-client",
    "squashfs-tools-ng",
    "uidmap",
];

const SUITE: &str = "bookworm";
const CONTENTS: [&str; 2] = [
    "--variant=minbase",
    "--include=auditd,kmod,openssh-server,systemd-sysv,udev",
];
const DISK_SIZE: &str = "400M";

pub fn build(project: &Project) -> Result<()> {
    files::copy(&packaged_ovmf(project)?, &project.fixture("debian/OVMF.fd"))?;
    files::link(&root_disk(project)?, &project.fixture("debian/root.img"))?;
    files::link(
        &linux::next_release(project)?,
        &project.fixture("debian/next-kernel"),
    )
}

fn packaged_ovmf(project: &Project) -> Result<PathBuf> {
    let key = Key::new().bytes(ovmf::SUITE);
    let unpacked = cache::result(project, "source-debian-ovmf", &key, |out| {
        Apt::of_suite(project, "deb", ovmf::SUITE)?.download(&["ovmf"], out)?;
        apt::unpack(&apt::find(out, "ovmf_", ".deb")?, out)
    })?;
    Ok(unpacked.join("usr/share/ovmf/OVMF.fd"))
}

fn root_disk(project: &Project) -> Result<PathBuf> {
    let key = Key::new().bytes(SUITE).bytes(CONTENTS.join(" "));
    let made = cache::result(project, "debian-root", &key.bytes(DISK_SIZE), |out| {
        // Outside the cache, whose owner could not remove what an interruption leaves.
        let tree = tempfile::tempdir()?;
        let root = tree.path().join("root");
        let made = bootstrap(&root, &out.join("root.img"));
        let mut remove = setup::as_root()?;
        remove.args(["rm", "-rf", "--one-file-system"]);
        made.and(remove.arg(root).run())
    })?;
    Ok(made.join("root.img"))
}

fn bootstrap(root: &Path, disk: &Path) -> Result<()> {
    let mut debootstrap = setup::as_root()?;
    debootstrap.arg("debootstrap").args(CONTENTS).arg(SUITE);
    debootstrap.arg(root).arg(apt::mirror()?);
    progress::step("Installing Debian on a disk", &mut debootstrap)?;
    let mut clean = setup::as_root()?;
    clean.arg("chroot").arg(root);
    clean.args(["apt-get", "clean"]).read()?;

    // Made first, so that it is ours and not root's.
    fs::File::create(disk)?;
    let mut format = setup::as_root()?;
    format.args(["mke2fs", "-q", "-t", "ext4", "-b", "4096", "-d"]);
    format.arg(root).arg(disk).arg(DISK_SIZE).read().map(drop)
}
