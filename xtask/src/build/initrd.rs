//! The default guest's root file system: Debian's BusyBox and audit tools, `veil`, and guest/root/.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::apt::{self, Apt};
use crate::archive::Archive;
use crate::cache::{self, Key};
use crate::process::CommandExt;
use crate::project::Project;
use crate::{files, rust};

pub const LIBRARIES: &str = "lib/x86_64-linux-gnu";
const INTERPRETER: &str = "ld-linux-x86-64.so.2";

/// Static, so that commands start quickly under emulation.
const APPLETS_PACKAGE: &str = "busybox-static";
/// The static build's shell runs applets without an `execve`, so audit rules would miss them.
const SHELL_PACKAGE: &str = "busybox";
const AUDIT_PACKAGE: &str = "auditd";
const AUDIT_TOOLS: [&str; 4] = ["auditd", "auditctl", "ausearch", "aureport"];
/// The C library opens this by name when a thread is cancelled, as auditd's are.
const UNWINDER: &str = "libgcc_s.so.1";

const EMPTY_FOLDERS: [(&str, u32); 9] = [
    ("etc/audit/plugins.d", 0o750),
    ("mnt/host", 0o755),
    ("mnt/share", 0o755),
    ("proc", 0o555),
    ("root", 0o700),
    ("run", 0o755),
    ("sys", 0o555),
    ("tmp", 0o1777),
    ("var/log/audit", 0o750),
];

pub fn build(project: &Project) -> Result<()> {
    // Not compressed: under emulation, hashing the extra bytes is quicker than inflating them.
    let bytes = contents(project)?.to_bytes()?;
    files::write(&project.installed("share/veil/guest/initrd.img"), bytes)
}

pub fn contents(project: &Project) -> Result<Archive> {
    let mut archive = Archive::default();
    for (name, mode) in EMPTY_FOLDERS {
        archive.folder(name, mode);
    }
    archive.character_device("dev/console", 5, 1);
    archive.tree(&debian_programs(project)?)?;
    archive.file("usr/bin/veil", &rust::build_guest_command(project)?)?;
    archive.tree(&project.root.join("guest/root"))?;
    Ok(archive)
}

/// A root folder with Debian's part of the guest, and only the libraries that it needs.
pub fn debian_programs(project: &Project) -> Result<PathBuf> {
    let key = Key::new().bytes(include_str!("initrd.rs"));
    let (debs, key) = match &project.sources.debs {
        Some(folder) => (folder.clone(), key.folder(folder)?),
        None => {
            let folder = download(project)?;
            let versions = format!("{:?}", files::list(&folder)?);
            (folder, key.bytes(versions))
        }
    };
    cache::result(project, "guest-programs", &key, |out| {
        assemble(&debs, out)
            .with_context(|| format!("cannot make the guest from {}", debs.display()))
    })
}

pub fn download(project: &Project) -> Result<PathBuf> {
    let programs = [APPLETS_PACKAGE, SHELL_PACKAGE, AUDIT_PACKAGE];
    let key = Key::new().bytes(programs.join(" "));
    cache::result(project, "source-guest", &key, |out| {
        let apt = Apt::new(project, None)?;
        // The two builds of BusyBox cannot be installed together.
        apt.download_with_libraries(&[SHELL_PACKAGE, AUDIT_PACKAGE], out)?;
        apt.download(&[APPLETS_PACKAGE], out)
    })
}

/// Debian is moving its files from / to /usr.
pub fn locate(unpacked: &Path, name: &str) -> Result<PathBuf> {
    let places = [unpacked.join(name), unpacked.join("usr").join(name)];
    let found = places.into_iter().find(|path| path.exists());
    found.with_context(|| format!("no package holds /{name}"))
}

fn assemble(debs: &Path, out: &Path) -> Result<()> {
    let unpacked = out.join("unpacked");
    for name in files::list(debs)? {
        if name.extension().is_some_and(|ending| ending == "deb") {
            apt::unpack(&debs.join(name), &unpacked)?;
        }
    }
    let mut programs = Vec::new();
    for tool in AUDIT_TOOLS.map(|tool| format!("sbin/{tool}")) {
        files::copy(&locate(&unpacked, &tool)?, &out.join(&tool))?;
        programs.push(out.join(tool));
    }
    // Both packages have the same file.
    for (package, name) in [(SHELL_PACKAGE, "bin/sh"), (APPLETS_PACKAGE, "bin/busybox")] {
        apt::unpack(&apt::find(debs, &format!("{package}_"), ".deb")?, &unpacked)?;
        files::copy(&locate(&unpacked, "bin/busybox")?, &out.join(name))?;
        programs.push(out.join(name));
    }
    symlink("sh", out.join("bin/ash"))?;
    link_applets(out)?;
    copy_libraries(&programs, &unpacked, out)?;
    files::remove(&unpacked)
}

fn link_applets(out: &Path) -> Result<()> {
    let mut busybox = Command::new(out.join("bin/busybox"));
    for applet in busybox.arg("--list-full").read()?.lines() {
        let link = out.join(applet);
        if !link.exists() {
            files::create_folder(link.parent().unwrap_or(out))?;
            symlink("/bin/busybox", link)?;
        }
    }
    Ok(())
}

fn copy_libraries(programs: &[PathBuf], unpacked: &Path, out: &Path) -> Result<()> {
    let mut pending = vec![UNWINDER.to_owned()];
    for program in programs {
        pending.extend(needed_libraries(program)?);
    }
    while let Some(library) = pending.pop() {
        let name = format!("{LIBRARIES}/{library}");
        let copy = out.join(&name);
        if !copy.exists() {
            files::copy(&locate(unpacked, &name)?, &copy)?;
            pending.extend(needed_libraries(&copy)?);
        }
    }
    files::create_folder(&out.join("lib64"))?;
    let target = format!("../{LIBRARIES}/{INTERPRETER}");
    Ok(symlink(target, out.join("lib64").join(INTERPRETER))?)
}

fn needed_libraries(program: &Path) -> Result<Vec<String>> {
    let headers = Command::new("objdump").arg("-p").arg(program).read()?;
    let lines = headers.lines().map(str::trim);
    let needed = lines.filter_map(|line| line.strip_prefix("NEEDED"));
    Ok(needed.map(|name| name.trim().to_owned()).collect())
}
