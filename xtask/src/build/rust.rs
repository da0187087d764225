//! Veil's own programs: the firmware, the owner's command and the guest's.

use std::env;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::CommandExt;
use crate::project::Project;
use crate::{files, progress};

pub const FIRMWARE_TARGET: &str = "x86_64-unknown-none";
/// Stable Rust has no bare target with vector registers, which SHA and AES need.
pub const SERVICES_TARGET: &str = "x86_64-unknown-linux-gnu";
/// These flags make that target bare. Every processor with SEV-SNP has the features, and crates that believe in no
/// operating system do not ask CPUID for more.
const SERVICES_FLAGS: [&str; 6] = [
    "-Ctarget-feature=+aes,+sha,+pclmulqdq,+avx2,+bmi1,+bmi2",
    "--cfg=target_os=\"none\"",
    "--allow=explicit_builtin_cfgs_in_flags",
    "-Cno-redzone",
    "-Clinker=rust-lld",
    "-Clinker-flavor=ld.lld",
];
pub const GUEST_TARGET: &str = "x86_64-unknown-linux-musl";

/// The package of the program at VMPL1. Its default feature is RSA.
pub const SERVICES: &str = "veil-firmware";
const EXAMPLE: &str = "veil-example-counter";

/// A program's package, its binary, and its place in `share/veil/`.
type Program = [&'static str; 3];

/// Cargo's runs, each with a flag for features. In one run, the services' use of a heap would spread
/// through their dependencies' features to the monitor and the loader, which have none.
const FIRMWARE: [(&[Program], Option<&str>); 3] = [
    (
        &[
            ["veil-monitor", "monitor", "firmware/monitor"],
            ["veil-loader", "loader", "firmware/loader"],
            ["veil-gate", "gate", "firmware/gate"],
        ],
        None,
    ),
    (
        &[[SERVICES, "services", "firmware/services"]],
        Some("--no-default-features"),
    ),
    (
        &[
            [SERVICES, "services", "firmware/services-rsa"],
            [EXAMPLE, "counter-services", "examples/counter-services"],
        ],
        None,
    ),
];

/// Cargo, at the top of the checkout.
pub fn cargo(project: &Project) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(&project.root);
    cargo.env("CARGO_TARGET_DIR", project.root.join("target"));
    // These describe xtask itself, and would make build scripts that watch them run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Runs a Cargo subcommand on what goes into the measured image, with no path of this machine.
pub fn measured_cargo(project: &Project, subcommand: &str, target: &str) -> Result<Command> {
    let mut flags = path_remappings()?;
    if target == SERVICES_TARGET {
        flags.extend(SERVICES_FLAGS.map(String::from));
    }
    let mut cargo = cargo(project);
    // Either would replace the flags in .cargo/config.toml.
    cargo.env_remove("RUSTFLAGS");
    cargo.env_remove("CARGO_ENCODED_RUSTFLAGS");
    cargo.args([subcommand, "--profile=firmware", "--target", target]);
    cargo.arg(format!("--config=target.{target}.rustflags={flags:?}"));
    Ok(cargo)
}

/// Panic messages hold source paths. Cargo makes the checkout's relative, but not those of
/// dependencies, nor of the standard library if its source is installed.
fn path_remappings() -> Result<Vec<String>> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let mut remappings = Vec::new();
    let registries = home.context("CARGO_HOME is not set")?.join("registry/src");
    for registry in fs::read_dir(registries).into_iter().flatten() {
        remappings.push((registry?.path(), "/crates".to_owned()));
    }
    let library = sysroot()?.join("lib/rustlib/src/rust");
    if library.exists() {
        let version = Command::new("rustc").arg("-vV").read()?;
        let mut lines = version.lines();
        let commit = lines.find_map(|line| line.strip_prefix("commit-hash: "));
        remappings.push((library, format!("/rustc/{}", commit.unwrap_or_default())));
    }
    remappings.sort();
    let flag = |(from, to): (PathBuf, _)| format!("--remap-path-prefix={}={to}", from.display());
    Ok(remappings.into_iter().map(flag).collect())
}

pub fn sysroot() -> Result<PathBuf> {
    let path = Command::new("rustc").arg("--print=sysroot").read()?;
    Ok(path.trim_end().into())
}

pub fn target_of(package: &str) -> &'static str {
    match package {
        SERVICES | EXAMPLE | "veil-bench-service" | "veil-runtime" => SERVICES_TARGET,
        _ => FIRMWARE_TARGET,
    }
}

/// A Cargo subcommand on all the firmware, in several runs.
pub fn firmware_cargo(project: &Project, subcommand: &str) -> Result<[Command; 3]> {
    let [first, second, third] = FIRMWARE.map(|(programs, features)| -> Result<Command> {
        let target = match (subcommand, programs) {
            // Services may also be built for the bare target, with portable cryptography.
            ("clippy", [.., [EXAMPLE, ..]]) => FIRMWARE_TARGET,
            _ => target_of(programs[0][0]),
        };
        let mut cargo = measured_cargo(project, subcommand, target)?;
        cargo.arg("--features=bare-metal").args(features);
        cargo.args(programs.iter().map(|it| format!("--package={}", it[0])));
        Ok(cargo)
    });
    Ok([first?, second?, third?])
}

pub fn build_firmware(project: &Project) -> Result<()> {
    for (mut cargo, (programs, _)) in firmware_cargo(project, "build")?.into_iter().zip(FIRMWARE) {
        compile("the firmware", &mut cargo)?;
        for [package, binary, place] in programs {
            let built = project.target(target_of(package)).join("firmware");
            let place = project.installed(format!("share/veil/{place}.elf"));
            files::write(&place, files::read(&built.join(binary))?)?;
        }
    }
    Ok(())
}

/// Builds a program for VMPL1 that is not installed, and returns its path.
pub fn build_services(project: &Project, package: &str, binary: &str) -> Result<PathBuf> {
    let mut cargo = measured_cargo(project, "build", target_of(package))?;
    compile(
        binary,
        cargo.args(["--features=bare-metal", "--package", package]),
    )?;
    Ok(project
        .target(target_of(package))
        .join("firmware")
        .join(binary))
}

/// Which packages are built together decides their dependencies' features.
#[derive(Clone, Copy)]
pub enum Company {
    Alone,
    /// As `cargo test --workspace` will build them, so that none is compiled twice.
    WithTests,
}

impl Company {
    /// Returns a build of at least these packages' programs.
    pub fn cargo_build(self, project: &Project, packages: &[&str]) -> Command {
        let mut cargo = cargo(project);
        cargo.arg("build");
        match self {
            Self::Alone => cargo.args(packages.iter().map(|it| format!("--package={it}"))),
            Self::WithTests => cargo.args(["--workspace", "--bins", "--tests"]),
        };
        cargo
    }
}

pub fn build_tools(project: &Project, company: Company) -> Result<()> {
    compile("veilctl", &mut company.cargo_build(project, &["veilctl"]))?;
    let built = project.target("debug/veilctl");
    files::copy(&built, &project.installed("bin/veilctl"))
}

/// Builds `veil`, as one static file, and returns its path.
pub fn build_guest_command(project: &Project) -> Result<PathBuf> {
    let mut cargo = measured_cargo(project, "build", GUEST_TARGET)?;
    cargo.arg("--config=profile.firmware.package.veil.strip=true");
    let runtime = project.installed("share/veil/sdk/runtime.elf");
    ensure!(runtime.exists(), "run `cargo xtask build sdk` first");
    cargo.env("VEIL_RUNTIME", runtime);
    compile("veil", cargo.arg("--package=veil"))?;
    Ok(project.target(GUEST_TARGET).join("firmware/veil"))
}

/// Runs a build by Cargo, which shows as a step only if there is something to compile.
pub fn compile(what: &str, cargo: &mut Command) -> Result<()> {
    progress::cargo(&format!("Building {what}"), cargo)
}
