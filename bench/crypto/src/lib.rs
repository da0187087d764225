//! The ciphers and hashes that Veil's services use on bulk data, a page at a time.

#![no_std]
#![forbid(unsafe_code)]

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use sha2::{Digest, Sha256, Sha384};

const PAGE_SIZE: usize = 4096;

/// `request` is an algorithm's name and a number of pages. The result depends on all the work.
pub fn run(request: &str) -> Option<u8> {
    let (algorithm, pages) = request.trim().split_once(' ')?;
    let pages = pages.parse().ok()?;
    match algorithm {
        "SHA-256" => Some(hash::<Sha256>(pages)),
        "SHA-384" => Some(hash::<Sha384>(pages)),
        "AES-256-GCM" => encrypt(pages),
        _ => None,
    }
}

fn hash<D: Digest>(pages: u32) -> u8 {
    let mut hash = D::new();
    (0..pages).for_each(|_| hash.update(core::hint::black_box(&[0; PAGE_SIZE])));
    hash.finalize()[0]
}

/// Nothing here is secret, so one nonce serves.
fn encrypt(pages: u32) -> Option<u8> {
    let cipher = Aes256Gcm::new(&[0; 32].into());
    let mut page = [0; PAGE_SIZE];
    for _ in 0..pages {
        let tag = cipher.encrypt_inout_detached(&[0; 12].into(), &[], (&mut page[..]).into());
        page[0] = tag.ok()?[0];
    }
    Some(page[0])
}
