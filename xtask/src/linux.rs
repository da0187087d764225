//! The guest kernel: Linux 6.12 with guest-linux-patches/.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::apt::{self, Apt};
use crate::cache::{self, Key};
use crate::overlay::Overlay;
use crate::process::{CommandExt, jobs};
use crate::project::Project;
use crate::work_tree::{Tarball, WorkTree};
use crate::{files, headers, progress};

pub const PACKAGES: &[&str] = &[
    "bc",
    "bison",
    "flex",
    "kmod",
    "libelf-dev",
    "libssl-dev",
    "lz4",
    "openssl",
    "perl",
];

/// The built modules, unsigned, as they would lie in /lib/modules. `veilctl` signs them.
const GUEST_MODULES: &str = "share/veil/guest/modules";
/// Where the tree for building modules is installed.
const MODULE_TREE: &str = "share/veil/linux";
/// In that tree: what the kernel was built from.
pub const ORIGIN: &str = "veil-origin.txt";

const SERIES: &str = "6.12";
const LINES_OF_A_CLEAN_BUILD: u64 = 2000;

pub fn tarball(project: &Project) -> Result<Tarball> {
    if let Some(path) = &project.sources.linux_source {
        return Tarball::open(project, path);
    }
    let package = format!("linux-source-{SERIES}");
    let unpacked = cache::result(project, "source-linux", &Key::new().bytes(SERIES), |out| {
        Apt::new(project, None)?.download(&[&package], out)?;
        let download = apt::find(out, &package, ".deb")?;
        apt::unpack(&download, out)?;
        files::remove(&download)
    })?;
    Tarball::open(project, &unpacked.join(format!("usr/src/{package}.tar.xz")))
}

pub fn overlay(project: &Project) -> Result<Overlay> {
    let mut overlay = Overlay::read(&project.root.join("guest-linux-patches"))?;
    for (path, text) in headers::all() {
        overlay.files.insert(path, text.into_bytes());
    }
    Ok(overlay)
}

pub fn build(project: &Project) -> Result<()> {
    let tarball = tarball(project)?;
    let overlay = overlay(project)?;
    let options = files::read_text(&project.root.join("guest-linux-patches/veil.config"))?;
    let compiler = Command::new("gcc").arg("--version").read()?;
    let compiler = compiler.lines().next().unwrap_or_default();
    let key = Key::new().bytes(include_str!("linux.rs"));
    let key = overlay.add_to(key.bytes(&tarball.sha256).bytes(&options).bytes(compiler))?;

    let built = cache::result(project, "linux", &key, |out| {
        let tree = WorkTree::open(project, "linux", &tarball)?;
        let version = version(&tree, &tarball)?;
        tree.sync(&overlay)?;
        configure(&tree, &options)?;
        let clean = !tree.build().join("vmlinux").exists();
        progress::counted_step(
            &format!("Building Linux {version}"),
            clean.then_some(LINES_OF_A_CLEAN_BUILD),
            make(&tree).args([&jobs(), "bzImage", "modules"]),
        )?;
        let image = tree.build().join("arch/x86/boot/bzImage");
        files::copy(&image, &out.join("bzImage"))?;
        export_module_tree(&tree, &out.join("tree"))?;
        export_modules(&tree, out)?;
        let origin = format!(
            "version: {version}\ntarball sha256: {}\ncompiler: {compiler}\nbuild key: {}\n",
            tarball.sha256,
            key.name()
        );
        files::write(&out.join(ORIGIN), origin)
    })?;
    install(project, &built)
}

fn make(tree: &WorkTree) -> Command {
    let mut make = Command::new("make");
    make.current_dir(tree.source()).arg("ARCH=x86_64");
    make.arg(format!("O={}", tree.build().display()));
    // The kernel is measured, so it must not depend on who built it, or when.
    make.env("KBUILD_BUILD_TIMESTAMP", "1970-01-01 00:00:00 UTC");
    make.env("KBUILD_BUILD_USER", "veil");
    make.env("KBUILD_BUILD_HOST", "veil");
    make.env("KBUILD_BUILD_VERSION", "1");
    make
}

fn version(tree: &WorkTree, tarball: &Tarball) -> Result<String> {
    let path = tarball.path.display();
    ensure!(
        tree.source().join("Kbuild").exists(),
        "{path} is not a tarball of Linux's source"
    );
    let version = make(tree).args(["-s", "kernelversion"]).read()?;
    let version = version.trim();
    ensure!(
        version.starts_with(&format!("{SERIES}.")),
        "{path} holds Linux {version}, but Veil's patches are for {SERIES}"
    );
    Ok(version.to_owned())
}

/// Kbuild tracks each option apart, so rewriting .config rebuilds only what a change affects.
fn configure(tree: &WorkTree, options: &str) -> Result<()> {
    let (config, stamp) = (tree.build().join(".config"), tree.build().join(".options"));
    if fs::read_to_string(&stamp).is_ok_and(|applied| applied == options) {
        return Ok(());
    }
    files::remove(&stamp)?;
    progress::step("Configuring Linux", make(tree).arg("tinyconfig"))?;
    files::write(&config, files::read_text(&config)? + options)?;
    make(tree).arg("olddefconfig").read()?;
    let outcome = files::read_text(&config)?;
    let ignored = not_honoured(options, &outcome);
    ensure!(
        ignored.is_empty(),
        "Kconfig did not honour these lines of guest-linux-patches/veil.config:\n{}",
        ignored.join("\n")
    );
    files::write(&stamp, options)
}

/// Kconfig drops an option with unmet dependencies, and turns on a selected one, in silence.
fn not_honoured<'a>(options: &'a str, config: &str) -> Vec<&'a str> {
    let config: HashSet<_> = config.lines().collect();
    let is_on = |name| {
        ["y", "m"]
            .iter()
            .any(|on| config.contains(&*format!("{name}={on}")))
    };
    let ignored = |line: &&'a str| match line.strip_suffix(" is not set") {
        Some(unset) => is_on(unset.trim_start_matches("# ")),
        None => line.starts_with("CONFIG_") && !config.contains(line),
    };
    options.lines().filter(ignored).collect()
}

/// Uses the script behind the distributions' kernel header packages, which copies no key.
fn export_module_tree(tree: &WorkTree, out: &Path) -> Result<()> {
    let mut script = Command::new(tree.source().join("scripts/package/install-extmod-build"));
    script.env("srctree", tree.source()).env("SRCARCH", "x86");
    script.env("CC", "gcc").env("HOSTCC", "gcc");
    script.current_dir(tree.build()).arg(out).read()?;
    files::copy(&tree.build().join(".config"), &out.join(".config"))
}

/// Leaves them in `out`/lib/modules, with the indexes that modprobe reads.
fn export_modules(tree: &WorkTree, out: &Path) -> Result<()> {
    let mut install = make(tree);
    install.arg(format!("INSTALL_MOD_PATH={}", out.display()));
    install.arg("modules_install").read()?;
    let release = make(tree).args(["-s", "kernelrelease"]).read()?;
    let folder = out.join("lib/modules").join(release.trim());
    // Without depmod, Kbuild only warns.
    ensure!(
        folder.join("modules.dep").exists(),
        "depmod made no index of the modules: install kmod"
    );
    // This link would name the build's folder.
    Ok(fs::remove_file(folder.join("build"))?)
}

fn install(project: &Project, built: &Path) -> Result<()> {
    let _lock = cache::lock(project, "linux-install")?;
    let image = project.installed("share/veil/guest/bzImage");
    files::copy(&built.join("bzImage"), &image)?;
    files::mirror(
        &built.join("lib/modules"),
        &project.installed(GUEST_MODULES),
    )?;
    let tree = module_tree(project);
    let origin = files::read(&built.join(ORIGIN))?;
    if !fs::read(tree.join(ORIGIN)).is_ok_and(|installed| installed == origin) {
        files::remove(&tree.join(ORIGIN))?;
        files::mirror(&built.join("tree"), &tree)?;
        files::write(&tree.join(ORIGIN), origin)?;
    }
    Ok(())
}

pub fn module_tree(project: &Project) -> PathBuf {
    project.installed(MODULE_TREE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_that_kconfig_overrode_are_found() {
        let options = "# A comment\nCONFIG_KEPT=y\nCONFIG_DROPPED=y\nCONFIG_COUNT=64\n\
                       # CONFIG_HIDDEN is not set\n# CONFIG_SELECTED is not set\n";
        let config = "CONFIG_KEPT=y\nCONFIG_COUNT=8\nCONFIG_SELECTED=y\n";
        let expected = [
            "CONFIG_DROPPED=y",
            "CONFIG_COUNT=64",
            "# CONFIG_SELECTED is not set",
        ];
        assert_eq!(not_honoured(options, config), expected);
    }
}
