//! Ending the VM, with a reason.

use core::fmt;

use veil_abi::stop::Reason;

use crate::host::{self, Refused};

/// Why the boot cannot go on, and any detail.
#[derive(Debug)]
pub struct Fatal(pub Reason, pub &'static str);

impl Fatal {
    pub fn stop(self) -> ! {
        stop(self.0, format_args!("{}", self.1))
    }
}

impl From<Reason> for Fatal {
    fn from(reason: Reason) -> Self {
        Self(reason, "")
    }
}

impl From<Refused> for Fatal {
    fn from(_: Refused) -> Self {
        Reason::HostRefused.into()
    }
}

/// The host reads `detail`, so it must hold no secret.
pub fn stop(reason: Reason, detail: fmt::Arguments<'_>) -> ! {
    log::error!("stopped: {}. {detail}", reason.describe());
    loop {
        host::terminate(reason);
    }
}
