//! The options that fill in `[mounts]`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use veil_manifest::path::beneath;
use veil_manifest::source::values::{Absolute, parse_size};

use super::quoted;

const DEFAULT_SIZE: &str = "256M";

#[derive(clap::Args)]
pub struct MountOptions {
    /// Give it a directory in its own memory, by default of 256M; /tmp and /dev/shm are such unless granted
    #[arg(long, value_name = "DIR[=SIZE]", value_parser = parse_memory)]
    memory: Vec<Mount>,

    /// Show it Linux's file or directory under another path, to read or with :rw to write too
    #[arg(long, value_name = "PATH=LINUX_PATH[:rw]", value_parser = parse_renamed)]
    mount: Vec<Mount>,
}

/// A line of the table: `path = { key = value }`.
#[derive(Clone)]
struct Mount {
    path: String,
    key: &'static str,
    value: String,
}

fn absolute(path: &str) -> Result<String, String> {
    Absolute::try_from(path.to_owned()).map(|it| it.0)
}

fn parse_memory(text: &str) -> Result<Mount, String> {
    let (path, size) = text.rsplit_once('=').unwrap_or((text, DEFAULT_SIZE));
    parse_size(size)?;
    Ok(Mount {
        path: absolute(path)?,
        key: "memory",
        value: size.into(),
    })
}

fn parse_renamed(text: &str) -> Result<Mount, String> {
    let (path, source) = text.split_once('=').ok_or("expected PATH=LINUX_PATH")?;
    let (source, key) = match source.rsplit_once(':') {
        Some((source, "rw")) => (source, "write"),
        Some((source, "ro")) => (source, "read"),
        Some((_, other)) if !other.contains('/') => {
            return Err(format!(
                "expected :rw or :ro, not :{other}; add one after a name that has a colon"
            ));
        }
        _ => (source, "read"),
    };
    Ok(Mount {
        path: absolute(path)?,
        key,
        value: absolute(source)?,
    })
}

impl MountOptions {
    /// The table's lines. Each of `defaults` is in memory, unless a mount or one of `granted` covers it.
    pub fn lines(&self, defaults: &[&str], granted: &[&str]) -> Result<String> {
        let mut table = BTreeMap::new();
        for Mount { path, key, value } in self.memory.iter().chain(&self.mount) {
            let earlier = table.insert(&**path, (*key, &**value));
            ensure!(earlier.is_none(), "{path} is mounted twice");
        }
        for path in defaults {
            let covers = |it: &&str| beneath(path.as_bytes(), it.as_bytes()).is_some();
            if !granted.iter().chain(table.keys()).any(covers) {
                table.insert(path, ("memory", DEFAULT_SIZE));
            }
        }
        let line =
            |(path, (key, value))| format!("{} = {{ {key} = {} }}\n", quoted(path), quoted(value));
        Ok(table.into_iter().map(line).collect())
    }
}
