//! The guest kernel: Linux 6.12 with guest-linux-patches/.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use veil_kbuild::{Kbuild, ORIGIN, Options, SERIES};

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

pub const CONFIGS: [&str; 2] = [
    "guest-linux-patches/veil.config",
    "guest-linux-patches/required.config",
];
/// The built modules, unsigned, as they would lie in /lib/modules. `veilctl` signs them.
const BASIC_MODULES: &str = "share/veil/guest/modules";
const ALL_MODULES: &str = "share/veil/guest/all-modules";
/// Where the tree for building modules is installed.
const MODULE_TREE: &str = "share/veil/linux";
/// What `veilctl kernel` builds from.
const SOURCES: &str = "share/veil/kernel";

/// The default guest's modules. The others are built when a project first asks for them.
const BASIC: [&str; 23] = [
    "crypto/crc32c_generic",
    "drivers/block/brd",
    "drivers/block/loop",
    "drivers/net/dummy",
    "drivers/net/net_failover",
    "drivers/net/tun",
    "drivers/net/veth",
    "drivers/net/virtio_net",
    "fs/9p/9p",
    "fs/binfmt_misc",
    "fs/ext4/ext4",
    "fs/fat/fat",
    "fs/fat/vfat",
    "fs/jbd2/jbd2",
    "fs/mbcache",
    "fs/netfs/netfs",
    "fs/nls/nls_cp437",
    "fs/nls/nls_iso8859-1",
    "lib/crc16",
    "lib/dim/dimlib",
    "net/9p/9pnet",
    "net/9p/9pnet_virtio",
    "net/core/failover",
];

const SYMBOLS: &str = "Module.symvers";
const LINES_OF_A_CLEAN_BUILD: u64 = 2000;

/// Joins these files of the checkout.
pub fn options(project: &Project, names: &[&str]) -> Result<Options> {
    names.iter().try_fold(Options::default(), |options, name| {
        options.with(name, &files::read_text(&project.root.join(name))?)
    })
}

pub fn tarball(project: &Project) -> Result<Tarball> {
    if let Some(path) = &project.sources.linux_source {
        return Tarball::open(project, path);
    }
    debian_tarball(project, None)
}

/// From a suite of the machine's mirror, or else from the machine's own release.
pub fn debian_tarball(project: &Project, suite: Option<&str>) -> Result<Tarball> {
    let package = format!("linux-source-{SERIES}");
    let kind = suite.map_or("source-linux", |_| "source-linux-backports");
    let key = Key::new().bytes(suite.unwrap_or(SERIES));
    let unpacked = cache::result(project, kind, &key, |out| {
        let apt = match suite {
            Some(suite) => Apt::of_suite(project, "deb", suite)?,
            None => Apt::new(project, None)?,
        };
        apt.download(&[&package], out)?;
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

/// All that the kernel is made from.
struct Inputs {
    tarball: Tarball,
    overlay: Overlay,
    options: Options,
    compiler: String,
    key: Key,
}

impl Inputs {
    fn read(project: &Project) -> Result<Self> {
        let (tarball, overlay) = (tarball(project)?, overlay(project)?);
        let options = options(project, &CONFIGS)?;
        let compiler = Command::new("gcc").arg("--version").read()?;
        let compiler = compiler.lines().next().unwrap_or_default().to_owned();
        let key = Key::new().bytes(include_str!("linux.rs"));
        let key = key.bytes(include_str!("../../../tools/kbuild/src/lib.rs"));
        let key = key.bytes(options.text()).bytes(&tarball.sha256);
        Ok(Self {
            key: overlay.add_to(key.bytes(&compiler))?,
            tarball,
            overlay,
            options,
            compiler,
        })
    }

    /// Builds the bzImage. The tree must be kept for as long as its build folder is used.
    fn build_image(&self, project: &Project) -> Result<(WorkTree, Kbuild, String)> {
        let tree = WorkTree::open(project, "linux", &self.tarball)?;
        let kbuild = tree.kbuild(tree.build());
        let version = kbuild.version(&self.tarball.path)?;
        tree.sync(&self.overlay)?;
        kbuild.configure(None, &self.options)?;
        let clean = !tree.build().join("vmlinux").exists();
        progress::counted_step(
            &format!("Building Linux {version}"),
            clean.then_some(LINES_OF_A_CLEAN_BUILD),
            kbuild.make().args([&jobs(), "bzImage"]),
        )?;
        Ok((tree, kbuild, version))
    }
}

pub fn build(project: &Project) -> Result<()> {
    let inputs = Inputs::read(project)?;
    let built = cache::result(project, "linux", &inputs.key, |out| {
        let (_tree, kbuild, version) = inputs.build_image(project)?;
        let modules = BASIC.map(|it| format!("{it}.ko"));
        let title = "Building the default guest's modules";
        progress::step(title, kbuild.make().arg(jobs()).args(&modules))?;
        let image = kbuild.output.join("arch/x86/boot/bzImage");
        files::copy(&image, &out.join("bzImage"))?;
        kbuild.export_headers(&out.join("tree"))?;
        kbuild.export_modules(&modules, out)?;
        let origin = format!(
            "version: {version}\ntarball sha256: {}\ncompiler: {}\nbuild key: {}\n",
            inputs.tarball.sha256,
            inputs.compiler,
            inputs.key.name()
        );
        files::write(&out.join(ORIGIN), origin)
    })?;
    install(project, &built)?;
    install_sources(project, &inputs.overlay)
}

/// Leaves the default guest's modules as they are, so no digest depends on whether this has run.
pub fn build_all_modules(project: &Project) -> Result<()> {
    build(project)?;
    let inputs = Inputs::read(project)?;
    let built = cache::result(project, "linux-modules", &inputs.key, |out| {
        let (_tree, kbuild, _) = inputs.build_image(project)?;
        let title = "Building a server's modules";
        progress::step(title, kbuild.make().args([&jobs(), "modules"]))?;
        files::copy(&kbuild.output.join(SYMBOLS), &out.join(SYMBOLS))?;
        kbuild.export_modules(&kbuild.all_modules()?, out)
    })?;
    let _lock = cache::lock(project, "linux-install")?;
    files::copy(&built.join(SYMBOLS), &module_tree(project).join(SYMBOLS))?;
    // It gets its name when it is whole, since veilctl measures whatever it finds there.
    let (place, partial) = (
        project.installed(ALL_MODULES),
        project.target("all-modules"),
    );
    if !place.exists() {
        files::mirror(&built.join("modules"), &partial)?;
        fs::rename(partial, place)?;
    }
    Ok(())
}

/// For tests of an upgrade: the kernel under another release, laid out as `veilctl kernel` does.
pub fn next_release(project: &Project) -> Result<PathBuf> {
    let inputs = Inputs::read(project)?;
    cache::result(project, "linux-next", &inputs.key, |out| {
        let (_tree, kbuild, version) = inputs.build_image(project)?;
        let mut make = kbuild.make();
        make.args([&jobs(), "LOCALVERSION=-next", "bzImage", "modules"]);
        progress::step("Building Linux under another release", &mut make)?;
        let image = kbuild.output.join("arch/x86/boot/bzImage");
        files::copy(&image, &out.join("bzImage"))?;
        kbuild.export_modules(&kbuild.all_modules()?, out)?;
        files::write(&out.join("linux").join(ORIGIN), version)
    })
}

fn install(project: &Project, built: &Path) -> Result<()> {
    let _lock = cache::lock(project, "linux-install")?;
    let tree = module_tree(project);
    let origin = files::read(&built.join(ORIGIN))?;
    if !fs::read(tree.join(ORIGIN)).is_ok_and(|installed| installed == origin) {
        files::remove(&tree.join(ORIGIN))?;
        files::remove(&project.installed(ALL_MODULES))?;
        files::mirror(&built.join("tree"), &tree)?;
        files::write(&tree.join(ORIGIN), origin)?;
    }
    let image = project.installed("share/veil/guest/bzImage");
    files::copy(&built.join("bzImage"), &image)?;
    files::mirror(&built.join("modules"), &project.installed(BASIC_MODULES))
}

fn install_sources(project: &Project, overlay: &Overlay) -> Result<()> {
    let folder = tempfile::tempdir()?;
    overlay.write_files(&folder.path().join("files"))?;
    let configs = CONFIGS.map(|it| project.root.join(it));
    for file in overlay.patches.iter().chain(&configs) {
        files::copy(
            file,
            &folder.path().join(file.file_name().unwrap_or_default()),
        )?;
    }
    let _lock = cache::lock(project, "linux-install")?;
    files::mirror(folder.path(), &project.installed(SOURCES))
}

pub fn module_tree(project: &Project) -> PathBuf {
    project.installed(MODULE_TREE)
}
