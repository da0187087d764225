//! The table `[log]`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Value;

use super::values::{Size, Within, plain_text};

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Log {
    pub enabled: bool,
    rules: PathBuf,
    pub size: Size<1>,
    pub mode: Mode,
    pub when_full: WhenFull,
    batch_delay_ms: Within<1, 60_000>,
    spin_us: Within<0, 100_000>,
    strict_calls: BTreeSet<SystemCall>,
}

impl Default for Log {
    fn default() -> Self {
        Self {
            enabled: true,
            rules: PathBuf::new(),
            size: Size(16 << 20),
            mode: Mode::Strict,
            when_full: WhenFull::Block,
            batch_delay_ms: Within(10),
            spin_us: Within(1000),
            strict_calls: BTreeSet::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Strict,
    Polled,
    Batched,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenFull {
    Drop,
    Block,
    Halt,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Value")]
struct SystemCall(u32);

impl TryFrom<Value> for SystemCall {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let name = plain_text(&value).ok_or("expected a system call's name or number")?;
        let number = veil_log_owner::syscall_number(&name);
        number
            .map(Self)
            .ok_or_else(|| format!("x86-64 has no system call {name:?}"))
    }
}

impl Log {
    /// The file of measured rules. An empty name turns them off, as does a log that is off.
    pub fn rules(&self) -> Option<&Path> {
        (self.enabled && !self.rules.as_os_str().is_empty()).then_some(&self.rules)
    }

    pub(super) fn settings(&self) -> Vec<String> {
        if !self.enabled {
            return vec!["log.enabled=false".into()];
        }
        let mode = match self.mode {
            Mode::Strict => "strict",
            Mode::Polled => "polled",
            Mode::Batched => "batched",
        };
        let when_full = match self.when_full {
            WhenFull::Drop => "drop",
            WhenFull::Block => "block",
            WhenFull::Halt => "halt",
        };
        let strict_calls: Vec<_> = self
            .strict_calls
            .iter()
            .map(|call| call.0.to_string())
            .collect();
        vec![
            "log.enabled=true".into(),
            format!("log.size={}", self.size.0),
            format!("log.mode={mode}"),
            format!("log.when_full={when_full}"),
            format!("log.delay_ms={}", self.batch_delay_ms.0),
            format!("log.spin_us={}", self.spin_us.0),
            format!("log.strict_calls={}", strict_calls.join(",")),
        ]
    }
}
