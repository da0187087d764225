use sha2::{Digest, Sha384};
use veil_module::signature::{self, HashKind, MARKER};
use veil_module::trust::{Hash, PublicKey};
use veil_module::{Approval, Cause, Checked, Trust, Verifier};

use crate::support::Signer;

const CONTENT: &[u8] = b"\x7fELF, or so it seems";

pub fn trust() -> Trust {
    Trust {
        keys: vec![Signer(1).key(), Signer(2).key()],
        denied: Vec::new(),
    }
}

pub fn check(trust: &Trust, file: &[u8]) -> Checked {
    Verifier::new(trust, file)
        .step(trust, file, usize::MAX)
        .unwrap()
}

fn cause(trust: &Trust, file: &[u8]) -> Cause {
    check(trust, file).outcome.unwrap_err().cause
}

#[test]
fn each_hash_is_verified_in_bounded_steps() {
    let trust = trust();
    for kind in HashKind::ALL {
        let file = Signer(2).sign(CONTENT, kind);
        let mut verifier = Verifier::new(&trust, &file);
        for _ in 1..CONTENT.len().div_ceil(3) {
            assert_eq!(verifier.step(&trust, &file, 3), None);
        }
        let checked = verifier.step(&trust, &file, 3).unwrap();
        assert_eq!(checked.hash.0[..], Sha384::digest(CONTENT)[..]);
        let (signer, length) = (Hash([2; 32]), CONTENT.len());
        assert_eq!(checked.outcome, Ok(Approval { signer, length }));
    }
}

#[test]
fn each_fault_has_its_cause_and_errno() {
    let file = Signer(1).sign(CONTENT, HashKind::Sha384);
    let descriptor = file.len() - MARKER.len() - 12;
    let data = b"\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01";
    let content_type = file.windows(data.len()).position(|it| it == data).unwrap() + 8;
    let flipped = |offset: usize| {
        let mut file = file.clone();
        file[offset] ^= 1;
        file
    };
    for (file, expected, errno) in [
        (Vec::new(), Cause::Unsigned, 129),
        (CONTENT.to_vec(), Cause::Unsigned, 129),
        (file[..file.len() - 1].to_vec(), Cause::Unsigned, 129),
        (flipped(5), Cause::BadSignature, 129),
        (flipped(descriptor - 1), Cause::BadSignature, 129),
        (
            Signer(3).sign(CONTENT, HashKind::Sha384),
            Cause::UnknownKey,
            129,
        ),
        (flipped(descriptor + 2), Cause::UnsupportedSignature, 129),
        (MARKER.to_vec(), Cause::MalformedSignature, 74),
        (
            file[CONTENT.len()..].to_vec(),
            Cause::MalformedSignature,
            74,
        ),
        (flipped(CONTENT.len()), Cause::MalformedSignature, 74),
        (flipped(content_type), Cause::MalformedSignature, 74),
        (flipped(descriptor), Cause::MalformedSignature, 74),
        (flipped(descriptor + 8), Cause::MalformedSignature, 74),
    ] {
        let cause = cause(&trust(), &file);
        assert_eq!((cause, cause.errno()), (expected, errno), "{file:x?}");
    }
}

#[test]
fn a_key_cannot_sign_in_the_name_of_another() {
    let mut trust = trust();
    trust.keys[0].ids = Signer(3).key().ids;
    let file = Signer(3).sign(CONTENT, HashKind::Sha384);
    assert_eq!(cause(&trust, &file), Cause::BadSignature);
    trust.keys.push(Signer(3).key());
    assert_eq!(check(&trust, &file).outcome.unwrap().signer, Hash([3; 32]));
}

#[test]
fn a_denied_module_stays_denied_under_any_signature() {
    let mut trust = trust();
    let file = Signer(1).sign(CONTENT, HashKind::Sha256);
    trust.denied = vec![check(&trust, &file).hash];
    assert_eq!(cause(&trust, &file), Cause::Denied);
    assert_eq!(
        cause(&trust, &Signer(2).sign(CONTENT, HashKind::Sha512)),
        Cause::Denied
    );
    assert!(
        check(&trust, &Signer(1).sign(b"other", HashKind::Sha256))
            .outcome
            .is_ok()
    );

    trust.denied = vec![Hash(Sha384::digest(&file).into())];
    assert_eq!(cause(&trust, &file), Cause::Denied);
}

#[test]
fn only_what_was_signed_is_handed_on() {
    let file = Signer(1).sign(CONTENT, HashKind::Sha384);
    assert_eq!(signature::split(&file).unwrap().0, CONTENT);
    let longer = [b"more", &file[..]].concat();
    assert_eq!(cause(&trust(), &longer), Cause::BadSignature);
}

#[test]
fn settings_are_read_back_and_a_weak_key_is_refused() {
    let read = |keys: &str, deny: &str| {
        Trust::read(|key| Some(if key == "kci.keys" { keys } else { deny }))
    };
    let rsa = |bytes| veil_module::trust::Key {
        public: PublicKey::Rsa {
            modulus: vec![0xff; bytes],
            exponent: vec![1, 0, 1],
        },
        ..Signer(1).key()
    };
    let expected = Trust {
        keys: vec![Signer(1).key(), rsa(256), rsa(512)],
        denied: vec![Hash([0xab; 48])],
    };
    let keys: Vec<_> = expected.keys.iter().map(ToString::to_string).collect();
    assert_eq!(read(&keys.join(","), &"ab".repeat(48)), Ok(expected));
    assert_eq!(Trust::read(|_| None), Ok(Trust::default()));
    let off_the_curve = format!("{}00", &keys[0][..keys[0].len() - 2]);
    for keys in [0, 255, 513]
        .map(|it| rsa(it).to_string())
        .into_iter()
        .chain([off_the_curve])
    {
        assert!(read(&keys, "").unwrap_err().starts_with("kci.keys"));
    }
    assert!(read("", "ab").unwrap_err().starts_with("kci.deny"));
}
