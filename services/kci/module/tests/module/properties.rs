use fastrand::Rng;
use veil_module::Cause;
use veil_module::signature::HashKind;

use crate::signatures::{check, trust};
use crate::support::elf::Elf;
use crate::support::{Signer, kernel, link};

/// Favours the values at which arithmetic goes wrong.
fn damage(bytes: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        let offset = random.usize(..bytes.len() - 8);
        let edge = (1_u64 << random.u32(..64)).wrapping_sub(random.u64(..3));
        match random.u8(..4) {
            0 => bytes[offset] = random.u8(..),
            1 => bytes[offset] ^= 1 << random.u8(..8),
            2 => bytes[offset & !7..][..8].copy_from_slice(&edge.to_le_bytes()),
            _ => bytes[offset & !7..][..8].copy_from_slice(&(!edge).to_le_bytes()),
        }
    }
    bytes
}

#[test]
fn the_text_depends_on_neither_the_steps_nor_what_linux_left_there() {
    let (sample, mut random) = (Elf::sample().to_bytes(), Rng::with_seed(1));
    let mut outcomes = [0; 2];
    for _ in 0..3000 {
        let content = damage(&sample, &mut random);
        let at_once = link(&content, &kernel(), usize::MAX, 0);
        let in_steps = link(&content, &kernel(), random.usize(..8000), 0xff);
        assert_eq!(at_once, in_steps);
        outcomes[usize::from(at_once.is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 300), "{outcomes:?}");
}

#[test]
fn no_shortened_module_is_linked() {
    let sample = Elf::sample().to_bytes();
    for length in 0..sample.len() {
        let refusal = link(&sample[..length], &kernel(), usize::MAX, 0).unwrap_err();
        assert_eq!(refusal.cause, Cause::Malformed);
    }
}

#[test]
fn no_damage_gets_other_contents_approved() {
    let (content, trust) = (b"sixteen bytes...", trust());
    let (file, mut random) = (Signer(1).sign(content, HashKind::Sha384), Rng::with_seed(2));
    let mut causes = Vec::new();
    for _ in 0..300 {
        let file = damage(&file, &mut random);
        match check(&trust, &file).outcome {
            Ok(approval) => assert_eq!(file[..approval.length], *content),
            Err(refusal) => causes.push(refusal.cause),
        }
    }
    for cause in [
        Cause::Unsigned,
        Cause::MalformedSignature,
        Cause::BadSignature,
    ] {
        assert!(causes.contains(&cause), "{cause:?}");
    }
}
