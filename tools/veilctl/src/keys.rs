//! Key files: P-384 in PEM or DER, as OpenSSL also writes them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use p384::SecretKey;
use p384::elliptic_curve::Generate;
use p384::elliptic_curve::sec1::ToSec1Point;
use p384::pkcs8::{
    DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey, LineEnding,
};
use veil_abi::config::PublicKey;
use x509_cert::der::pem;
use zeroize::Zeroizing;

use crate::files::{self, Limit};

enum Key {
    Private(SecretKey),
    Public(p384::PublicKey),
}

pub fn read_private(path: &Path) -> Result<SecretKey> {
    match read(path)? {
        Key::Private(key) => Ok(key),
        Key::Public(_) => bail!(
            "{}: this is a public key, and its private half is needed",
            path.display()
        ),
    }
}

/// Also takes the public half from a private key.
pub fn read_public(path: &Path) -> Result<p384::PublicKey> {
    Ok(match read(path)? {
        Key::Private(key) => key.public_key(),
        Key::Public(key) => key,
    })
}

fn read(path: &Path) -> Result<Key> {
    read_pem(path, decode)
}

/// Gives `decode` the label and the text of the file's first private key, or else of its first
/// public one. A key in DER is given as PEM.
pub(crate) fn read_pem<T>(path: &Path, decode: fn(&str, &str) -> Result<T>) -> Result<T> {
    let bytes = Zeroizing::new(Limit::KEY.read(path)?);
    if is_der(&bytes) {
        return from_der(&bytes, decode).with_context(|| path.display().to_string());
    }
    let text = Zeroizing::new(files::to_text(path, &bytes)?);
    // OpenSSL may put the curve's name, or a certificate, before the key.
    let starts = text.lines().map(str::trim).enumerate();
    let starts = starts.filter_map(|(index, line)| {
        let label = line.strip_prefix("-----BEGIN ")?.strip_suffix("-----")?;
        label.ends_with("KEY").then_some((index, label))
    });
    let start = starts.min_by_key(|(_, label)| !label.contains("PRIVATE"));
    let (index, label) = start.with_context(|| {
        format!(
            "{}: not a key in PEM or DER: no line is like \"-----BEGIN PRIVATE KEY-----\"",
            path.display()
        )
    })?;
    let lines: Vec<_> = text
        .lines()
        .skip(index)
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .collect();
    let key = cut_out(label, &lines).and_then(|pem| decode(label, &pem));
    key.with_context(|| format!("{}:{}", path.display(), index + 1))
}

pub(crate) fn is_der(bytes: &[u8]) -> bool {
    const SEQUENCE: u8 = 0x30;
    bytes.first() == Some(&SEQUENCE) && str::from_utf8(bytes).is_err()
}

/// DER has no label, so each is tried.
fn from_der<T>(der: &[u8], decode: fn(&str, &str) -> Result<T>) -> Result<T> {
    let decode_as = |label| {
        let text = pem::encode_string(label, pem::LineEnding::LF, der).map_err(|it| anyhow!(it));
        decode(label, &Zeroizing::new(text?))
    };
    let mut others = ["EC PRIVATE KEY", "RSA PRIVATE KEY", "PUBLIC KEY"].into_iter();
    decode_as("PRIVATE KEY")
        .or_else(|error| others.find_map(|label| decode_as(label).ok()).ok_or(error))
}

fn cut_out(label: &str, lines: &[&str]) -> Result<Zeroizing<String>> {
    let end = lines.iter().position(|line| line.starts_with("-----END "));
    let end = end.context("the key that starts here is cut short: it has no END line")?;
    ensure!(
        label != "ENCRYPTED PRIVATE KEY",
        "the key has a password; `openssl pkey` can remove it"
    );
    Ok(Zeroizing::new(lines[..=end].join("\n")))
}

fn decode(label: &str, pem: &str) -> Result<Key> {
    let key = match label {
        "PRIVATE KEY" => SecretKey::from_pkcs8_pem(pem)
            .map(Key::Private)
            .map_err(|it| it.to_string()),
        "EC PRIVATE KEY" => SecretKey::from_sec1_pem(pem)
            .map(Key::Private)
            .map_err(|it| it.to_string()),
        "PUBLIC KEY" => p384::PublicKey::from_public_key_pem(pem)
            .map(Key::Public)
            .map_err(|it| it.to_string()),
        _ => Err(format!("its kind is {label:?}")),
    };
    key.map_err(|cause| anyhow!("the key is damaged, or is not on the curve P-384 ({cause})"))
}

/// Makes a new key in a file that only its user can read, and never replaces one.
pub fn create_private(path: &Path) -> Result<SecretKey> {
    let key = SecretKey::try_generate().context("cannot get random numbers")?;
    files::create_key(path, key.to_pkcs8_pem(LineEnding::LF)?.as_bytes())?;
    Ok(key)
}

pub fn to_pem(key: &p384::PublicKey) -> Result<String> {
    Ok(key.to_public_key_pem(LineEnding::LF)?)
}

/// The form that the boot config holds.
pub fn to_point(key: &p384::PublicKey) -> PublicKey {
    let point = key.to_sec1_point(false);
    point
        .as_bytes()
        .try_into()
        .expect("an uncompressed point on P-384 has 97 bytes")
}
