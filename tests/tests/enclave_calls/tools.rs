//! Debian's tools for administrators, natively and under `veil run`.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use veil_tests::{Outcome, Vm};

fn vm() -> MutexGuard<'static, Vm> {
    static VM: OnceLock<Mutex<Vm>> = OnceLock::new();
    let vm = VM.get_or_init(|| {
        let vm = Vm::boot(["--host-root", "--memory", "1G"]);
        vm.sh("cp /usr/bin/veil /tmp/veil && modprobe -a loop ext4")
            .success();
        vm.into()
    });
    vm.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `script` among this machine's files, with `$RUN` empty and then as `veil run`. Returns the
/// output that both have.
#[track_caller]
fn same_as_native(vm: &Vm, script: &str) -> String {
    let run = |launcher| {
        let script = format!("rm -rf /tmp/work; mkdir /tmp/work; cd /tmp/work\n{script}");
        let shell = format!("RUN='{launcher}' PATH=/tmp:/usr/bin:/usr/sbin; export RUN PATH");
        let shell =
            format!("{shell}; /bin/busybox chroot /mnt/host /bin/sh -ec \"$(/bin/busybox cat)\"");
        vm.sh_with_input(&shell, script.as_bytes())
    };
    let parts = |it: Outcome| (it.success(), it.stderr);
    let native = parts(run(""));
    assert_eq!(parts(run("veil run")), native);
    native.0
}

#[test]
fn setpriv_changes_the_user_and_leaves_it_no_capability() {
    let vm = vm();
    let id = same_as_native(&vm, "$RUN setpriv --reuid=65534 id");
    assert!(id.starts_with("uid=65534("), "{id}");
    let sets = |options: &str| {
        let show = "grep -E '^(Cap|[UG]id)' /proc/self/status";
        same_as_native(&vm, &format!("$RUN setpriv {options} {show}"))
    };
    assert!(sets("--reuid=65534").contains("CapPrm:\t0000000000000000\n"));
    let ambient = sets("--reuid=65534 --inh-caps=+kill --ambient-caps=+kill");
    assert!(ambient.contains("CapEff:\t0000000000000020\n"), "{ambient}");
    assert!(sets("--bounding-set=-all,+chown").contains("CapEff:\t0000000000000001\n"));
    assert!(sets("--securebits=+noroot").contains("CapEff:\t0000000000000000\n"));
}

#[test]
fn tools_for_disks_and_files_work() {
    let script = "truncate -s 4M image; disk=$($RUN losetup --find --show image); mkdir d
        $RUN blockdev --getsize64 --getss --getro $disk
        $RUN mke2fs -q -t ext4 -L first -O ^has_journal $disk
        $RUN mount $disk d; echo text >d/f
        $RUN findmnt -no FSTYPE d
        $RUN chattr +d d/f; $RUN lsattr d/f; $RUN filefrag -s d/f
        $RUN cp d/f d/g; cat d/g
        $RUN fstrim d; $RUN umount d; $RUN losetup -d $disk";
    let output = same_as_native(&vm(), script);
    assert!(output.starts_with("4194304\n512\n0\next4\n"), "{output}");
    assert!(output.ends_with("d/f: 1 extent found\ntext\n"), "{output}");
}

#[test]
fn tools_for_namespaces_networks_and_scheduling_work() {
    let script = "$RUN unshare -nu sh -ec 'hostname inner; uname -n
            ip link set lo up txqueuelen 7; ip -br addr show lo; ip -o link'
        $RUN unshare --pid --fork sh -c 'echo $$'
        $RUN nsenter --target 1 --uts uname -n
        $RUN chrt --batch 0 ionice -c 3 sh -c 'chrt -p $$ | cut -d: -f2; ionice'
        $RUN setarch i686 uname -m
        $RUN ipcs -u
        $RUN dmesg --syslog | head -n 1";
    let output = same_as_native(&vm(), script);
    for part in ["inner\n", "qlen 7", "\n1\n", "SCHED_BATCH", "idle\ni686\n"] {
        assert!(output.contains(part), "{part}: {output}");
    }
}
