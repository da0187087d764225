//! The VM that a command is to reach, and what it must prove.

use std::env;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use p384::SecretKey;
use veil_abi::call::Role;
use veil_igvm::LaunchDigest;
use veil_verifier::{
    Connection, Endpoint, Error, Expectations, Framing, KeyService, PeerKey, Target, Waiver,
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
    pub connect: Option<String>,

    /// That address is a rescue port: using it stops Linux for good
    #[arg(long, global = true)]
    pub rescue: bool,

    /// The owner's or a reader's private key; by default keys/owner.key
    #[arg(long, value_name = "FILE", global = true)]
    pub key: Option<PathBuf>,

    /// The launch digest to expect; by default that of the project's image; may be repeated
    #[arg(long, value_name = "HEX", global = true)]
    pub digest: Vec<LaunchDigest>,

    /// Accept reports from Veil's emulator, which anyone can forge
    #[arg(long, global = true)]
    pub trust_emulator: bool,

    /// Accept a VM whose host can read and change its memory
    #[arg(long, global = true)]
    pub allow_debug: bool,

    #[command(flatten)]
    pub waivers: Waivers,

    /// AMD's certificates in DER or PEM, if the host supplies none; may be repeated
    #[arg(long, value_name = "FILE", global = true)]
    pub certs: Vec<PathBuf>,

    /// Revocation lists in DER or PEM, to check the certificates against; may be repeated
    #[arg(long, value_name = "FILE", global = true)]
    pub crl: Vec<PathBuf>,

    /// Fetch missing certificates and the revocation list from "amd", or from a mirror's URL
    #[arg(long, value_name = "URL", global = true)]
    pub key_service: Option<KeyService>,

    #[command(flatten)]
    pub linux: LinuxOptions,
}

impl TargetOptions {
    pub fn address(&self) -> Result<&str> {
        let address = self.connect.as_deref();
        address.context("say where the VM is, with --connect HOST:PORT")
    }
}

/// The options that accept a VM which the verdict would refuse.
#[derive(clap::Args)]
pub struct Waivers {
    /// Accept a VM whose host can run commands as root in Linux; implied by --trust-emulator
    #[arg(long, global = true)]
    pub allow_host_access: bool,

    /// Accept a VM whose root disk the host can change
    #[arg(long, global = true)]
    pub allow_unverified_root: bool,

    /// Accept a VM whose OVMF lets the host choose what it runs
    #[arg(long, global = true)]
    pub allow_unchecked_boot: bool,

    /// Accept a VM whose firmware is too old to state these three; implied by --trust-emulator
    #[arg(long, global = true)]
    pub allow_unknown_settings: bool,

    /// Accept a platform whose firmware has faults by which its host can break SEV-SNP
    #[arg(long, global = true)]
    pub allow_outdated_platform: bool,

    /// Accept real hardware without a revocation list
    #[arg(long, global = true)]
    pub no_revocation_check: bool,
}

impl Waivers {
    pub fn given(&self) -> Vec<Waiver> {
        let all = [
            (self.allow_host_access, Waiver::HostAccess),
            (self.allow_unverified_root, Waiver::UnverifiedRoot),
            (self.allow_unchecked_boot, Waiver::UncheckedBoot),
            (self.allow_unknown_settings, Waiver::UnknownSettings),
            (self.allow_outdated_platform, Waiver::OutdatedPlatform),
            (self.no_revocation_check, Waiver::NoRevocationList),
        ];
        all.into_iter().filter(|it| it.0).map(|it| it.1).collect()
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

pub fn parse_address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("expected HOST:PORT, such as 127.0.0.1:7411"),
    }
}

fn read_all<T>(paths: &[PathBuf], read: fn(&[u8]) -> Result<Vec<T>, Error>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    for path in paths {
        all.extend(
            read(&files::Limit::TEXT.read(path)?).with_context(|| path.display().to_string())?,
        );
    }
    Ok(all)
}

/// What the project's `[policy]` asks of a VM with this digest.
pub fn expectations_of_policy(project: &Project, digest: [u8; 48]) -> Result<Expectations> {
    let policy = &project.config.policy;
    let resolve = |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(|it| project.path(it)));
    let key_service = policy.key_service.as_ref().map(|it| it.0.clone());
    Ok(Expectations {
        minimum_tcb: policy.min_tcb,
        certificates: read_all(&resolve(&policy.certs), read_certificates)?,
        revocation_lists: read_all(&resolve(&policy.crls), read_revocation_lists)?,
        key_service: key_service.map(|it| it.with_cache(key_service_cache())),
        ..Expectations::new(digest)
    })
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
    /// Worked out once, so that a rebuild does not change what a long command expects.
    images: OnceLock<Images>,
    only_for_the_log: bool,
    for_deliveries: bool,
}

/// The images that are accepted.
struct Images {
    digest: LaunchDigest,
    others: Vec<LaunchDigest>,
    /// What the first digest comes from.
    inputs: Vec<String>,
}

impl<'a> Vm<'a> {
    pub fn new(project: &ProjectOptions, options: &'a TargetOptions) -> Result<Self> {
        Ok(Self {
            project: Project::open_or_default(project)?,
            options,
            images: OnceLock::new(),
            only_for_the_log: false,
            for_deliveries: false,
        })
    }

    /// Accepts the VM in spite of objections, which the caller must report.
    pub fn only_for_the_log(self) -> Self {
        Self {
            only_for_the_log: true,
            ..self
        }
    }

    /// Leaves out `policy.digests`: an image that the owner has moved on from gets no keys.
    pub fn for_deliveries(self) -> Self {
        Self {
            for_deliveries: true,
            ..self
        }
    }

    pub fn project(&self) -> &Project {
        &self.project
    }

    fn images(&self) -> Result<&Images> {
        if let Some(known) = self.images.get() {
            return Ok(known);
        }
        let (options, policy) = (self.options, &self.project.config.policy);
        let (digest, others, inputs) = match &options.digest[..] {
            [digest, others @ ..] => (
                *digest,
                others.to_vec(),
                vec!["--digest, or a list in watch.toml".into()],
            ),
            [] => {
                self.project.require().context("no --digest was given")?;
                let linux = Linux::load(&self.project, &options.linux)?;
                let built = image::build(&self.project, &linux, Monitor::Present)?;
                let others = policy.digests.iter().map(|it| it.0).collect();
                (built.digest()?, others, built.inputs)
            }
        };
        Ok(self.images.get_or_init(|| Images {
            digest,
            others,
            inputs,
        }))
    }

    fn key(&self) -> Result<SecretKey> {
        match &self.options.key {
            Some(path) => keys::read_private(path),
            None => {
                keys::read_private(&self.project.path(OWNER_KEY_FILE)).context("no --key was given")
            }
        }
    }
}

impl Target for Vm<'_> {
    /// Reads certificates and revocation lists anew, since they expire while a long command runs.
    fn expectations(&self) -> Result<Expectations> {
        let (options, images) = (self.options, self.images()?);
        let takes_others = !self.for_deliveries || !options.digest.is_empty();
        let of_project = expectations_of_policy(&self.project, images.digest.0)?;
        let key_service = options
            .key_service
            .clone()
            .map(|it| it.with_cache(key_service_cache()));
        let certificates = read_all(&options.certs, read_certificates)?;
        let lists = read_all(&options.crl, read_revocation_lists)?;
        Ok(Expectations {
            inputs: images.inputs.clone(),
            other_digests: images
                .others
                .iter()
                .filter(|_| takes_others)
                .map(|it| it.0)
                .collect(),
            trust_emulator: options.trust_emulator,
            allow_debug: options.allow_debug,
            waivers: options.waivers.given(),
            only_for_the_log: self.only_for_the_log,
            certificates: [certificates, of_project.certificates].concat(),
            revocation_lists: of_project
                .revocation_lists
                .into_iter()
                .chain(lists)
                .collect(),
            key_service: key_service.or(of_project.key_service),
            ..of_project
        })
    }

    fn role(&self) -> Result<Option<Role>> {
        let (key, known) = (self.key()?.public_key(), &self.project.config.keys);
        let is_at =
            |path: &PathBuf| keys::read_public(&self.project.path(path)).is_ok_and(|it| it == key);
        // Another image may give the same key another role.
        if !self.options.digest.is_empty() || !self.images()?.others.is_empty() {
            return Ok(None);
        }
        let reader = || known.readers.0.iter().any(is_at).then_some(Role::Reader);
        Ok(is_at(&known.owner).then_some(Role::Owner).or_else(reader))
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
            &PeerKey::new(&self.key()?),
            timeout,
        )?)
    }
}
