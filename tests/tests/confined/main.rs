//! The profiles that protect Linux from a program.

mod escapes;
mod policies;

use std::fs;
use std::sync::Once;

use veil_abi::enc::inside::*;
use veil_tests::{Outcome, SharedVm, Vm, install_tree};
use veil_window::{Ending, Request, Words};

/// Builds /tmp/escape, with what inside.h needs to know.
fn install_escape(vm: &Vm) {
    let kind = |request: Request| {
        let words = Words::default();
        request.store(&words);
        words.into_iter().next().unwrap().into_inner()
    };
    let runtime = fs::read(install_tree().join("share/veil/sdk/runtime.elf")).unwrap();
    #[rustfmt::skip]
    let call = Request::Call { flags: 0, number: 0, a: 0, b: 0, c: 0, d: 0, e: 0, f: 0 };
    let constants = [
        ("OP_MAP", OP_MAP),
        ("OP_PROTECT", OP_PROTECT),
        ("OP_YIELD", OP_YIELD),
        ("OP_NEW_THREAD", OP_NEW_THREAD),
        ("OP_END", OP_END),
        ("OP_FORK", OP_FORK),
        ("MAP_PRIVATE_PAGES", MAP_PRIVATE),
        ("MAP_OUTSIDE", MAP_OUTSIDE),
        ("YIELD_FOR_ARENA", veil_window::YIELD_FOR_ARENA),
        ("YIELD_FOR_REQUEST", veil_window::YIELD_FOR_REQUEST),
        ("CONTROL_OFFSET", veil_window::control(0)),
        ("DATA_OFFSET", veil_window::data(0)),
        ("FILES_OFFSET", veil_window::FILES.start),
        ("END_EXITED", Ending::Exited(0).reason()),
        ("REQUEST_CALL", kind(call)),
        (
            "REQUEST_SPAWN",
            kind(Request::Spawn {
                slot: 0,
                thread: 0,
                mask: 0,
            }),
        ),
        (
            "REQUEST_MAP",
            kind(Request::Map {
                offset: 0,
                size: 0,
                protection: 0,
                descriptor: 0,
                position: 0,
            }),
        ),
        (
            "REQUEST_PROTECT",
            kind(Request::Protect {
                offset: 0,
                size: 0,
                protection: 0,
            }),
        ),
        (
            "RUNTIME_ENTRY",
            u64::from_le_bytes(runtime[24..32].try_into().unwrap()),
        ),
    ];
    let definitions = constants.map(|(name, value)| format!("-D{name}={value:#x}L"));
    let source = "tests/tests/confined/escape.c".to_owned();
    vm.project()
        .share_native("escape", definitions.into_iter().chain([source]));
    vm.sh("cp /mnt/share/escape /tmp").success();
}

fn vm() -> SharedVm {
    static PREPARED: Once = Once::new();
    let vm = Vm::shared();
    PREPARED.call_once(|| install_escape(&vm));
    vm
}

/// Runs `command` in an empty /tmp/work under a manifest, which is given from its second line on.
fn run(vm: &Vm, manifest: &str, command: &str) -> Outcome {
    let script = format!(
        "cat >/tmp/policy.toml; cd /tmp; rm -rf work readable outside/new; mkdir -p work readable outside
        echo secret >outside/secret; chmod 600 outside/secret; echo text >readable/file
        cd work; exec veil run --manifest /tmp/policy.toml {command}"
    );
    vm.sh_with_input(&script, format!("version = 1\n{manifest}").as_bytes())
}
