//! Kernel code integrity, in a VM. What becomes of a bad module file is in the tests of modules.

mod early;
mod guards;
mod loading;
mod patching;
mod requests;
mod unlocked;

use std::process::Command;

use serde_json::Value;
use veil_tests::{Hostile, Outcome, Vm, checkout};

const WITHOUT_KCI: [&str; 2] = ["--set", "kci.enabled=false"];

/// `mov $0x666, %eax; ret`, and what that returns.
const CODE: u64 = 0xcccc_c300_0006_66b8;
const CODE_RETURNS: u64 = 0x666;

/// A number from `veil status`.
fn status(vm: &Vm, key: &str) -> u64 {
    let status: Value = serde_json::from_str(&vm.sh("veil status --json").success()).unwrap();
    let value = &status["services"]["kci"][key];
    value
        .as_u64()
        .unwrap_or_else(|| value.as_str().unwrap().parse().unwrap())
}

fn log(vm: &Vm) -> String {
    vm.veilctl(["log", "fetch"]).success()
}

/// Leaves /tmp/subject.ko and /tmp/dependant.ko, and neither of them loaded.
fn provide_subjects(vm: &Vm) {
    vm.project().share_module("subject");
    vm.project().share_module("dependant");
    vm.sh("rmmod dependant; rmmod subject; cp /mnt/share/*.ko /tmp")
        .success();
}

fn load_subject(vm: &Vm) {
    provide_subjects(vm);
    vm.sh("insmod /tmp/subject.ko").success();
}

/// Compiles NAME.c, from beside this file, into the share.
fn share_program(vm: &Vm, name: &str) {
    let mut gcc = Command::new("gcc");
    gcc.arg(checkout().join(format!("tests/tests/kci/{name}.c")));
    gcc.args(["-static", "-o"])
        .arg(vm.project().share().join(name));
    Outcome::of(gcc).success();
}

/// The physical address of a symbol.
fn frame_of(kernel: &Hostile, symbol: &str) -> u64 {
    kernel.ask("frame", &[kernel.symbol(symbol)])[0]
}

#[track_caller]
fn assert_kernel_is_untroubled(vm: &Vm) {
    let messages = vm.sh("dmesg").success();
    for trouble in ["WARNING: CPU", "BUG", "Oops"] {
        assert!(!messages.contains(trouble), "{messages}");
    }
}
