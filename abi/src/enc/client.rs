//! The channel between a vault's client and the enc service, through any relay.
//!
//! The client sends one message and gets one answer, in frames as on the owner's channel. Each message starts with a [`Header`]. The
//! client checks the [`Offer`], and encapsulates to its key by HPKE in base mode (P-384,
//! HKDF-SHA384, AES-256-GCM), with the [`Terms`] as the info. Pieces of input and of output are then
//! sealed by AES-256-GCM under two exported keys, with their offset as the nonce and their header as
//! associated data.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::identity::Identity;
use crate::config::PublicKey;

/// No message or answer is longer.
pub const MAX_MESSAGE: usize = 0x8000;
/// The most plain text in one piece.
pub const PIECE_SIZE: usize = 0x4000;
pub const CLIENT_VERSION: u8 = 1;
/// The label under which the VM's attested key signs the terms.
pub const TERMS_LABEL: &str = "vault terms";

/// The relay puts this byte before an answer. For a refusal it sends another byte alone.
pub const RELAYED: u8 = 0;

/// Takes 32 random bytes, and gives an [`Offer`] and then the VM's evidence.
pub const KIND_HELLO: u8 = 1;
/// Takes the encapsulated key. From then on the vault is sealed, and serves no other client.
pub const KIND_OPEN: u8 = 2;
/// Takes the next piece of input.
pub const KIND_INPUT: u8 = 3;
/// Likewise, and lets the program have the input.
pub const KIND_LAST_INPUT: u8 = 4;
/// Gives the piece at the header's offset, once the vault has ended: the reason for its end in 8
/// bytes, and then that piece of its output.
pub const KIND_OUTPUT: u8 = 5;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub version: u8,
    pub kind: u8,
    pub offset: U64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Terms {
    pub identity: Identity,
    pub input_capacity: u64,
    pub output_size: u64,
    pub nonce: [u8; 32],
    /// Made for this client alone.
    pub key: PublicKey,
    pub reserved: [u8; 7],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Offer {
    pub terms: Terms,
    pub signature: [u8; 96],
}
