//! Linux commands a pinned program only in the ways that its manifest names.

use std::fs;

use veil_tests::Vm;

use crate::{SECRET, compile, on_host_root, share_busybox, write_manifest, write_stateless};

/// Plays a Linux that has put a command behind every descriptor and device.
const HOSTILE: &str = r#"mkdir -p /tmp/inputs; cd /tmp/inputs
    for it in input 1 2 tty null urandom; do yes ! | tr -d '\n' | head -c 9000 >$it; done
    for it in tty null urandom; do mount --bind $it /dev/$it; done
    "$@" /mnt/share/reader /tmp/inputs/report <input 1<>1 2<>2 8<. 9<input 70<input
    cat report"#;

#[test]
fn a_pinned_program_gets_only_the_inputs_that_its_manifest_names() {
    let vm = Vm::shared();
    let share = vm.project().share();
    compile("reader.c", &share.join("reader"), &["-static"]);
    fs::write(share.join("hostile.sh"), HOSTILE).unwrap();
    let ways = |launcher: &str| {
        let outcome = vm.sh(&format!("unshare -m sh /mnt/share/hostile.sh {launcher}"));
        outcome.success().replace('\n', " ")
    };
    let named = |options: &str| {
        let options = format!("share/reader --write /tmp/inputs {options} -- /tmp/inputs/report");
        write_manifest(vm.project(), "reader.toml", &options);
        ways("veil run --manifest /mnt/share/reader.toml")
    };
    let (memory, own) = (
        "shared-file",
        "own-memfd own-segment own-memory own-pipe output ",
    );
    let all = "stdin proc stdout folder tty 0:10 1:10 2:10 9:10 70:10";
    assert!(ways("").contains("random"));
    assert_eq!(ways("veil run"), format!("{all} {memory} {own}"));
    assert_eq!(named(""), own);
    assert_eq!(named("--stdin"), format!("stdin proc 0:10 {own}"));
    let others = named("--descriptor 70 --write /dev/tty --shared-memory");
    assert_eq!(others, format!("tty 70:10 {memory} {own}"));

    let run = "veil run --manifest /mnt/share/reader.toml /mnt/share/reader /tmp/inputs/report";
    vm.sh(run).ends_with(126, "names 70, which is not open");
    named("");
    let refused = vm.sh(&format!("{run} </tmp/inputs/input"));
    for cure in ["`stdin = true`", "`shared-memory = true`", "`paths`"] {
        refused.ends_with(0, cure);
    }
}

#[test]
fn a_shell_keeps_its_own_pipes_while_its_input_is_closed() {
    let vm = Vm::shared();
    share_busybox(&vm);
    let options = "share/busybox -- sh -c *";
    write_manifest(vm.project(), "pipes.toml", options);
    let run = "veil run --manifest /mnt/share/pipes.toml /mnt/share/busybox sh -c";
    let script = "cat; echo own | cat | cat /dev/stdin; read line || echo ended >/dev/stdout";
    let outcome = vm.sh(&format!("echo linux | {run} '{script}' | cat"));
    assert_eq!(outcome.success(), "own\nended\n");
}

/// Needs a VM with the host's root, for Debian's sqlite3.
pub fn sqlite_keeps_its_database_from_linux(vm: &Vm) {
    vm.project()
        .veilctl(["files", "new-key", "db.key"])
        .success();
    for (name, option) in [("open", "--stdin"), ("closed", "")] {
        let options = format!("sqlite3 --protect /tmp/shop=provisioned {option} -- /tmp/shop/*");
        write_stateless(vm.project(), &format!("{name}.toml"), &options);
        let provision =
            format!("enclave provision --manifest share/{name}.toml --name shop db.key");
        vm.veilctl(provision.split(' ')).success();
    }
    let run = |name: &str, input: &str, arguments: &str| {
        let run = format!("veil run --manifest /mnt/share/{name}.toml sqlite3");
        on_host_root(vm, &format!("echo \"{input}\" | {run} {arguments}"))
    };
    let create = format!("create table t as select '{SECRET}' as a;");
    run("open", &create, "/tmp/shop/db").success();
    assert!(
        run("open", ".dump", "/tmp/shop/db")
            .success()
            .contains(SECRET)
    );
    assert_eq!(run("closed", ".dump", "/tmp/shop/db").success(), "");
    run("closed", "", "/tmp/shop/db .dump").ends_with(126, "allows no argument 2");
    run("closed", "", "/tmp/shop/../../dev/fd/9/x.db 9</tmp").ends_with(126, "never `..`");
}

#[test]
fn the_generator_protects_nothing_for_a_program_that_linux_can_command() {
    let project = veil_tests::Project::new();
    let generate = |rest: &str| {
        let command = format!("enclave manifest sqlite3 --protect /srv/db {rest}");
        project.veilctl(command.split_whitespace())
    };
    let closed = generate("").success();
    assert!(closed.contains("arguments = []") && closed.contains("key = \"signer\""));
    generate("-- /srv/db/*").success();
    for open in ["-- ...", "-- /srv/db/a *", "-- /srv/*", "--env LD_PRELOAD"] {
        generate(open).ends_with(1, "--allow-open-arguments");
        generate(&format!("--allow-open-arguments {open}")).success();
    }
}
