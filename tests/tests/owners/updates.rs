//! What is sealed to the chip, under hosts that update, roll back or hide its firmware and keys.

use std::fs;

use serde_json::Value;
use veil_tests::{Outcome, Project, Vm, stateless};

use crate::{EBADMSG, bytes, keeper, share_keeper, words};

const EKEYEXPIRED: i32 = 127;
const EKEYREJECTED: i32 = 129;
/// Where sealed data has its TCB version.
const TCB: std::ops::Range<usize> = 16..24;
const OLD: [u8; 8] = [4, 0, 0, 0, 0, 0, 24, 219];
const NEW: [u8; 8] = [4, 0, 0, 0, 0, 0, 27, 222];

fn boot(project: Project, properties: &str) -> Vm {
    let options = words(properties).flat_map(|it| ["--emulator-option", it]);
    Vm::boot_in(project, options.chain(["--cpus", "1"]))
}

/// Boots again, with what the VM has left in the share.
fn reboot(vm: Vm, properties: &str) -> Vm {
    let project = vm.project().copy();
    drop(vm);
    boot(project, properties)
}

fn seal(vm: &Vm) -> Outcome {
    keeper(vm, "keeper seal 0", b"data")
}

fn unseal(vm: &Vm, sealed: &[u8]) -> i32 {
    let outcome = keeper(vm, "keeper unseal", sealed);
    assert!(outcome.status != 0 || outcome.stdout == b"data");
    outcome.status
}

fn relabelled(sealed: &[u8], tcb: [u8; 8]) -> Vec<u8> {
    [&sealed[..TCB.start], &tcb, &sealed[TCB.end..]].concat()
}

fn sealing_and_barriers(vm: &Vm) -> [Value; 2] {
    let status: Value = serde_json::from_str(&vm.sh("veil status --json").success()).unwrap();
    ["sealing", "barriers"].map(|key| status["services"]["host"][key].clone())
}

const VISIT: &str = "echo visit >>/mnt/share/box/visits; wc -l </mnt/share/box/visits";

/// Adds a line to a file in a `sealed` directory, and prints how many it has.
fn visit(vm: &Vm) -> Outcome {
    vm.sh(&format!(
        "cd /mnt/share; veil run --manifest box.toml /mnt/share/busybox sh -c '{VISIT}'"
    ))
}

fn write_manifest(vm: &Vm) {
    vm.sh("cp /bin/busybox /mnt/share").success();
    let command =
        "enclave manifest --share share share/busybox --protect share/box=sealed -- sh -c";
    let text = vm
        .project()
        .veilctl(words(command).chain([VISIT]))
        .success();
    fs::write(vm.project().share().join("box.toml"), stateless(&text)).unwrap();
}

#[test]
fn sealed_data_outlasts_an_update_and_no_host_chooses_an_old_key_for_it() {
    let project = Project::new();
    share_keeper(&project, "keeper", "first", &[]);
    let vm = boot(project, "chip=a:no-selector");
    write_manifest(&vm);
    let old = bytes(seal(&vm));
    assert_eq!((&old[TCB], &*visit(&vm).success()), (&OLD[..], "1\n"));

    // The host has updated, but reports the old version, and has loaded a key that is not the chip's.
    let vm = reboot(vm, "chip=a:tcb=4.0.27.222:reported=4.0.24.219:vlek");
    let new = bytes(seal(&vm));
    assert_eq!((&new[TCB], &*visit(&vm).success()), (&NEW[..], "2\n"));
    assert_eq!([unseal(&vm, &old), unseal(&vm, &new)], [0; 2]);

    // It has gone back. It also spoils each message, as Linux could, and intercepts the barriers.
    let vm = reboot(vm, "hostile=from-services:message/1:barrier/1 seed=1");
    assert_eq!(unseal(&vm, &new), EKEYEXPIRED);
    assert_eq!(unseal(&vm, &relabelled(&new, OLD)), EBADMSG);
    assert!(visit(&vm).failure().contains("under newer firmware"));
    let sent = || vm.stats().json["guest_requests"].as_u64().unwrap();
    let messages = [1, 2].map(|microcode| {
        let (before, older) = (sent(), [0, 0, 0, 0, 0, 0, 0, microcode]);
        assert_eq!(unseal(&vm, &relabelled(&old, older)), EKEYREJECTED);
        sent() - before
    });
    assert!(messages[0] > 0 && messages[1] == 0, "{messages:?}");
    assert_eq!([unseal(&vm, &old), seal(&vm).status], [0; 2]);
    assert_eq!(sealing_and_barriers(&vm), ["partial", "off"]);

    let vm = reboot(vm, "chip=a:masked:vlek");
    assert_eq!([unseal(&vm, &old), seal(&vm).status], [EKEYREJECTED; 2]);
    assert!(visit(&vm).failure().contains("sealing is off"));
    assert_eq!(sealing_and_barriers(&vm), ["off", "on"]);
}
