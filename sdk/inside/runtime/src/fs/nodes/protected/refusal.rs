//! Why a protected directory is refused, and what cures that.

use core::fmt;

use veil_files::{Error, Part};
use veil_manifest::KeySource;

use crate::sys::errno::{EIO, ENOKEY, Errno};

const APPROVE: &str = "`veilctl enclave approve --manifest FILE`";
const REKEY: &str = "`veilctl files rekey`";

#[derive(Clone, Copy)]
pub enum Refusal {
    Unsigned,
    /// The key or the state is missing, and no owner has made its deliveries.
    NoOwner,
    NoKey(KeySource),
    NoChipKey,
    NotAKey,
    NoState,
    Retired,
    /// By the volume, for what is stored.
    Stored(Error),
}

impl Refusal {
    /// `ENOKEY` says that the manifest is not the directory's, and `EIO` that the copy is bad.
    pub fn errno(self) -> Errno {
        match self {
            Self::Stored(Error::Damaged(_) | Error::RolledBack | Error::UnknownFormat(_)) => EIO,
            _ => ENOKEY,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Unsigned => write!(
                out,
                "the owner has not approved this manifest, or its .sig file is not beside it: see {APPROVE}"
            ),
            Self::NoOwner => out.write_str(
                "no owner has delivered the directory's key and state to this VM: `veilctl run` \
                 or `veilctl watch` does",
            ),
            Self::NotAKey => out.write_str(
                "the secret of the directory's name is not a key of 32 bytes: `veilctl files \
                 new-key` makes one",
            ),
            Self::NoKey(KeySource::Sealed) => out.write_str("VMPL1 gave no key"),
            Self::NoChipKey => out.write_str(
                "the chip gave no key, so sealing is off or partial: restart the VM, and if `veil \
                 status` says off, first have the host unmask the chip's key",
            ),
            Self::NoKey(KeySource::Provisioned) => out.write_str(
                "the owner has not provisioned the directory's key, of 32 bytes: name it in \
                 veil.toml, or use `veilctl enclave provision`",
            ),
            Self::NoKey(KeySource::Portable | KeySource::Signer) => write!(
                out,
                "the owner has not provisioned its root, as it does for a manifest that it has \
                 approved: {APPROVE}"
            ),
            Self::NoState | Self::Stored(Error::NeedsState) => write!(
                out,
                "the owner has not restored the directory's state, as it does for a manifest that \
                 it has approved: {APPROVE}"
            ),
            Self::Retired => write!(
                out,
                "this manifest is retired, since a higher security version was approved or wrote \
                 the directory: use the newest manifest, or approve this one with {APPROVE}"
            ),
            Self::Stored(error) => {
                write!(out, "{error}")?;
                match error {
                    Error::HigherVersion(_) => write!(
                        out,
                        ": use the newest manifest, or approve this one with {APPROVE}"
                    ),
                    Error::NewerTcb => {
                        out.write_str(": have the host update its firmware, and restart the VM")
                    }
                    Error::OtherKey => write!(
                        out,
                        ": use the manifest that made it, approve this one with `--replaces` that, or \
                         move the directory with {REKEY}"
                    ),
                    Error::RolledBack => out.write_str(
                        ": put the newest copy back, give the VM the name under which it was written, \
                         or accept this copy with `veilctl files adopt --manifest FILE`",
                    ),
                    Error::Damaged(Part::Index) => write!(
                        out,
                        ": put a whole copy back, or move it to this manifest's key with {REKEY}"
                    ),
                    Error::Damaged(_) => out.write_str(": put a whole copy back"),
                    _ => Ok(()),
                }
            }
        }
    }
}
