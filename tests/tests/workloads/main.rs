//! Outside programs, built with no change by `veil-cc`, give in enclaves what they give natively.

mod batch;
mod servers;

use veil_tests::{PosixSuite, Vm, time_limit};

const KINDS: [&str; 2] = ["native", "enclave"];

fn share(vm: &Vm, program: &str) {
    for kind in KINDS {
        let fixture = format!("workloads/{kind}/{program}");
        vm.project()
            .share_fixture(&format!("{program}.{kind}"), fixture);
    }
}

/// Runs `script` in an empty folder for each build of `program`, which it has as `$program`. Both
/// must succeed and print the same, which is returned.
#[track_caller]
fn same_output(vm: &Vm, program: &str, script: &str) -> String {
    share(vm, program);
    let [native, enclave] = KINDS.map(|kind| {
        let start = format!("set -e; program=/mnt/share/{program}.{kind}; cd \"$(mktemp -d)\"");
        vm.sh(&format!("{start}\n{script}\nrm -r \"$PWD\""))
            .success()
    });
    assert_eq!(enclave, native);
    native
}

#[test]
fn the_posix_tests_that_pass_natively_pass_in_enclaves() {
    let seconds = 3 * time_limit().as_secs();
    let vm = Vm::boot(["--timeout", &seconds.to_string()]);
    let suite = PosixSuite::run_natively(&vm);
    suite.run("enclave", "").require_percent(90, 85);
    suite.run("native", "veil run").require_percent(95, 90);
}
