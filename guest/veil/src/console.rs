//! Messages for whoever watches the VM's console.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::OFlags;
use veil_agent_protocol::BOOT_FAILED;

/// With no terminal, the console is where somebody will look.
pub fn announce(line: &str) {
    let mut options = File::options();
    let options = options
        .write(true)
        .custom_flags(OFlags::NOCTTY.bits() as i32);
    let _ = match options.open("/dev/console") {
        Ok(mut console) if !io::stderr().is_terminal() => console.write_all(line.as_bytes()),
        _ => io::stderr().write_all(line.as_bytes()),
    };
}

/// Tells `veilctl run` that the coming power-off is a failure. systemd may have left a line unfinished.
pub fn announce_failed_boot(cause: &str) {
    announce(&format!("\n{BOOT_FAILED}{cause}\n"));
}
