//! The self-signed certificate that Linux's `sign-file` takes beside the module key.

use std::time::SystemTime;

use anyhow::Result;
use p384::SecretKey;
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use p384::pkcs8::EncodePublicKey;
use sha2::{Digest, Sha384};
use x509_cert::der::asn1::{BitString, OctetString, UtcTime};
use x509_cert::der::oid::db::rfc5912::ECDSA_WITH_SHA_384;
use x509_cert::der::pem::LineEnding;
use x509_cert::der::{Decode, Encode, EncodePem};
use x509_cert::ext::AsExtension;
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage, KeyUsages, SubjectKeyIdentifier};
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;
use x509_cert::spki::{AlgorithmIdentifier, SubjectPublicKeyInfo};
use x509_cert::time::{Time, Validity};
use x509_cert::{Certificate, TbsCertificate, Version};

/// Gives the certificate in PEM. It never expires: a VM has no clock that it could trust.
pub fn issue(key: &SecretKey) -> Result<String> {
    let public_key = key.public_key().to_public_key_der()?;
    let fingerprint = Sha384::digest(public_key.as_bytes());
    let name: Name = "CN=Veil module signing key".parse()?;
    let algorithm = AlgorithmIdentifier {
        oid: ECDSA_WITH_SHA_384,
        parameters: None,
    };
    let not_an_authority = BasicConstraints {
        ca: false,
        path_len_constraint: None,
    };
    let extensions = vec![
        not_an_authority.to_extension(&name, &[])?,
        KeyUsage(KeyUsages::DigitalSignature.into()).to_extension(&name, &[])?,
        SubjectKeyIdentifier(OctetString::new(&fingerprint[..20])?).to_extension(&name, &[])?,
    ];
    let contents = TbsCertificate {
        version: Version::V3,
        // A module names its key by issuer and serial number, so two keys must differ here.
        serial_number: SerialNumber::new(&fingerprint[..16])?,
        signature: algorithm.clone(),
        issuer: name.clone(),
        validity: Validity {
            not_before: UtcTime::from_system_time(SystemTime::UNIX_EPOCH)?.into(),
            not_after: Time::INFINITY,
        },
        subject: name,
        subject_public_key_info: SubjectPublicKeyInfo::from_der(public_key.as_bytes())?,
        issuer_unique_id: None,
        subject_unique_id: None,
        extensions: Some(extensions),
    };
    let signature: Signature = SigningKey::from(key).sign(&contents.to_der()?);
    let certificate = Certificate {
        tbs_certificate: contents,
        signature_algorithm: algorithm,
        signature: BitString::from_bytes(signature.to_der().as_bytes())?,
    };
    Ok(certificate.to_pem(LineEnding::LF)?)
}
