//! The optional calls under a manifest.

use veil_tests::{Outcome, Vm};

use crate::vm;

const PROGRAM: &str = "/tmp/native/optional";
const ABSENT: &str = "Function not implemented";

fn run(vm: &Vm, manifest: &str, attempts: &str) -> Outcome {
    let command = format!("veil run --manifest /tmp/policy.toml {PROGRAM} {attempts}");
    let script = format!("mkdir -p /tmp/hidden; cat >/tmp/policy.toml; {command}");
    vm.sh_with_input(&script, format!("version = 1\n{manifest}").as_bytes())
}

fn confined(rules: &str) -> String {
    format!("profile = 'confined'\n[confine]\nread = ['/tmp']\n{rules}")
}

#[test]
fn a_confined_program_has_only_the_optional_calls_that_are_granted() {
    let vm = vm();
    let plain = run(&vm, &confined(""), "capget size");
    assert_eq!(plain.success(), format!("{ABSENT}\nNot a tty\n"));
    let reports = Vec::from_iter(plain.stderr.lines());
    assert!(
        matches!(reports[..], [call, command]
            if call.contains("denied capget(") && command.contains("denied ioctl[FIGETBSZ](")),
        "{reports:?}"
    );

    let grants = confined("grant = ['capget', 'ioctl[FIGETBSZ]', 'ioprio_set']");
    let granted = run(&vm, &grants, "capget size priority_of_self");
    assert_eq!(
        (&*granted.success(), &*granted.stderr),
        ("done\ndone\ndone\n", "")
    );
    let of_another = run(&vm, &grants, "priority_of_init");
    assert_eq!(of_another.success(), "Operation not permitted\n");
    assert_eq!(run(&vm, "", "priority_of_init").success(), "done\n");
    run(&vm, &confined("grant = ['mount']"), "mount").ends_with(126, "can never");
}

#[test]
fn no_optional_call_gets_around_a_manifest() {
    let vm = vm();
    assert_eq!(run(&vm, "", "mount handle").success(), "done\ndone\n");
    let hash = &vm.sh(&format!("sha256sum {PROGRAM}")).success()[..64];
    let pinned =
        format!("program = '{PROGRAM}'\narguments = ['...']\n[pinned]\n'{PROGRAM}' = '{hash}'");
    for manifest in [pinned.clone(), confined("")] {
        let output = run(&vm, &manifest, "mount handle").success();
        let refusals = [ABSENT, "Operation not permitted"];
        assert_eq!(
            output.lines().filter(|it| refusals.contains(it)).count(),
            2,
            "{output}"
        );
    }
    assert_eq!(run(&vm, &pinned, "capget").success(), "done\n");
}
