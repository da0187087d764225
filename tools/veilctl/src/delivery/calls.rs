//! The owner's calls that give a VM something, or fetch a state. The single commands and the courier
//! share them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use veil_abi::call::{Error, Role, SERVICE_ENC, SERVICE_HANDOVER};
use veil_abi::enc::inside::Name;
use veil_abi::enc::owner::*;
use veil_abi::handover;
use veil_files::State;
use veil_verifier::Connection;
use veil_verifier::Error::Refused;
use zerocopy::IntoBytes;
use zeroize::Zeroizing;

use crate::files::Limit;
use crate::project::Project;
use crate::sealing_root::{self, Machine};

const SECRET: Limit = Limit::new("a secret", MAX_SECRET_SIZE as u64);

/// Pads the name of a secret or a directory.
pub fn parse_name(text: &str) -> Result<Name, &'static str> {
    let mut name = Name::default();
    let room = name.get_mut(..text.len()).filter(|room| !room.is_empty());
    room.ok_or("a name has 1 to 32 bytes")?
        .copy_from_slice(text.as_bytes());
    Ok(name)
}

pub fn machine(vm: &Connection) -> Machine {
    Machine::new(vm.attested().is_emulated())
}

pub fn check_role(vm: &Connection) -> Result<()> {
    ensure!(
        vm.role() == Role::Owner,
        "only the owner's key may provision"
    );
    Ok(())
}

pub fn check_not_debug(vm: &Connection) -> Result<()> {
    ensure!(
        !vm.attested().report().allows_debug(),
        "the VM was launched with the debug policy, so its host could read its keys; \
         --allow-debug does not apply to it"
    );
    Ok(())
}

/// Gives the VM the root in `path`, or an emulator its own.
pub fn give_root(vm: &mut Connection, path: &Path) -> Result<()> {
    check_not_debug(vm)?;
    let root = sealing_root::read(path, machine(vm));
    let root = root.context("the sealing root, which `veilctl init` makes")?;
    match vm.call(SERVICE_ENC, OWNER_PROVISION_ROOT, &*root) {
        Err(Refused(Error::DENIED)) => {
            bail!("the VM has another root already, and keeps it until it ends")
        }
        result => result.map(drop).context("cannot provision the root"),
    }
}

pub fn read_secret(file: &Path) -> Result<Zeroizing<Vec<u8>>> {
    SECRET.read(file).map(Zeroizing::new)
}

/// Fails if what an emulator is about to get is one of the project's secrets for hardware.
pub fn check_not_for_hardware(project: &Project, file: &Path, secret: &[u8]) -> Result<()> {
    let for_hardware = project.config.secret.0.iter().flat_map(|it| &it.file);
    let mut known = for_hardware.filter_map(|it| read_secret(&project.path(it)).ok());
    ensure!(
        known.all(|it| *it != secret),
        "{} is a secret that hardware gets, and anyone can forge an emulator's report; give the \
         emulator another",
        file.display()
    );
    Ok(())
}

pub fn give_secret(vm: &mut Connection, addressee: &Addressee, secret: &[u8]) -> Result<()> {
    let request = Zeroizing::new([addressee.as_bytes(), secret].concat());
    match vm.call(SERVICE_ENC, OWNER_PROVISION, &request) {
        Err(Refused(Error::FULL)) => bail!("the VM has no room for another secret"),
        result => result.map(drop).context("cannot provision the secret"),
    }
}

pub fn give_secret_to_linux(vm: &mut Connection, name: &str, secret: &[u8]) -> Result<()> {
    let padded = handover::parse_name(name).map_err(anyhow::Error::msg)?;
    let request = Zeroizing::new([&padded[..], secret].concat());
    let given = vm.call(SERVICE_HANDOVER, handover::OWNER_GIVE, &request);
    (given.map(drop)).with_context(|| format!("cannot give Linux the secret {name:?}"))
}

/// Makes a call that takes and gives nothing. An image without the service has no need of it.
pub fn tell_handover(vm: &mut Connection, call: u32) -> Result<()> {
    match vm.call(SERVICE_HANDOVER, call, &[]) {
        Ok(_) | Err(Refused(Error::NO_SERVICE)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Returns the directory's last state that is on the VM's disk, if the VM has any.
pub fn fetch_state(vm: &mut Connection, addressee: &Addressee) -> Result<Option<State>> {
    let reply = vm.call(SERVICE_ENC, OWNER_READ_STATE, addressee.as_bytes())?;
    let bytes = reply.as_slice().try_into();
    Ok(State::from_bytes(bytes.context("the VM gave no state")?))
}

/// Returns false if an enclave has changed the VM's state already, which the VM then keeps.
pub fn give_state(vm: &mut Connection, addressee: &Addressee, state: State) -> Result<bool> {
    let request = [addressee.as_bytes(), &state.to_bytes()].concat();
    match vm.call(SERVICE_ENC, OWNER_SET_STATE, &request) {
        Err(Refused(Error::DENIED)) if vm.role() == Role::Owner => Ok(false),
        result => result.map(|_| true).context("cannot restore the state"),
    }
}
