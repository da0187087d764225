//! The calls behind `veil.h`.

use alloc::vec;
use alloc::vec::Vec;

use ::veil_calls::Call;
use sha2::{Digest, Sha256};
use veil_abi::enc::identity::*;
use veil_abi::enc::inside::*;
use veil_abi::enc::sdk::*;
use veil_abi::tcb::Tcb;
use veil_files::sealed::{self, MAX_DATA};
use veil_files::{Key, at_tcb};
use zerocopy::{FromBytes, IntoBytes};

use crate::memory::user;
use crate::sys::errno::{EBADMSG, EINVAL, EMSGSIZE, ENOSYS, ERANGE, Result, require};
use crate::sys::gate::{self, Page};
use crate::sys::{boot, cpu};

pub fn answer(call: &Call) -> Result {
    let [a, b, c, d, e, _] = call.args;
    match call.number {
        CALL_ATTEST => {
            let quote = ask(OP_QUOTE, &user::get::<[u8; 64]>(a)?, 0)?;
            give(&[quote, ask_for_all(OP_VM_EVIDENCE, &[])?].concat(), b, c)
        }
        CALL_SEAL => give(&seal(a, take(b, c)?)?, d, e),
        CALL_UNSEAL => give(unseal(&mut take(a, b)?)?, c, d),
        CALL_SECRET => {
            let mut name = user::string(a, size_of::<Name>() + 1)?;
            name.resize(size_of::<Name>(), 0);
            give(&ask_for_all(OP_SECRET, &name)?, b, c)
        }
        CALL_EXTEND => ask(OP_EXTEND, &Sha256::digest(take(a, b)?), 0).map(|_| 0),
        CALL_IDENTITY => give(&ask(OP_IDENTITY, &[], 0)?, a, b),
        CALL_USE_LINUXS_MEMORY if boot::is_from_sdk() => {
            boot::ask_for_linuxs_memory();
            Ok(0)
        }
        _ => Err(ENOSYS),
    }
}

/// The data is copied first, so that no other thread can change it between check and use.
fn take(address: u64, size: u64) -> Result<Vec<u8>> {
    require(size <= MAX_DATA + SEAL_OVERHEAD as u64, EMSGSIZE)?;
    let mut bytes = vec![0; size as usize];
    user::read(address, &mut bytes)?;
    Ok(bytes)
}

fn give(bytes: &[u8], address: u64, room: u64) -> Result {
    if (address, room) != (0, 0) {
        require(bytes.len() as u64 <= room, ERANGE)?;
        user::write(address, bytes)?;
    }
    Ok(bytes.len() as u64)
}

fn ask(op: u64, request: &[u8], offset: usize) -> Result<Vec<u8>> {
    let mut page = Page([0; _]);
    page.0[..request.len()].copy_from_slice(request);
    let size = gate::service(op, &mut page, offset as u64)?;
    Ok(page.0[..size].to_vec())
}

/// For a reply that comes a page at a time.
fn ask_for_all(op: u64, request: &[u8]) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    loop {
        let piece = ask(op, request, all.len())?;
        all.extend(&piece);
        if piece.len() < size_of::<Page>() {
            return Ok(all);
        }
    }
}

fn key(request: &KeyRequest) -> Result<Key> {
    let key = ask(OP_KEY, request.as_bytes(), 0)?;
    Ok(key.try_into().expect("a key has 32 bytes"))
}

pub fn sealing_tcb() -> Result<Tcb> {
    let tcb = ask(OP_SEALING_TCB, &[], 0)?;
    Ok(Tcb(tcb.try_into().expect("a TCB version has 8 bytes")))
}

fn seal(flags: u64, mut data: Vec<u8>) -> Result<Vec<u8>> {
    require(flags & !(SEAL_TO_SIGNER | SEAL_PORTABLE) == 0, EINVAL)?;
    require(data.len() as u64 <= MAX_DATA, EMSGSIZE)?;
    let (binding, version) = match flags & SEAL_TO_SIGNER {
        0 => (BIND_MEASUREMENT, 0),
        _ => {
            let identity = Identity::read_from_bytes(&ask(OP_IDENTITY, &[], 0)?).ok();
            (BIND_SIGNER, identity.ok_or(EINVAL)?.version)
        }
    };
    let mut request = KeyRequest {
        root: ROOT_OWNER,
        binding,
        reserved: 0,
        version,
        salt: [0; _],
    };
    cpu::fill_randomly(&mut request.salt);
    if flags & SEAL_PORTABLE == 0 {
        request = at_tcb(request, sealing_tcb()?);
    }
    Ok(sealed::seal(request, &key(&request)?, &mut data))
}

fn unseal(bytes: &mut [u8]) -> Result<&[u8]> {
    let request = sealed::request(bytes).ok_or(EBADMSG)?;
    // The service refuses the key of a later version, as it does a malformed request.
    let key = key(&request).map_err(|error| if error == EINVAL { EBADMSG } else { error })?;
    Ok(sealed::open(&key, bytes).ok_or(EBADMSG)?)
}
