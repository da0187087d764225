//! Counts its own runs in a sealed file, and writes evidence of the count.
//!
//! ```sh
//! export CARGO_TARGET_X86_64_UNKNOWN_LINUX_MUSL_LINKER=veil-cc
//! cargo build --target x86_64-unknown-linux-musl --package veil-example-rust
//! ```

use std::error::Error;
use std::io::ErrorKind;
use std::process::ExitCode;
use std::{fs, thread};

use veil_sdk::Sealing;

fn visit() -> Result<(), Box<dyn Error + Send + Sync>> {
    let before = match fs::read("visits.sealed") {
        Err(error) if error.kind() == ErrorKind::NotFound => 0,
        sealed => u64::from_le_bytes(veil_sdk::unseal(&sealed?)?[..].try_into()?),
    };
    let count = (before + 1).to_le_bytes();
    fs::write("visits.sealed", veil_sdk::seal(Sealing::default(), &count)?)?;

    let mut data = [0; 64];
    data[..count.len()].copy_from_slice(&count);
    fs::write("visits.evidence", veil_sdk::attest(&data)?)?;

    let measurement = veil_sdk::identity()?.measurement;
    let measurement = measurement.map(|byte| format!("{byte:02x}")).concat();
    match veil_sdk::secret("name") {
        Ok(name) => println!("hello, {}", String::from_utf8_lossy(&name)),
        Err(veil_sdk::Error::NoKey) => println!("hello, stranger"),
        Err(error) => return Err(error.into()),
    }
    println!("visit {} to {measurement}", before + 1);
    Ok(())
}

fn main() -> ExitCode {
    match thread::spawn(visit).join().expect("it does not panic") {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("visits: {error}");
            ExitCode::FAILURE
        }
    }
}
