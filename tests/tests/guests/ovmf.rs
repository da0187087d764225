//! Linux started by OVMF at VMPL3.

use std::fs;
use std::process::Command;

use serde_json::Value;
use veil_abi::stop::{REASON_SET, Reason};
use veil_tests::{Outcome, Project, Vm, install_tree};

use crate::{ENDED_FIRST, attest, attest_with, fixture};

const VEILS: [&str; 2] = ["--set", "guest.ovmf=true"];

/// Each ACPI table's name and maker.
fn acpi_tables(vm: &Vm) -> String {
    let script = "cd /sys/firmware/acpi/tables
        for table in $(find * -maxdepth 0 -type f ! -name FACS); do
            echo $table $(dd if=$table bs=1 skip=10 count=6)
        done";
    vm.sh(script).success()
}

pub fn linux_gets_only_the_loaders_tables_and_every_vcpu_and_all_memory() {
    let size = ["--cpus", "4", "--memory", "5G", "--set", "log.mode=polled"];
    let vm = Vm::boot([&VEILS[..], &size].concat());
    assert_eq!(acpi_tables(&vm), "APIC VEIL\nDSDT VEIL\nFACP VEIL\n");
    let uefi_tables = vm.sh("cat /sys/firmware/efi/systab").success();
    assert!(!uefi_tables.contains("SMBIOS"), "{uefi_tables}");
    assert_eq!(vm.sh("nproc").success(), "3\n");
    assert_eq!(attest(&vm)["locked"], true);

    // RAM above 4 GiB is validated on first use, which is after the lock.
    let before = vm.stats().pvalidate;
    vm.sh("mount -o remount,size=3G /tmp && dd if=/dev/zero of=/tmp/filled bs=4M count=600")
        .success();
    assert!(vm.stats().pvalidate > before);
}

pub fn only_the_measured_kernel_initrd_and_command_line_boot() {
    let project = Project::new();
    project.veilctl([&["build"], &VEILS[..]].concat()).success();
    let offer = |options: &[&str]| {
        let options = [&["--igvm", "veil.igvm"], &VEILS[..], options].concat();
        project.run_script(options, "true")
    };
    for name in ["bzImage", "initrd.img"] {
        let mut bytes = fs::read(install_tree().join("share/veil/guest").join(name)).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(project.file(name), &bytes).unwrap();
    }
    fs::write(project.file("none"), "").unwrap();
    for (options, reason) in [
        (["--kernel", "bzImage"], Reason::WrongKernel),
        (["--initrd", "initrd.img"], Reason::WrongInitrd),
        (["--initrd", "none"], Reason::WrongInitrd),
        (["--set", "guest.command_line=x"], Reason::WrongCommandLine),
    ] {
        offer(&options).ends_with(ENDED_FIRST, reason.describe());
    }
    offer(&[]).success();
}

/// Upstream's OVMF runs a file named `shim` unchecked. `veilctl run` never offers one.
pub fn a_boot_file_of_another_name_is_refused() {
    let project = Project::new();
    let build = ["build", "--json", "--set", "guest.run=poweroff"];
    let built = project.veilctl([&build[..], &VEILS].concat()).success();
    let built: Value = serde_json::from_str(&built).unwrap();
    let [kernel, initrd, line] = ["kernel", "initrd", "command_line"].map(|key| &built[key]);
    let [kernel, initrd, line] = [kernel, initrd, line].map(|it| it.as_str().unwrap());
    let last_event = |more: &[&str]| {
        let mut qemu = Command::new(install_tree().join("libexec/veil/qemu-system-x86_64"));
        let machine = "-nodefaults -no-user-config -display none -accel tcg -m 1G \
            -cpu EPYC-Milan,check=off,svm=off -global apic-common.vapic=off \
            -machine q35,smm=off,sata=off,smbus=off,confidential-guest-support=snp,igvm-cfg=igvm \
            -object sev-snp-emulator,id=snp,events=events -object igvm-cfg,id=igvm,file=veil.igvm";
        qemu.args(machine.split(' ')).current_dir(project.path());
        qemu.args(["-kernel", kernel, "-initrd", initrd, "-append", line]);
        qemu.args(more);
        let status = Outcome::of(qemu).status;
        let events = fs::read_to_string(project.file("events")).unwrap();
        let event: Value = serde_json::from_str(events.lines().last().unwrap()).unwrap();
        (status, event)
    };
    let (status, control) = last_event(&[]);
    assert_eq!((status, &control["event"]), (0, &"power-off".into()));
    let (_, refusal) = last_event(&["-shim", kernel]);
    assert_eq!(refusal["set"], REASON_SET, "{refusal}");
    assert_eq!(refusal["code"], Reason::UnknownBootFile as u8);
}

pub fn it_also_starts_a_guest_without_the_monitor() {
    let options = [&VEILS[..], &["--no-monitor"]].concat();
    let script = "[ -d /sys/firmware/efi ] && cat /sys/devices/system/cpu/sev/vmpl";
    assert_eq!(Project::new().run_script(options, script).success(), "0\n");
}

pub fn debians_own_starts_linux_at_vmpl3_and_attest_refuses_it() {
    let ovmf = format!("guest.ovmf={}", fixture("OVMF.fd").display());
    let vm = Vm::boot(["--set", &ovmf]);
    let level = vm.sh("cat /sys/devices/system/cpu/sev/vmpl; nproc");
    assert_eq!(level.success(), "3\n2\n");
    assert!(acpi_tables(&vm).contains("DSDT BOCHS"));
    vm.veilctl(["attest"])
        .ends_with(1, "pass --allow-unchecked-boot");
    let warnings = attest_with(&vm, &["--allow-unchecked-boot"])["warnings"].to_string();
    for gap in ["checks no hashes", "ACPI tables from the host"] {
        assert!(warnings.contains(gap), "{warnings}");
    }
}
