//! What a manifest pins and allows. Each refusal has a control without the manifest, or before the
//! change.

use std::fs;

use veil_tests::{Outcome, Project, Vm};

use crate::{boot_with_host_root, compile, on_host_root, share_busybox, write_manifest};

#[test]
fn a_changed_program_or_library_is_refused_by_name() {
    let project = Project::new();
    let share = project.share();
    fs::create_dir(share.join("lib")).unwrap();
    let library = share.join("lib/libanswer.so");
    let build = |define| compile("library.c", &library, &["-shared", "-fPIC", define]);
    build("-DLIBRARY=42");
    let folder = format!("-L{}/lib", share.display());
    let flags = [&folder, "-lanswer", "-Wl,-rpath,$ORIGIN/lib"];
    compile("library.c", &share.join("program"), &flags);
    write_manifest(&project, "m.toml", "share/program");

    let vm = boot_with_host_root(project, &[]);
    let pinned = "veil run --manifest /mnt/share/m.toml /mnt/share/program";
    let first = on_host_root(&vm, pinned);
    assert_eq!((&*first.success(), &*first.stderr), ("42\n", ""));

    vm.sh("cp /mnt/share/lib/libanswer.so /tmp").success();
    build("-DLIBRARY=13");
    let unpinned = on_host_root(&vm, "veil run /mnt/share/program");
    assert_eq!(unpinned.success(), "13\n");
    let refused = on_host_root(&vm, pinned);
    refused.ends_with(
        127,
        "refused /mnt/share/lib/libanswer.so: it is not the file",
    );

    vm.sh("cd /mnt/share; cp lib/libanswer.so /tmp/other.so; cp /tmp/libanswer.so lib")
        .success();
    let preloaded = |command| on_host_root(&vm, &format!("LD_PRELOAD=/tmp/other.so {command}"));
    assert_eq!(preloaded("veil run /mnt/share/program").success(), "13\n");
    assert_eq!(preloaded(pinned).success(), "42\n");

    vm.sh("echo >>/mnt/share/program").success();
    on_host_root(&vm, pinned).ends_with(126, "refused /mnt/share/program: it is not the file");
}

fn shell(vm: &Vm, script: &str) -> Outcome {
    let run = "veil run --manifest /mnt/share/sh.toml /mnt/share/busybox sh -c";
    vm.sh(&format!("A=1 B=2 {run} '{script}'"))
}

fn prepare(vm: &Vm) {
    share_busybox(vm);
    let files = "cd /mnt/share; mkdir -p rules in out; echo right >rules/a; echo input >in/a";
    vm.sh(files).success();
    let options = "share/busybox --pin share/rules --read share/in --write share/out \
                   --env A --env C=3 --start-in share -- sh -c *";
    write_manifest(vm.project(), "sh.toml", options);
}

#[test]
fn only_what_the_manifest_names_is_within_reach() {
    let vm = Vm::shared();
    prepare(&vm);
    let allowed = "echo $A$B$C; pwd; cat in/a rules/a >out/a; cd out; cat a ../none; ls ..; ls /";
    let expected = "13 /mnt/share input right busybox in out rules mnt ";
    let outcome = shell(&vm, allowed);
    assert_eq!(outcome.success().replace('\n', " "), expected);
    assert!(outcome.stderr.contains("No such file"), "{outcome:?}");

    let attempts = [
        ("true </etc/passwd", "/etc/passwd"),
        ("true <out/../../../etc/group", "/etc/group"),
        ("echo right >rules/a", "/mnt/share/rules/a"),
        ("true >in/b", "/mnt/share/in/b"),
        ("mv out/a in/c", "/mnt/share/in/c"),
        ("out/true", "/mnt/share/out/true"),
    ];
    let script = attempts.map(|(it, _)| format!("{it} && echo done\n"));
    vm.sh("cp /bin/busybox /mnt/share/out/true").success();
    let refused = shell(&vm, &script.concat());
    assert_eq!(refused.text(), "");
    assert_eq!(refused.stderr.matches("not permitted").count(), 6);
    for (_, path) in attempts {
        let line = format!("refused {path}: the manifest does not allow");
        assert!(refused.stderr.contains(&line), "{refused:?}");
    }
    let control = format!("cd /mnt/share; veil run sh -c '{}'", script.concat());
    assert_eq!(vm.sh(&control).success(), "done\n".repeat(6));
    let log = vm.veilctl(["log", "fetch"]).success();
    assert!(log.contains(r#"op=veil-denied res=failed call=openat "/etc/passwd""#));

    let run = "veil run --manifest /mnt/share/sh.toml";
    for (command, words) in [
        ("busybox true", r#"wants argument 1 like "sh", not "true""#),
        ("busybox sh -c", "wants an argument 3"),
        ("busybox sh -c : more", "allows no argument 4"),
        ("/bin/sh sh -c :", "refused /bin/sh"),
    ] {
        vm.sh(&format!("{run} {command}")).ends_with(126, words);
    }
}

#[test]
fn a_file_that_changes_after_its_check_is_read_as_it_was_checked() {
    let vm = Vm::shared();
    prepare(&vm);
    let change = "cd /mnt/share; rm -f out/go
        (until [ -e out/go ]; do sleep 0.1; done; echo wrong >rules/a; rm out/go) &";
    let script = "exec 3<rules/a; : >out/go; while [ -e out/go ]; do sleep 0.1; done
        cat <&3; cat rules/a";
    vm.sh(change).success();
    let outcome = shell(&vm, script);
    outcome.ends_with(1, "refused /mnt/share/rules/a: it is not the file");
    assert_eq!(outcome.text(), "right\n");

    vm.sh(&format!("echo right >/mnt/share/rules/a; {change}"))
        .success();
    let control = vm.sh(&format!("cd /mnt/share; veil run sh -c '{script}'"));
    assert_eq!(control.success(), "wrong\nwrong\n");
}
