//! The table `[kci]`.

use std::path::PathBuf;

use serde::Deserialize;
use veil_module::ModuleHash;
use veil_module::trust::DENY_SETTING;

use crate::project::{MODULE_CERTIFICATE_FILE, MODULE_KEY_FILE};

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Kci {
    pub enabled: bool,
    pub certificates: Vec<PathBuf>,
    pub signing_key: PathBuf,
    pub add_modules: bool,
    pub deny: Vec<Denied>,
}

impl Default for Kci {
    fn default() -> Self {
        Self {
            enabled: true,
            certificates: vec![MODULE_CERTIFICATE_FILE.into()],
            signing_key: MODULE_KEY_FILE.into(),
            add_modules: true,
            deny: Vec::new(),
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Denied(pub ModuleHash);

impl TryFrom<String> for Denied {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        text.trim().parse().map(Self).map_err(
            |_| "expected the 96 hex digits of a module's hash, which `veilctl module verify` prints",
        )
    }
}

impl Kci {
    /// All but the keys, which come from files.
    pub(super) fn settings(&self) -> Vec<String> {
        if !self.enabled {
            return vec!["kci.enabled=false".into()];
        }
        let denied: Vec<_> = self.deny.iter().map(|it| it.0.to_string()).collect();
        vec![
            "kci.enabled=true".into(),
            format!("{DENY_SETTING}={}", denied.join(",")),
        ]
    }
}
