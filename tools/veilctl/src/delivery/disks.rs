//! The owner's side of the encrypted data disks.

use std::path::Path;

use anyhow::{Context, Result, bail};
use hkdf::Hkdf;
use sha2::Sha256;
use veil_abi::call::{Error, SERVICE_HANDOVER};
use veil_abi::handover::{OWNER_READ, parse_name};
use veil_disk::{Grant, grant_name, receipt_name};
use veil_log_owner::watch::Node;
use veil_verifier::Error::Refused;
use veil_verifier::{Connection, printable};
use zeroize::Zeroizing;

use super::{Plan, calls};
use crate::records::Disks;
use crate::sealing_root::{self, Machine};

/// Each disk of each VM has its own, so that the host cannot give one for another.
pub fn passphrase(
    key: &Path,
    machine: Machine,
    vm: &Node,
    disk: &str,
) -> Result<Zeroizing<String>> {
    let root = sealing_root::read(key, machine);
    let mut key = root.context("the disks' key, which `veilctl init` makes")?;
    Hkdf::<Sha256>::new(None, &*key)
        .expand(format!("veil/v1/disk {vm} {disk}").as_bytes(), &mut *key)
        .expect("HKDF can give 32 bytes");
    Ok(Zeroizing::new(hex::encode(*key)))
}

/// How far one boot has come with one disk.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Stage {
    #[default]
    Shut,
    Granted,
    /// The guest has said how it fared.
    Settled,
}

impl Stage {
    /// The guest mounts a new disk only once the records no longer call it new.
    pub fn advance(&mut self, vm: &mut Connection, plan: &Plan, disk: &str) -> Result<()> {
        if *self == Self::Settled {
            return Ok(());
        }
        let machine = calls::machine(vm);
        let folder = plan.records.folder_of_vm(machine, &plan.name);
        let is_new = !Disks::read(&folder)?.used.contains(disk);
        if *self == Self::Shut {
            if is_new {
                (plan.records).check_not_renamed(machine, &plan.name, &plan.disks)?;
            }
            let grant = Grant {
                is_new,
                vm: plan.name.to_string(),
                passphrase: passphrase(&plan.disk_key, machine, &plan.name, disk)?,
            };
            calls::give_secret_to_linux(vm, &grant_name(disk), grant.to_text().as_bytes())?;
            *self = Self::Granted;
        }
        let name = parse_name(&grant_name(disk)).map_err(anyhow::Error::msg)?;
        let fault = match vm.call(SERVICE_HANDOVER, OWNER_READ, &name) {
            Err(Refused(Error::NOT_FOUND)) => return Ok(()),
            published => published?,
        };
        if !fault.is_empty() {
            *self = Self::Settled;
            bail!("the guest cannot open it: {}", printable(&fault));
        }
        if is_new {
            Disks::set_used(&folder, disk, true)?;
        }
        calls::give_secret_to_linux(vm, &receipt_name(disk), &[])?;
        *self = Self::Settled;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_passphrase_is_fixed_by_the_key_the_machine_the_vm_and_the_disk() {
        let key = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&key, format!("veil-sealing-root-1 {}", "11".repeat(32))).unwrap();
        let of = |machine, vm: &str, disk| {
            passphrase(key.path(), machine, &vm.parse().unwrap(), disk).unwrap()
        };
        // Stored disks depend on this value, which Python's hmac module also gives.
        let first = of(Machine::Hardware, "web", "data");
        assert_eq!(
            *first,
            "9dc977bb2eb138827f974f3ff4dcf8d93aa7d10cc430c40c3188a537b1d4fca0"
        );
        assert_ne!(first, of(Machine::Emulator, "web", "data"));
        assert_ne!(first, of(Machine::Hardware, "db", "data"));
        assert_ne!(first, of(Machine::Hardware, "web", "logs"));
    }
}
