//! Boots, ends and a hostile kernel, on a host with lockdep and KASAN that keeps causing nested
//! faults. Each must leave the host clean.

use veil_tests::{Hostile, KvmVm, SnpHost, storm};

/// Clearing the soft-dirty bits invalidates all of QEMU's mappings, so KVM drops every nested entry.
/// The loop goes by VMRUNs: by the clock, a slow host could spend all its time on faults.
const INVALIDATE: &str = r#"due=0
while sleep 0.3; do
    read -r counts <host-stats.json; counts=${counts#*'"vmrun":'}; vmruns=${counts%%[!0-9]*}
    [ "${vmruns:-0}" -gt $due ] || continue
    for qemu in $(pidof qemu-system-x86_64); do
        echo 4 >/proc/$qemu/clear_refs && echo invalidated
    done
    due=$((vmruns + 15000))
done"#;

/// With few bounce buffers and a small log, a guest needs half the pages.
const SMALL: &str = "--memory 96M --set guest.command_line=swiotlb=2048 --set log.size=2M";

/// Runs `test` on a host of its own, and then checks that both kinds of fault were forced.
fn under_pressure(test: impl FnOnce(&SnpHost)) {
    let host = SnpHost::boot(["--debug-kernel", "--cut-events", "7"]);
    let symbols = "grep -cw -e lock_acquire -e kasan_report /proc/kallsyms";
    assert_eq!(host.sh(symbols).success(), "2\n");
    let invalidator = host.start(INVALIDATE);
    test(&host);
    host.assert_clean();
    println!("{:?}", host.stats());
    assert!(host.stats().cut_events > 0);
    assert!(invalidator.stdout().starts_with(b"invalidated\n"));
}

/// Has the guest's shell run a command that ends the VM, and returns the status of `veilctl run`.
fn ends_by(vm: &KvmVm, command: &str) -> i32 {
    vm.process().send(command);
    vm.process().wait().status
}

fn hold(vm: &KvmVm) {
    let veilctl = vm.process();
    veilctl.send("poweroff -f");
    veilctl.wait_until("the VM was held", || {
        veilctl.stderr().contains("the VM is held")
    });
}

fn terminate(vm: &KvmVm) -> i32 {
    vm.process().signal("TERM");
    vm.process().wait().status
}

const UNPLUG: &str = "echo 0 >/sys/devices/system/cpu/cpu1/online";
const REPLUG: &str = "echo 1 >/sys/devices/system/cpu/cpu1/online";

/// Starts a loop in the guest, and returns once it has gone round.
fn keep_doing(vm: &KvmVm, work: &str) {
    vm.process()
        .send(&format!("while {work}; do echo again; done &"));
    vm.process().wait_for_output("again");
}

#[test]
fn ten_boots_and_ends_leave_the_host_clean() {
    type End = fn(&KvmVm) -> i32;
    let lives: [(&str, End, i32); 10] = [
        ("--no-monitor --cpus 1", |vm| ends_by(vm, "exit 3"), 3),
        ("--no-monitor --cpus 2", |vm| ends_by(vm, "exit 0"), 0),
        ("--cpus 1", |vm| ends_by(vm, "exit 0"), 0),
        ("--cpus 2", |vm| ends_by(vm, "veil run true; exit"), 0),
        ("--cpus 2", |vm| ends_by(vm, &format!("{UNPLUG}; exit")), 0),
        ("--cpus 2", |vm| ends_by(vm, "poweroff -f"), 123),
        ("--cpus 2", |vm| ends_by(vm, "reboot -f"), 123),
        ("--cpus 2", terminate, 143),
        (
            "--cpus 2 --hold",
            |vm| {
                hold(vm);
                terminate(vm)
            },
            123,
        ),
        (
            // The hostile module takes several blocks of contiguous memory.
            "--cpus 2 --memory 192M",
            |vm| {
                Hostile::load_in(vm);
                ends_by(vm, "echo execute-user c3 >/proc/hostile")
            },
            125,
        ),
    ];
    under_pressure(|host| {
        for (number, (options, end, status)) in lives.into_iter().enumerate() {
            println!("boot {number}: {options}");
            let size = if options.contains("--memory") {
                ""
            } else {
                SMALL
            };
            let vm = KvmVm::boot(host, &format!("{size} {options}"));
            assert_eq!(end(&vm), status, "{}", vm.process().stderr());
            host.assert_clean();
        }
    });
}

#[test]
fn qemu_can_be_killed_at_any_of_ten_moments() {
    type Reach<'a> = &'a dyn Fn(&KvmVm);
    under_pressure(|host| {
        let until = |vm: &KvmVm, condition: &dyn Fn() -> bool| {
            vm.process().wait_until("the moment had come", condition);
        };
        let booted = |vm: &KvmVm| until(vm, &|| vm.has_booted());
        let console_has =
            |vm: &KvmVm, words| until(vm, &|| host.project().console().contains(words));
        let moments: [(&str, Reach); 10] = [
            ("QEMU starts", &|_| ()),
            ("the secure processor has a guest", &|vm| {
                until(vm, &|| host.stats().guests > 0)
            }),
            ("the monitor validates memory", &|vm| {
                until(vm, &|| host.guests_pages() > 4096)
            }),
            ("Linux starts", &|vm| console_has(vm, "starting Linux")),
            ("Linux takes interrupts", &|vm| {
                console_has(vm, "starting Linux");
                let earlier = host.stats().cut_events;
                until(vm, &|| host.stats().cut_events > earlier + 20);
            }),
            ("the guest is idle", &booted),
            ("enclaves come and go", &|vm| {
                keep_doing(vm, "veil run true")
            }),
            ("modules come and go", &|vm| {
                keep_doing(vm, "modprobe loop && rmmod loop")
            }),
            ("a vCPU comes and goes", &|vm| {
                keep_doing(vm, &format!("{UNPLUG} && {REPLUG}"))
            }),
            ("the VM is held", &hold),
        ];
        for (name, reach) in moments {
            println!("killing QEMU when {name}");
            let vm = KvmVm::start(host, &format!("{SMALL} --cpus 2 --hold"));
            let qemu = vm.qemu_id();
            reach(&vm);
            host.sh(&format!("kill -9 {qemu}")).success();
            vm.process().wait().ends_with(123, "SIGKILL");
            host.assert_clean();
        }
    });
}

#[test]
fn a_hostile_kernel_leaves_the_host_clean() {
    under_pressure(|host| {
        let vm = KvmVm::boot(host, "--cpus 3");
        storm(&vm, 2, 100_000);
        assert_eq!(vm.sh("veil run echo inside").success(), "inside\n");
        vm.veilctl("log fetch").success();
        vm.finish().success();
    });
}
