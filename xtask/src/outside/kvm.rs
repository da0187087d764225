//! The host's kernel: Linux 6.12 with kvm-patches/.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use veil_kbuild::{Kbuild, Options, SERIES};

use crate::apt::{self, Apt};
use crate::cache::{self, Key};
use crate::overlay::Overlay;
use crate::process::{CommandExt, jobs};
use crate::project::Project;
use crate::work_tree::WorkTree;
use crate::{files, linux, progress, setup};

pub const PACKAGES: &[&str] = &[
    "bc",
    "bison",
    "flex",
    "libelf-dev",
    "lz4",
    "perl",
    "qemu-system-x86",
];
const HOST_KERNEL_PACKAGES: &[&str] = &[
    "build-essential",
    "cpio",
    "debhelper",
    "python3",
    "rsync",
    "zstd",
];

pub const HOST_CONFIG: &str = "kvm-patches/host.config";
pub const KUNIT_TEST_CONFIG: &str = "kvm-patches/files/arch/x86/kvm/svm/tests/.kunitconfig";
pub const SMALL_CONFIG: &str = "kvm-patches/small.config";
const EMULATED_CONFIGS: [&str; 4] = [
    SMALL_CONFIG,
    HOST_CONFIG,
    "kvm-patches/emulated.config",
    KUNIT_TEST_CONFIG,
];
const DEBUG_CONFIG: &str = "kvm-patches/debug.config";

/// A distribution's configuration names key files that only the distribution has.
const OWN_KEYS: &str = "CONFIG_MODULE_SIG_KEY=\"certs/signing_key.pem\"\n\
    CONFIG_SYSTEM_TRUSTED_KEYS=\"\"\nCONFIG_SYSTEM_REVOCATION_KEYS=\"\"\n";

#[derive(clap::Args)]
pub struct HostKernel {
    /// Start from this configuration, such as the host's /boot/config-*, and not from Debian's
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Start from a configuration that builds in minutes, but drives no disk or network
    #[arg(long, conflicts_with = "config")]
    small: bool,
    /// Stop after configuring, and print the path of the configuration
    #[arg(long)]
    configure_only: bool,
}

pub fn overlay(project: &Project) -> Result<Overlay> {
    Overlay::read(&project.root.join("kvm-patches"))
}

/// The patched source, and its build folder of this name.
fn prepare(project: &Project, name: &str) -> Result<(WorkTree, Kbuild)> {
    let tarball = linux::tarball(project)?;
    let tree = WorkTree::open(project, "kvm", &tarball)?;
    let kbuild = tree.kbuild(tree.build().join(name));
    kbuild.version(&tarball.path)?;
    tree.sync(&overlay(project)?)?;
    Ok((tree, kbuild))
}

/// Builds the emulated host's kernel, which has the KUnit tests too, and returns the folder that
/// holds its `bzImage` and `modules/`. With `debug` it has lockdep and KASAN.
pub fn build_emulated_host(project: &Project, debug: bool) -> Result<PathBuf> {
    let (kind, name, extra) = match debug {
        false => ("kvm-host", "emulated", None),
        true => ("kvm-host-debug", "emulated-debug", Some(DEBUG_CONFIG)),
    };
    let names = Vec::from_iter(EMULATED_CONFIGS.into_iter().chain(extra));
    let options = linux::options(project, &names)?;
    let key = Key::new().bytes(linux::tarball(project)?.sha256);
    let key = overlay(project)?.add_to(key.bytes(options.text()))?;
    let built = cache::result(project, kind, &key, |out| {
        let (_tree, kbuild) = prepare(project, name)?;
        kbuild.configure(None, &options)?;
        let title = "Building the emulated host's kernel";
        progress::step(title, kbuild.make().args([&jobs(), "bzImage", "modules"]))?;
        for object in files::read_text(&kbuild.output.join("modules.order"))?.lines() {
            let module = kbuild.output.join(object).with_extension("ko");
            let name = module.file_name().unwrap_or_default();
            files::copy(&module, &out.join("modules").join(name))?;
        }
        let image = kbuild.output.join("arch/x86/boot/bzImage");
        files::copy(&image, &out.join("bzImage"))
    })?;
    let folder = project.fixture(kind);
    files::mirror(&built, &folder)?;
    Ok(folder)
}

pub fn build_host_kernel(project: &Project, choice: &HostKernel) -> Result<()> {
    let given = choice.config.as_deref().map(files::read_text).transpose()?;
    ensure!(
        given
            .as_ref()
            .is_none_or(|it| it.contains("\nCONFIG_X86_64=y")),
        "--config: this is not the whole configuration of an x86-64 kernel"
    );
    setup::packages(&[setup::BASE_PACKAGES, linux::PACKAGES, HOST_KERNEL_PACKAGES].concat())?;
    let (base, names) = match given {
        _ if choice.small => (None, &[SMALL_CONFIG, HOST_CONFIG][..]),
        Some(text) => (Some(text), &[HOST_CONFIG][..]),
        None => (Some(debian_config(project)?), &[HOST_CONFIG][..]),
    };
    let base = base.map(|text| Options::default().with("--config", &(text + "\n" + OWN_KEYS)));
    let base = base.transpose()?;
    let (tree, kbuild) = prepare(project, if choice.small { "host" } else { "server" })?;
    kbuild.configure(base.as_ref(), &linux::options(project, names)?)?;
    if choice.configure_only {
        println!("{}", kbuild.output.join(".config").display());
        return Ok(());
    }

    // Kbuild leaves the packages beside the build folder.
    let packages = || -> Result<Vec<PathBuf>> {
        let paths = tree.build().read_dir()?.map(|entry| Ok(entry?.path()));
        let mut paths = paths.collect::<Result<Vec<_>>>()?;
        paths.retain(|path| path.is_file());
        Ok(paths)
    };
    packages()?.iter().try_for_each(|old| files::remove(old))?;
    if !choice.small {
        eprintln!("A server's kernel has thousands of modules: expect hours of processor time.");
    }
    let mut make = kbuild.make();
    // Each build gets a higher revision and its own time, so that dpkg and uname tell them apart.
    make.env_remove("KBUILD_BUILD_VERSION");
    make.env_remove("KBUILD_BUILD_TIMESTAMP");
    make.env("DEB_BUILD_OPTIONS", "terse");
    if choice.small {
        make.env("DEB_BUILD_PROFILES", "pkg.linux-upstream.nokernelheaders");
    }
    make.args([&jobs(), "bindeb-pkg"]);
    progress::step("Building the host's kernel", &mut make)?;
    for package in packages()? {
        let name = package.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("linux-image-") || name.starts_with("linux-headers-") {
            let place = project.target("dist").join(&*name);
            files::copy(&package, &place)?;
            println!("{}", place.display());
        }
    }
    Ok(())
}

/// The configuration of Debian's kernel for servers and PCs.
fn debian_config(project: &Project) -> Result<String> {
    let package = format!("linux-config-{SERIES}");
    let key = Key::new().bytes(&package);
    let unpacked = cache::result(project, "source-linux-config", &key, |out| {
        Apt::new(project, None)?.download(&[&package], out)?;
        apt::unpack(&apt::find(out, &package, ".deb")?, out)
    })?;
    let config = unpacked.join(format!("usr/src/{package}/config.amd64_none_amd64.xz"));
    Command::new("xzcat").arg(config).read()
}
