//! The forwarded system calls: against their native results, and against a kernel that lies.

mod policies;
mod tools;

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Once, OnceLock};

use veil_calls::Lie;
use veil_calls::table::{Forms, ROWS, Returns};
use veil_tests::{Outcome, SharedVm, Vm};

const PARTS: [&str; 14] = [
    "transfers",
    "descriptors",
    "files",
    "sockets",
    "polling",
    "clocks",
    "signals",
    "processes",
    "ipc",
    "privileges",
    "mounts",
    "whole_system",
    "disks",
    "devices",
];

fn sources(names: &[&str]) -> Vec<String> {
    let path = |name| format!("tests/tests/enclave_calls/{name}.c");
    names.iter().map(path).collect()
}

/// With the programs in /tmp/enclave and /tmp/native.
fn vm() -> SharedVm {
    static BUILT: Once = Once::new();
    let vm = Vm::shared();
    BUILT.call_once(|| {
        let project = vm.project();
        for folder in ["enclave", "native"] {
            std::fs::create_dir_all(project.share().join(folder)).unwrap();
        }
        let calls = [
            "transcript",
            "transfers",
            "files",
            "sockets",
            "processes",
            "ipc",
            "administration",
            "commands",
        ];
        for (name, files) in [("calls", &calls[..]), ("trusting", &["trusting"])] {
            project.share_enclave(&format!("enclave/{name}"), sources(files));
            project.share_native(&format!("native/{name}"), sources(files));
        }
        project.share_enclave("enclave/slow_socket", sources(&["slow_socket"]));
        project.share_native("native/optional", sources(&["optional"]));
        project.share_native("native/liar", sources(&["liar"]));
        let mut format = Command::new("/sbin/mke2fs");
        format.args(["-q", "-t", "ext4", "-O", "^has_journal,^metadata_csum"]);
        format.arg(project.share().join("native/image")).arg("2M");
        Outcome::of(format).success();
        vm.sh("cp -R /mnt/share/enclave /mnt/share/native /tmp && modprobe -a loop ext4")
            .success();
    });
    vm
}

fn transcript(vm: &Vm, launcher: &str, part: &str) -> String {
    let in_a_new_folder = "rm -rf /tmp/calls; mkdir /tmp/calls; cd /tmp/calls";
    let image = if part == "disks" {
        "cp /tmp/native/image ."
    } else {
        ":"
    };
    // The pipe is for calls that need a descriptor of the wrong kind.
    vm.sh(&format!(
        "{in_a_new_folder}; {image}; {{ timeout -s KILL 60 {launcher} {part}; echo status $?; }} | cat"
    ))
    .success()
}

fn native(vm: &Vm) -> &'static BTreeMap<&'static str, String> {
    static NATIVE: OnceLock<BTreeMap<&str, String>> = OnceLock::new();
    NATIVE.get_or_init(|| {
        PARTS
            .map(|part| (part, transcript(vm, "/tmp/native/calls", part)))
            .into()
    })
}

fn compare(vm: &Vm, launcher: &str, parts: &[&str]) {
    let mut differences = Vec::new();
    for part in parts {
        let expected = &native(vm)[part];
        assert!(expected.ends_with("status 0\n"), "{expected}");
        let found = transcript(vm, launcher, part);
        let pairs = expected.lines().zip(found.lines().chain(["nothing more"]));
        let differing = pairs.filter(|(expected, found)| expected != found);
        differences.extend(
            differing
                .take(10)
                .map(|(a, b)| format!("{part}: native  {a}\n{part}: enclave {b}")),
        );
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn results_and_errors_are_the_native_ones() {
    compare(&vm(), "/tmp/enclave/calls", &PARTS);
}

#[test]
fn so_they_are_for_an_unmodified_program() {
    compare(&vm(), "veil run /tmp/native/calls", &PARTS);
}

/// The other parts use what no confined program may.
#[test]
fn and_through_the_second_copy_of_a_confined_one() {
    let vm = vm();
    let policy = b"version = 1\nprofile = 'confined'\n[confine]\nwrite = ['/tmp/calls', '/dev']";
    vm.sh_with_input("cat >/tmp/policy.toml", policy).success();
    let launcher = "veil run --manifest /tmp/policy.toml /tmp/native/calls";
    compare(
        &vm,
        launcher,
        &["transfers", "descriptors", "files", "polling", "signals"],
    );
}

#[test]
fn every_call_and_command_of_the_table_is_compared() {
    const NEVER_FAIL: [&str; 9] = [
        "personality",
        "sync",
        "umask",
        "alarm",
        "sched_yield",
        "setfsuid",
        "setfsgid",
        "eventfd",
        "inotify_init",
    ];
    /// Their cases are not named in C.
    const BY_RULE: [&str; 11] = [
        "setsockopt",
        "getsockopt",
        "clock_nanosleep",
        "unshare",
        "personality",
        "name_to_handle_at",
        "reboot",
        "sysfs",
        "kcmp",
        "landlock_create_ruleset",
        "lsm_get_self_attr",
    ];
    /// Their success would disturb the other tests, or needs what the guest lacks.
    const ONLY_FAIL: [&str; 6] = [
        "clock_settime",
        "init_module",
        "finit_module",
        "delete_module",
        "process_mrelease",
        "lsm_set_self_attr",
    ];
    let vm = vm();
    let mut missing = Vec::new();
    for row in ROWS {
        let start = format!("{}(", row.name);
        let lines = || {
            native(&vm)
                .values()
                .flat_map(|it| it.lines())
                .filter(|it| it.starts_with(&start))
        };
        let succeeds =
            |words: &str| lines().any(|it| it.contains(") gives ") && it.contains(words));
        let returns = row.all_forms().next().unwrap().returns;
        let is_left_out = lines().any(|it| it.ends_with("Function not implemented"));
        let only_fails = matches!(returns, Returns::Never) || ONLY_FAIL.contains(&row.name);
        if !succeeds("") && !only_fails && !is_left_out {
            missing.push(format!("a result of {}", row.name));
        }
        let can_fail = !matches!(returns, Returns::Id) && !NEVER_FAIL.contains(&row.name);
        if can_fail && !lines().any(|it| it.contains(") fails: ")) {
            missing.push(format!("an error of {}", row.name));
        }
        if matches!(row.forms, Forms::ByCommand { .. }) && !BY_RULE.contains(&row.name) {
            let names =
                |line: &str, name| line.split(['(', ')', ',', ' ']).any(|word| word == name);
            let unused = row
                .all_forms()
                .filter(|form| !lines().any(|line| names(line, form.name)));
            missing.extend(unused.map(|form| format!("{} {}", row.name, form.name)));
        }
    }
    assert_eq!(missing, [""; 0]);
}

#[test]
fn an_empty_buffer_may_point_anywhere() {
    let found = transcript(&vm(), "/tmp/enclave/calls", "transfers");
    for line in [
        "write(fd, 1, 0) gives 0\n",
        "writev(fd, empty, 2) gives 0\n",
        "write(fd, 1, 1) fails: Bad address\n",
        "status 0\n",
    ] {
        assert!(found.contains(line), "{line}{found}");
    }
}

#[test]
fn a_vectored_write_to_a_slow_socket_leaves_no_holes() {
    assert_eq!(
        vm().sh("/tmp/enclave/slow_socket").success(),
        "4194299 bytes, unchanged\n"
    );
}

/// Gives the enclave's outcome. As controls, the lie fools a native program, and the supervisor
/// alone disturbs no enclave.
fn lied_to(vm: &Vm, lie: &str, truth: i64, believed: i64) -> Outcome {
    let run = |rest: &str| {
        vm.sh(&format!(
            "VEIL_CALLS=sync /tmp/native/liar {lie} /tmp/{rest}"
        ))
    };
    assert_eq!(
        run("native/trusting").success(),
        format!("{believed}\n"),
        "{lie}"
    );
    assert_eq!(
        run("enclave/trusting honest").success(),
        format!("{truth}\n"),
        "{lie}"
    );
    run("enclave/trusting")
}

#[test]
fn a_lie_ends_the_enclave_and_is_named() {
    let vm = vm();
    for (lie, truth, believed, name) in [
        ("count", 4, 9, Lie::CountTooLong),
        ("errno", 4, -1, Lie::ImpossibleError),
        ("descriptor", 5, 1, Lie::DescriptorInUse),
        ("entry", 24, 0, Lie::BadDirectoryEntry),
        ("address", 2, 4000, Lie::BadLength),
        ("control", 20, 4000, Lie::BadControlMessage),
        ("rights", 5, 1, Lie::DescriptorInUse),
    ] {
        let outcome = lied_to(&vm, lie, truth, believed);
        outcome.ends_with(137, &format!("its enclave ended: {name}"));
        assert_eq!(outcome.text(), "");
    }
}

#[test]
fn a_pointer_into_the_enclave_never_reaches_the_program() {
    assert_eq!(lied_to(&vm(), "pointer", 7, 0x40_0000).success(), "0\n");
}

#[test]
fn an_epoll_instance_never_gives_the_data_of_another() {
    assert_eq!(lied_to(&vm(), "instance", 7, 9).success(), "0\n");
}
