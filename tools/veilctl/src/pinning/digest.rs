//! The hashes of a file that is to be pinned.

use std::io::{self, Read};

use sha2::Sha256;
use sha2::digest::Digest as _;
use veil_manifest::Hash;
use veil_manifest::tree::{BLOCK, leaf};

/// Up to this size, hashing the whole file costs the runtime no more than fetching leaves.
const MAX_WITHOUT_TREE: u64 = 4 * BLOCK as u64;

pub struct Digest {
    pub hash: Hash,
    pub size: u64,
    pub leaves: Vec<Hash>,
}

impl Digest {
    /// It reads once, so that the hash and the leaves are of the same bytes.
    pub fn of(mut source: impl Read) -> io::Result<Self> {
        let (mut whole, mut size, mut leaves) = (Sha256::new(), 0, Vec::new());
        let mut block = Vec::with_capacity(BLOCK);
        loop {
            block.clear();
            size += (&mut source).take(BLOCK as u64).read_to_end(&mut block)? as u64;
            whole.update(&block);
            leaves.extend((!block.is_empty()).then(|| leaf(&block)));
            if block.len() < BLOCK {
                let hash = whole.finalize().into();
                return Ok(Self { hash, size, leaves });
            }
        }
    }

    pub fn needs_tree(&self) -> bool {
        self.size > MAX_WITHOUT_TREE
    }
}
