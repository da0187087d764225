//! `veil run`: unmodified programs, their manifests, and protected directories.

mod approvals;
mod by_manifest;
mod debian;
mod deliveries;
mod examples;
mod family;
mod inputs;
mod lies;
mod loading;
mod moving;
mod owner;
mod pinning;
mod postgres;
mod protected;
mod transfers;

use std::fs;
use std::path::Path;
use std::process::Command;

use veil_tests::{Outcome, Project, Vm, checkout, stateless};

const SECRET: &str = "attack-at-dawn";

/// Makes /mnt/host ready for `veil run`, with the share at its usual place.
const PREPARE_HOST_ROOT: &str = "cp /usr/bin/veil /tmp/veil && mount -t tmpfs none /mnt/host/mnt &&
    mkdir /mnt/host/mnt/share && mount --bind /mnt/share /mnt/host/mnt/share";

/// A VM whose scripts can also run among this machine's own files.
fn boot_with_host_root(project: Project, options: &[&str]) -> Vm {
    let vm = Vm::boot_in(project, ["--host-root"].iter().chain(options));
    vm.sh(PREPARE_HOST_ROOT).success();
    vm
}

#[track_caller]
fn on_host_root(vm: &Vm, script: &str) -> Outcome {
    let script = script.replace('\'', r"'\''");
    let shell = "PATH=/tmp:$PATH chroot /mnt/host /bin/sh";
    vm.sh(&format!("{shell} -c '{script}'"))
}

/// Runs `script` with `$RUN` empty and then as `veil run`, and gives the output that both have.
#[track_caller]
fn same_as_native(run: impl Fn(&str) -> Outcome, script: &str) -> String {
    let [native, shielded] = ["", "veil run"].map(|it| run(&format!("RUN='{it}'\n{script}")));
    let parts = |it: &Outcome| (it.status, it.text(), it.stderr.clone());
    assert_eq!(parts(&shielded), parts(&native), "{script}");
    native.text()
}

/// Writes `name` in the share with `veilctl enclave manifest`, and gives its text.
#[track_caller]
fn write_manifest(project: &Project, name: &str, arguments: &str) -> String {
    let command = format!("enclave manifest --share share -o share/{name} {arguments}");
    project.veilctl(command.split_whitespace()).success();
    fs::read_to_string(project.share().join(name)).unwrap()
}

/// Like [`write_manifest`], for protected directories that open with no word from the owner.
#[track_caller]
fn write_stateless(project: &Project, name: &str, arguments: &str) {
    let command = format!("enclave manifest --share share {arguments}");
    let text = project.veilctl(command.split_whitespace()).success();
    fs::write(project.share().join(name), stateless(&text)).unwrap();
}

/// Compiles a C file of this folder with Debian's GCC and glibc.
#[track_caller]
fn compile(source: &str, output: &Path, flags: &[&str]) {
    compile_with("gcc", source, output, flags);
}

#[track_caller]
fn compile_with(compiler: &str, source: &str, output: &Path, flags: &[&str]) {
    let mut gcc = Command::new(compiler);
    gcc.args(["-O1", "-Wall", "-Werror", "-o"]).arg(output);
    gcc.arg(checkout().join("tests/tests/programs").join(source));
    gcc.args(flags);
    Outcome::of(gcc).success();
}

/// Also copies the guest's BusyBox to the share, where the owner can pin it.
fn share_busybox(vm: &Vm) {
    vm.sh("cp /bin/busybox /mnt/share/busybox").success();
}
