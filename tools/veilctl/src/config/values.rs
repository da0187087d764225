//! Values that check themselves as they are read, so that an error has their place in the file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;
use toml::{Table, Value};
use veil_abi::config::MAX_READER_KEYS;
use veil_abi::layout::PAGE_SIZE;
pub use veil_manifest::source::values::Version;
use veil_manifest::source::values::parse_size;

const MAX_SIZE: u64 = 1 << 40;

/// Bytes, rounded up to whole pages.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Size<const LEAST_MIB: u64>(pub u64);

impl<const LEAST_MIB: u64> TryFrom<Value> for Size<LEAST_MIB> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let size = parse_size(&plain_text(&value).unwrap_or_default())?;
        if !(LEAST_MIB << 20..=MAX_SIZE).contains(&size) {
            return Err(format!(
                "expected a size from {LEAST_MIB}M to 1T, not {size} bytes"
            ));
        }
        Ok(Self(size.next_multiple_of(PAGE_SIZE)))
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "i64")]
pub struct Within<const LEAST: i64, const MOST: i64>(pub i64);

impl<const LEAST: i64, const MOST: i64> TryFrom<i64> for Within<LEAST, MOST> {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        if !(LEAST..=MOST).contains(&number) {
            return Err(format!(
                "expected a number from {LEAST} to {MOST}, not {number}"
            ));
        }
        Ok(Self(number))
    }
}

/// Words for the kernel, on one line.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct CommandLine(pub String);

impl CommandLine {
    /// Whether it has `audit=0`, which no later word undoes. Words after `--` are for init.
    pub fn turns_audit_off(&self) -> bool {
        let line = self.0.replace('"', "").to_ascii_lowercase();
        let mut words = line.split(' ').take_while(|word| *word != "--");
        words.any(|word| matches!(word, "audit=0" | "audit=off"))
    }
}

impl TryFrom<String> for CommandLine {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let line = text.trim().replace(['\n', '\t'], " ");
        if line.contains(char::is_control) {
            Err("the command line has a control character")
        } else if line.contains("veil.host_access") {
            Err("veil.host_access is set by the key guest.host_access alone")
        } else if line.contains("veil.kci") {
            Err("veil.kci is set by the key kci.enabled alone")
        } else if !line.matches('"').count().is_multiple_of(2) {
            Err("the command line has a quote that is never closed")
        } else {
            Ok(Self(line))
        }
    }
}

/// Text that is read as on the command line.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String", bound = "T: FromStr<Err: Display>")]
pub struct Parsed<T>(pub T);

impl<T: FromStr> TryFrom<String> for Parsed<T> {
    type Error = T::Err;

    fn try_from(text: String) -> Result<Self, T::Err> {
        text.parse().map(Self)
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub enum OvmfChoice {
    /// The loader starts Linux itself.
    #[default]
    None,
    Veils,
    File(PathBuf),
}

impl TryFrom<Value> for OvmfChoice {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, &'static str> {
        match value {
            Value::Boolean(false) => Ok(Self::None),
            Value::Boolean(true) => Ok(Self::Veils),
            Value::String(path) if !path.is_empty() => Ok(Self::File(path.into())),
            _ => Err("expected true, false or the path of an OVMF file"),
        }
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Vec<PathBuf>")]
pub struct Readers(pub Vec<PathBuf>);

impl TryFrom<Vec<PathBuf>> for Readers {
    type Error = String;

    fn try_from(paths: Vec<PathBuf>) -> Result<Self, String> {
        if paths.len() > MAX_READER_KEYS {
            return Err(format!(
                "an image has room for {MAX_READER_KEYS} reader keys, not {}",
                paths.len()
            ));
        }
        Ok(Self(paths))
    }
}

/// Settings of custom services, by their full dotted keys.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Table")]
pub struct Settings(pub BTreeMap<String, String>);

impl TryFrom<Table> for Settings {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        let mut settings = Self::default();
        for (key, value) in table {
            settings.add(key, value)?;
        }
        Ok(settings)
    }
}

impl Settings {
    fn add(&mut self, key: String, value: Value) -> Result<(), String> {
        if let Value::Table(table) = value {
            let mut entries = table.into_iter();
            return entries.try_for_each(|(name, value)| self.add(format!("{key}.{name}"), value));
        }
        if key.is_empty()
            || !key
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
        {
            return Err(format!(
                "the setting {key:?} must be named by letters, digits, `.`, `_` and `-`"
            ));
        }
        if let Some((table @ ("guest" | "handover" | "kci" | "log"), _)) = key.split_once('.') {
            return Err(format!("the setting {key} belongs in the table [{table}]"));
        }
        let text = plain_text(&value).filter(|text| !text.contains(char::is_control));
        let text = text.ok_or_else(|| {
            format!("the setting {key} must be a whole number, a boolean or one line of text")
        })?;
        match self.0.insert(key.clone(), text) {
            Some(_) => Err(format!("the setting {key} is given twice")),
            None => Ok(()),
        }
    }
}

pub fn plain_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}
