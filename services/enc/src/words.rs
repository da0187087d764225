//! Bytes in and out of frames, which are only ever seen as atomic words.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use veil_service::PAGE_SIZE;

pub type Page = [u8; PAGE_SIZE];

pub fn read(from: &[AtomicU64], to: &mut [u8]) {
    let (whole, rest) = to.as_chunks_mut();
    for (bytes, word) in whole.iter_mut().zip(from) {
        *bytes = word.load(Relaxed).to_le_bytes();
    }
    if let Some(word) = from.get(whole.len()) {
        rest.copy_from_slice(&word.load(Relaxed).to_le_bytes()[..rest.len()]);
    }
}

/// The last word is padded with zeros.
pub fn write(to: &[AtomicU64], from: &[u8]) {
    let (whole, rest) = from.as_chunks();
    for (word, &bytes) in to.iter().zip(whole) {
        word.store(u64::from_le_bytes(bytes), Relaxed);
    }
    if !rest.is_empty() {
        let mut bytes = [0; 8];
        bytes[..rest.len()].copy_from_slice(rest);
        to[whole.len()].store(u64::from_le_bytes(bytes), Relaxed);
    }
}

pub fn copy(to: &[AtomicU64], from: &[AtomicU64]) {
    to.iter()
        .zip(from)
        .for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
}

pub fn zero(words: &[AtomicU64]) {
    words.iter().for_each(|word| word.store(0, Relaxed));
}
