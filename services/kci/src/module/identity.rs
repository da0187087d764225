//! What the owner is told of a module.

use alloc::string::String;
use core::fmt::{self, Display};

use veil_module::{Fingerprint, ModuleHash, Refusal};

use crate::Facilities;

/// Each part is known only once the check has got that far.
#[derive(Default)]
pub struct Identity {
    pub name: Option<String>,
    pub hash: Option<ModuleHash>,
    pub signer: Option<Fingerprint>,
}

impl Identity {
    /// Name, hash and signer. An unknown one is `?`, as in Linux's audit records.
    pub fn fields(&self) -> [&dyn Display; 3] {
        fn known<T: Display>(field: &Option<T>) -> &dyn Display {
            field.as_ref().map_or(&"?", |value| value)
        }
        [known(&self.name), known(&self.hash), known(&self.signer)]
    }

    pub fn announce_verdict(&self, verdict: &str, facilities: &Facilities) {
        facilities.announce(format_args!("op=module-load verdict={verdict} {self}"));
    }

    pub fn announce_refusal(&self, refusal: &Refusal, facilities: &Facilities) {
        let verdict = refusal.cause.keyword();
        facilities.announce(format_args!(
            "op=module-load verdict={verdict} {self} reason=\"{refusal}\""
        ));
    }

    pub fn announce_unload(&self, facilities: &Facilities) {
        facilities.announce(format_args!("op=module-unload {self}"));
    }
}

impl Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [name, hash, signer] = self.fields();
        write!(f, "name={name} hash={hash} signer={signer}")
    }
}
