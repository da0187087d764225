use std::process::{Command, ExitCode};

use anyhow::Result;
use serde_json::json;
use veil_launcher::{Check, Host};

use super::print;
use crate::project::{QEMU, installed};

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Succeeds only if `veilctl run` can use KVM.
pub fn run(options: &Options) -> Result<ExitCode> {
    let qemu = check_qemu();
    let can_emulate = qemu.ok;
    let checks = Vec::from_iter(Host::this().checks().into_iter().chain([qemu]));
    let (accel, verdict) = match (checks.iter().all(|check| check.ok), can_emulate) {
        (true, _) => (Some("kvm"), "will use KVM, on SEV-SNP hardware"),
        // The first check is of the processor.
        (false, true) if checks[0].ok => (
            None,
            "needs --accel emulator. For KVM, mend the first thing that is missing",
        ),
        (false, true) => (
            Some("emulator"),
            "will use the emulator. For KVM, mend the first thing that is missing",
        ),
        (false, false) => (None, "cannot start a VM"),
    };

    if options.json {
        print(format_args!(
            "{:#}",
            json!({"accel": accel, "checks": checks})
        ))?;
    } else {
        for check in &checks {
            let state = if check.ok { "ok" } else { "missing" };
            print(format_args!(
                "{:<11}{state:<9}{}",
                check.part, check.finding
            ))?;
            if let Some(advice) = check.advice {
                print(format_args!("{:<20}{advice}", ""))?;
            }
        }
        print(format_args!("\n`veilctl run` {verdict}."))?;
    }
    Ok(ExitCode::from(u8::from(accel != Some("kvm"))))
}

fn check_qemu() -> Check {
    const PART: &str = "qemu";
    const ADVICE: &str =
        "install Veil's .deb or tarball, or run `cargo xtask install --prefix DIR`";
    let Ok(program) = installed(QEMU) else {
        return Check::failed(PART, "this veilctl came without Veil's QEMU", ADVICE);
    };
    let name = program.display();
    let mut command = Command::new(&program);
    match command.args(["-object", "sev-snp-guest,help"]).output() {
        Ok(output) if String::from_utf8_lossy(&output.stdout).contains("vmpls=") => {
            Check::passed(PART, format!("{name} has KVM with VMPLs, and the emulator"))
        }
        // The status of a program that the dynamic linker cannot complete.
        Ok(output) if output.status.code() == Some(127) => Check::failed(
            PART,
            String::from_utf8_lossy(&output.stderr).trim(),
            "install the packages libglib2.0-0 and libslirp0",
        ),
        Ok(_) => Check::failed(PART, format!("{name} lacks KVM with VMPLs"), ADVICE),
        Err(error) => Check::failed(PART, format!("cannot start {name}: {error}"), ADVICE),
    }
}
