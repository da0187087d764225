//! The VM that a command is to reach, and what it must prove.

use std::cell::OnceCell;
use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use veil_igvm::LaunchDigest;
use veil_verifier::{
    Attested, Connection, Endpoint, Error, Expectations, Framing, KeyService, PeerKey, Target,
    read_certificates, read_revocation_lists,
};

use crate::image::{self, Monitor};
use crate::linux::{Linux, LinuxOptions};
use crate::project::{OWNER_KEY_FILE, Project, ProjectOptions};
use crate::{files, keys};

#[derive(clap::Args)]
#[command(next_help_heading = "The VM")]
pub struct TargetOptions {
    /// Where the VM's channel is, as opened by `veilctl run --port`
    #[arg(long, value_name = "HOST:PORT", global = true, value_parser = parse_address)]
    connect: Option<String>,

    /// That address is a rescue port: using it stops Linux for good
    #[arg(long, global = true)]
    rescue: bool,

    /// The owner's or a reader's private key; by default keys/owner.key
    #[arg(long, value_name = "FILE", global = true)]
    key: Option<PathBuf>,

    /// The launch digest to expect; by default that of the project's image; may be repeated
    #[arg(long, value_name = "HEX", global = true)]
    digest: Vec<LaunchDigest>,

    /// Accept reports from Veil's emulator, which anyone can forge
    #[arg(long, global = true)]
    trust_emulator: bool,

    /// Accept a VM whose host can read and change its memory
    #[arg(long, global = true)]
    allow_debug: bool,

    /// AMD's certificates in DER or PEM, if the host supplies none; may be repeated
    #[arg(long, value_name = "FILE", global = true)]
    certs: Vec<PathBuf>,

    /// Revocation lists in DER or PEM, to check the certificates against; may be repeated
    #[arg(long, value_name = "FILE", global = true)]
    crl: Vec<PathBuf>,

    /// Fetch missing certificates and the revocation list from "amd", or from a mirror's URL
    #[arg(long, value_name = "URL", global = true)]
    key_service: Option<KeyService>,

    #[command(flatten)]
    linux: LinuxOptions,
}

impl TargetOptions {
    pub fn address(&self) -> Result<&str> {
        let address = self.connect.as_deref();
        address.context("say where the VM is, with --connect HOST:PORT")
    }
}

#[derive(clap::Args)]
pub struct Patience {
    /// How long to wait for each answer
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

impl Patience {
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}

fn parse_address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("expected HOST:PORT, such as 127.0.0.1:7411"),
    }
}

fn read_all<T>(paths: &[PathBuf], read: fn(&[u8]) -> Result<Vec<T>, Error>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    for path in paths {
        all.extend(read(&files::read(path)?).with_context(|| path.display().to_string())?);
    }
    Ok(all)
}

fn key_service_cache() -> Option<PathBuf> {
    let setting = |name| {
        Some(PathBuf::from(
            env::var_os(name).filter(|it| !it.is_empty())?,
        ))
    };
    let cache = setting("VEIL_CACHE")
        .or_else(|| Some(setting("XDG_CACHE_HOME")?.join("veil")))
        .or_else(|| Some(env::home_dir()?.join(".cache/veil")));
    Some(cache?.join("key-service"))
}

pub struct Vm<'a> {
    project: Project,
    options: &'a TargetOptions,
    expectations: OnceCell<Expectations>,
}

impl<'a> Vm<'a> {
    pub fn new(project: &ProjectOptions, options: &'a TargetOptions) -> Result<Self> {
        Ok(Self {
            project: Project::open_or_default(project)?,
            options,
            expectations: OnceCell::new(),
        })
    }

    pub fn project(&self) -> &Project {
        &self.project
    }

    /// An image that is known only by its digest may come from another config than the project's.
    pub fn expects_kci(&self, attested: &Attested) -> bool {
        let own_digest = self.expectations.get().map(|it| it.digest);
        self.options.digest.is_empty()
            && own_digest == Some(attested.digest())
            && self.project.config.kci.enabled
    }

    fn work_out_expectations(&self) -> Result<Expectations> {
        let (options, policy) = (self.options, &self.project.config.policy);
        let (digest, other_digests, inputs) = match &options.digest[..] {
            [digest, others @ ..] => (*digest, others.to_vec(), vec!["--digest".into()]),
            [] => {
                self.project.require().context("no --digest was given")?;
                let linux = Linux::load(&self.project, &options.linux)?;
                let built = image::build(&self.project, &linux, Monitor::Present)?;
                let others = policy.digests.iter().map(|it| it.0).collect();
                (built.digest()?, others, built.inputs)
            }
        };
        let lists = policy.crls.iter().map(|path| self.project.path(path));
        let lists = Vec::from_iter(lists.chain(options.crl.clone()));
        let key_service = policy.key_service.as_ref().map(|it| &it.0);
        let key_service = options.key_service.as_ref().or(key_service).cloned();
        Ok(Expectations {
            digest: digest.0,
            inputs,
            other_digests: other_digests.iter().map(|it| it.0).collect(),
            trust_emulator: options.trust_emulator,
            allow_debug: options.allow_debug,
            minimum_tcb: policy.min_tcb,
            certificates: read_all(&options.certs, read_certificates)?,
            revocation_lists: read_all(&lists, read_revocation_lists)?,
            key_service: key_service.map(|it| it.with_cache(key_service_cache())),
        })
    }

    fn key(&self) -> Result<PeerKey> {
        let key = match &self.options.key {
            Some(path) => keys::read_private(path)?,
            None => keys::read_private(&self.project.path(OWNER_KEY_FILE))
                .context("no --key was given")?,
        };
        Ok(PeerKey::new(&key))
    }
}

impl Target for Vm<'_> {
    /// Worked out once, so that a rebuild does not change what a long command expects.
    fn expectations(&self) -> Result<Expectations> {
        if let Some(known) = self.expectations.get() {
            return Ok(known.clone());
        }
        let expectations = self.work_out_expectations()?;
        Ok(self.expectations.get_or_init(|| expectations).clone())
    }

    fn connect(&self, timeout: Duration) -> Result<Connection> {
        let endpoint = Endpoint {
            address: self.options.address()?.into(),
            framing: if self.options.rescue {
                Framing::Rescue
            } else {
                Framing::Relay
            },
        };
        Ok(Connection::open(
            &endpoint,
            &self.expectations()?,
            &self.key()?,
            timeout,
        )?)
    }
}
