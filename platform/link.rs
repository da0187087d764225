//! The build script of every firmware program: it links the program at its fixed address.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let script = Path::new(&out).join("firmware.ld");
    fs::write(&script, include_str!("firmware.ld"))?;
    println!("cargo::rustc-link-arg-bins=--script={}", script.display());
    println!("cargo::rustc-link-arg-bins=--no-pie");
    println!("cargo::rerun-if-changed=Cargo.toml");
    Ok(())
}
