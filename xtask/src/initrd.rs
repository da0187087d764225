//! The default guest's root file system: Debian's BusyBox and audit tools, `veil`, and guest/root/.

use std::collections::BTreeSet;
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
pub const INTERPRETER: &str = "lib64/ld-linux-x86-64.so.2";

const DEBIAN_PACKAGES: [&str; 2] = ["busybox-static", "auditd"];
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
        let unpacked = out.join("unpacked");
        apt::unpack(&debs, &unpacked)?;
        let copied = copy_busybox(&unpacked, out).and_then(|()| copy_audit_tools(&unpacked, out));
        copied.with_context(|| format!("cannot make the guest from {}", debs.display()))?;
        files::remove(&unpacked)
    })
}

fn download(project: &Project) -> Result<PathBuf> {
    let key = Key::new().bytes(DEBIAN_PACKAGES.join(" "));
    cache::result(project, "source-guest", &key, |out| {
        let apt = Apt::new(project, None)?;
        let needed = apt.with_dependencies(&DEBIAN_PACKAGES)?;
        // The rest is there for the packages' installation scripts.
        let is_library = |name: &&str| name.starts_with("lib") && !name.contains("perl");
        let libraries = needed.iter().map(String::as_str).filter(is_library);
        apt.download(&Vec::from_iter(libraries.chain(DEBIAN_PACKAGES)), out)
    })
}

/// Debian is moving its files from / to /usr.
pub fn locate(unpacked: &Path, name: &str) -> Result<PathBuf> {
    let places = [unpacked.join(name), unpacked.join("usr").join(name)];
    let found = places.into_iter().find(|path| path.exists());
    found.with_context(|| format!("no package holds /{name}"))
}

fn copy_busybox(unpacked: &Path, out: &Path) -> Result<()> {
    let busybox = locate(unpacked, "bin/busybox")?;
    files::copy(&busybox, &out.join("bin/busybox"))?;
    for applet in Command::new(busybox).arg("--list-full").read()?.lines() {
        let link = out.join(applet);
        if !link.exists() {
            files::create_folder(link.parent().unwrap_or(out))?;
            symlink("/bin/busybox", link)?;
        }
    }
    Ok(())
}

fn copy_audit_tools(unpacked: &Path, out: &Path) -> Result<()> {
    let mut pending = vec![format!("{LIBRARIES}/{UNWINDER}")];
    pending.extend(AUDIT_TOOLS.map(|tool| format!("sbin/{tool}")));
    let mut copied = BTreeSet::new();
    while let Some(name) = pending.pop() {
        if copied.insert(name.clone()) {
            let source = locate(unpacked, &name)?;
            files::copy(&source, &out.join(&name))?;
            let headers = Command::new("objdump").arg("-p").arg(source).read()?;
            let lines = headers.lines().map(str::trim);
            let needed = lines.filter_map(|line| line.strip_prefix("NEEDED"));
            pending.extend(needed.map(|library| format!("{LIBRARIES}/{}", library.trim())));
        }
    }
    files::create_folder(&out.join("lib64"))?;
    let target = INTERPRETER.replace("lib64", &format!("../{LIBRARIES}"));
    Ok(symlink(target, out.join(INTERPRETER))?)
}
