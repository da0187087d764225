//! veil.toml.

mod disk;
mod image;
mod kci;
mod log;
mod overrides;
mod secret;
pub(crate) mod values;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use veil_abi::enc::ENC_MEMORY;
use veil_abi::handover::HANDOVER_MEMORY;
use veil_abi::kci::KCI_MEMORY;
use veil_formats::settings::GUEST_HOST_ACCESS;
use veil_igvm::LaunchDigest;
use veil_manifest::source::{self, excerpt};
use veil_verifier::{KeyService, Tcb, printable};

use self::disk::Disks;
pub use self::image::{Image, Name};
pub use self::kci::Kci;
pub use self::log::{Log, Mode, WhenFull};
pub use self::overrides::Override;
use self::secret::Secrets;
pub use self::values::OvmfChoice;
use self::values::{CommandLine, Parsed, Readers, Settings, Size, Version};
use crate::files::Limit;
use crate::project::OWNER_PUBLIC_KEY_FILE;

/// What `veilctl init` writes.
pub const TEMPLATE: &str = include_str!("template.toml");

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    version: Version,
    #[serde(default)]
    pub guest: Guest,
    pub image: Option<Image>,
    #[serde(default)]
    pub keys: Keys,
    #[serde(default)]
    pub policy: Policy,
    #[serde(default)]
    pub log: Log,
    #[serde(default)]
    pub kci: Kci,
    #[serde(default)]
    pub enc: Switch,
    #[serde(default)]
    pub handover: Switch,
    #[serde(default)]
    pub firmware: Firmware,
    #[serde(default)]
    pub secret: Secrets,
    #[serde(default)]
    pub disk: Disks,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Guest {
    pub host_access: bool,
    pub run: String,
    pub run_early: bool,
    pub kernel: Option<PathBuf>,
    pub all_modules: bool,
    pub initrd: Option<PathBuf>,
    pub command_line: CommandLine,
    pub ovmf: OvmfChoice,
    pub unverified_root: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Keys {
    pub owner: PathBuf,
    pub readers: Readers,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            owner: OWNER_PUBLIC_KEY_FILE.into(),
            readers: Readers::default(),
        }
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Policy {
    pub debug: bool,
    pub min_tcb: Tcb,
    pub digests: Vec<Parsed<LaunchDigest>>,
    pub key_service: Option<Parsed<KeyService>>,
    pub certs: Vec<PathBuf>,
    pub crls: Vec<PathBuf>,
}

/// The table of a service that has no other setting.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Switch {
    pub enabled: bool,
}

impl Default for Switch {
    fn default() -> Self {
        Self { enabled: true }
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Firmware {
    pub services: Option<PathBuf>,
    pub memory: Size<0>,
    pub settings: Settings,
}

impl Config {
    /// Without a file, every key has its default.
    pub fn load(file: Option<&Path>, overrides: &[Override]) -> Result<Self> {
        match file {
            Some(file) => Self::parse(file, &Limit::TEXT.read_text(file)?, overrides),
            None => Self::parse(Path::new(""), "version = 1", overrides),
        }
    }

    fn parse(file: &Path, text: &str, overrides: &[Override]) -> Result<Self> {
        let mut config = parse_toml(file, text)?;
        let mut table = parse_toml(file, text)?;
        for change in overrides {
            config = change.apply(&mut table)?;
        }
        Ok(config)
    }

    /// What the services are told, as `key=value`.
    pub fn settings(&self) -> Vec<String> {
        let mut settings = vec![format!("{GUEST_HOST_ACCESS}={}", self.guest.host_access)];
        settings.extend(self.log.settings());
        settings.extend(self.kci.settings());
        settings.push(format!("enc.enabled={}", self.enc.enabled));
        settings.push(format!("handover.enabled={}", self.handover.enabled));
        settings.extend(
            self.firmware
                .settings
                .0
                .iter()
                .map(|(key, value)| format!("{key}={value}")),
        );
        settings
    }

    pub fn service_memory(&self) -> u64 {
        let shares = [
            (self.log.enabled, self.log.size.0),
            (self.kci.enabled, KCI_MEMORY),
            (self.enc.enabled, ENC_MEMORY),
            (self.handover.enabled, HANDOVER_MEMORY),
            (true, self.firmware.memory.0),
        ];
        shares.iter().filter(|it| it.0).map(|it| it.1).sum()
    }

    pub fn service_cpus(&self) -> u32 {
        (self.log.enabled && self.log.mode == Mode::Polled).into()
    }

    /// Its init may or may not start the agent.
    pub fn has_root_disk(&self) -> bool {
        let mut words = self.guest.command_line.0.split(' ');
        self.image.is_some() || words.any(|word| word.starts_with("root="))
    }

    /// `root` has the words that boot the disk of an `[image]`.
    pub fn command_line(&self, root: &str) -> String {
        // Each character on the serial console costs the guest several exits.
        let mut words = vec!["console=ttyS0", "panic=-1", "quiet"];
        // On a loaded host, Linux's checks of its clocks fail, and every other clock costs an exit.
        words.extend(["no_timer_check", "tsc=reliable"]);
        if self.log.enabled {
            words.extend(["audit=1", "audit_backlog_limit=8192"]);
        }
        if self.guest.ovmf != OvmfChoice::None {
            // UEFI's runtime services run in ring 0, where the lock on code would stop them.
            words.push("efi=noruntime");
        }
        // The kernel leaves to init whatever follows a `--` among the owner's words.
        words.push(match self.kci.enabled {
            true => "veil.kci=1",
            false => "veil.kci=0",
        });
        let disks = Vec::from_iter(self.disk.0.iter().map(ToString::to_string));
        words.extend(disks.iter().map(String::as_str));
        words.extend([root, &self.guest.command_line.0]);
        words.push(match self.guest.host_access {
            true => "veil.host_access=1",
            false => "veil.host_access=0",
        });
        words.retain(|word| !word.is_empty());
        words.join(" ")
    }
}

/// Parses a TOML file. An error is `FILE:LINE:COLUMN: CAUSE`, and the line itself.
pub(crate) fn parse_toml<T: DeserializeOwned>(file: &Path, text: &str) -> Result<T> {
    source::parse(text).map_err(|error| {
        let (line, column) = error.place(text);
        let quoted = text.lines().nth(line - 1).unwrap_or_default();
        let quoted = excerpt(&printable(quoted.trim().as_bytes()));
        anyhow!(
            "{}:{line}:{column}: {error}\n  {line} | {quoted}",
            file.display()
        )
    })
}

#[cfg(test)]
mod tests;
