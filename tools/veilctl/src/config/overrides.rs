//! `--set KEY=VALUE`.

use std::str::FromStr;

use anyhow::{Result, anyhow};
use toml::{Table, Value};

use super::Config;

#[derive(Clone, Debug)]
pub struct Override {
    key: String,
    value: String,
}

impl FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        match text.split_once('=') {
            Some((key, value)) if key.trim().split('.').all(|name| !name.is_empty()) => Ok(Self {
                key: key.trim().into(),
                value: value.into(),
            }),
            _ => Err("expected KEY=VALUE, such as log.mode=polled"),
        }
    }
}

impl Override {
    /// A shell eats quotes, so the value is taken in the first way that suits its key: as TOML, as
    /// bare text, or as a list of words between commas.
    pub(super) fn apply(&self, table: &mut Table) -> Result<Config> {
        let bare = Value::from(self.value.as_str());
        let first = match self.value.parse() {
            Ok(value) => self
                .set(table, value)
                .or_else(|error| self.set(table, bare).or(Err(error))),
            Err::<_, toml::de::Error>(_) => self.set(table, bare),
        };
        let result = match first {
            Err(error) if error.message().ends_with("expected a sequence") => {
                let words = self
                    .value
                    .split(',')
                    .map(str::trim)
                    .filter(|word| !word.is_empty());
                self.set(table, words.collect::<Vec<_>>().into())
            }
            result => result,
        };
        result.map_err(|error| anyhow!("--set {}={}: {}", self.key, self.value, error.message()))
    }

    /// Changes `table` only if the result is a good config.
    fn set(&self, table: &mut Table, value: Value) -> Result<Config, toml::de::Error> {
        let mut changed = table.clone();
        insert(&mut changed, &self.key, value);
        let config = changed.clone().try_into()?;
        *table = changed;
        Ok(config)
    }
}

fn insert(table: &mut Table, key: &str, value: Value) {
    // A file may spell a dotted key of a setting in quotes.
    let Some((first, rest)) = key.split_once('.').filter(|_| !table.contains_key(key)) else {
        table.insert(key.into(), value);
        return;
    };
    let mut inner = match table.remove(first) {
        Some(Value::Table(inner)) => inner,
        _ => Table::new(),
    };
    insert(&mut inner, rest, value);
    table.insert(first.into(), inner.into());
}
