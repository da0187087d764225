#![no_std]
#![no_main]

use core::fmt::Write;

use veil_service::{Error, Reply, SERVICE_FIRST_CUSTOM, Service, Startup};

struct Crypto;

impl Service for Crypto {
    const NAME: &'static str = "crypto";
    const ID: u32 = SERVICE_FIRST_CUSTOM;

    fn start(_: &mut dyn Startup) -> Result<Self, &'static str> {
        Ok(Self)
    }

    fn call(&self, _: u32, request: &[u8], reply: &mut Reply<'_>) -> Result<(), Error> {
        let result = str::from_utf8(request)
            .ok()
            .and_then(veil_bench_crypto::run);
        writeln!(reply, "{}", result.ok_or(Error::BAD_REQUEST)?).or(Err(Error::TOO_LARGE))
    }
}

veil_service_host::services![Crypto];
