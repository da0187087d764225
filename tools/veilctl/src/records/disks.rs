//! Which of a VM's data disks are in use. All others are new, and only those are ever formatted.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use veil_log_owner::watch::Node;

use super::{Records, open_lock, read_json, write_json};
use crate::sealing_root::Machine;

const FILE: &str = "disks.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Disks {
    pub used: BTreeSet<String>,
}

impl Disks {
    pub fn read(folder: &Path) -> Result<Self> {
        Ok(read_json(&folder.join(FILE))?.unwrap_or_default())
    }

    pub fn set_used(folder: &Path, name: &str, is_used: bool) -> Result<()> {
        let lock = open_lock(&folder.join("disks.lock"))?;
        lock.lock()?;
        let mut disks = Self::read(folder)?;
        match is_used {
            true => disks.used.insert(name.into()),
            false => disks.used.remove(name),
        };
        write_json(&folder.join(FILE), &disks)
    }
}

impl Records {
    /// Every VM that has records.
    pub fn vms(&self) -> impl Iterator<Item = (Machine, Node)> {
        let of = |machine| self.names(machine).into_iter().map(move |it| (machine, it));
        [Machine::Hardware, Machine::Emulator]
            .into_iter()
            .flat_map(of)
    }

    pub fn has_used_disks(&self) -> Result<bool> {
        for (machine, vm) in self.vms() {
            if !Disks::read(&self.folder_of_vm(machine, &vm))?
                .used
                .is_empty()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Fails if `names` has a new disk and lacks one that the VM uses. After such a renaming, its
    /// services would start on an empty disk.
    pub fn check_not_renamed(&self, machine: Machine, vm: &Node, names: &[String]) -> Result<()> {
        let used = Disks::read(&self.folder_of_vm(machine, vm))?.used;
        let new = names.iter().find(|it| !used.contains(*it));
        if let Some((new, old)) = new.zip(used.iter().find(|it| !names.contains(it))) {
            let flag = match machine {
                Machine::Hardware => "--hardware",
                Machine::Emulator => "--emulator",
            };
            bail!(
                "the VM {vm} uses the disk {old:?}, which veil.toml no longer has, and {new:?} would \
                 start empty. A disk cannot be renamed: put {old:?} back; or, if the VM is done \
                 with it, run `veilctl disk renew {old} --vm {vm} {flag}`"
            );
        }
        Ok(())
    }
}
