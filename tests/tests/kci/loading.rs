//! Modules as an administrator sees them, and what they cost.

use std::fs;
use std::process::Command;

use serde_json::Value;
use veil_tests::{Outcome, Project, Vm, checkout, full};

use crate::{
    WITHOUT_KCI, assert_kernel_is_untroubled, log, provide_subjects, share_program, status,
};

const WORK: &str = include_str!("work.sh");

fn switches(vm: &Vm, script: &str) -> u64 {
    let before = vm.stats().switches;
    vm.sh(script).success();
    vm.stats().switches - before
}

#[test]
fn real_modules_load_do_their_work_and_are_attested() {
    let vm = Vm::boot_default();
    share_program(&vm, "tun");
    // BusyBox cannot make a file system with a journal.
    let mut mkfs = Command::new("/sbin/mkfs.ext4");
    mkfs.arg(vm.project().share().join("ext4.img")).arg("8M");
    Outcome::of(mkfs).success();
    vm.sh(WORK).success();
    assert_kernel_is_untroubled(&vm);

    let listed = vm.sh("cut -d' ' -f1 /proc/modules").success();
    let mut listed = Vec::from_iter(listed.lines());
    assert!(listed.len() >= 20, "{listed:?}");
    for name in ["ext4", "jbd2", "9p", "virtio_net", "loop", "tun"] {
        assert!(listed.contains(&name), "{listed:?}");
    }

    let attested = vm.veilctl(["attest", "--json"]).success();
    let attested: Value = serde_json::from_str(&attested).unwrap();
    assert_eq!(attested["locked"], true);
    let (modules, log) = (attested["modules"].as_array().unwrap(), log(&vm));
    let mut names = Vec::new();
    for module in modules {
        let [name, hash, signer] =
            ["name", "hash", "signer"].map(|it| module[it].as_str().unwrap());
        let verdict = format!("verdict=approved name={name} hash={hash} signer={signer}");
        assert!(log.contains(&verdict), "{verdict}");
        names.push(name);
    }
    names.sort();
    listed.sort();
    assert_eq!(names, listed);
    assert!(log.find("op=lock").unwrap() < log.find("op=module-load").unwrap());
}

#[test]
fn loading_and_unloading_leaks_nothing() {
    let vm = Vm::shared();
    provide_subjects(&vm);
    let cycle = |count: u32| {
        let script = format!(
            "for cycle in $(seq {count}); do insmod /tmp/subject.ko && rmmod subject || exit; done
             grep -c 'veil_module_\\|execmem_alloc\\|load_module' /proc/vmallocinfo
             echo 3 > /proc/sys/vm/drop_caches
             awk '/^SUnreclaim/ {{ print $2 }}' /proc/meminfo"
        );
        let output = vm.sh(&script).success();
        let numbers = Vec::from_iter(output.lines().map(|line| line.parse::<u64>().unwrap()));
        (
            status(&vm, "pages"),
            status(&vm, "modules"),
            numbers[0],
            numbers[1],
        )
    };
    let (before, after) = (cycle(5), cycle(if full() { 1000 } else { 50 }));
    assert_eq!((after.0, after.1, after.2), (before.0, before.1, before.2));
    assert!(
        after.3 < before.3 + 1024,
        "KiB of slabs: {before:?}, then {after:?}"
    );
}

#[test]
fn a_load_that_fails_late_leaves_nothing_behind() {
    let vm = Vm::shared();
    provide_subjects(&vm);
    let pages = status(&vm, "pages");
    for (command, words) in [
        ("insmod /tmp/dependant.ko", "unknown symbol"),
        ("insmod /tmp/subject.ko mode=9", "Invalid argument"),
        ("insmod /tmp/subject.ko fail=1", "No such device or address"),
        (
            "insmod /tmp/subject.ko; insmod /tmp/subject.ko; rmmod subject",
            "File exists",
        ),
    ] {
        let message = vm.sh(command).stderr;
        assert!(message.contains(words), "{command}: {message}");
        assert_eq!(status(&vm, "pages"), pages, "{command}");
    }
    let log = log(&vm);
    assert!(log.contains("verdict=unknown-symbol name=dependant"));
    assert!(log.contains("verdict=withdrawn name=subject"));
    assert_kernel_is_untroubled(&vm);
}

#[test]
fn modules_load_side_by_side() {
    let vm = Vm::shared();
    let modules = "dummy veth tun brd vfat binfmt_misc nls_cp437";
    let pages = status(&vm, "pages");
    let script = format!(
        "for name in {modules}; do modprobe $name & done; wait
         for name in {modules} fat; do rmmod $name || exit; done"
    );
    vm.sh(&script).success();
    assert_eq!(status(&vm, "pages"), pages);
    assert_kernel_is_untroubled(&vm);
}

#[test]
fn a_small_module_costs_six_switches_and_two_and_a_running_kernel_none() {
    let vm = Vm::shared();
    provide_subjects(&vm);
    assert_eq!(switches(&vm, "insmod /tmp/subject.ko"), 6);
    let work = "dd if=/dev/zero of=/tmp/zeros bs=1M count=16 && rm /tmp/zeros && ping -c1 127.0.0.1
                cat /sys/module/subject/parameters/behaviour && sleep 1";
    assert_eq!(switches(&vm, work), 0);
    assert_eq!(switches(&vm, "rmmod subject"), 2);
}

fn linux_checks_modules_itself(options: &[&str]) {
    let (project, stranger) = (Project::new(), Project::new());
    project.share_module("subject");
    stranger.share_module("subject");
    let share = project.share();
    fs::copy(
        stranger.share().join("subject.ko"),
        share.join("foreign.ko"),
    )
    .unwrap();
    fs::copy(
        checkout().join("target/veil-test/subject.ko"),
        share.join("unsigned.ko"),
    )
    .unwrap();

    let script = "cd /mnt/share; insmod foreign.ko; insmod unsigned.ko; insmod subject.ko mode=2
                  cat /sys/module/subject/parameters/behaviour";
    let outcome = project.run_script(options, script);
    assert_eq!(outcome.success(), "key=1 call=2 tail=2 hook=1\n");
    assert_eq!(
        outcome.stderr.matches("Key was rejected").count(),
        2,
        "{}",
        outcome.stderr
    );
}

#[test]
fn with_kci_off_linux_trusts_the_same_certificates() {
    linux_checks_modules_itself(&WITHOUT_KCI);
}

#[test]
fn without_the_monitor_linux_trusts_the_same_certificates() {
    linux_checks_modules_itself(&["--no-monitor"]);
}
