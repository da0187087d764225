//! What the service alone keeps of an enclave. It lies in the enclave's record, so that Linux pays
//! for it, and there are as many enclaves as memory holds.

use sha2::Sha256;
use sha2::digest::common::hazmat::{SerializableState, SerializedState};
use veil_abi::enc::client::Terms;
use veil_abi::enc::identity::Identity;
use veil_abi::enc::inside::Exchange;
use veil_space::Enclave;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{Donated, words};

/// The roster's two links lie before the books, since they change without a claim.
pub const LINKS: usize = Enclave::<Donated>::SHARED_WORDS;
const BOOKS: usize = LINKS + 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Books {
    /// No two enclaves of one boot have the same, though a handle can come round again.
    pub number: u64,
    pub identity: Identity,
    /// The measurement so far, and where the last range in it ended.
    hash: [u8; size_of::<SerializedState<Sha256>>()],
    pub measured_end: u64,
    /// While it is being forked: the thread that asked, the number of the copy, and how many private
    /// pages the two share so far.
    pub fork_thread: u64,
    pub fork_copy: u64,
    pub fork_pages: u64,
    /// How far a fork, a closing or a teardown has come.
    pub cursor: u64,
    pub teardown: u64,
    /// Where eviction goes on.
    pub clock_hand: u64,
    pub vault: Vault,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Vault {
    pub stage: u64,
    pub exchange: Exchange,
    pub terms: Terms,
    /// The seed of the key in the vault's terms.
    pub seed: [u8; 48],
    pub keys: [[u8; 32]; 2],
    pub received: u64,
}

impl Books {
    pub fn load(enclave: Enclave<Donated>) -> Self {
        let mut books = Self::new_zeroed();
        words::read(&enclave.record[BOOKS..], books.as_mut_bytes());
        books
    }

    pub fn save(&self, enclave: Enclave<Donated>) {
        words::write(&enclave.record[BOOKS..], self.as_bytes());
    }

    pub fn hash(&self) -> Sha256 {
        Sha256::deserialize(&self.hash.into()).expect("it is what `set_hash` stored")
    }

    pub fn set_hash(&mut self, hash: &Sha256) {
        self.hash = hash.serialize().into();
    }
}
