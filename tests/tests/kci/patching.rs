//! Jump labels and static calls, and what else a running kernel does to its code.

use veil_abi::call::{STATUS_DENIED, STATUS_OK};
use veil_abi::kci::{KCI_PATCH, KCI_PATCH_ARM, KCI_PATCH_FILL, KCI_PATCH_FINISH};
use veil_tests::{Hostile, Vm};

use crate::requests::request;
use crate::{assert_kernel_is_untroubled, frame_of, load_subject, log, share_program};

fn behaviour(vm: &Vm, module: &str) -> String {
    let script = format!("cat /sys/module/{module}/parameters/behaviour");
    vm.sh(&script).success().trim().into()
}

fn expected(mode: u32) -> String {
    let on = 1 - mode % 2;
    format!("key={on} call={mode} tail={mode} hook={on}")
}

/// Asks Linux's own two functions for it, and says whether each changed the text.
pub fn patch_an_unlisted_site(kernel: &Hostile) -> [bool; 2] {
    const NOP5: u64 = 0x00_0044_1f0f;
    let site = kernel.symbol("__x64_sys_sysfs");
    let frame = kernel.ask("frame", &[site])[0];
    let code = kernel.ask("pointer", &[kernel.own])[0];
    [("text_poke_bp", NOP5), ("text_poke", 0xcc)].map(|(function, bytes)| {
        let before = kernel.read(frame);
        kernel.write(kernel.own, &[bytes]);
        kernel.ask("call", &[kernel.symbol(function), site, code, 5, 0]);
        kernel.read(frame) != before
    })
}

#[test]
fn an_unlisted_site_stays_as_it_is_and_the_vm_goes_on() {
    let vm = Vm::shared();
    assert_eq!(patch_an_unlisted_site(&Hostile::load(&vm)), [false; 2]);
    let messages = vm.sh("dmesg -c").success();
    assert!(messages.contains("kci refused to patch"), "{messages}");
    assert!(messages.contains("kci forbids writing"), "{messages}");
    assert!(log(&vm).contains("op=patch verdict=unlisted-site"));
}

#[test]
fn a_static_call_of_the_kernel_takes_only_a_functions_start_and_steps_in_order() {
    let vm = Vm::shared();
    let kernel = Hostile::load(&vm);
    load_subject(&vm);
    let [update, key, site, original, function] = [
        "__static_call_update",
        "__SCK__pv_steal_clock",
        "__SCT__pv_steal_clock",
        "native_steal_clock",
        "subject_two",
    ]
    .map(|name| kernel.symbol(name));
    let step = |step, target| request(&kernel, KCI_PATCH, &[step, site, target]).status;

    assert_eq!(step(KCI_PATCH_ARM, function + 1), STATUS_DENIED);
    assert_eq!(step(KCI_PATCH_FILL, function), STATUS_DENIED);
    assert_eq!(step(KCI_PATCH_ARM, function), STATUS_OK);
    assert_eq!(step(KCI_PATCH_FINISH, function), STATUS_DENIED);
    assert_eq!(step(KCI_PATCH_FINISH, original), STATUS_OK);

    for (target, result) in [(function, 2), (original, 0)] {
        kernel.ask("call", &[update, key, site, target]);
        assert_eq!(kernel.ask("call", &[site]), [result]);
    }
}

#[test]
fn the_sites_of_modules_follow_their_keys() {
    let vm = Vm::shared();
    load_subject(&vm);
    assert_eq!(behaviour(&vm, "subject"), expected(1));
    for (loaded_in, then) in [(2, 0), (0, 1), (1, 2)] {
        let set = |mode| format!("echo {mode} > /sys/module/subject/parameters/mode");
        vm.sh(&format!("{} && insmod /tmp/dependant.ko", set(loaded_in)))
            .success();
        assert_eq!(behaviour(&vm, "dependant"), expected(loaded_in));
        vm.sh(&set(then)).success();
        assert_eq!(behaviour(&vm, "subject"), expected(then));
        assert_eq!(behaviour(&vm, "dependant"), expected(then));
        vm.sh("rmmod dependant").success();
    }
    vm.sh("rmmod subject && insmod /tmp/subject.ko mode=2")
        .success();
    assert_eq!(behaviour(&vm, "subject"), expected(2));
    assert_kernel_is_untroubled(&vm);
}

#[test]
fn schedstats_can_be_toggled_while_both_cpus_schedule() {
    let vm = Vm::shared();
    let script = "
        for mask in 1 2; do taskset $mask sh -c 'while :; do usleep 100; done' & busy=\"$busy $!\"; done
        calls() { awk '/^cpu/ { sum += $4 } END { print sum }' /proc/schedstat; }
        for round in 1 2 3 4 5; do for state in 1 0; do
            sysctl -qw kernel.sched_schedstats=$state
            before=$(calls); usleep 1000; [ $(calls) = $before ]; echo -n $?
        done; done
        kill $busy";
    assert_eq!(vm.sh(script).success(), "10".repeat(5));
    assert_kernel_is_untroubled(&vm);
}

#[test]
fn a_seccomp_filter_loads_and_applies() {
    let vm = Vm::shared();
    share_program(&vm, "seccomp");
    let output = vm.sh("/mnt/share/seccomp").success();
    assert_eq!(output, "Invalid cross-device link\n");
}

#[test]
fn cpus_go_offline_and_come_back() {
    let vm = Vm::shared();
    let script = "
        set -e
        for round in 1 2 3; do
            echo 0 > /sys/devices/system/cpu/cpu1/online; nproc
            echo 1 > /sys/devices/system/cpu/cpu1/online; taskset 3 nproc
        done
        taskset 2 true";
    assert_eq!(vm.sh(script).success(), "1\n2\n".repeat(3));
    assert_kernel_is_untroubled(&vm);
}

#[test]
fn what_else_would_write_code_gets_an_error() {
    let vm = Vm::shared();
    let kernel = Hostile::load(&vm);
    let text = frame_of(&kernel, "_text");
    let control = "mount -t tracefs tracefs /sys/kernel/tracing && echo nop >/sys/kernel/tracing/current_tracer";
    vm.sh(control).success();
    for command in [
        "echo function >/sys/kernel/tracing/current_tracer",
        "echo p schedule >/sys/kernel/tracing/dynamic_events",
        "sysctl -w kernel.ftrace_enabled=1",
        "sysctl -w net.core.bpf_jit_enable=1",
        "sysctl -w kernel.kexec_load_disabled=0",
        &format!("devmem {text} 8 0"),
    ] {
        vm.sh(command).failure();
    }
    assert_kernel_is_untroubled(&vm);
}
