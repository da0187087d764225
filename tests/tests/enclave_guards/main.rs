//! Enclaves against a fallen kernel, a bad host, each other, wrong use of the driver, and a lack of
//! memory. Each attempt has a control: the same action succeeds where it is allowed.
//!
//! Most tests use the bare enclave in guest/inside.c, which has no runtime to hold it back.

mod by_hand;
mod host;
mod kernel;
mod numbers;
mod probe;
mod programs;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use serde_json::Value;
use veil_tests::{Outcome, Vm, checkout, install_tree, wait_until};

const SOURCES: &str = "tests/tests/enclave_guards/guest";

fn gcc(folder: &Path, options: &str, sources: &[&str], output: &str) {
    let mut gcc = Command::new("gcc");
    gcc.args("-O1 -s -static -Wall -Werror -I.".split(' '));
    gcc.args(options.split(' ')).args(["-o", output]);
    gcc.args(sources.iter().map(|it| checkout().join(SOURCES).join(it)));
    gcc.current_dir(folder);
    Outcome::of(gcc).success();
}

/// A folder with `probe`, and the bare enclave as `inside.bin`.
fn built() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("enclave-guards");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("numbers.h"), numbers::header()).unwrap();
        for header in ["veil.h", "veil_enc.h"] {
            let headers = install_tree().join("share/veil/linux/include/uapi/linux");
            fs::copy(headers.join(header), folder.join(header)).unwrap();
        }
        let script = checkout().join(SOURCES).join("inside.ld");
        fs::copy(script, folder.join("inside.ld")).unwrap();
        let bare = format!(
            "-nostdlib -ffreestanding -fno-pie -no-pie -fno-stack-protector -mgeneral-regs-only \
             -Wl,--build-id=none,-Tinside.ld,-Ttext={:#x}",
            numbers::CODE
        );
        gcc(&folder, &bare, &["inside.c"], "inside.bin");
        let sources = [
            "probe.c",
            "running.c",
            "driving.c",
            "hostile.c",
            "memory.c",
            "sharing.c",
            "outsider.c",
        ];
        gcc(&folder, "-pthread -D_GNU_SOURCE", &sources, "probe");
        folder
    })
}

/// Puts a file of [`built`] in /tmp, unless it is there.
fn install(vm: &Vm, name: &str) {
    let shared = vm.project().share().join(name);
    if !shared.exists() {
        fs::copy(built().join(name), shared).unwrap();
        vm.sh(&format!("cp /mnt/share/{name} /tmp")).success();
    }
}

/// How many enclaves, frames and borrowed frames the service has.
fn holdings(vm: &Vm) -> [u64; 3] {
    status(vm, ["enclaves", "frames", "borrowed_frames"])
}

fn status<const N: usize>(vm: &Vm, keys: [&str; N]) -> [u64; N] {
    let status: Value = serde_json::from_str(&vm.sh("veil status --json").success()).unwrap();
    keys.map(|key| {
        let value = &status["services"]["enc"][key];
        let parse = || value.as_str().expect(key).parse().unwrap();
        value.as_u64().unwrap_or_else(parse)
    })
}

/// Gives orphans time to exit, and Linux time to update its statistics.
#[track_caller]
fn eventually(check: impl Fn() -> Result<(), String>) {
    let started = Instant::now();
    wait_until("a check passed", || {
        let result = check();
        let is_late = started.elapsed() > Duration::from_secs(60);
        assert!(result.is_ok() || !is_late, "{result:?}");
        result.is_ok()
    });
}

/// Every frame must come back, and the kernel must have had no complaint.
#[track_caller]
fn expect_nothing_left(vm: &Vm) {
    eventually(|| match holdings(vm) {
        [0, 0, 0] => Ok(()),
        left => Err(format!("the service still has {left:?}")),
    });
    let console = vm.console();
    for complaint in ["BUG", "WARNING", "Oops", "stall", "veil: the service"] {
        assert!(!console.contains(complaint), "{console}");
    }
}

/// The smallest VM in which Linux has room to work, with these further options.
fn small_vm<'a>(options: &'a [&'a str]) -> impl Iterator<Item: AsRef<OsStr>> {
    ["--memory", "256M"].iter().chain(options)
}
