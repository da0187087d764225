//! The watch that `run` keeps on its own VM: its log, and its deliveries.

use std::cell::Cell;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, process, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use veil_abi::channel;
use veil_abi::config::BootConfig;
use veil_abi::log::LOG_FULL_BLOCK;
use veil_formats::settings::LOG_WHEN_FULL;
use veil_launcher::{RunOptions, Services, Watch, Watcher};
use veil_log_owner::Signals;
use veil_verifier::{Connection, Endpoint, Expectations, Framing, PeerKey, Target};

use super::Options;
use super::deliver::Deliveries;
use crate::commands::say;
use crate::delivery::Plan;
use crate::project::{LOG_FOLDER, OWNER_KEY_FILE, Project};
use crate::target::expectations_of_policy;
use crate::{git, keys};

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
        keeps_log: config.is_enabled("log"),
        has_enclaves: config.is_enabled("enc"),
    };
    Ok(Some((services, blocks(&config))))
}

fn blocks(config: &BootConfig) -> bool {
    LOG_WHEN_FULL.read(|key| config.setting(key)) == Ok(LOG_FULL_BLOCK)
}

/// Fails if the log blocks when it is full, and no owner could reach it. `why` says why `run` cannot.
pub fn check_trimmed(
    launch: &RunOptions,
    services: &Services,
    blocks: bool,
    why: anyhow::Error,
) -> Result<()> {
    let forwards = launch.forward.iter().any(|it| it.guest == channel::PORT);
    let has_way_in = launch.port.is_some() || forwards;
    if services.keeps_log && blocks && !has_way_in {
        bail!(
            "nobody could trim this VM's log, so its programs would hang once that is full: \
             {why:#}, and there is no --port. Give --port P for the owner's `veilctl watch`, \
             or build the image with --set log.when_full=drop"
        );
    }
    Ok(())
}

pub struct Wish<'a> {
    pub project: &'a Project,
    pub options: &'a Options,
    pub is_default_guest: bool,
    /// The kernel is known to write to the log.
    pub has_own_kernel: bool,
}

impl Wish<'_> {
    /// Fails if the log blocks when it is full, and nobody could ever trim it.
    pub fn watcher(&self, services: &Services, blocks: bool) -> Result<Option<Watcher>> {
        let launch = &self.options.launch;
        let key = match self.options.no_watch {
            true => Err(anyhow!("--no-watch was given")),
            false => self.owner_key(services),
        };
        let key = match key {
            Ok(key) => key,
            Err(why) => return check_trimmed(launch, services, blocks, why).map(|()| None),
        };
        let folder = services.keeps_log.then(|| folder(self.project)).transpose();
        let folder = folder.unwrap_or_else(|why| {
            say(format_args!("warning: the log is not archived: {why:#}"));
            None
        });
        let deliveries = self.deliveries()?;
        if folder.is_none() {
            let why = anyhow!("there is no place for an archive");
            check_trimmed(launch, services, blocks, why)?;
        }
        if folder.is_none() && deliveries.is_none() {
            return Ok(None);
        }
        Ok(Some(Arc::new(OwnWatch {
            expected: Expectations {
                waivers: self.options.waivers.given(),
                trust_emulator: self.options.trust_emulator,
                ..expectations_of_policy(self.project, services.digest)?
            },
            key,
            folder,
            deliveries,
            needs_relay: blocks && self.has_own_kernel && launch.gdb.is_none(),
            signals: Signals::default(),
        })))
    }

    fn deliveries(&self) -> Result<Option<Deliveries>> {
        let Some(plan) = Plan::new(self.project, self.options.name.clone())? else {
            return Ok(None);
        };
        // Anyone can make an image that names the owner's public key.
        if self.options.igvm.is_some() {
            if plan.has_recipients() {
                say("warning: nothing is delivered to an image from --igvm; see `veilctl watch`");
            }
            return Ok(None);
        }
        Ok(Some(Deliveries::new(plan, self.is_default_guest)))
    }

    fn owner_key(&self, services: &Services) -> Result<PeerKey> {
        let path = self.project.path(OWNER_KEY_FILE);
        let key = keys::read_private(&path)?;
        if keys::to_point(&key.public_key()) != services.owner {
            bail!("{} is not the key of the image's owner", path.display());
        }
        Ok(PeerKey::new(&key))
    }
}

struct OwnWatch {
    /// The whole verdict, as for deliveries.
    expected: Expectations,
    key: PeerKey,
    /// For the log's archives.
    folder: Option<PathBuf>,
    deliveries: Option<Deliveries>,
    needs_relay: bool,
    signals: Signals,
}

impl OwnWatch {
    fn target(&self, channel: SocketAddr, is_emulated: bool, is_for_log: bool) -> OwnVm<'_> {
        let mut expected = self.expected.clone();
        if is_emulated {
            (expected.trust_emulator, expected.key_service) = (true, None);
        }
        if is_for_log {
            // No secret goes that way, and a log that is not trimmed would hang the VM. So the
            // project's policy on platforms and debugging does not count.
            expected = Expectations {
                trust_emulator: expected.trust_emulator,
                allow_debug: true,
                only_for_the_log: true,
                certificates: expected.certificates,
                key_service: expected.key_service,
                ..Expectations::new(expected.digest)
            };
        }
        OwnVm {
            endpoint: Endpoint {
                address: channel.to_string(),
                framing: Framing::Relay,
            },
            expected,
            key: &self.key,
            deliveries: self.deliveries.as_ref().filter(|_| is_for_log),
            silent_since: Cell::new((is_for_log && self.needs_relay).then(Instant::now)),
        }
    }
}

impl Watch for OwnWatch {
    fn check(&self, is_emulated: bool) -> Result<()> {
        let expected = &self.expected;
        ensure!(
            is_emulated || expected.key_service.is_some() || !expected.certificates.is_empty(),
            "KVM gives a VM none of AMD's certificates, so this one could not be attested, and \
             would get no keys and lose its log. In veil.toml, set policy.key_service = \"amd\", or \
             name their files in policy.certs; or leave the VM to another owner with --no-watch"
        );
        Ok(())
    }

    fn run(&self, channel: SocketAddr, is_emulated: bool) -> Result<()> {
        thread::scope(|scope| {
            if let Some(deliveries) = &self.deliveries {
                scope.spawn(move || deliveries.attend(&self.target(channel, is_emulated, false)));
            }
            let Some(folder) = &self.folder else {
                return Ok(());
            };
            let target = self.target(channel, is_emulated, true);
            let watched = veil_log_owner::watch_own_vm(&target, folder, &self.signals);
            self.deliveries.iter().for_each(Deliveries::log_has_ended);
            watched
        })
    }

    fn before_command(&self) {
        self.deliveries.iter().for_each(Deliveries::before_command);
    }

    fn hurry(&self) -> bool {
        self.signals.hurry.store(true, Relaxed);
        self.signals.is_behind.load(Relaxed)
    }

    fn linux_has_ended(&self) {
        self.signals.wake();
        self.deliveries.iter().for_each(Deliveries::linux_has_ended);
    }

    fn stop(&self) {
        self.signals.stop.store(true, Relaxed);
        self.signals.wake();
        self.deliveries.iter().for_each(Deliveries::stop);
    }
}

/// Where this run's archives go: in the project, or else among the user's own files.
fn folder(project: &Project) -> Result<PathBuf> {
    let mut parent = project.path(LOG_FOLDER);
    // The .gitignore of a project from before there were archives does not name them.
    let ignored = check_writable(&parent).and_then(|()| git::ignore(&parent, &[b"*"]));
    if let Err(error) = ignored {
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
    /// Whose connection to use, if they have one.
    deliveries: Option<&'a Deliveries>,
    /// Until the relay has answered, or the user has been told that it does not.
    silent_since: Cell<Option<Instant>>,
}

impl Target for OwnVm<'_> {
    fn expectations(&self) -> Result<Expectations> {
        Ok(self.expected.clone())
    }

    fn connect(&self, timeout: Duration) -> Result<Connection> {
        let shared = self.deliveries.and_then(Deliveries::share_connection);
        let open = || Connection::open(&self.endpoint, &self.expected, self.key, timeout);
        let connection = shared.map_or_else(open, Ok);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::project::{CONFIG_FILE, ProjectOptions};

    fn watch_with(policy: &str) -> OwnWatch {
        let folder = tempfile::tempdir().unwrap();
        let file = |name| folder.path().join(name);
        let certificate = include_bytes!("../../../../../emulator/certs/vcek-a.der");
        fs::write(file("chip.der"), certificate).unwrap();
        fs::write(file(CONFIG_FILE), format!("version = 1\n{policy}")).unwrap();
        let options = ProjectOptions {
            directory: Some(folder.path().into()),
            overrides: Vec::new(),
        };
        OwnWatch {
            expected: expectations_of_policy(&Project::open(&options).unwrap(), [0; _]).unwrap(),
            key: PeerKey::new(&keys::create_private(&file("owner.key")).unwrap()),
            folder: None,
            deliveries: None,
            needs_relay: false,
            signals: Signals::default(),
        }
    }

    #[test]
    fn a_vm_on_hardware_starts_only_with_a_source_of_certificates() {
        let plain = watch_with("");
        plain.check(true).unwrap();
        let refusal = plain.check(false).unwrap_err().to_string();
        assert!(refusal.contains("policy.certs"), "{refusal}");
        watch_with("policy.key_service = 'amd'")
            .check(false)
            .unwrap();

        let offline = watch_with("policy.certs = ['chip.der']");
        offline.check(false).unwrap();
        for is_for_log in [false, true] {
            let target = offline.target(([127, 0, 0, 1], 0).into(), false, is_for_log);
            assert_eq!(target.expected.certificates.len(), 1);
            assert!(!target.expected.trust_emulator);
        }
    }

    #[test]
    fn the_log_and_the_deliveries_both_trust_an_emulated_host_if_told_to() {
        let mut watch = watch_with("");
        watch.expected.trust_emulator = true;
        for is_for_log in [false, true] {
            let target = watch.target(([127, 0, 0, 1], 0).into(), false, is_for_log);
            assert!(target.expected.trust_emulator);
        }
    }
}
