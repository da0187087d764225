//! An ordinary process that creates enclaves and calls their entry points.

use std::path::PathBuf;
use std::process::Command;

use veil_tests::{Outcome, Project, Vm, checkout, install_tree};

use crate::{c_file, outside, predicted, run_outside};

/// With this machine's own compiler and C library.
fn share_caller(project: &Project, name: &str, source: &str) -> PathBuf {
    let (folder, program) = (
        install_tree().join("share/veil/sdk/caller"),
        project.share().join(name),
    );
    let mut cc = Command::new("cc");
    cc.args(["-static", "-Wall", "-Werror", source, "-lveil-caller", "-o"])
        .arg(&program);
    cc.arg("-I")
        .arg(&folder)
        .arg("-L")
        .arg(&folder)
        .current_dir(checkout());
    Outcome::of(cc).success();
    program
}

fn share_entries(project: &Project, name: &str, option: &str) -> PathBuf {
    project.share_enclave(name, [&c_file("entries"), "--veil-library", option])
}

#[test]
fn a_process_calls_declared_entry_points() {
    let vm = Vm::shared();
    share_caller(vm.project(), "caller", &c_file("caller"));
    let library = share_entries(vm.project(), "entries", "-Wl,--gc-sections");
    assert_eq!(
        vm.sh("cd /mnt/share; ./caller ./entries").success(),
        predicted(&library)
    );

    share_entries(vm.project(), "two-threads", "--veil-threads=2");
    let refused = vm.sh("cd /mnt/share; ./caller ./two-threads");
    refused.ends_with(1, "enclave (Resource temporarily unavailable)");
}

#[test]
fn without_veil_a_library_loads_only_if_told_to() {
    let project = Project::new();
    let caller = share_caller(&project, "caller", &c_file("caller"));
    let library = share_entries(&project, "entries", "-g");
    let [mut told, mut untold] = [outside(&caller), Command::new(&caller)];
    told.arg(&library);
    untold.arg(&library);
    assert_eq!(Outcome::of(told).success(), "");
    Outcome::of(untold).ends_with(1, "enclave (No such device)");
    run_outside(&library).ends_with(2, "load it with veil_enclave_create");
}

#[test]
fn the_example_finds_the_number() {
    let vm = Vm::shared();
    share_caller(vm.project(), "player", "examples/library/player.c");
    vm.project()
        .share_enclave("dice", ["--veil-library", "examples/library/dice.c"]);
    let game = vm.sh("cd /mnt/share; ./player ./dice").success();
    assert!(
        game.ends_with(": right\n") && game.lines().count() <= 9,
        "{game}"
    );
}
