use std::process::Command;

use serde_json::Value;
use veil_tests::{Outcome, Project, time_limit};

fn shell(line: &str) -> Outcome {
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!("exec {line}"));
    Outcome::of(shell)
}

/// On a host that is ready for it, this boots on hardware.
#[test]
fn doctor_and_run_agree_on_whether_kvm_can_be_used() {
    let project = Project::new();
    let doctor = project.veilctl(["doctor", "--json"]);
    let report: Value = serde_json::from_slice(&doctor.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    let parts = Vec::from_iter(checks.iter().map(|check| &check["part"]));
    assert_eq!(parts, ["processor", "firmware", "kernel", "access", "qemu"]);
    assert_eq!(checks[4]["ok"], true, "{report:#}");

    let limit = format!("--timeout={}", time_limit().as_secs());
    let run = project.veilctl(["run", "--accel=kvm", &limit, "--", "veil", "status"]);
    let text = project.veilctl(["doctor"]).text();
    match checks.iter().find(|check| check["ok"] == false) {
        Some(lack) => {
            let accel = (checks[0]["ok"] == false).then_some("emulator");
            assert_eq!((doctor.status, report["accel"].as_str()), (1, accel));
            run.ends_with(1, lack["finding"].as_str().unwrap());
            assert!(text.contains(lack["advice"].as_str().unwrap()), "{text}");
        }
        None => {
            assert_eq!((doctor.status, &report["accel"]), (0, &"kvm".into()));
            run.ends_with(0, "running with KVM");
        }
    }
}

#[test]
fn the_printed_command_boots_the_vm_without_veilctl() {
    let project = Project::new();
    let printed = project.veilctl([
        "run",
        "--accel=emulator",
        "--print-command",
        "--set=guest.host_access=false",
        "--set=guest.run=echo the guest runs; sleep 1; poweroff -f",
    ]);
    printed.ends_with(0, "in the SEV-SNP emulator");
    let booted = shell(&printed.text());
    booted.ends_with(0, r#""event":"power-off""#);
    assert!(booted.text().contains("the guest runs"), "{booted:?}");
}

/// QEMU makes its objects before it opens KVM, so that much can be tried on any machine.
#[test]
fn qemu_accepts_the_objects_of_the_command_for_kvm() {
    let project = Project::new();
    let printed = project.veilctl(["run", "--accel=kvm", "--hold", "--print-command"]);
    printed.ends_with(0, "with KVM");
    let line = printed.text();
    assert!(line.contains(",policy=0x3"), "{line}");
    let no_device = format!("-accel kvm,device={}", project.file("none").display());
    let line = line.replace("-accel kvm", &no_device);
    shell(&line).ends_with(1, "Could not access KVM");
    shell(&line.replace("vmpls=", "levels=")).ends_with(1, "'levels'");
}
