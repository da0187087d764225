use std::io::{self, IsTerminal, Write};
use std::num::ParseIntError;

use anyhow::{Context, Result};
use veil_verifier::{Connection, MAX_REQUEST, Target, printable};

use crate::files::Limit;
use crate::project::ProjectOptions;
use crate::status::Status;
use crate::target::{Patience, TargetOptions, Vm};

#[derive(clap::Args)]
pub struct Options {
    /// The service's name or number
    service: String,

    /// The call's number
    #[arg(value_parser = parse_number)]
    call: u32,

    #[command(flatten)]
    patience: Patience,

    #[command(flatten)]
    target: TargetOptions,
}

fn parse_number(text: &str) -> Result<u32, ParseIntError> {
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    }
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    let vm = Vm::new(project, &options.target)?;
    let request = read_request()?;
    let mut connection = vm.connect(options.patience.timeout())?;
    let service = find_service(&mut connection, &options.service)?;
    let mut reply = connection.call(service, options.call, &request)?;

    let mut stdout = io::stdout();
    if stdout.is_terminal() {
        let lines: Vec<_> = reply.split(|&byte| byte == b'\n').map(printable).collect();
        reply = lines.join("\n").into();
    }
    stdout
        .write_all(&reply)
        .and_then(|()| stdout.flush())
        .context("cannot write the reply")
}

/// At a terminal the request is empty, so that a call which takes nothing does not seem to hang.
fn read_request() -> Result<Vec<u8>> {
    if io::stdin().is_terminal() {
        return Ok(Vec::new());
    }
    let request = Limit::new("a request", MAX_REQUEST as u64).read_from(io::stdin());
    request.context("cannot read standard input")
}

fn find_service(connection: &mut Connection, name: &str) -> Result<u32> {
    if let Ok(number) = parse_number(name) {
        return Ok(number);
    }
    let status = Status::fetch(connection)?;
    let number = status.get(name, "id").and_then(|id| parse_number(id).ok());
    number.with_context(|| {
        let names: Vec<_> = status.0.keys().map(String::as_str).collect();
        format!("the VM has no service {name:?}, only {}", names.join(", "))
    })
}
