//! AES-256-GCM with random nonces, under a key for each data file and one for each index and its
//! journal.

use aes_gcm::aead::inout::InOutBuf;
use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use hkdf::Hkdf;
use sha2::{Digest, Sha256};
use veil_abi::enc::identity::KeyRequest;
use veil_abi::enc::inside::Name;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};
use zeroize::Zeroizing;

use crate::{Key, NodeId, Storage};

/// The request to VMPL1 for the key of the directory `name`. Stored data depends on each byte.
pub fn key_request(root: u8, binding: u8, version: u32, name: &Name) -> KeyRequest {
    let salt = Sha256::new_with_prefix("veil/v1/files/key").chain_update(name);
    KeyRequest {
        root,
        binding,
        reserved: 0,
        version,
        salt: salt.finalize().into(),
    }
}

/// A value that shows whether a key is this one, and says nothing else of it.
pub fn key_check(key: &Key, salt: &[u8]) -> [u8; 32] {
    *derive(key, salt, b"veil/v1/files/check")
}

fn derive(key: &Key, salt: &[u8], label: &[u8]) -> Zeroizing<Key> {
    let mut derived = Zeroizing::new(Key::default());
    Hkdf::<Sha256>::new(Some(salt), key)
        .expand(label, &mut *derived)
        .expect("HKDF can give 32 bytes");
    derived
}

/// Only one ciphertext opens with it, so holding a seal pins the contents.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Seal {
    nonce: [u8; 12],
    tag: [u8; 16],
}

/// A series that counts up from a random start. Two short series are no likelier to meet than as
/// many random nonces, and random numbers are slow.
pub struct Nonces(u128);

impl Nonces {
    pub fn new(storage: &mut dyn Storage) -> Self {
        let mut start = [0; 16];
        storage.random(&mut start[..12]);
        Self(u128::from_le_bytes(start))
    }
}

pub type Text<'a> = InOutBuf<'a, 'a, u8>;

/// Text that is read from one place and written to another, of the same size.
pub fn between<'a>(from: &'a [u8], to: &'a mut [u8]) -> Text<'a> {
    InOutBuf::new(from, to).expect("they have one size")
}

pub struct Cipher(Aes256Gcm);

impl Cipher {
    pub fn of_index(key: &Key, salt: &[u8]) -> Self {
        Self::new(&derive(key, salt, b"veil/v1/files/index"))
    }

    pub fn of_data(key: &Key, node: NodeId) -> Self {
        Self::new(&derive(key, &node.to_le_bytes(), b"veil/v1/files/data"))
    }

    fn new(key: &Key) -> Self {
        Self(Aes256Gcm::new(key.into()))
    }

    pub fn seal(&self, nonces: &mut Nonces, context: &[u8], text: Text) -> Seal {
        let mut seal = Seal::new_zeroed();
        seal.nonce.copy_from_slice(&nonces.0.to_le_bytes()[..12]);
        nonces.0 += 1;
        let tag = (self.0).encrypt_inout_detached(&seal.nonce.into(), context, text);
        seal.tag = tag.expect("far below the cipher's limit").into();
        seal
    }

    #[must_use]
    pub fn open(&self, seal: &Seal, context: &[u8], text: Text) -> bool {
        (self.0)
            .decrypt_inout_detached(&seal.nonce.into(), context, text, &seal.tag.into())
            .is_ok()
    }
}
