use std::fs;
use std::io;
use std::path::Path;

use rustix::process::Signal;
use veil_abi::layout;
use veil_tests::{Project, Vm, wait_until};

use crate::FAILED;

fn with_hostile_module(options: &[&str]) -> Vm {
    let vm = Vm::boot(options);
    vm.project().share_module("hostile");
    vm.sh("insmod /mnt/share/hostile.ko").success();
    vm
}

#[test]
fn the_time_limit_holds_even_when_nobody_reads_the_output() {
    let project = Project::new();
    let (_unread, writer) = io::pipe().unwrap();
    let veilctl = project.start_with(["--timeout", "12", "--", "yes"], |command| {
        command.stdout(writer);
    });
    veilctl.wait().ends_with(124, "timed out after 12 s");
}

#[test]
fn no_emulator_outlives_its_veilctl() {
    let project = Project::new();
    for signal in [Signal::KILL, Signal::TERM] {
        // A VM that waits for gdb would never end by itself.
        let port = veil_tests::free_port().to_string();
        let _ = fs::remove_file(project.file("stats.json"));
        let veilctl = project.start(["--gdb", &port, "--gdb-wait"]);
        veilctl.wait_until("the emulator ran", || project.file("stats.json").exists());
        let id = veilctl.id();
        let child = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        // A dead process has no program, even if nobody has reaped it.
        let program = Path::new("/proc").join(child.trim()).join("exe");
        assert!(
            fs::read_link(&program)
                .unwrap()
                .ends_with("qemu-system-x86_64")
        );

        veilctl.signal(signal);
        assert_eq!(veilctl.wait().status, 128 + signal.as_raw());
        wait_until("the emulator had gone", || fs::read_link(&program).is_err());
    }
}

#[test]
fn a_violation_gives_125_and_the_facts() {
    let vm = with_hostile_module(&[]);
    let address = layout::MONITOR.start;
    vm.start(&format!("echo read {address:x} >/proc/hostile"));
    let facts = format!("read access to address {address:#x}, instruction pointer 0xffffffff");
    let outcome = vm.wait();
    outcome.ends_with(125, "violation at VMPL3");
    outcome.ends_with(125, &facts);
}

#[test]
fn a_reboot_is_reported_with_the_console_made_safe() {
    let script = r"printf 'a\033[2Jb\n' >/dev/console; reboot; sleep 1000";
    let outcome = Project::new()
        .start_with(["--", "sh", "-c", script], |_| ())
        .wait();
    outcome.ends_with(FAILED, "the guest rebooted");
    outcome.ends_with(FAILED, r"a\u{1b}[2Jb");
    assert!(!outcome.stderr.contains('\x1b'));
}

#[test]
fn a_panic_is_reported_while_waiting_for_an_agent() {
    let project = Project::new();
    fs::write(project.file("no-init.img"), [0; 512]).unwrap();
    let outcome = project.run(["--initrd", "no-init.img", "--", "true"]);
    outcome.ends_with(
        FAILED,
        "the guest's kernel panicked: VFS: Unable to mount root",
    );
    assert!(project.console().contains("Kernel panic"));
}

#[test]
fn a_held_vm_keeps_the_commands_status_and_the_owners_port() {
    let vm = Vm::boot(["--hold"]);
    vm.veilctl(["attest"]).success();
    vm.process().send(b"exit 7\n").unwrap();
    vm.wait_until_held();
    vm.veilctl(["attest"]).success();
    vm.veilctl(["attest", "--rescue"]).success();
    assert_eq!(vm.stop().status, 7);
}

#[test]
fn the_rescue_port_stops_a_linux_that_does_not_answer() {
    let vm = Vm::boot(["--hold"]);
    vm.sh("kill -STOP $(pidof veil); while :; do :; done &")
        .success();
    assert!(!vm.is_held());
    vm.veilctl(["attest", "--rescue"]).success();
    vm.wait_until_held();
    vm.stop().ends_with(FAILED, "stopped for a rescue");
}
