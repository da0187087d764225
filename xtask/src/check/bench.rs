//! Builds the benchmarks' kit in target/veil-test/bench/, and runs them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::archive::Archive;
use crate::process::CommandExt;
use crate::project::Project;
use crate::{files, fixtures, programs, rust, sdk, setup, workloads};

const PACKAGES: &[&str] = &[
    "7zip",
    "apache2-utils",
    "libmemcached-tools",
    "libssl-dev",
    "openjdk-17-jdk-headless",
    "openssl",
    "zlib1g-dev",
];
/// The programs that we take from those packages.
const INSTALLED: [&str; 4] = ["7zz", "ab", "memcaslap", "openssl"];
/// The default guest has these.
const GUEST_LIBRARIES: [&str; 2] = ["libc.so.6", "ld-linux-x86-64.so.2"];
const CORPUS_SIZE: usize = 2 << 20;

pub fn run(project: &Project, arguments: Vec<OsString>) -> Result<()> {
    let mut cargo = rust::cargo(project);
    rust::compile(
        "the benchmarks",
        cargo.args(["build", "--package=veil-bench"]),
    )?;
    let mut bench = Command::new(project.target("debug/veil-bench"));
    // The tests' harness then gives each VM the default memory.
    bench.env("VEIL_FULL", "1").args(arguments).run()
}

pub fn build(project: &Project) -> Result<()> {
    setup::packages(PACKAGES)?;
    let kit = tempfile::tempdir()?;
    let (kit, bin) = (kit.path(), &kit.path().join("bin"));
    files::create_folder(bin)?;
    own_programs(project, bin)?;
    workloads_at_full_speed(project, bin)?;
    debians_programs(project, kit)?;
    cryptography(project, kit)?;
    data(project, kit)?;
    let mut javac = Command::new("javac");
    javac
        .args(["--release", "17", "-d"])
        .arg(kit)
        .arg(project.root.join("bench/guest/Idle.java"))
        .read()?;
    programs::postgres(project)?;
    let modules = fixtures::modules(project, "bench/module")?;
    for name in ["small.ko", "medium.ko", "large.ko"] {
        files::copy(&modules.join(name), &kit.join(name))?;
    }
    fixtures::hostile_module(project)?;
    files::mirror(kit, &project.fixture("bench"))
}

fn source(project: &Project, name: &str) -> PathBuf {
    project.root.join(format!("bench/guest/{name}.c"))
}

fn compile(mut cc: Command, inputs: &[PathBuf], program: PathBuf) -> Result<()> {
    cc.args(inputs)
        .args(["-static", "-O2", "-Wall", "-Werror", "-s", "-o"]);
    cc.arg(program).read().map(drop)
}

fn own_programs(project: &Project, bin: &Path) -> Result<()> {
    for name in ["timed", "levels", "modules", "runtime"] {
        compile(
            Command::new("musl-gcc"),
            &[source(project, name)],
            bin.join(name),
        )?;
    }
    for name in ["calls", "grow"] {
        let program = bin.join(name).with_extension("enclave");
        let cc = Command::new(project.installed(sdk::COMPILER));
        compile(cc, &[source(project, name)], program)?;
    }
    let libraries = ["-lssl", "-lcrypto", "-lz"].map(PathBuf::from);
    let inputs = [&[source(project, "work")], &libraries[..]].concat();
    compile(Command::new("gcc"), &inputs, bin.join("work"))
}

/// Links each workload natively, for an enclave, and with marks around its own work.
fn workloads_at_full_speed(project: &Project, bin: &Path) -> Result<()> {
    for object in workloads::optimised_objects(project)? {
        let program = bin.join(object.file_stem().context("an object has no name")?);
        let inputs = [object, source(project, "marked")];
        let cc = Command::new(project.installed(sdk::COMPILER));
        compile(cc, &inputs[..1], program.with_extension("enclave"))?;
        compile(
            Command::new("musl-gcc"),
            &inputs,
            program.with_extension("marked"),
        )?;
        compile(Command::new("musl-gcc"), &inputs[..1], program)?;
    }
    Ok(())
}

/// Copies Debian's programs, each with its libraries in lib/PROGRAM/.
fn debians_programs(project: &Project, kit: &Path) -> Result<()> {
    let installed = INSTALLED.map(|name| (name, Path::new("/usr/bin").join(name)));
    let nginx = ("nginx", programs::nginx(project)?);
    for (name, program) in installed.into_iter().chain([nginx]) {
        files::copy(&program, &kit.join("bin").join(name))?;
        let listing = Command::new("ldd").arg(&program).read()?;
        for library in listing.split_whitespace().filter(|it| it.starts_with('/')) {
            let file = library.rsplit('/').next().unwrap_or_default();
            if !GUEST_LIBRARIES.contains(&file) {
                files::copy(library.as_ref(), &kit.join("lib").join(name).join(file))?;
            }
        }
    }
    Ok(())
}

fn cryptography(project: &Project, kit: &Path) -> Result<()> {
    let mut cargo = rust::measured_cargo(project, "build", rust::GUEST_TARGET)?;
    rust::compile(
        "the timed ciphers",
        cargo.arg("--package=veil-bench-crypto"),
    )?;
    let built = project.target(rust::GUEST_TARGET).join("firmware/crypto");
    files::copy(&built, &kit.join("bin/crypto"))?;
    let service = rust::build_services(project, "veil-bench-service", "crypto-services")?;
    files::copy(&service, &kit.join("crypto-services.elf"))
}

fn data(project: &Project, kit: &Path) -> Result<()> {
    // Code and text, which compress as ordinary files do.
    let program = files::read(&kit.join("bin/work"))?;
    let corpus = program.get(..CORPUS_SIZE).context("the corpus is short")?;
    files::write(&kit.join("corpus"), corpus)?;
    // Where the owner's manifests find it.
    files::copy(&kit.join("bin/work"), &kit.join("root/usr/bin/work"))?;
    let rules = "audit-paper.rules";
    files::copy(&project.root.join("examples").join(rules), &kit.join(rules))?;
    let key = Command::new("openssl").args(["genrsa", "4096"]).read()?;
    files::write(&kit.join("rsa.key"), key)?;

    let mut marker = Archive::default();
    marker.file("timed", &kit.join("bin/timed"))?;
    let mut initrd = files::read(&project.installed("share/veil/guest/initrd.img"))?;
    initrd.extend(marker.to_bytes()?);
    files::write(&kit.join("initrd.img"), initrd)
}
