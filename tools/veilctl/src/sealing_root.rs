//! The owner's root for sealing: a line with a version, and 32 random bytes in hex.

use std::path::Path;

use anyhow::{Context, Result};
use zeroize::Zeroizing;

use crate::files::{self, Limit};

pub const SEALING_ROOT_FILE: &str = "keys/sealing.key";
const PREFIX: &str = "veil-sealing-root-1";

pub fn create(path: &Path) -> Result<()> {
    let mut root = Zeroizing::new([0; 32]);
    getrandom::fill(&mut *root).context("cannot get random numbers")?;
    let text = Zeroizing::new(format!("{PREFIX} {}\n", hex::encode(*root)));
    files::create_key(path, text.as_bytes())
}

pub fn read(path: &Path) -> Result<Zeroizing<[u8; 32]>> {
    let text = Zeroizing::new(Limit::KEY.read_text(path)?);
    let mut root = Zeroizing::new([0; 32]);
    let digits = text.trim().strip_prefix(PREFIX);
    digits
        .and_then(|digits| hex::decode_to_slice(digits.trim(), &mut *root).ok())
        .with_context(|| format!("{}: expected `{PREFIX}` and 64 hex digits", path.display()))?;
    Ok(root)
}
