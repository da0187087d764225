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
    name: String,
    enclave: Option<PathBuf>,
    /// Linux is trusted less than an enclave, so a forgotten `enclave` must not mean Linux.
    #[serde(default)]
    linux: bool,
    file: Option<PathBuf>,
    emulator_file: Option<PathBuf>,
}

impl TryFrom<Table> for Secret {
    type Error = &'static str;

    fn try_from(table: Table) -> Result<Self, &'static str> {
        match (&table.enclave, table.linux) {
            (Some(_), false) => parse_name(&table.name),
            (None, true) => handover::parse_name(&table.name),
            _ => Err("a secret has either `enclave` or `linux = true`"),
        }?;
        Ok(Self {
            name: table.name,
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
