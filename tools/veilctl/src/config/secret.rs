//! A `[[secret]]`: a file that `run` and `watch` deliver at each boot, to an enclave or to Linux.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::Deserialize;
use veil_abi::handover::{self, MAX_ITEMS};

use crate::delivery::calls::parse_name;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "Table")]
pub struct Secret {
    pub name: String,
    /// An approved manifest or program. Without one, the secret is for root in Linux.
    pub enclave: Option<PathBuf>,
    /// For hardware alone, since anyone can forge an emulator's report.
    pub file: Option<PathBuf>,
    pub emulator_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written as [[secret]]")]
struct Table {
    name: Name,
    enclave: Option<PathBuf>,
    /// Linux is trusted less than an enclave, so a forgotten `enclave` must not mean Linux.
    #[serde(default)]
    linux: bool,
    file: Option<PathBuf>,
    emulator_file: Option<PathBuf>,
}

/// It is checked apart from its table, so that an error has its line.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Name(String);

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        parse_name(&text).map(|_| Self(text))
    }
}

impl TryFrom<Table> for Secret {
    type Error = &'static str;

    fn try_from(table: Table) -> Result<Self, &'static str> {
        let Name(name) = table.name;
        match (&table.enclave, table.linux) {
            (Some(_), false) => Ok(()),
            (None, true) if name.starts_with(veil_disk::NAME_PREFIX) => {
                Err("that name is kept for the key of a [[disk]]")
            }
            (None, true) => handover::parse_name(&name).map(drop),
            _ => Err("a secret has either `enclave` or `linux = true`"),
        }?;
        Ok(Self {
            name,
            enclave: table.enclave,
            file: table.file,
            emulator_file: table.emulator_file,
        })
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Vec<Secret>")]
pub struct Secrets(pub Vec<Secret>);

impl TryFrom<Vec<Secret>> for Secrets {
    type Error = String;

    fn try_from(secrets: Vec<Secret>) -> Result<Self, String> {
        let mut names = HashSet::new();
        for Secret { name, .. } in secrets.iter().filter(|it| it.enclave.is_none()) {
            if !names.insert(name) {
                return Err(format!("two secrets for Linux are named {name:?}"));
            }
        }
        match names.len() {
            ..=MAX_ITEMS => Ok(Self(secrets)),
            _ => Err(format!("Linux can get at most {MAX_ITEMS} secrets")),
        }
    }
}
