//! What a project has to give to one of its VMs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use veil_abi::enc::owner::Addressee;
use veil_abi::handover::MAX_ITEMS;
use veil_log_owner::watch::Node;
use zeroize::Zeroizing;

use super::calls::{check_not_for_hardware, parse_name, read_secret};
use super::disks::passphrase;
use crate::project::{DISK_KEY_FILE, Project};
use crate::records::{Approvals, Records, name_in_project};
use crate::sealing_root::{self, Machine, SEALING_ROOT_FILE};

#[derive(Clone)]
pub struct Plan {
    pub name: Node,
    pub records: Records,
    root: PathBuf,
    pub secrets: Vec<Secret>,
    /// The names of the encrypted data disks.
    pub disks: Vec<String>,
    pub disk_key: PathBuf,
    /// Which services the project's image has.
    pub has_enc: bool,
    pub has_handover: bool,
}

/// A `[[secret]]` of veil.toml, with its paths resolved.
#[derive(Clone)]
pub struct Secret {
    pub name: String,
    /// Nothing stands for Linux.
    enclave: Option<String>,
    file: Option<PathBuf>,
    emulator_file: Option<PathBuf>,
}

impl Plan {
    /// Returns nothing if the project's image has no enclaves, and Linux gets no secret.
    pub fn new(project: &Project, name: Node) -> Result<Option<Self>> {
        let config = &project.config;
        let (has_enc, has_handover) = (config.enc.enabled, config.handover.enabled);
        let for_linux = config.secret.0.iter().filter(|it| it.enclave.is_none());
        let for_linux = for_linux.count() + 2 * config.disk.0.len();
        ensure!(
            has_handover || for_linux == 0,
            "a [[disk]] or a secret with `linux = true` needs handover.enabled"
        );
        ensure!(
            for_linux <= MAX_ITEMS,
            "Linux can get at most {MAX_ITEMS} secrets, and each [[disk]] counts as two"
        );
        if !project.exists() || !(has_enc || for_linux > 0) {
            return Ok(None);
        }
        let resolve = |file: &Option<PathBuf>| file.as_ref().map(|it| project.path(it));
        let mut secrets = Vec::new();
        for secret in (config.secret.0.iter()).filter(|it| has_enc || it.enclave.is_none()) {
            if let Some(file) = resolve(&secret.emulator_file)
                && let Ok(bytes) = read_secret(&file)
            {
                check_not_for_hardware(project, &file, &bytes)?;
            }
            let enclave = resolve(&secret.enclave).map(|it| name_in_project(project, &it));
            secrets.push(Secret {
                name: secret.name.clone(),
                enclave: enclave.transpose()?,
                file: resolve(&secret.file),
                emulator_file: resolve(&secret.emulator_file),
            });
        }
        Ok(Some(Self {
            name,
            records: Records::of(project),
            root: project.path(SEALING_ROOT_FILE),
            secrets,
            disks: config.disk.0.iter().map(|it| it.name.clone()).collect(),
            disk_key: project.path(DISK_KEY_FILE),
            has_enc,
            has_handover,
        }))
    }

    /// Whether some program is known to wait for a delivery.
    pub fn has_recipients(&self) -> bool {
        !self.secrets.is_empty()
            || !self.disks.is_empty()
            || !self.records.approvals().is_ok_and(|it| it.is_empty())
    }

    /// The root's file, unless this copy of the project was given none.
    pub fn root(&self) -> Option<&Path> {
        let files = [&self.root, &sealing_root::for_emulators(&self.root)];
        let is_there = files.iter().any(|it| it.symlink_metadata().is_ok());
        (is_there && self.has_enc).then_some(&self.root)
    }

    /// Fails if anything could not be delivered, or no state could be saved.
    pub fn check(&self, machine: Machine) -> Result<()> {
        let approvals = self.records.approvals()?;
        for secret in &self.secrets {
            secret.addressee(&approvals)?;
            secret.read(machine)?;
        }
        for disk in &self.disks {
            passphrase(&self.disk_key, machine, &self.name, disk)?;
        }
        (self.root().map(|it| sealing_root::read(it, machine))).transpose()?;
        let folder = self.records.of_vm(machine, &self.name)?;
        let writable = tempfile::tempfile_in(&folder).map(drop);
        writable.with_context(|| format!("cannot write to {}", folder.display()))
    }
}

impl Secret {
    /// Returns nothing for a secret of Linux's.
    pub fn addressee(&self, approvals: &Approvals) -> Result<Option<Addressee>> {
        let (name, Some(enclave)) = (&self.name, &self.enclave) else {
            return Ok(None);
        };
        let approval = approvals.get(enclave).with_context(|| {
            format!("the secret {name:?}: {enclave} is not approved; see `veilctl enclave approve`")
        })?;
        Ok(Some(Addressee {
            measurement: approval.measurement,
            name: parse_name(name).map_err(anyhow::Error::msg)?,
        }))
    }

    pub fn read(&self, machine: Machine) -> Result<Zeroizing<Vec<u8>>> {
        let file = match machine {
            Machine::Hardware => self.file.as_ref().context("it has no `file`"),
            Machine::Emulator => (self.emulator_file.as_ref())
                .context("it has no `emulator_file`, and an emulator never gets its `file`"),
        };
        (file.and_then(|it| read_secret(it))).with_context(|| format!("the secret {:?}", self.name))
    }
}
