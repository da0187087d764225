//! What outlives an enclave until the VM ends: the owner's secrets, and states against rollback.

use veil_abi::enc::ENC_MEMORY;
use veil_abi::enc::owner::{Addressee, MAX_SECRET_SIZE};
use veil_service::{Error, PAGE_SIZE, Startup};
use zerocopy::{FromBytes, FromZeros, IntoBytes, KnownLayout, Unaligned};

const SECRETS: usize = 32;
const STATES: usize = 1024;

/// No measurement is all zeros, so zeroed memory is an empty store.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
struct Tables {
    secrets: [Place<Secret>; SECRETS],
    states: [Place<[u8; 64]>; STATES],
}

const _: () = assert!(size_of::<Tables>().next_multiple_of(PAGE_SIZE) as u64 <= ENC_MEMORY);

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Place<T> {
    addressee: Addressee,
    value: T,
}

#[derive(FromBytes, IntoBytes, Unaligned)]
#[repr(C)]
struct Secret {
    size: [u8; 8],
    bytes: [u8; MAX_SECRET_SIZE],
}

pub struct Store(&'static mut Tables);

/// Places are never given up, so a free one comes after all that are in use.
fn place_for<'a, T>(places: &'a mut [Place<T>], addressee: &Addressee) -> Result<&'a mut T, Error> {
    let free = Addressee::new_zeroed();
    if addressee.measurement == free.measurement {
        return Err(Error::BAD_REQUEST);
    }
    let place = places
        .iter_mut()
        .find(|it| it.addressee == *addressee || it.addressee == free);
    let place = place.ok_or(Error::FULL)?;
    place.addressee = *addressee;
    Ok(&mut place.value)
}

fn find<'a, T>(places: &'a [Place<T>], addressee: &Addressee) -> Option<&'a T> {
    Some(&places.iter().find(|it| it.addressee == *addressee)?.value)
}

impl Store {
    pub fn new(startup: &mut dyn Startup) -> Option<Self> {
        Tables::mut_from_bytes(startup.take_memory(size_of::<Tables>())?)
            .ok()
            .map(Self)
    }

    pub fn secret(&self, addressee: &Addressee) -> Option<&[u8]> {
        let secret = find(&self.0.secrets, addressee)?;
        Some(&secret.bytes[..usize::from_le_bytes(secret.size)])
    }

    pub fn put_secret(&mut self, addressee: &Addressee, bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() > MAX_SECRET_SIZE {
            return Err(Error::TOO_LARGE);
        }
        let secret = place_for(&mut self.0.secrets, addressee)?;
        secret.zero();
        secret.size = bytes.len().to_le_bytes();
        secret.bytes[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    pub fn state(&self, addressee: &Addressee) -> [u8; 64] {
        find(&self.0.states, addressee).copied().unwrap_or([0; _])
    }

    pub fn swap_state(
        &mut self,
        addressee: &Addressee,
        old: &[u8; 64],
        new: &[u8; 64],
    ) -> Result<(), Error> {
        if self.state(addressee) != *old {
            return Err(Error::DENIED);
        }
        *place_for(&mut self.0.states, addressee)? = *new;
        Ok(())
    }
}
