//! The SDK: `veil-cc`, and in share/veil/sdk/ all that it compiles and links with.

pub mod musl;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use veil_abi::enc::identity::Identity;
use veil_abi::enc::{FLAG_DEBUG, sdk};

use crate::cache::{self, Key};
use crate::process::CommandExt;
use crate::project::Project;
use crate::{files, rust};

pub const PACKAGES: &[&str] = &["dpkg-dev", "linux-libc-dev"];
pub const FOLDER: &str = "share/veil/sdk";
pub const COMPILER: &str = "bin/veil-cc";

/// Files that are installed as they are: from sdk/, and to [`FOLDER`].
const COPIED: [(&str, &str); 6] = [
    ("veil-cc/gcc.specs", "gcc.specs"),
    ("veil-cc/library.specs", "library.specs"),
    ("outside/start/outside.ld", "lib/outside.ld"),
    ("include/veil.h", "include/veil.h"),
    ("include/veil_library.h", "include/veil_library.h"),
    ("libveil/veil_caller.h", "caller/veil_caller.h"),
];

const ABI: [(&str, u64); 12] = [
    ("CALL_ATTEST", sdk::CALL_ATTEST),
    ("CALL_SEAL", sdk::CALL_SEAL),
    ("CALL_UNSEAL", sdk::CALL_UNSEAL),
    ("CALL_SECRET", sdk::CALL_SECRET),
    ("CALL_EXTEND", sdk::CALL_EXTEND),
    ("CALL_IDENTITY", sdk::CALL_IDENTITY),
    ("CALL_USE_LINUXS_MEMORY", sdk::CALL_USE_LINUXS_MEMORY),
    ("SEAL_TO_SIGNER", sdk::SEAL_TO_SIGNER),
    ("SEAL_PORTABLE", sdk::SEAL_PORTABLE),
    ("SEAL_OVERHEAD", sdk::SEAL_OVERHEAD as u64),
    ("FLAG_DEBUG", FLAG_DEBUG),
    ("IDENTITY_SIZE", size_of::<Identity>() as u64),
];

pub fn build(project: &Project) -> Result<()> {
    let (source, installed) = (project.root.join("sdk"), project.installed(FOLDER));
    copy_all(&musl::build(project)?, &installed)?;
    for (from, to) in COPIED {
        files::copy(&source.join(from), &installed.join(to))?;
    }
    files::copy(
        &source.join("veil-cc/veil-cc"),
        &project.installed(COMPILER),
    )?;
    copy_all(&libraries(project)?, &installed)?;
    build_start(project, &build_runtime(project)?)
}

fn copy_all(from: &Path, to: &Path) -> Result<()> {
    let mut names = files::list(from)?.into_iter();
    names.try_for_each(|name| files::copy(&from.join(&name), &to.join(&name)))
}

/// Compiles sdk/libveil/.
fn libraries(project: &Project) -> Result<PathBuf> {
    let source = project.root.join("sdk/libveil");
    let definitions = ABI.map(|(name, value)| format!("-DABI_{name}={value}"));
    let key = Key::new().bytes(include_str!("sdk.rs"));
    let key = key.bytes(definitions.concat()).folder(&source)?;
    let key = key.folder(&project.root.join("sdk/include"))?;
    cache::result(project, "libveil", &key, |out| {
        let compile = |compiler: &Path, name: &str, object: &Path| {
            let mut cc = Command::new(compiler);
            cc.args(["-c", "-O2", "-fPIC", "-Wall", "-Wextra", "-Werror"]);
            cc.args(&definitions).args([name, "-o"]).arg(object);
            cc.current_dir(&source).read().map(drop)
        };
        let archive = |compiler: &Path, name: &str, library: &str| {
            let (object, library) = (out.join(name).with_extension("o"), out.join(library));
            compile(compiler, name, &object)?;
            files::write(&library, "!<arch>\n")?;
            Command::new("ar")
                .arg("rsD")
                .args([&library, &object])
                .read()?;
            files::remove(&object)
        };
        let veil_cc = project.installed(COMPILER);
        archive(&veil_cc, "veil.c", "lib/libveil.a")?;
        archive("gcc".as_ref(), "caller.c", "caller/libveil-caller.a")?;
        compile(&veil_cc, "inputs.c", &out.join("lib/inputs.o"))?;
        compile(
            &veil_cc,
            "shared_memory.c",
            &out.join("lib/shared_memory.o"),
        )?;
        compile(&veil_cc, "library.c", &out.join("lib/library.o"))
    })
}

/// A Cargo subcommand on one of the SDK's two programs that have no operating system beneath them.
fn bare_cargo(project: &Project, subcommand: &str, package: &str) -> Result<Command> {
    let mut cargo = rust::measured_cargo(project, subcommand, rust::target_of(package))?;
    cargo.args(["--features=bare-metal", "--package", package]);
    Ok(cargo)
}

pub fn clippy(project: &Project) -> Result<[Command; 2]> {
    let on = |package| bare_cargo(project, "clippy", package);
    Ok([on("veil-runtime")?, on("veil-start")?])
}

fn built(project: &Project, package: &str, name: &str) -> PathBuf {
    let folder = project.target(rust::target_of(package)).join("firmware");
    folder.join(name)
}

/// Installs the runtime as enclaves hold it, and gives its path. runtime.debug has its symbols.
pub fn build_runtime(project: &Project) -> Result<PathBuf> {
    rust::compile(
        "the runtime",
        &mut bare_cargo(project, "build", "veil-runtime")?,
    )?;
    let installed = project.installed(FOLDER);
    let [symbols, runtime] = ["runtime.debug", "runtime.elf"].map(|name| installed.join(name));
    files::write(
        &symbols,
        files::read(&built(project, "veil-runtime", "runtime"))?,
    )?;
    let stripped = tempfile::NamedTempFile::new()?;
    let mut strip = Command::new("strip");
    strip.arg("-o").arg(stripped.path()).arg(&symbols).read()?;
    files::write(&runtime, files::read(stripped.path())?)?;
    Ok(runtime)
}

/// Makes start.o. Its only global symbol is its entry point, so that it shares nothing with the
/// program: not even `memcpy`, nor Rust's own symbols if the program is in Rust.
fn build_start(project: &Project, runtime: &Path) -> Result<()> {
    const ENTRY: &str = "__veil_start";
    let mut cargo = bare_cargo(project, "rustc", "veil-start")?;
    rust::compile("the start code", cargo.arg("--crate-type=staticlib"))?;
    let (source, work) = (project.root.join("sdk/outside/start"), tempfile::tempdir()?);
    let tool = |name| {
        let mut command = Command::new(name);
        command.current_dir(work.path());
        command
    };
    files::copy(runtime, &work.path().join("runtime.elf"))?;
    tool("as")
        .arg(source.join("files.s"))
        .arg("-ofiles.o")
        .read()?;
    let mut ld = tool("ld");
    ld.args([
        "-r",
        "--gc-sections",
        "--force-group-allocation",
        "-u",
        ENTRY,
        "-o",
        "start.o",
        "-T",
    ]);
    ld.arg(source.join("start.ld")).arg("files.o");
    ld.arg(built(project, "veil-start", "libveil_start.a"))
        .read()?;
    let mut objcopy = tool("objcopy");
    objcopy
        .args(["--strip-unneeded", "--keep-global-symbol", ENTRY, "start.o"])
        .read()?;
    let place = project.installed(FOLDER).join("lib/start.o");
    files::copy(&work.path().join("start.o"), &place)
}
