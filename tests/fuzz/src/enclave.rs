//! What an enclave's runtime, and the process around it, read from Linux and from files.

#[path = "../../../sdk/shared/calls/tests/engine/rig.rs"]
mod calls;
#[path = "../../../sdk/shared/files/tests/volume/mock.rs"]
mod volume;

use calls::{PROGRAM, WINDOW};
use veil_calls::{Memory, SocketAddress};
use veil_files::Part;
use veil_image::{Image, Program};
use veil_manifest::{Manifest, VaultSettings, source};
use veil_policy::Policy;
use zerocopy::{FromBytes, IntoBytes};

use crate::sample;

const CONFINED: &str = r#"version = 1
profile = "confined"
[confine]
read = ["/usr"]
connect = ["10.0.0.0/8:80-90", "[::1]:443"]
deny = [{ call = "umask", argument = 0, equals = 0o777 }]
"#;

crate::parsers! {
    program: sample!("sdk/shared/image/tests/samples/program-1");
    manifest_source: sample!("sdk/shared/manifest/tests/samples/manifest-1.toml");
    policy_source: CONFINED;
    mounts_source: sample!("sdk/shared/manifest/tests/samples/mounts-1.toml");
    compiled_manifest: sample!("sdk/shared/manifest/tests/samples/manifest-1.bin");
    compiled_mounts: sample!("sdk/shared/manifest/tests/samples/mounts-1.bin");
    compiled_policy: sample_policy();
    socket_address: [2, 0, 0, 80, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0];
    call_and_answer: sample_call();
    protected_index: sample!("sdk/shared/files/tests/samples/directory-1/veil.index");
    protected_journal: sample!("sdk/shared/files/tests/samples/directory-1/veil.journal");
    versioned_index: sample!("sdk/shared/files/tests/samples/directory-2/veil.index");
}

fn program(input: &[u8]) -> bool {
    // The parser takes its headers in place.
    let mut aligned = vec![0_u64; input.len().div_ceil(8)];
    let file = &mut aligned.as_mut_bytes()[..input.len()];
    file.copy_from_slice(input);
    let image = Program::of_file(file).and_then(|it| Image::of_program(&it));
    image
        .map(|it| it.for_each_range(|_| Ok::<_, ()>(())))
        .is_ok()
}

fn manifest_source(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let compiled = source::compile(&text, None).map_err(|it| it.describe("manifest", &text));
    compiled.is_ok_and(|it| {
        assert!(compiled_manifest(&it));
        true
    })
}

use compiled_manifest as compiled_mounts;
use manifest_source as mounts_source;
use manifest_source as policy_source;

fn compiled_manifest(input: &[u8]) -> bool {
    Manifest::from_bytes(input).is_some_and(|manifest| {
        assert_eq!(
            Manifest::from_bytes(&manifest.to_bytes()).as_ref(),
            Some(&manifest)
        );
        _ = (manifest.place(b"/usr/bin/db"), manifest.listing(b"/usr"));
        _ = manifest.check_arguments(&["-batch", "a*b"]);
        manifest.environment(vec![b"LC_ALL=C".into()]);
        _ = (
            VaultSettings::from_bytes(manifest.vault),
            compiled_policy(manifest.confine),
        );
        true
    })
}

fn sample_policy() -> Vec<u8> {
    let compiled = source::compile(CONFINED, None).unwrap();
    Manifest::from_bytes(&compiled).unwrap().confine.into()
}

fn compiled_policy(input: &[u8]) -> bool {
    Policy::from_bytes(input).is_some()
}

fn socket_address(input: &[u8]) -> bool {
    SocketAddress::parse(input).is_some()
}

/// `recvmsg`, with one buffer.
fn sample_call() -> Vec<u8> {
    let call = [47, 3, PROGRAM, 0, 0, 0, 0, 0];
    let header = [0, 0, PROGRAM + 56, 1, PROGRAM + 128, 0, 0];
    let mut words = [&call[..], &header, &[PROGRAM + 256, 8]].concat();
    words.resize(8 + 64, 0);
    calls::words(&words)
}

/// The call's number and arguments, Linux's result, 512 bytes of the program's memory, and what
/// Linux writes over the window.
fn call_and_answer(input: &[u8]) -> bool {
    let Ok(([number, args @ .., result], rest)) = <[u64; 8]>::read_from_prefix(input) else {
        return false;
    };
    let (memory, answer) = rest.split_at(rest.len().min(512));
    let program = calls::Program::new();
    program.write(PROGRAM, memory);
    let outcome = program.call(number as u32 % 512, &args, |_, shared| {
        shared.put(WINDOW, &answer[..answer.len().min(calls::WINDOW_SIZE)]);
        result as i64
    });
    outcome.is_ok_and(|it| it >= 0)
}

/// Whatever opens must be what was stored.
fn protected_directory(part: Part, bytes: &[u8]) -> bool {
    let mut stored = volume::Mock::new(0);
    stored.state = *sample!("sdk/shared/files/tests/samples/directory-1/state");
    *stored.bytes(Part::Index) =
        sample!("sdk/shared/files/tests/samples/directory-1/veil.index").into();
    *stored.bytes(Part::Journal) =
        sample!("sdk/shared/files/tests/samples/directory-1/veil.journal").into();
    *stored.bytes(Part::Data(3)) =
        sample!("sdk/shared/files/tests/samples/directory-1/3.data").into();
    *stored.bytes(part) = bytes.into();
    volume::reopen(&mut stored).is_ok_and(|contents| {
        assert_eq!(
            contents[&b"recent"[..]].as_deref(),
            Some(&b"from the journal"[..])
        );
        true
    })
}

fn protected_index(input: &[u8]) -> bool {
    protected_directory(Part::Index, input)
}

fn protected_journal(input: &[u8]) -> bool {
    protected_directory(Part::Journal, input)
}

/// An index of the second format, which has a label.
fn versioned_index(input: &[u8]) -> bool {
    let mut stored = volume::Mock::new(0);
    stored.state = *sample!("sdk/shared/files/tests/samples/directory-2/state");
    *stored.bytes(Part::Journal) =
        sample!("sdk/shared/files/tests/samples/directory-2/veil.journal").into();
    *stored.bytes(Part::Index) = input.into();
    let found = volume::at_version(4).find(&mut stored, b"one");
    found.inspect(|it| assert_eq!(it.size, 30)).is_ok()
}
