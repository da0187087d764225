//! The watch that `run` keeps on its own VM's log.

use std::cell::Cell;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, process};

use anyhow::{Context, Result, anyhow, bail};
use veil_abi::channel;
use veil_abi::config::BootConfig;
use veil_launcher::{RunOptions, Services, Watch, Watcher};
use veil_log_owner::Signals;
use veil_verifier::{Connection, Endpoint, Expectations, Framing, PeerKey, Target};

use crate::commands::say;
use crate::keys;
use crate::project::{OWNER_KEY_FILE, Project};

/// In the project. Each run has a folder of its own there, since runs differ in their images.
pub const LOG_FOLDER: &str = "veil.log";
/// No boot takes this long to start its relay.
const RELAY_PATIENCE: Duration = Duration::from_secs(120);

/// What an image says of its VMPL1, and whether its log blocks when it is full.
pub fn read_image(igvm: &[u8]) -> Result<Option<(Services, bool)>> {
    let Some(config) = veil_igvm::config(igvm)?.filter(|it| it.services.size != 0) else {
        return Ok(None);
    };
    let readers = config.reader_keys.iter();
    let services = Services {
        digest: veil_igvm::measure(igvm)?.digest.0,
        owner: config.owner_key,
        readers: readers
            .take(config.reader_key_count.into())
            .copied()
            .collect(),
        keeps_log: config.setting("log.enabled") != Some("false"),
    };
    Ok(Some((services, blocks(&config))))
}

fn blocks(config: &BootConfig) -> bool {
    config
        .setting("log.when_full")
        .is_none_or(|it| it == "block")
}

pub struct Wish<'a> {
    pub project: &'a Project,
    pub launch: &'a RunOptions,
    pub no_watch: bool,
    /// The kernel is known to write to the log.
    pub has_own_kernel: bool,
}

impl Wish<'_> {
    /// Fails if the log blocks when it is full, and nobody could ever trim it.
    pub fn watcher(&self, services: &Services, blocks: bool) -> Result<Option<Watcher>> {
        if !services.keeps_log {
            return Ok(None);
        }
        let forwards = self
            .launch
            .forward
            .iter()
            .any(|it| it.guest == channel::PORT);
        let why = match self.owner_key(services) {
            _ if self.no_watch => anyhow!("--no-watch was given"),
            Err(why) => why,
            Ok(key) => match folder(self.project) {
                Ok(folder) => return Ok(Some(self.watch(key, folder, services, blocks))),
                Err(why) => {
                    say(format_args!("warning: the log is not archived: {why:#}"));
                    anyhow!("there is no place for an archive")
                }
            },
        };
        if blocks && self.launch.port.is_none() && !forwards {
            bail!(
                "nobody could trim this VM's log, so its programs would hang once that is full: \
                 {why:#}, and there is no --port. Give --port P for the owner's `veilctl watch`, \
                 or build the image with --set log.when_full=drop"
            );
        }
        Ok(None)
    }

    fn owner_key(&self, services: &Services) -> Result<PeerKey> {
        let path = self.project.path(OWNER_KEY_FILE);
        let key = keys::read_private(&path)?;
        if keys::to_point(&key.public_key()) != services.owner {
            bail!("{} is not the key of the image's owner", path.display());
        }
        Ok(PeerKey::new(&key))
    }

    fn watch(&self, key: PeerKey, folder: PathBuf, services: &Services, blocks: bool) -> Watcher {
        // No secret goes to the VM, and a log that is not trimmed would hang it. So the project's
        // policy on platforms and debugging does not count here.
        let key_service = self.project.config.policy.key_service.as_ref();
        let cache = crate::target::key_service_cache();
        Arc::new(OwnWatch {
            expected: Expectations {
                allow_debug: true,
                only_for_the_log: true,
                key_service: key_service.map(|it| it.0.clone().with_cache(cache)),
                ..Expectations::new(services.digest)
            },
            key,
            folder,
            needs_relay: blocks && self.has_own_kernel && self.launch.gdb.is_none(),
            signals: Signals::default(),
        })
    }
}

struct OwnWatch {
    expected: Expectations,
    key: PeerKey,
    folder: PathBuf,
    needs_relay: bool,
    signals: Signals,
}

impl Watch for OwnWatch {
    fn run(&self, channel: SocketAddr, is_emulated: bool) -> Result<()> {
        let mut expected = self.expected.clone();
        if is_emulated {
            (expected.trust_emulator, expected.key_service) = (true, None);
        }
        let target = OwnVm {
            endpoint: Endpoint {
                address: channel.to_string(),
                framing: Framing::Relay,
            },
            expected,
            key: &self.key,
            silent_since: Cell::new(self.needs_relay.then(Instant::now)),
        };
        veil_log_owner::watch_own_vm(&target, &self.folder, &self.signals)
    }

    fn hurry(&self) -> bool {
        self.signals.hurry.store(true, Relaxed);
        self.signals.is_behind.load(Relaxed)
    }

    fn stop(&self) {
        self.signals.stop.store(true, Relaxed);
    }
}

/// Where this run's archives go: in the project, or else among the user's own files.
fn folder(project: &Project) -> Result<PathBuf> {
    let mut parent = project.path(LOG_FOLDER);
    if let Err(error) = check_writable(&parent) {
        let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from);
        let state = state.filter(|it| it.is_absolute());
        let state = state.or_else(|| Some(env::home_dir()?.join(".local/state")));
        let error = format!("{error:#}");
        parent = state.context(error.clone())?.join("veil/log");
        check_writable(&parent).context(error.clone())?;
        say(format_args!(
            "{error}; the log goes to {}",
            parent.display()
        ));
    }
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    Ok(parent.join(format!("{}-{}", time.replace(':', "_"), process::id())))
}

fn check_writable(folder: &Path) -> Result<()> {
    let made = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    (made.map(drop)).with_context(|| format!("cannot write to {}", folder.display()))
}

struct OwnVm<'a> {
    endpoint: Endpoint,
    expected: Expectations,
    key: &'a PeerKey,
    /// Until the relay has answered, or the user has been told that it does not.
    silent_since: Cell<Option<Instant>>,
}

impl Target for OwnVm<'_> {
    fn expectations(&self) -> Result<Expectations> {
        Ok(self.expected.clone())
    }

    fn connect(&self, timeout: Duration) -> Result<Connection> {
        let connection = Connection::open(&self.endpoint, &self.expected, self.key, timeout);
        match self.silent_since.take().filter(|_| connection.is_err()) {
            Some(since) if since.elapsed() >= RELAY_PATIENCE => say(
                "warning: the guest's relay does not answer, so its log cannot be trimmed, and \
                 audited calls will wait once that is full. The guest needs its network and \
                 `veil relay`; or --set log.when_full=drop",
            ),
            since => self.silent_since.set(since),
        }
        Ok(connection?)
    }
}
