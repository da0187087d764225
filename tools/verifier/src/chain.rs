//! From a report to a pinned root: the root signs an issuer, which signs the report's key.

use std::time::SystemTime;

use p384::ecdsa::VerifyingKey;
use sev::certs::snp::{self, Verifiable, builtin};
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::{Decode, DecodePem};

use crate::{Certificate, Error, Report, SigningKey, Tcb, printable};

// AMD's extensions (AMD 57230).
const BOOTLOADER: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.1");
const TEE: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.2");
const SNP: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.3");
const MICROCODE: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.8");
const FMC: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.9");
const HARDWARE_ID: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.4");

/// A certificate that is trusted because it is built into this program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    Milan,
    Genoa,
    Turin,
    /// Anyone can sign under this one.
    Emulator,
}

impl Root {
    const ALL: [Self; 4] = [Self::Milan, Self::Genoa, Self::Turin, Self::Emulator];

    pub fn name(self) -> &'static str {
        match self {
            Self::Milan => "AMD Milan",
            Self::Genoa => "AMD Genoa",
            Self::Turin => "AMD Turin",
            Self::Emulator => "emulator",
        }
    }

    fn certificate(self) -> Certificate {
        built_in(match self {
            Self::Milan => builtin::milan::ARK,
            Self::Genoa => builtin::genoa::ARK,
            Self::Turin => builtin::turin::ARK,
            Self::Emulator => include_bytes!("../../../emulator/certs/ark.pem"),
        })
    }
}

fn built_in(pem: &[u8]) -> Certificate {
    Certificate::from_pem(pem).expect("the built-in certificates are valid")
}

/// Proof that a processor under `root` made a report. It says nothing of what the VM runs.
#[derive(Clone, Debug)]
pub struct Endorsement {
    pub root: Root,
    pub tcb: Tcb,
    pub signing_key: SigningKey,
    pub(crate) leaf: Certificate,
    pub(crate) issuer: Certificate,
}

impl Endorsement {
    /// Looks among `certificates`, in any order and from anyone, for the chain of `report`.
    pub fn find(report: &Report, certificates: &[Certificate]) -> Result<Self, Error> {
        let mut failure = Error::NoCertificate(report.signing_key());
        for leaf in certificates {
            let key = &leaf
                .tbs_certificate
                .subject_public_key_info
                .subject_public_key;
            let Ok(key) = VerifyingKey::from_sec1_bytes(key.raw_bytes()) else {
                continue;
            };
            if report.is_signed_by(&key) {
                let (root, tcb, issuer) = check_certificate(report, leaf, certificates)?;
                let (signing_key, leaf) = (report.signing_key(), leaf.clone());
                return Ok(Self {
                    root,
                    tcb,
                    signing_key,
                    leaf,
                    issuer,
                });
            }
            failure = Error::ReportSignature(report.signing_key());
        }
        Err(failure)
    }

    /// Only the end of a certificate's life counts: AMD dates each from the moment it is fetched,
    /// so a slow clock would refuse a good one.
    pub fn check_expiry(&self, now: SystemTime) -> Result<(), Error> {
        let end = self.leaf.tbs_certificate.validity.not_after;
        if now > end.to_system_time() {
            return Err(Error::Expired {
                key: self.signing_key,
                time: end.to_string(),
            });
        }
        Ok(())
    }
}

/// Checks that `leaf` chains to a root, and is for the platform that `report` claims to come from.
/// Gives the root, the TCB version and the issuer. The report's signature is not looked at.
pub fn check_certificate(
    report: &Report,
    leaf: &Certificate,
    others: &[Certificate],
) -> Result<(Root, Tcb, Certificate), Error> {
    let (root, issuer) = find_root(leaf, others).ok_or_else(|| Error::UnknownRoot {
        key: report.signing_key(),
        issuer: printable(leaf.tbs_certificate.issuer.to_string().as_bytes()),
    })?;

    // The key depends on the TCB version, so old firmware cannot sign as newer.
    let certified = certified_tcb(leaf)?;
    let reported = Tcb::decode(report.reported_tcb(), certified.fmc.is_some());
    if reported != certified {
        return Err(Error::TcbMismatch {
            reported,
            certified,
        });
    }
    if report.signing_key() == SigningKey::Vcek {
        check_chip(report, leaf)?;
    }
    Ok((root, certified, issuer))
}

fn find_root(leaf: &Certificate, others: &[Certificate]) -> Option<(Root, Certificate)> {
    let known = [
        builtin::milan::ASK,
        builtin::genoa::ASK,
        builtin::turin::ASK,
    ]
    .map(built_in);
    let mut issuers = others
        .iter()
        .chain(&known)
        .filter(|issuer| issued(issuer, leaf));
    issuers.find_map(|issuer| {
        let root = Root::ALL
            .into_iter()
            .find(|root| issued(&root.certificate(), issuer))?;
        Some((root, issuer.clone()))
    })
}

/// Only RSA keys can issue, so no key that signs reports can vouch for another.
fn issued(issuer: &Certificate, subject: &Certificate) -> bool {
    let convert = |certificate: &Certificate| snp::Certificate::from(certificate.clone());
    issuer.tbs_certificate.subject == subject.tbs_certificate.issuer
        && (&convert(issuer), &convert(subject)).verify().is_ok()
}

fn extension(certificate: &Certificate, id: ObjectIdentifier) -> Option<&[u8]> {
    let mut extensions = certificate.tbs_certificate.extensions.iter().flatten();
    Some(
        extensions
            .find(|it| it.extn_id == id)?
            .extn_value
            .as_bytes(),
    )
}

fn certified_tcb(leaf: &Certificate) -> Result<Tcb, Error> {
    let version = |id| {
        let version = extension(leaf, id).and_then(|value| u8::from_der(value).ok());
        version.ok_or_else(|| Error::BadCertificate(format!("it has no TCB version {id}")))
    };
    Ok(Tcb {
        fmc: extension(leaf, FMC).map(|_| version(FMC)).transpose()?,
        bootloader: version(BOOTLOADER)?,
        tee: version(TEE)?,
        snp: version(SNP)?,
        microcode: version(MICROCODE)?,
    })
}

/// Turin's IDs have 8 bytes, which the report pads with zeros.
fn check_chip(report: &Report, leaf: &Certificate) -> Result<(), Error> {
    let is_zero = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
    let certified = extension(leaf, HARDWARE_ID);
    let certified = certified.ok_or_else(|| Error::BadCertificate("it names no chip".into()))?;
    let is_masked = is_zero(report.chip_id());
    if is_masked
        || report
            .chip_id()
            .strip_prefix(certified)
            .is_some_and(is_zero)
    {
        return Ok(());
    }
    Err(Error::ChipMismatch)
}
