//! What a pinned program's processes share stays inside, and its surroundings behave as Linux's.

use std::fs;
use std::os::unix::fs::symlink;

use veil_tests::{Hostile, Project, Vm, wait_until};

use crate::{
    boot_with_host_root, compile, on_host_root, share_busybox, write_manifest, write_stateless,
};

/// In the order of hoarder.c.
const PLACES: [&str; 6] = [
    "pipe",
    "socket pair",
    "memfd",
    "/dev/shm",
    "/tmp",
    "segment",
];

#[test]
fn neither_root_nor_the_kernel_finds_what_a_pinned_program_shares() {
    let project = Project::new();
    compile("hoarder.c", &project.share().join("hoarder"), &["-static"]);
    write_manifest(&project, "m.toml", "share/hoarder -- *");
    let vm = Vm::boot_in(project, ["--memory", "256M"]);
    let kernel = Hostile::load(&vm);
    let found = |run: &str, launcher: &str| {
        let said = vm.project().share().join(run);
        vm.sh(&format!(
            "{launcher} /mnt/share/hoarder {run} >/mnt/share/{run} 2>&1 &"
        ))
        .success();
        wait_until("it had its secrets", || {
            said.metadata().is_ok_and(|it| it.len() > 0)
        });
        let secrets = [0, 1, 2, 3, 4, 5].map(|place| format!("secret of run {run}, place {place}"));
        let by_kernel = secrets.each_ref().map(|secret| {
            let words = secret
                .as_bytes()
                .as_chunks()
                .0
                .iter()
                .map(|it| !u64::from_le_bytes(*it));
            kernel.ask("search", &Vec::from_iter(words))[0] > 0
        });
        let read = vm.sh(&format!(
            "cd /proc/$(cat /mnt/share/{run}); ls fd | grep -vx '[012]' >/tmp/numbers
            for it in $(cat /tmp/numbers); do dd if=fd/$it bs=24 count=1 iflag=fullblock & done 2>/dev/null
            for it in $(awk '/ rw-s .*SYSV/ {{ print $1 }}' maps); do head -c 24 map_files/$it; done
            sleep 2; killall dd; cat /dev/shm/hoard /tmp/hoard"
        ));
        let read = String::from_utf8_lossy(&read.stdout);
        [by_kernel, secrets.map(|it| read.contains(&it))].map(|found| {
            Vec::from_iter(
                PLACES
                    .into_iter()
                    .zip(found)
                    .filter(|it| it.1)
                    .map(|it| it.0),
            )
        })
    };
    assert_eq!(
        found("1", "veil run --manifest /mnt/share/m.toml"),
        [[""; 0]; 2]
    );
    let [by_kernel, by_root] = found("2", "");
    assert_eq!(by_kernel, PLACES);
    // Linux does not let a socket be opened through /proc.
    assert_eq!(by_root, ["pipe", "memfd", "/dev/shm", "/tmp", "segment"]);
}

#[test]
fn mounts_hold_in_both_protecting_profiles() {
    let vm = Vm::shared();
    share_busybox(&vm);
    vm.sh("mkdir -p /tmp/logs /tmp/settings; echo set >/tmp/settings/a")
        .success();
    let script =
        "cat /etc/app/a >/var/app/copy; echo more >>/etc/app/a; head -c 9000 /dev/zero >/tmp/a
        cd /tmp; ln -s a b; wc -c <b; dd if=/dev/zero of=c bs=1M count=2; ls; cat /var/app/copy";
    for profile in ["enclave", "two-way"] {
        let mounts =
            "--mount /etc/app=/tmp/settings --mount /var/app=/tmp/logs:rw --memory /tmp=1M";
        write_manifest(
            vm.project(),
            "mounts.toml",
            &format!("share/busybox --profile {profile} {mounts} -- sh -c *"),
        );
        let run = "veil run --manifest /mnt/share/mounts.toml /mnt/share/busybox sh -c";
        let outcome = vm.sh(&format!(
            "{run} '{script}'; cat /tmp/settings/a /tmp/logs/copy; rm /tmp/logs/copy"
        ));
        assert_eq!(outcome.success(), "9000\na\nb\nc\nset\nset\nset\n");
        outcome.ends_with(0, "No space left");
        outcome.ends_with(0, "refused /etc/app/a");
    }
}

#[test]
fn a_working_directory_follows_a_rename() {
    let vm = Vm::shared();
    share_busybox(&vm);
    let places = "--protect /tmp/hoard=sealed --write /tmp/linuxs --allow-open-arguments";
    write_stateless(
        vm.project(),
        "rename.toml",
        &format!("share/busybox {places} -- sh -c *"),
    );
    let script = "for top in /tmp/hoard /tmp/linuxs /tmp; do
        mkdir $top/old; cd $top/old; mv $top/old $top/new; mkdir $top/old; : >file; ls $top/old; ls $top/new; pwd -P
    done";
    let run =
        "mkdir /tmp/linuxs; veil run --manifest /mnt/share/rename.toml /mnt/share/busybox sh -c";
    let expected = "file\n/tmp/hoard/new\nfile\n/tmp/linuxs/new\nfile\n/tmp/new\n";
    assert_eq!(vm.sh(&format!("{run} '{script}'")).success(), expected);
}

#[test]
fn debians_programs_are_at_home_under_a_manifest() {
    let vm = boot_with_host_root(Project::new(), &[]);
    a_link_leads_to_a_program_that_finds_its_library_by_origin(&vm);
    refusals_come_once_and_name_what_matters(&vm);
    sqlite_shares_its_write_ahead_log(&vm);
}

fn a_link_leads_to_a_program_that_finds_its_library_by_origin(vm: &Vm) {
    let home = vm.project().share().join("home");
    fs::create_dir(&home).unwrap();
    compile(
        "library.c",
        &home.join("libanswer.so"),
        &["-shared", "-fPIC", "-DLIBRARY=42"],
    );
    let folder = format!("-L{}", home.display());
    compile(
        "library.c",
        &home.join("program"),
        &[&folder, "-lanswer", "-Wl,-rpath,$ORIGIN"],
    );
    symlink("home/program", vm.project().share().join("link")).unwrap();
    write_manifest(vm.project(), "link.toml", "share/link");
    let outcome = on_host_root(
        vm,
        "veil run --manifest /mnt/share/link.toml /mnt/share/link",
    );
    assert_eq!((&*outcome.success(), &*outcome.stderr), ("42\n", ""));
}

fn refusals_come_once_and_name_what_matters(vm: &Vm) {
    write_manifest(vm.project(), "ls.toml", "/bin/ls -- ...");
    let outcome = on_host_root(
        vm,
        "veil run --manifest /mnt/share/ls.toml /bin/ls -d / /etc/passwd /etc/passwd",
    );
    let refusals = Vec::from_iter(outcome.stderr.lines().filter(|it| it.starts_with("veil:")));
    assert_eq!(
        refusals,
        ["veil: refused /etc/passwd: the manifest does not allow this statx"]
    );

    let modules = vm.project().share().join("modules");
    fs::create_dir(&modules).unwrap();
    for name in ["present.py", "absent.py"] {
        fs::write(modules.join(name), "").unwrap();
    }
    let pins = "--pin /usr/lib/python3.11/encodings --pin /usr/lib/python3.11/os.py --pin share/modules/present.py";
    write_manifest(
        vm.project(),
        "python.toml",
        &format!("python3 {pins} --start-in share/modules -- -Sc *"),
    );
    let import = |name| {
        on_host_root(
            vm,
            &format!("veil run --manifest /mnt/share/python.toml python3 -Sc 'import {name}'"),
        )
    };
    let present = import("present");
    assert!(
        present.status == 0 && !present.stderr.contains("hides"),
        "{present:?}"
    );
    import("absent").ends_with(
        1,
        "listed /mnt/share/modules, where the manifest hides absent.py",
    );
}

fn sqlite_shares_its_write_ahead_log(vm: &Vm) {
    let options = "/bin/sh --runs sqlite3 --protect /tmp/wal=sealed --allow-open-arguments -- -c *";
    write_stateless(vm.project(), "wal.toml", options);
    let run =
        |script: &str| format!("veil run --manifest /mnt/share/wal.toml /bin/sh -c '{script}'");
    let sqlite = "sqlite3 -cmd .timeout\\ 600000 /tmp/wal/db";
    let writers = format!(
        "{sqlite} 'pragma journal_mode = wal; create table t(n)'
        for it in 1 2 3; do for n in 1 2 3; do echo \"insert into t values($it);\"; done | {sqlite} & done; wait"
    );
    assert_eq!(
        on_host_root(vm, &run(&writers.replace('\'', "\""))).success(),
        "wal\n"
    );

    // A second run cannot share the first one's memory, so it must not get the log meanwhile.
    let count = format!("{sqlite} \"select sum(n) from t\"");
    let holder = run(&format!(
        "{{ echo \"insert into t values(100); select 1;\"; while :; do :; done; }} | {sqlite}"
    ));
    let process = on_host_root(
        vm,
        &format!("setsid {holder} >/mnt/share/held 2>&1 & echo $!"),
    )
    .success();
    let held = vm.project().share().join("held");
    wait_until("the first run had written", || {
        held.metadata().is_ok_and(|it| it.len() > 0)
    });
    on_host_root(vm, &run(&count))
        .ends_with(10, "another run of the manifest has a shared mapping");
    vm.sh(&format!("kill -9 -{process}")).success();
    wait_until("the first run had gone", || {
        on_host_root(vm, &run(&count)).text() == "118\n"
    });
}
