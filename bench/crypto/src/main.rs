//! Answers one request on standard input, as `veil call crypto 0` does.

use std::io;

fn main() -> io::Result<()> {
    let result = veil_bench_crypto::run(&io::read_to_string(io::stdin())?);
    println!("{}", result.ok_or(io::ErrorKind::InvalidInput)?);
    Ok(())
}
