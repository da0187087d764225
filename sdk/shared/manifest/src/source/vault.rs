//! The `[vault]` section.

use serde::Deserialize;
use toml::Spanned;

use super::Error;
use super::values::Size;
use crate::{Manifest, Profile, VaultSettings};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vault {
    input: Option<Size>,
    output: Option<Size>,
    memory: Option<Size>,
}

const LARGEST: u64 = 1 << 40;

/// Returns the measured form of the section, which is empty under another profile.
pub fn compile(section: Option<&Spanned<Vault>>, profile: Profile) -> Result<Vec<u8>, Error> {
    let refuse = |cause| Err(section.map_or(Error::new(cause), |it| Error::at(it, cause)));
    match (profile, section) {
        (Profile::Vault, _) => (),
        (_, None) => return Ok(Vec::new()),
        _ => return refuse("only the profile vault has [vault]"),
    }
    let unwritten = Vault::default();
    let Vault {
        input,
        output,
        memory,
    } = section.map_or(&unwritten, Spanned::get_ref);
    let sizes = [(input, 1 << 20), (output, 64 << 10), (memory, 16 << 20)];
    let [input, output, memory] =
        sizes.map(|(size, default)| size.as_ref().map_or(default, |it| it.0));
    if input.max(output).max(memory) > LARGEST {
        return refuse("a size may be 1024G at most");
    }
    Ok(VaultSettings {
        input,
        output,
        memory,
    }
    .to_bytes())
}

pub fn check(manifest: &Manifest) -> Result<(), Error> {
    let cause = match () {
        _ if manifest.profile != Profile::Vault => return Ok(()),
        _ if manifest.program.is_none() => "a vault needs a manifest that pins its `program`",
        _ if manifest.debug => {
            "a vault cannot be in debug mode; try its program with the profile enclave"
        }
        _ if !(manifest.readable.is_empty()
            && manifest.writable.is_empty()
            && manifest.protected.is_empty()) =>
        {
            "a vault has only pinned files and those that it makes in memory, so no [paths] or [[protected]]"
        }
        _ if manifest.stdin || manifest.shared_memory || !manifest.descriptors.is_empty() => {
            "a vault's input is its client's alone, so it has no `stdin`, `descriptors` or `shared-memory`"
        }
        _ if manifest.hands_out || !manifest.mounts.is_empty() => {
            "a vault shares nothing and keeps its files in memory, so it has no `hand-out` or [mounts]"
        }
        _ => return Ok(()),
    };
    Err(Error::new(cause))
}
