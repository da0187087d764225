//! Takes each input through every stage, as if it were signed. An input is tried as it is, and as
//! changes to a sound module and to a sound signature, so the fuzzer needs no corpus to start.

#![no_main]

#[path = "../../tests/support/mod.rs"]
mod support;

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use support::elf::Elf;
use support::{Signer, kernel, link};
use veil_module::signature::HashKind;
use veil_module::{Kernel, Trust, Verifier};

const CONTENT: &[u8] = b"what was signed";

static MODULE: LazyLock<Vec<u8>> = LazyLock::new(|| Elf::sample().to_bytes());
static SIGNED: LazyLock<Vec<u8>> = LazyLock::new(|| Signer(1).sign(CONTENT, HashKind::Sha384));
static TRUST: LazyLock<Trust> = LazyLock::new(|| Trust {
    keys: vec![Signer(1).key()],
    denied: Vec::new(),
});

fn changed(original: &[u8], changes: &[u8]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for &[low, high, byte] in changes.as_chunks().0 {
        bytes[usize::from(u16::from_le_bytes([low, high])) % original.len()] = byte;
    }
    bytes
}

fn verify(file: &[u8]) {
    let checked = Verifier::new(&TRUST, file).step(&TRUST, file, usize::MAX);
    if let Ok(approval) = checked.unwrap().outcome {
        assert_eq!(file[..approval.length], *CONTENT);
    }
}

fn parse_and_link(content: &[u8], return_thunk: Option<u64>) {
    let kernel = Kernel {
        return_thunk,
        ..kernel()
    };
    assert_eq!(
        link(content, &kernel, usize::MAX, 0),
        link(content, &kernel, 2000, 0xff)
    );
}

fuzz_target!(|input: &[u8]| {
    match input {
        [0, rest @ ..] => verify(rest),
        [1, rest @ ..] => verify(&changed(&SIGNED, rest)),
        [0x7f, ..] => parse_and_link(input, None),
        [choice, rest @ ..] => {
            let return_thunk = (choice % 2 == 0).then_some(support::KERNEL_SYMBOL);
            parse_and_link(&changed(&MODULE, rest), return_thunk);
        }
        [] => {}
    }
});
