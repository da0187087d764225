//! Linux boots at VMPL3 on machines of each size, and a bad host gets a named refusal.

use std::fs;

use veil_abi::stop::Reason;
use veil_tests::{Project, Vm, full, install_tree};

const FAILED: i32 = veil_launcher::STATUS_FAILED as i32;

fn number(vm: &Vm, script: &str) -> u64 {
    vm.sh(script).success().trim().parse().unwrap()
}

/// Boots, and checks that Linux has all the memory and can run on each vCPU.
fn boot_sized(cpus: u64, mebibytes: u64) -> Vm {
    let vm = Vm::boot([
        "--cpus",
        &cpus.to_string(),
        "--memory",
        &format!("{mebibytes}M"),
    ]);
    assert!(vm.sh("dmesg").success().contains("SNP running at VMPL3"));
    assert_eq!(number(&vm, "nproc"), cpus);
    for cpu in 0..cpus {
        vm.sh(&format!("taskset -c {cpu} veil status")).success();
    }
    // Linux keeps a sixteenth for bounce buffers, and Veil the log's store.
    let total = number(
        &vm,
        "awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo",
    );
    assert!(
        (mebibytes * 9 / 10 - 128..mebibytes).contains(&total),
        "{total}M"
    );
    vm
}

/// Leaves this much of a pattern in RAM, and reads it back.
fn fill(vm: &Vm, mebibytes: u64) {
    vm.sh(&format!(
        "set -e -o pipefail
        mount -t tmpfs -o size=100% tmpfs /run
        dd if=/dev/urandom of=/tmp/pattern bs=1M count=4
        copies=$(seq {mebibytes} -4 1 | sed 's|.*|/tmp/pattern|')
        cat $copies >/run/filled
        for block in 0 $(({mebibytes} / 8)) $(({mebibytes} / 4 - 1)); do
            dd if=/run/filled bs=4M skip=$block count=1 | cmp - /tmp/pattern
        done"
    ))
    .success();
}

#[test]
fn one_vcpu_and_512m() {
    fill(&boot_sized(1, 512), 128);
}

#[test]
fn three_vcpus_and_3g() {
    fill(&boot_sized(3, 3072), if full() { 2400 } else { 64 });
}

#[test]
fn eight_vcpus_and_6g_with_memory_above_4g_in_use() {
    let vm = boot_sized(8, 6144);
    // The zone Normal is the RAM above 4 GiB.
    let free_above_4g = "awk '/zone/ { zone = $4 } zone == \"Normal\" && /pages free/ \
                         { print int($3 / 256) }' /proc/zoneinfo";
    let before = number(&vm, free_above_4g);
    assert!(before > 3500, "{before}M");
    fill(&vm, if full() { 5200 } else { 256 });
    assert!(before - number(&vm, free_above_4g) > 200);
}

#[test]
fn a_cpu_goes_offline_and_online_50_times() {
    let script = "set -e
        for round in $(seq 50); do
            for state in 0 1; do
                echo $state >/sys/devices/system/cpu/cpu1/online
                read -r online </sys/devices/system/cpu/online
                echo $online
            done
        done
        taskset -c 1 veil status >/dev/null";
    assert_eq!(Vm::shared().sh(script).success(), "0\n0-1\n".repeat(50));
}

#[test]
fn a_guest_that_uses_no_service_makes_no_switches() {
    let vm = Vm::shared();
    let booted = vm.stats().switches;
    vm.sh("sleep 2").success();
    assert_eq!(vm.stats().switches, booted, "idle");

    vm.sh("set -e
        for cpu in 0 1; do
            taskset -c $cpu sh -c 'for i in $(seq 20); do ls -l /proc/self/ >/dev/null; done' &
        done
        dd if=/dev/zero of=/tmp/busy bs=1M count=64
        dd if=/tmp/busy bs=1M count=1 | gzip >/mnt/share/busy
        rm /tmp/busy
        wait")
        .success();
    assert_eq!(vm.stats().switches, booted, "busy");

    vm.sh("veil status").success();
    assert_eq!(vm.stats().switches, booted + 2, "one call");
}

#[test]
fn veil_reports_status_and_makes_calls() {
    let vm = Vm::shared();
    let text = vm.sh("veil status").success();
    assert!(
        text.contains("VMPL3  Linux") && text.contains("log: on"),
        "{text}"
    );
    let json = vm.sh("veil status --json").success();
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["services"]["log"]["mode"], "strict");

    assert!(
        vm.sh("veil call host 0")
            .success()
            .contains("log.state=on\n")
    );
    vm.sh("veil call host 99").ends_with(1, "no such call");
    vm.sh("veil call 0x777 0").ends_with(1, "no such service");
    vm.sh("veil call nothing 0")
        .ends_with(1, "only enc, handover, host, kci, log");
    vm.sh("veil call log 0").ends_with(1, "only the kernel");
    vm.sh_with_input("veil call host 0", &[0; 0x1_0000])
        .ends_with(1, "at most");
    vm.sh("veil init").ends_with(1, "only as the first process");
}

#[test]
fn auditd_starts_when_typed() {
    let script = "set -e
        auditd
        auditctl -m typed-by-root
        until grep -q typed-by-root /var/log/audit/audit.log; do sleep 0.1; done
        ausearch --input-logs -m USER
        kill $(pidof auditd)
        while pidof auditd; do sleep 0.1; done";
    assert!(Vm::shared().sh(script).success().contains("typed-by-root"));
}

#[test]
fn without_the_monitor_linux_is_at_vmpl0() {
    let project = Project::new();
    let outcome = project.run_script(["--no-monitor"], "dmesg; nproc; veil status");
    outcome.ends_with(1, "no monitor");
    let text = outcome.text();
    assert!(
        text.contains("SNP running at VMPL0") && text.ends_with("\n2\n"),
        "{text}"
    );
    assert_eq!(project.stats().switches, 0);
}

#[test]
fn each_withheld_hypervisor_feature_is_named() {
    let project = Project::new();
    for (bit, reason) in [
        (0, Reason::NoSnp),
        (1, Reason::NoApCreation),
        (5, Reason::NoMultiVmpl),
    ] {
        let option = format!("withhold-features={}", 1 << bit);
        let outcome = project.run(["--emulator-option", &option, "--", "true"]);
        outcome.ends_with(FAILED, reason.describe());
    }
}

#[test]
fn each_bad_memory_map_is_named() {
    let project = Project::new();
    let run = |map: &str| {
        let option = format!("memory-map={map}");
        let arguments = ["--memory", "1G", "--emulator-option", &option, "--", "true"];
        project.start_with(arguments, |_| ()).wait()
    };
    let crumbs = Vec::from_iter((0..40).map(|it| format!("{:#x}+0x200000", it << 22)));
    for (map, cause) in [
        ("0+0x40000000:0x3ff00000+0x100000", "overlap"),
        ("0+0x40000000:0xff000000+0x200000", "where the firmware is"),
        ("0+0x40000000:0x8000000000000+0x200000", "above 2 TiB"),
        ("0x200000+0x3fe00000", "does not start at 0"),
        (&crumbs.join(":"), "too many ranges"),
    ] {
        let outcome = run(map);
        outcome.ends_with(FAILED, Reason::BadMemoryMap.describe());
        outcome.ends_with(FAILED, cause);
    }
    run("0+0x20000000:0x30000000+0x10000000").success();
}

#[test]
fn too_little_memory_is_named() {
    let project = Project::new();
    for options in [
        &["--memory", "2M"][..],
        &["--memory", "32M"],
        &["--memory", "16M", "--no-monitor"],
        &["--memory", "512M", "--set", "log.size=1G"],
    ] {
        let outcome = project.run_script(options, "true");
        outcome.ends_with(FAILED, Reason::TooLittleMemory.describe());
    }
}

#[test]
fn a_guest_never_runs_with_a_part_of_its_initrd() {
    let outcome = Project::new().run_script(["--memory", "96M"], "true");
    outcome.ends_with(FAILED, "The initrd does not fit in memory; raise --memory");
}

#[test]
fn only_the_measured_kernel_and_initrd_boot() {
    let project = Project::new();
    project.veilctl(["build"]).success();
    for (option, name, reason) in [
        ("--kernel", "bzImage", Reason::WrongKernel),
        ("--initrd", "initrd.img", Reason::WrongInitrd),
    ] {
        let mut bytes = fs::read(install_tree().join("share/veil/guest").join(name)).unwrap();
        fs::write(project.file(name), &bytes).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(project.file("changed"), &bytes).unwrap();
        let outcome = project.run(["--igvm", "veil.igvm", option, "changed", "--", "true"]);
        outcome.ends_with(FAILED, reason.describe());
    }
    let copies = [
        "--igvm",
        "veil.igvm",
        "--kernel",
        "bzImage",
        "--initrd",
        "initrd.img",
    ];
    project.run_script(copies, "true").success();
}
