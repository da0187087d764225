//! A root disk with suites that others wrote, as target/veil-test/conformance.img.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::apt::{self, Apt};
use crate::cache::{self, Key};
use crate::process::CommandExt;
use crate::project::Project;
use crate::work_tree::WorkTree;
use crate::{files, linux, progress};

pub const PACKAGES: &[&str] = &["e2fsprogs"];

/// The disk has these and their libraries, all from one release, whatever this machine runs.
const CONTENTS: &[&str] = &[
    "coreutils",
    "dash",
    "libcap-dev",
    "libpython3.11-minimal",
    "libpython3.11-stdlib",
    "libpython3.11-testsuite",
    "netbase",
    "python3.11-minimal",
    "stress-ng",
];
const DISK_SIZE: &str = "300M";

/// What installation scripts would have done. Compiling Python in the emulator would take minutes.
const FINISH: &str = r#"
cd "$ROOT"
rm -rf usr/share/doc usr/share/locale usr/share/man
mkdir -p dev mnt proc sys tmp
printf '%s\n' root:x:0:0::/root:/bin/sh nobody:x:65534:65534::/tmp:/bin/sh >etc/passwd
printf '%s\n' root:x:0: nogroup:x:65534: >etc/group
echo 127.0.0.1 localhost >etc/hosts
libraries=lib/x86_64-linux-gnu
$libraries/ld-linux-x86-64.so.2 --library-path $libraries:usr/$libraries usr/bin/python3.11 -I \
    -m compileall -q -x '/lib2to3/|/test/(?!support/|_?test_(os|io|signal|mmap|threading|subprocess|socket|multiprocessing)\.py)' \
    usr/lib/python3.11
"#;

pub fn build(project: &Project) -> Result<()> {
    let (packages, tarball) = (packages(project)?, linux::tarball(project)?);
    let selftests = project.root.join("tests/workloads/selftests.sh");
    let key = Key::new().bytes(format!("{packages:?} {} {DISK_SIZE}", tarball.sha256));
    let key = key.bytes(FINISH).file(&selftests)?;
    let made = cache::result(project, "conformance", &key, |out| {
        let work = tempfile::tempdir()?;
        let root = work.path().join("root");
        for name in files::list(&packages)? {
            apt::unpack(&packages.join(name), &root)?;
        }
        let sh = || {
            let mut sh = Command::new("sh");
            sh.arg("-eu").env("ROOT", &root).current_dir(work.path());
            sh
        };
        progress::step("Compiling CPython's tests", sh().args(["-c", FINISH]))?;
        let source = WorkTree::open(project, "linux", &tarball)?.source();
        let title = "Building the kernel's selftests";
        progress::step(title, sh().arg(&selftests).env("LINUX", source))?;
        format(&root, &out.join("root.img"))
    })?;
    files::link(&made.join("root.img"), &project.fixture("conformance.img"))
}

fn packages(project: &Project) -> Result<PathBuf> {
    let key = Key::new().bytes(apt::SUITE).bytes(CONTENTS.join(" "));
    cache::result(project, "source-conformance", &key, |out| {
        Apt::of_suite(project, "deb", apt::SUITE)?.download_with_libraries(CONTENTS, out)
    })
}

fn format(root: &Path, disk: &Path) -> Result<()> {
    // A user's PATH lacks /sbin.
    let mut format = Command::new("/sbin/mke2fs");
    format.args(["-q", "-t", "ext4", "-O", "^has_journal", "-b", "4096", "-d"]);
    format.arg(root).arg(disk).arg(DISK_SIZE).read().map(drop)
}
