//! The tables `[[disk]]`: encrypted disks for a server's data.

use std::path::Path;

use serde::Deserialize;
use veil_disk::{Disk, MAX_DISKS};

use super::values::Size;

#[derive(Deserialize)]
#[serde(try_from = "Table")]
struct Checked(Disk);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written as [[disk]]")]
struct Table {
    name: String,
    size: Size<64>,
    mount: String,
}

impl TryFrom<Table> for Checked {
    type Error = &'static str;

    fn try_from(table: Table) -> Result<Self, &'static str> {
        Disk::new(&table.name, table.size.0, &table.mount).map(Self)
    }
}

/// They are mounted in this order, so one may lie inside an earlier one.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Vec<Checked>")]
pub struct Disks(pub Vec<Disk>);

impl TryFrom<Vec<Checked>> for Disks {
    type Error = String;

    fn try_from(tables: Vec<Checked>) -> Result<Self, String> {
        let disks = Vec::from_iter(tables.into_iter().map(|it| it.0));
        if disks.len() > MAX_DISKS {
            return Err(format!("a VM has at most {MAX_DISKS} encrypted disks"));
        }
        for (index, Disk { name, mount, .. }) in disks.iter().enumerate() {
            for earlier in &disks[..index] {
                if earlier.name == *name {
                    return Err(format!("two disks are named {name:?}"));
                }
                if Path::new(&earlier.mount).starts_with(mount) {
                    return Err(format!("the disk {name:?} would hide {:?}", earlier.name));
                }
            }
        }
        Ok(Self(disks))
    }
}
