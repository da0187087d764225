//! The PC's 16550 serial ports, reached through the host.

use core::fmt::{self, Write};

use crate::ghcb::{self, Ghcb};
use crate::host::Refused;

const FIFO_CONTROL: u16 = 2;
const LINE_CONTROL: u16 = 3;
const MODEM_CONTROL: u16 = 4;
const LINE_STATUS: u16 = 5;
const HAS_DATA: u8 = 0x01;
const FIFO_EMPTY: u8 = 0x20;
const FIFO_SIZE: usize = 16;

#[derive(Clone, Copy)]
pub struct Port(u16);

pub const CONSOLE: Port = Port(0x3f8);
pub const RESCUE: Port = Port(0x2f8);

impl Port {
    pub fn init(self, ghcb: &Ghcb) -> Result<(), Refused> {
        const EIGHT_BITS: u8 = 0x03;
        /// This also drops what was received, which Linux may have put there.
        const FIFO_ON: u8 = 0xc3;
        ghcb.port_out(self.0 + LINE_CONTROL, EIGHT_BITS)?;
        // Linux may have left the port in loopback mode, where no answer would get out.
        ghcb.port_out(self.0 + MODEM_CONTROL, 0_u8)?;
        ghcb.port_out(self.0 + FIFO_CONTROL, FIFO_ON)
    }

    pub fn write(self, ghcb: &Ghcb, bytes: &[u8]) -> Result<(), Refused> {
        bytes.chunks(FIFO_SIZE).try_for_each(|chunk| {
            while ghcb.port_in::<u8>(self.0 + LINE_STATUS)? & FIFO_EMPTY == 0 {}
            ghcb.port_out_bytes(self.0, chunk)
        })
    }

    pub fn read(self, ghcb: &Ghcb) -> Result<Option<u8>, Refused> {
        let has_data = ghcb.port_in::<u8>(self.0 + LINE_STATUS)? & HAS_DATA != 0;
        has_data.then(|| ghcb.port_in(self.0)).transpose()
    }
}

/// Sends the `log` crate's messages to the console, where the host reads them.
pub struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        // A message is not worth waiting for, nor stopping for.
        _ = ghcb::try_with(|ghcb| {
            write!(Console(ghcb), "veil: {}\r\n", record.args()).map_err(|_| Refused)
        });
    }

    fn flush(&self) {}
}

struct Console<'a>(&'a Ghcb);

impl Write for Console<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        CONSOLE
            .write(self.0, text.as_bytes())
            .map_err(|_| fmt::Error)
    }
}
