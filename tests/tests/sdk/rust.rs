//! A Rust program as an enclave.

use std::fs;
use std::process::Command;

use veil_tests::{Outcome, Vm, checkout, veil_cc};

use crate::{outside, predicted};

const TARGET: &str = "x86_64-unknown-linux-musl";

#[test]
fn cargo_links_an_enclave_that_seals_and_attests() {
    let folder = checkout().join("target");
    let built = folder.join(TARGET).join("debug/visits");
    // Cargo does not know that the SDK may have changed.
    let outputs = fs::read_dir(built.with_file_name("deps"));
    for output in outputs.into_iter().flatten().flatten() {
        if output.file_name().to_string_lossy().starts_with("visits-") {
            fs::remove_file(output.path()).unwrap();
        }
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "build",
        "--target",
        TARGET,
        "--package",
        "veil-example-rust",
    ]);
    cargo.env(
        "CARGO_TARGET_X86_64_UNKNOWN_LINUX_MUSL_LINKER",
        veil_cc().get_program(),
    );
    cargo
        .env("CARGO_TARGET_DIR", &folder)
        .current_dir(checkout());
    Outcome::of(cargo).success();

    let vm = Vm::shared();
    let program = vm.project().share().join("visits");
    fs::copy(built, &program).unwrap();
    let mut ordinary = outside(&program);
    ordinary.current_dir(vm.project().path());
    Outcome::of(ordinary).ends_with(1, "not in an enclave");

    let visit = || vm.sh("cd /mnt/share; ./visits");
    let measurement = predicted(&program);
    assert_eq!(
        visit().success(),
        format!("hello, stranger\nvisit 1 to {measurement}\n")
    );
    assert_eq!(
        visit().success(),
        format!("hello, stranger\nvisit 2 to {measurement}\n")
    );
    vm.sh("echo >>/mnt/share/visits.sealed").success();
    visit().ends_with(1, "the sealed data was changed");
}
