//! The owner's calls to the enc service, over the attested channel.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::identity::{Identity, Measurement};
use super::inside::Name;

pub const MAX_SECRET_SIZE: usize = 0x4000;

/// Takes an [`Addressee`] and then a secret, which replaces any other of that addressee. Enclaves
/// with that measurement can read it until the VM ends.
pub const OWNER_PROVISION: u32 = 0;
/// Takes the 32 bytes of the owner's root for sealing. A VM takes only one.
pub const OWNER_PROVISION_ROOT: u32 = 1;
/// Takes an [`Addressee`], and gives its 64 bytes of state. Readers may call it.
pub const OWNER_READ_STATE: u32 = 2;
/// Takes an [`Addressee`] and 64 bytes of state. It is denied if there is another state already.
pub const OWNER_SET_STATE: u32 = 3;
/// Gives a [`Running`] for each of the newest enclaves that fit in a reply. If it is given an
/// enclave's number, it lists only older ones. Readers may call it.
pub const OWNER_LIST: u32 = 4;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Addressee {
    pub measurement: Measurement,
    pub name: Name,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Running {
    /// As in the log. No two enclaves of one boot have the same.
    pub number: u64,
    pub identity: Identity,
}
