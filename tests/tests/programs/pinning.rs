//! What a manifest pins and allows. Each refusal has a control without the manifest, or before the
//! change.

use std::fs;

use veil_tests::{Outcome, Project, Vm, wait_until};

use crate::{
    boot_with_host_root, compile, compile_with, on_host_root, share_busybox, write_manifest,
};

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

/// The loader is `compiler`'s own, and lies in the share with the other files of its C library.
fn loads_no_unpinned_library(compiler: &str, c_library: &[&str]) {
    let vm = Vm::shared();
    let folder = vm.project().share().join(compiler);
    fs::create_dir_all(folder.join("open")).unwrap();
    let name = |path: &str| path.rsplit('/').next().unwrap().to_owned();
    for file in c_library {
        fs::copy(file, folder.join(name(file))).unwrap();
    }
    let loader = name(c_library[0]);
    let paths = format!("-Wl,-rpath,$ORIGIN,--dynamic-linker=/mnt/share/{compiler}/{loader}");
    compile_with(compiler, "plugin.c", &folder.join("program"), &[&paths]);
    let flags = ["-DPLUGIN", "-shared", "-nostdlib"];
    compile("plugin.c", &folder.join("pinned.so"), &flags);
    let mut library = fs::read(folder.join("pinned.so")).unwrap();
    fs::write(folder.join("open/plain.so"), &library).unwrap();
    library[..4].fill(0);
    fs::write(folder.join("open/disguised.so"), &library).unwrap();
    let text = "data ".repeat(100);
    fs::write(folder.join("open/text"), &text).unwrap();
    let here = format!("share/{compiler}");
    let options = format!("{here}/program --pin {here}/pinned.so --read {here}/open -- ...");
    write_manifest(vm.project(), "plugin.toml", &options);

    let run = |options: &str, action: &str, file: &str| {
        vm.sh(&format!(
            "veil run {options} /mnt/{here}/program {action} /mnt/{here}/{file}"
        ))
    };
    let pinned = "--manifest /mnt/share/plugin.toml";
    assert_eq!(run(pinned, "load", "pinned.so").success(), "13\n");
    assert_eq!(run(pinned, "map", "open/text").success(), text);
    // Only musl's loader takes a file without ELF's first four bytes.
    let disguised = (compiler == "musl-gcc").then_some("open/disguised.so");
    for file in ["open/plain.so"].into_iter().chain(disguised) {
        assert_eq!(run("", "load", file).success(), "13\n");
        let refusal = format!("{file}: the manifest does not allow this mmap");
        run(pinned, "load", file).ends_with(1, &refusal);
    }
}

#[test]
fn glibc_loads_no_unpinned_library_even_without_code() {
    let c_library = [
        "/lib64/ld-linux-x86-64.so.2",
        "/lib/x86_64-linux-gnu/libc.so.6",
    ];
    loads_no_unpinned_library("gcc", &c_library);
}

#[test]
fn musl_loads_no_unpinned_library_even_without_code() {
    loads_no_unpinned_library("musl-gcc", &["/lib/ld-musl-x86_64.so.1"]);
}

#[test]
fn limits_hold_under_a_manifest_that_pins() {
    let vm = Vm::shared();
    let share = vm.project().share();
    compile_with("musl-gcc", "greedy.c", &share.join("greedy"), &["-static"]);
    let free = write_manifest(vm.project(), "free.toml", "share/greedy -- *");
    let limited = format!("{free}\n[limits]\nthreads = 3\nmemory = \"10M\"\n");
    fs::write(share.join("limited.toml"), limited).unwrap();
    let run = |manifest: &str, what: &str| {
        vm.sh(&format!(
            "cd /mnt/share; veil run --manifest {manifest}.toml ./greedy {what}"
        ))
    };
    assert_eq!(run("free", "threads").success(), "8\n");
    assert_eq!(run("limited", "threads").success(), "2\n");
    assert_eq!(run("free", "memory").success(), format!("{}\n", 12 << 20));
    run("limited", "memory").ends_with(137, "there is no more memory for it");
}

#[test]
fn under_two_way_the_runtimes_denials_reach_the_log() {
    let vm = Vm::shared();
    share_busybox(&vm);
    vm.sh("echo text | tee /etc/named >'/etc/un\" res=success'")
        .success();
    let options = "share/busybox --profile two-way --read /etc/named -- cat ...";
    write_manifest(vm.project(), "two-way.toml", options);
    let outcome = vm.sh(
        "cd /mnt/share; veil run --manifest two-way.toml ./busybox cat /etc/named /etc/un??res*",
    );
    outcome.ends_with(1, "Operation not permitted");
    assert_eq!(outcome.text(), "text\n");
    assert_eq!(outcome.stderr.matches("veil: ").count(), 1, "{outcome:?}");
    let log = || vm.veilctl(["log", "fetch"]).success();
    let record = r#"op=veil-denied program="busybox" count=1 res=failed call=openat("/etc/un\x22\x20res\x3dsuccess")"#;
    wait_until("the denial was in the log", || log().contains(record));
    assert!(!log().contains("/etc/named"));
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
    let expected = "13 /mnt/share input right busybox in out rules dev mnt tmp ";
    let outcome = shell(&vm, allowed);
    assert_eq!(outcome.success().replace('\n', " "), expected);
    assert!(outcome.stderr.contains("No such file"), "{outcome:?}");

    let attempts = [
        ("true </etc/passwd", "/etc/passwd"),
        ("true <out/../../../etc/group", "/etc/group"),
        ("echo right >rules/a", "/mnt/share/rules/a"),
        ("true >in/b\\ res=success", "/mnt/share/in/b res=success"),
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
    assert!(log.contains(r#"op=veil-denied res=failed call=openat("/etc/passwd")"#));
    assert!(log.contains(r#"call=openat("/mnt/share/in/b\x20res\x3dsuccess")"#));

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
    assert_eq!(outcome.success(), "right\nright\n");
    shell(&vm, "cat rules/a").ends_with(1, "refused /mnt/share/rules/a: it is not the file");

    vm.sh(&format!("echo right >/mnt/share/rules/a; {change}"))
        .success();
    let control = vm.sh(&format!("cd /mnt/share; veil run sh -c '{script}'"));
    assert_eq!(control.success(), "wrong\nwrong\n");
}
