//! What only the tests need, in target/veil-test/.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::apt::{self, Apt};
use crate::archive::Archive;
use crate::cache::{self, Key};
use crate::process::CommandExt;
use crate::project::Project;
use crate::{files, initrd, linux, progress, rust};

pub const PACKAGES: &[&str] = &[
    "cpio",
    "cryptsetup-bin",
    "curl",
    "e2fsprogs",
    "gdb",
    "iproute2",
    "python3-venv",
];

/// An independent implementation of the launch digest.
const MEASURING_TOOL: &str = "sev-snp-measure==0.0.13";

const DEBIAN_KERNEL: &str = "linux-image-6.12-cloud-amd64";
/// What that kernel must load to be of use in the default guest, unless it is built in.
const DEBIAN_MODULES: [&str; 7] = [
    "virtio_pci",
    "virtio_console",
    "virtio_net",
    "virtio_blk",
    "gcm",
    "aesni-intel",
    "sev-guest",
];

pub fn build(project: &Project) -> Result<()> {
    audit_tools(project)?;
    audit_rules(project)?;
    python_environment(project)?;
    debian_guest(project)?;
    crate::programs::build(project)?;
    hostile_kernel(project)?;
    hostile_module(project).map(drop)
}

fn hostile_kernel(project: &Project) -> Result<()> {
    let mut cargo = rust::measured_cargo(project, "build", rust::GUEST_TARGET)?;
    rust::compile(
        "the hostile kernel",
        cargo.arg("--package=veil-hostile-kernel"),
    )?;
    let built = project.target(rust::GUEST_TARGET).join("firmware/storm");
    files::copy(&built, &project.fixture("storm"))
}

/// Builds a folder of kernel modules as a user would, and returns the folder of the results.
pub fn modules(project: &Project, folder: &str) -> Result<PathBuf> {
    let (source, kernel) = (project.root.join(folder), linux::module_tree(project));
    let key = Key::new().file(&kernel.join(veil_kbuild::ORIGIN))?;
    cache::result(project, "modules", &key.folder(&source)?, |out| {
        files::mirror(&source, out)?;
        let mut make = Command::new("make");
        make.arg("-C").arg(&kernel);
        make.arg(format!("M={}", out.display())).arg("modules");
        progress::step(&format!("Building {folder}"), &mut make)
    })
}

/// Builds the module that plays a compromised kernel, and the modules that it attacks.
pub fn hostile_module(project: &Project) -> Result<PathBuf> {
    let built = modules(project, "tests/hostile-module")?;
    for name in ["hostile.ko", "conduit.ko", "subject.ko", "dependant.ko"] {
        files::copy(&built.join(name), &project.fixture(name))?;
    }
    Ok(project.fixture("hostile.ko"))
}

/// Installs the hostile module, unsigned, for `veilctl tour`.
pub fn install_for_tour(project: &Project) -> Result<()> {
    let place = project.installed("share/veil/tour/hostile.ko");
    files::copy(&hostile_module(project)?, &place)
}

/// Lets tests run the guest's audit tools outside a VM. Debian's package would also start a daemon.
fn audit_tools(project: &Project) -> Result<()> {
    files::mirror(
        &initrd::debian_programs(project)?.join(initrd::LIBRARIES),
        &project.fixture("lib"),
    )?;
    for tool in ["ausearch", "aureport"] {
        let program = initrd::debian_programs(project)?.join("sbin").join(tool);
        files::copy(&program, &project.fixture("libexec").join(tool))?;
        let script = format!(
            "#!/bin/sh\ntop=$(dirname \"$0\")/..\n\
             exec \"$top/lib/ld-linux-x86-64.so.2\" --library-path \"$top/lib\" \
             \"$top/libexec/{tool}\" \"$@\"\n"
        );
        let wrapper = project.fixture("bin").join(tool);
        files::write_with_mode(&wrapper, script.as_bytes(), files::EXECUTABLE)?;
    }
    Ok(())
}

/// The examples of Debian's auditd, such as the STIG's rules.
fn audit_rules(project: &Project) -> Result<()> {
    let debs = (project.sources.debs.clone()).map_or_else(|| initrd::download(project), Ok)?;
    let unpacked = tempfile::tempdir()?;
    apt::unpack(&apt::find(&debs, "auditd_", ".deb")?, unpacked.path())?;
    let rules = unpacked.path().join("usr/share/doc/auditd/examples/rules");
    files::mirror(&rules, &project.fixture("audit-rules"))
}

fn python_environment(project: &Project) -> Result<()> {
    let _lock = cache::lock(project, "test-venv")?;
    let venv = project.fixture("venv");
    let stamp = venv.join(Key::new().bytes(MEASURING_TOOL).name());
    if stamp.exists() && venv.join("bin/python").exists() {
        return Ok(());
    }
    let mut python = Command::new("python3");
    python.args(["-m", "venv", "--clear"]).arg(&venv).read()?;
    let mut pip = Command::new(venv.join("bin/python"));
    pip.args(["-m", "pip", "install", MEASURING_TOOL]);
    progress::step(&format!("Installing {MEASURING_TOOL}"), &mut pip)?;
    files::write(&stamp, "")
}

/// Debian's kernel, untouched, and the default initrd with that kernel's own modules added.
fn debian_guest(project: &Project) -> Result<()> {
    let debs = match &project.sources.debs {
        Some(folder) => folder.clone(),
        None => download_debian_kernel(project)?,
    };
    let package = apt::find(&debs, "linux-image-6.12.", ".deb")?;
    let key = Key::new().bytes(include_str!("fixtures.rs"));
    let key = key.bytes(package.as_os_str().as_encoded_bytes());
    let busybox = initrd::debian_programs(project)?.join("bin/busybox");
    let picked = cache::result(project, "debian-kernel", &key, |out| {
        let unpacked = out.join("unpacked");
        apt::unpack(&package, &unpacked)?;
        let kernel = apt::find(&unpacked.join("boot"), "vmlinuz-", "")?;
        files::copy(&kernel, &out.join("vmlinuz"))?;
        let config = apt::find(&unpacked.join("boot"), "config-", "")?;
        files::copy(&config, &out.join("config"))?;
        pick_modules(&unpacked, &busybox, &out.join("root"))?;
        files::remove(&unpacked)
    })?;
    files::copy(&picked.join("vmlinuz"), &project.fixture("debian/vmlinuz"))?;
    files::copy(&picked.join("config"), &project.fixture("debian/config"))?;
    let mut modules = Archive::default();
    modules.tree(&picked.join("root"))?;
    let mut initrd = files::read(&project.installed("share/veil/guest/initrd.img"))?;
    initrd.extend(modules.to_bytes()?);
    files::write(&project.fixture("debian/initrd.img"), initrd)
}

fn download_debian_kernel(project: &Project) -> Result<PathBuf> {
    let key = Key::new().bytes(DEBIAN_KERNEL);
    cache::result(project, "source-debian-kernel", &key, |out| {
        let apt = Apt::new(project, None)?;
        let needed = apt.with_dependencies(&[DEBIAN_KERNEL])?;
        let mut needed = needed.iter();
        let image = needed.find(|name| name.starts_with("linux-image-6.12."));
        let image = image.with_context(|| format!("{DEBIAN_KERNEL} names no kernel"))?;
        apt.download(&[image], out)
    })
}

/// Copies the wanted modules and all that they need to `root`, in a form that BusyBox can load.
fn pick_modules(unpacked: &Path, busybox: &Path, root: &Path) -> Result<()> {
    let all_releases = initrd::locate(unpacked, "lib/modules")?;
    let available = files::list(&all_releases)?;
    let release = available.first().and_then(|path| path.iter().next());
    let release = release.context("Debian's kernel has no modules")?;
    let find = |name: &str| {
        let wanted = format!("/{name}.ko.xz").replace('-', "_");
        let spelling = |path: &Path| path.to_string_lossy().replace('-', "_");
        available
            .iter()
            .find(|path| spelling(path).ends_with(&wanted))
    };

    let mut names = DEBIAN_MODULES.to_vec();
    names.retain(|name| find(name).is_some());
    let mut pending = Vec::from_iter(names.iter().copied().filter_map(find));
    let mut copied = BTreeSet::new();
    while let Some(path) = pending.pop() {
        if copied.insert(path) {
            let compressed = root.join("lib/modules").join(path);
            files::copy(&all_releases.join(path), &compressed)?;
            Command::new("unxz").arg(&compressed).read()?;
            let module = files::read(&compressed.with_extension(""))?;
            let mut strings = module.split(|byte| *byte == 0);
            let depends = strings.find_map(|string| string.strip_prefix(b"depends="));
            let depends = String::from_utf8_lossy(depends.unwrap_or_default());
            pending.extend(depends.split(',').filter_map(find));
        }
    }
    let mut depmod = Command::new(busybox);
    depmod
        .args(["depmod", "-b"])
        .arg(root)
        .arg(release)
        .read()?;
    files::write(&root.join("etc/veil/modules"), names.join("\n") + "\n")
}
