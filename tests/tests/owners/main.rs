//! What the owner of an enclave and the client of a vault do: measure, verify, provision and seal.

mod evidence;
mod handover;
mod sealing;
mod tls;
mod updates;
mod vault;

use std::path::PathBuf;
use std::process::Command;

use veil_tests::{Outcome, Project, Vm};

const ENOKEY: i32 = 126;
const EBADMSG: i32 = 74;

/// `release` changes the measurement.
fn share_keeper(project: &Project, name: &str, release: &str, flags: &[&str]) -> PathBuf {
    let release = format!("-DRELEASE=\"{release}\"");
    project.share_enclave(
        name,
        [&["tests/tests/owners/keeper.c", &release], flags].concat(),
    )
}

/// Runs a program of the share.
fn keeper(vm: &Vm, command: &str, input: &[u8]) -> Outcome {
    vm.sh_with_input(&format!("/mnt/share/{command}"), input)
}

#[track_caller]
fn bytes(outcome: Outcome) -> Vec<u8> {
    outcome.success();
    outcome.stdout
}

fn openssl(project: &Project, arguments: &str) -> Command {
    let mut openssl = Command::new("openssl");
    openssl.args(words(arguments)).current_dir(project.path());
    openssl
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split_whitespace()
}
