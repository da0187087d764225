use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{self, SigningKey};
use sha2::{Digest, Sha256};
use veil_abi::enc::FLAG_UNPINNED;
use veil_abi::enc::identity::{SIGNATURE_MAGIC, Signature, Signed};
use veil_manifest::source::signature_path;
use zerocopy::{FromBytes, IntoBytes};

use super::subject::{Prediction, parse_program};
use crate::commands::print;
use crate::files::{Limit, Output};
use crate::keys;

#[derive(clap::Args)]
pub struct Options {
    /// A program that veil-cc has linked. It is changed in place, and gets a new measurement
    #[arg(required_unless_present = "manifest", conflicts_with = "manifest")]
    program: Option<PathBuf>,

    /// Or a manifest, whose signature goes into FILE.sig
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,

    /// The signer's private key, such as `veilctl key new` makes
    #[arg(long, value_name = "FILE")]
    key: PathBuf,

    /// Keeps the sealed data of this signer's programs apart
    #[arg(long, value_name = "NUMBER", default_value_t = 0)]
    product: u32,

    /// The enclave opens what this and lower versions sealed. Raise it after a security fix
    #[arg(long, value_name = "NUMBER", default_value_t = 0)]
    security_version: u32,

    /// Replace FILE.sig even if it is not a manifest's signature
    #[arg(long, conflicts_with = "program")]
    force: bool,
}

/// How an enclave's identity names the holder of a key.
pub fn signer_of(key: &p384::PublicKey) -> [u8; 32] {
    Sha256::digest(keys::to_point(key)).into()
}

pub fn run(options: &Options) -> Result<()> {
    let key = keys::read_private(&options.key)?;
    let sign = |Prediction { measurement, flags }| {
        ensure!(
            flags & FLAG_UNPINNED == 0,
            "nothing is pinned, so any program could open what is sealed to this signer"
        );
        let signed = Signed {
            magic: SIGNATURE_MAGIC,
            measurement,
            product: options.product,
            version: options.security_version,
        };
        let signature: ecdsa::Signature = SigningKey::from(&key).sign(signed.as_bytes());
        Ok(Signature {
            signed,
            signature: signature.to_bytes().into(),
            key: keys::to_point(&key.public_key()),
            reserved: [0; _],
        })
    };
    if let Some(manifest) = &options.manifest {
        let signature = sign(Prediction::of_unsigned_manifest(Some(manifest), None)?)?;
        let (path, kind) = (signature_path(manifest), "a manifest's signature");
        let output = Output::claim(&path, options.force, Limit::KEY, kind, |old| {
            Signature::read_from_bytes(old).is_ok_and(|it| it.signed.magic == SIGNATURE_MAGIC)
        });
        output?.write(signature.as_bytes())?;
    }
    if let Some(path) = &options.program {
        let bytes = Limit::LARGE.read(path)?;
        let program = parse_program(path, &bytes)?;
        write_at(
            path,
            program.signature_offset(),
            sign(Prediction::of_unsigned_program(&program)?)?.as_bytes(),
        )?;
    }
    print(hex::encode(signer_of(&key.public_key())))
}

fn write_at(path: &Path, offset: usize, bytes: &[u8]) -> Result<()> {
    let file = OpenOptions::new().write(true).open(path);
    file.and_then(|file| file.write_all_at(bytes, offset as u64))
        .with_context(|| format!("cannot write {}", path.display()))
}
