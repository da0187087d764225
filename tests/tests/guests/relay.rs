//! The relay under systemd, on a Debian disk that has none of Veil's files.

use std::fs;

use veil_tests::{Project, Vm, wait_until};

use crate::disk::{self, DISK};
use crate::{attest_with, fixture};

const MEMBERS: &str = "/sys/fs/cgroup/system.slice/veil-relay.service/cgroup.procs";

fn boot() -> Vm {
    let project = Project::new();
    fs::copy(fixture(DISK), project.file(DISK)).unwrap();
    let words = "guest.command_line=root=/dev/vda rw";
    Vm::boot_in(project, ["--disk", DISK, "--set", words, "--hold"])
}

fn attest(vm: &Vm) -> serde_json::Value {
    attest_with(vm, &["--allow-unverified-root"])
}

/// Waits until the relay is two processes, not counting `gone`.
fn pair(vm: &Vm, gone: &str) -> Vec<String> {
    let mut members = Vec::new();
    wait_until("the relay had two processes", || {
        let list = vm.sh(&format!("sort -n {MEMBERS}")).text();
        members = Vec::from_iter(list.lines().map(String::from));
        members.len() == 2 && !members.iter().any(|it| gone.split(' ').any(|id| id == it))
    });
    members
}

#[track_caller]
fn assert_ends_cleanly(vm: &Vm, cause: &str) {
    vm.wait_until_held();
    assert_eq!(attest(vm)["end"], cause);
    let state = disk::shell(vm.project().path(), &format!("dumpe2fs -h {DISK}"));
    assert!(state.contains("has_journal") && !state.contains("needs_recovery"));
}

pub fn systemd_keeps_it_without_the_guest_tools_and_ends_the_boot_cleanly() {
    let vm = boot();
    let restarts = || vm.sh("systemctl show -P NRestarts veil-relay").success();
    let mut relay = pair(&vm, "");
    for victim in [0, 1] {
        let gone = relay[victim].clone();
        vm.sh(&format!("kill -KILL {gone}")).success();
        relay = pair(&vm, &gone);
        assert_eq!(attest(&vm)["rules"]["file"], "audit.rules");
    }
    assert_eq!(restarts(), "0\n");

    vm.sh("systemctl kill -s KILL veil-relay").success();
    pair(&vm, &relay.join(" "));
    assert_eq!(restarts(), "1\n");
    vm.sh("systemctl stop veil-relay").success();
    assert_eq!(attest(&vm)["linux_stopped"], false);

    vm.start("kill -KILL $$");
    assert_ends_cleanly(&vm, "power-off");
}

pub fn it_serves_while_systemd_shuts_down() {
    let vm = boot();
    // systemd runs this after it has killed every process that it will.
    let hook = "/lib/systemd/system-shutdown/late";
    let script = "#!/bin/sh\necho the last step >/dev/console\nsleep 20";
    let install = format!("mkdir -p $(dirname {hook}) && cat >{hook} && chmod +x {hook}");
    vm.sh_with_input(&install, script.as_bytes()).success();
    vm.start("reboot; sleep 1000");
    wait_until("systemd was at its last step", || {
        vm.console().contains("the last step")
    });
    assert_eq!(attest(&vm)["linux_stopped"], false);
    assert_ends_cleanly(&vm, "reboot");
}
