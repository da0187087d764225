//! `veil run`: this process becomes the untrusted side of an enclave, whose runtime loads the program.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{Access, access};
use veil_abi::enc::identity::Signature;
use veil_manifest::Profile;
use veil_manifest::source::{Launch, signature_path, trees_path};
use zerocopy::FromBytes;

use crate::{complain, sigpipe};

const RUNTIME: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/runtime.elf"));
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The statuses that a shell gives in these cases.
const STATUS_CANNOT_RUN: u8 = 126;
const STATUS_NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Options {
    /// enclave (the default), confined, two-way or vault
    #[arg(long, value_name = "NAME")]
    profile: Option<Profile>,

    /// What the program may load, read and write; see `veilctl enclave manifest`
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,

    /// Where a vault awaits its clients
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,

    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the program could not be started.
pub fn run(options: &Options) -> ExitCode {
    let name = &options.command[0];
    let Some(program) = find(name) else {
        complain(&anyhow!("cannot run {}: not found", name.display()));
        return STATUS_NOT_FOUND.into();
    };
    let Err(error) = start(options, &program);
    complain(&error);
    STATUS_CANNOT_RUN.into()
}

fn find(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let folders = env::var_os("PATH").unwrap_or(DEFAULT_PATH.into());
    let mut candidates = env::split_paths(&folders).map(|folder| folder.join(name));
    candidates.find(|it| it.is_file() && access(it, Access::EXEC_OK).is_ok())
}

fn start(options: &Options, program: &Path) -> Result<Infallible> {
    let source = Launch::new(options.manifest.as_deref(), options.profile)?;
    check_descriptors(&source.manifest().descriptors)?;
    listen(options.listen, source.manifest().profile)?;
    // A script's interpreter opens it again, from the new working directory.
    let program = &match source.manifest().directory {
        Some(_) => path::absolute(program)?,
        None => program.into(),
    };
    let image = source.image(RUNTIME)?;
    let signature = options.manifest.as_deref().map(read_signature);
    let signature = signature.transpose()?.flatten();
    let cannot_start = || format!("cannot start an enclave for {}", program.display());
    let mut launch =
        veil_process::Launch::new(&image, signature.as_ref()).with_context(cannot_start)?;
    if let Some(manifest) = &options.manifest
        && let Ok(trees) = fs::File::open(trees_path(manifest))
    {
        launch.offer_trees(trees.as_raw_fd() as u32, trees.metadata()?.len());
    }
    launch.argument(program.as_os_str().as_bytes())?;
    for argument in &options.command {
        launch.argument(argument.as_bytes())?;
    }
    for (name, value) in env::vars_os() {
        launch.variable(&[name.as_bytes(), b"=", value.as_bytes()].concat())?;
    }
    veil_confine::apply(&mut launch, &source.manifest(), program)?;
    sigpipe::restore();
    launch.run()
}

/// The runtime takes these to be open, and would end the enclave when Linux gave one out again.
fn check_descriptors(named: &[u32]) -> Result<()> {
    match named.iter().find(|it| !veil_process::is_open(**it)) {
        Some(closed) => bail!("the manifest's `descriptors` names {closed}, which is not open"),
        None => Ok(()),
    }
}

/// A vault's runtime expects the socket as its standard input.
fn listen(address: Option<SocketAddr>, profile: Profile) -> Result<()> {
    let address = match (address, profile) {
        (Some(address), Profile::Vault) => address,
        (Some(_), _) => bail!("--listen is for the profile vault"),
        (None, Profile::Vault) => bail!("a vault needs --listen ADDRESS:PORT"),
        (None, _) => return Ok(()),
    };
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    Ok(rustix::stdio::dup2_stdin(listener)?)
}

fn read_signature(manifest: &Path) -> Result<Option<Signature>> {
    let path = signature_path(manifest);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let signature = Signature::read_from_bytes(&bytes).map(Some);
    signature.map_err(|_| anyhow!("{} is not a signature", path.display()))
}
