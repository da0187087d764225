//! Which of a VM's data disks are in use. All others are new, and only those are ever formatted.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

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
    pub fn has_used_disks(&self) -> Result<bool> {
        for machine in [Machine::Hardware, Machine::Emulator] {
            for vm in self.names(machine) {
                if !Disks::read(&self.folder_of_vm(machine, &vm))?
                    .used
                    .is_empty()
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
