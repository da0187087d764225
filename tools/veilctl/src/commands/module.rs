use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use veil_module::signature::{self, HashKind};
use veil_module::{Module, Trust};

use super::{print, say};
use crate::files::{Limit, Output};
use crate::linux;
use crate::modules::certificates::{self, Certificate};
use crate::modules::rehearsal::{Rehearsal, Verdict};
use crate::modules::signer::Signer;
use crate::modules::unpack::unpack;
use crate::project::{Project, ProjectOptions};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Sign modules as Linux's sign-file does, in the place of any signature that they have
    Sign(SignOptions),
    /// Print the verdict that the project's VM would give on each module
    Verify(VerifyOptions),
    /// Write a Debian package of the kernel's headers, for dkms, and print its path
    Headers {
        /// By default the current folder
        #[arg(value_name = "DIR")]
        folder: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct SignOptions {
    /// Strip them before this, and compress them after
    #[arg(value_name = "MODULE", required = true)]
    modules: Vec<PathBuf>,

    /// A private key in PEM, for RSA or P-384; by default kci.signing_key
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,

    /// That key's certificate; by default it is found among kci.certificates
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,

    #[arg(long, value_enum, default_value_t = Hash::Sha384)]
    hash: Hash,

    /// Write the signed module here, and leave the original as it is
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Replace any file there, not only this module or one that this key signed
    #[arg(long, requires = "output")]
    force: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

#[derive(clap::Args)]
pub struct VerifyOptions {
    /// Plain, or compressed with gzip, xz or zstd. Each may use the exports of those before it
    #[arg(value_name = "MODULE", required = true)]
    modules: Vec<PathBuf>,

    /// Another bzImage than the project's
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,

    /// Print JSON, a line for each module
    #[arg(long)]
    json: bool,
}

pub fn run(project: &ProjectOptions, command: &Command) -> Result<ExitCode> {
    match command {
        Command::Sign(options) => sign(project, options).map(|()| ExitCode::SUCCESS),
        Command::Verify(options) => verify(&Project::open(project)?, options),
        Command::Headers { folder } => {
            let folder = folder.as_deref().unwrap_or(Path::new("."));
            headers(&Project::open_or_default(project)?, folder).map(|()| ExitCode::SUCCESS)
        }
    }
}

fn headers(project: &Project, folder: &Path) -> Result<()> {
    let kernel = linux::kernel_for_modules(project)?;
    let path = folder.join(format!("linux-headers-{}.deb", kernel.release()?));
    let output = Output::claim_unread(&path, true, "", || true)?;
    let package = output.open_beside()?;
    kernel.package_headers(package.path())?;
    output.replace_with(package)?;
    print(path.display())
}

fn sign(project: &ProjectOptions, options: &SignOptions) -> Result<()> {
    ensure!(
        options.output.is_none() || options.modules.len() == 1,
        "--output takes one module, not {}",
        options.modules.len()
    );
    let project = Project::open_or_default(project)?;
    if options.key.is_none() || options.cert.is_none() {
        project
            .require()
            .context("--key and --cert were not both given")?;
    }
    let key = options.key.clone();
    let key = key.unwrap_or_else(|| project.path(&project.config.kci.signing_key));
    let signer = match &options.cert {
        Some(path) => Signer::new(&key, &certificates::read(path)?, &path.to_string_lossy()),
        None => Signer::new(
            &key,
            &certificates::of_project(&project)?,
            "kci.certificates",
        ),
    }?;
    let hash = match options.hash {
        Hash::Sha256 => HashKind::Sha256,
        Hash::Sha384 => HashKind::Sha384,
        Hash::Sha512 => HashKind::Sha512,
    };
    for path in &options.modules {
        let file = Limit::MODULE.read(path)?;
        let content = unsigned_module(&file).with_context(|| path.display().to_string())?;
        let output = options.output.as_ref().unwrap_or(path);
        let kind = "this module, nor one that this key signed";
        let place = Output::claim(output, options.force, Limit::MODULE, kind, |old| {
            unsigned_module(old).is_ok_and(|it| it == content)
                || signature::split(old).is_ok_and(|(_, it)| signer.certificate.is_named_in(it))
        });
        place?.write(&[content, &signer.trailer(content, hash)?].concat())?;
        say(format_args!(
            "signed {} as {}",
            output.display(),
            signer.certificate.subject
        ));
    }
    Ok(())
}

fn unsigned_module(file: &[u8]) -> Result<&[u8]> {
    if let Some(compressor) = signature::compressor(file) {
        bail!("it is compressed with {compressor}: unpack it, sign it, and compress it again");
    }
    let mut content = file;
    while let Ok((signed, _)) = signature::split(content) {
        content = signed;
    }
    Module::built_for(content).context("not a module for x86-64")?;
    Ok(content)
}

fn verify(project: &Project, options: &VerifyOptions) -> Result<ExitCode> {
    let kci = &project.config.kci;
    let certificates = certificates::of_project(project)?;
    let trust = Trust {
        keys: certificates.iter().map(|it| it.key.clone()).collect(),
        denied: kci.deny.iter().map(|it| it.0).collect(),
    };
    let mut rehearsal = Rehearsal::new(trust, &linux::load_kernel(project, &options.kernel)?)?;
    if !kci.enabled {
        say("warning: kci is off, so Linux will judge; these would be the service's verdicts");
    }
    if !rehearsal.knows_the_kernel() {
        say("warning: the kernel is not Veil's, so its release is checked but not its symbols");
    }

    let mut status = ExitCode::SUCCESS;
    for path in &options.modules {
        let verdict = match unpack(path) {
            Ok(Some(file)) => rehearsal.judge(&file),
            Ok(None) => Verdict::too_large(),
            Err(error) => {
                say(format_args!("{error:#}"));
                status = ExitCode::FAILURE;
                continue;
            }
        };
        let signer = certificates
            .iter()
            .find(|it| Some(it.key.fingerprint) == verdict.signer);
        if options.json {
            print_json(path, &verdict, signer)?;
        } else {
            print_text(path, &verdict, signer)?;
        }
        if verdict.outcome.is_err() {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

fn print_text(path: &Path, verdict: &Verdict, signer: Option<&Certificate>) -> Result<()> {
    let path = path.display();
    match &verdict.outcome {
        Ok(approved) => {
            print(format_args!("{path}: approved"))?;
            print(format_args!("  name    {}", approved.name))?;
            if !approved.needs.is_empty() {
                let needs = Vec::from_iter(approved.needs.iter().cloned());
                print(format_args!("  needs   {}", needs.join(" ")))?;
            }
        }
        Err(refusal) => {
            print(format_args!("{path}: refused: {refusal}"))?;
            let error = io::Error::from_raw_os_error(refusal.errno());
            print(format_args!("  error   {error}"))?;
        }
    }
    if let Some(hash) = verdict.hash {
        print(format_args!("  hash    {hash}"))?;
    }
    if let Some(Certificate { key, subject, .. }) = signer {
        print(format_args!("  signer  {} ({subject})", key.fingerprint))?;
    }
    Ok(())
}

fn print_json(path: &Path, verdict: &Verdict, signer: Option<&Certificate>) -> Result<()> {
    let (approved, refusal) = (
        verdict.outcome.as_ref().ok(),
        verdict.outcome.as_ref().err(),
    );
    print(json!({
        "file": path.to_string_lossy(),
        "verdict": refusal.map_or("approved", |it| it.cause.keyword()),
        "reason": refusal.map(ToString::to_string),
        "errno": refusal.map_or(0, |it| it.errno()),
        "name": approved.map(|it| &it.name),
        "needs": approved.map(|it| &it.needs),
        "hash": verdict.hash.map(|it| it.to_string()),
        "signer": signer.map(|it| it.key.fingerprint.to_string()),
        "subject": signer.map(|it| &it.subject),
    }))
}
