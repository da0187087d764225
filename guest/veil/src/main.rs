//! `veil`, the command inside the guest.

mod agent;
mod console;
mod device;
mod disks;
mod folders;
mod handover;
mod init;
mod relay;
mod run;
mod shutdown;
mod sigpipe;
mod status;
mod systemd;

use std::env;
use std::io::{self, Read, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use veil_abi::call::MAX_PAYLOAD;

use crate::device::Device;
use crate::status::Status;

/// Reaches Veil's services from inside the guest
#[derive(Parser)]
#[command(name = "veil", version)]
enum Command {
    /// Show the levels, the services and their state
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Run an unmodified program in an enclave
    Run(run::Options),
    /// Wait for a secret from the owner, and print it. That works once in each boot
    Take(handover::TakeOptions),
    /// Give the owner standard input under a name, which then keeps it for this boot
    Publish {
        /// Up to 32 letters, digits, - and _
        name: String,
    },
    /// Call a service with standard input as the request, and print its reply
    Call {
        /// A name that `veil status` shows, or a number
        service: String,
        /// The number of the call
        #[arg(value_parser = parse_number)]
        call: u32,
    },
    /// Carry the owner's channel between TCP and VMPL1
    Relay,
    /// Be the first process: start the relay and /etc/veil/run, and shut down when asked
    Init {
        /// Also run the command that the host sends
        #[arg(long)]
        agent: bool,
        /// Start nothing but the relay until this child has ended
        #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
        after: Option<i32>,
    },
    /// Run the command that the host sends, as a service of systemd
    #[command(hide = true)]
    Agent,
    /// Wait until systemd has started its units, or is stuck
    #[command(hide = true)]
    AwaitBoot,
    /// Open and mount the encrypted data disks
    #[command(hide = true)]
    OpenDisks,
    /// Report a unit that the boot needs, if systemd says that it has failed
    #[command(hide = true)]
    AfterUnit { name: String },
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Status { json } => print_status(json),
        Command::Call { service, call } => make_call(&service, call),
        Command::Run(options) => return run::run(&options),
        Command::Take(options) => handover::take(&options),
        Command::Publish { name } => handover::publish(&name),
        Command::Relay => relay::run(),
        Command::Init { agent, after } => init::run(agent, after),
        Command::AwaitBoot => {
            systemd::await_boot(io::stderr());
            Ok(())
        }
        Command::OpenDisks => {
            disks::open_all().inspect_err(|it| console::announce_failed_boot(&format!("{it:#}")))
        }
        Command::AfterUnit { name } => {
            if env::var("SERVICE_RESULT").is_ok_and(|it| it != "success") {
                console::announce_failed_boot(&format!("{name} did not succeed"));
            }
            Ok(())
        }
        Command::Agent => init::run_as_service(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            complain(&error);
            ExitCode::FAILURE
        }
    }
}

/// Prints an error. The first process must not panic if the console is gone.
fn complain(error: &anyhow::Error) {
    let _ = io::stderr().write_all(format!("veil: {error:#}\n").as_bytes());
}

fn parse_number(text: &str) -> Result<u32, std::num::ParseIntError> {
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    }
}

fn print_status(json: bool) -> Result<()> {
    let status = Status::fetch(&Device::open()?)?;
    let text = if json {
        format!("{:#}\n", status.to_json())
    } else {
        status.to_string()
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn make_call(service: &str, call: u32) -> Result<()> {
    let device = Device::open()?;
    let id = match parse_number(service) {
        Ok(id) => id,
        Err(_) => Status::fetch(&device)?.service_id(service)?,
    };
    let mut request = Vec::new();
    let mut input = io::stdin().take(MAX_PAYLOAD as u64 + 1);
    input.read_to_end(&mut request)?;
    ensure!(
        request.len() <= MAX_PAYLOAD,
        "a request has at most {MAX_PAYLOAD} bytes"
    );
    let mut reply = vec![0; MAX_PAYLOAD];
    let size = device
        .call(id, call, &request, &mut reply)
        .with_context(|| format!("call {call} of service {service}"))?;
    let mut output = io::stdout();
    output.write_all(&reply[..size])?;
    Ok(output.flush()?)
}
