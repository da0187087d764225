//! The `[mounts]` section.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::Error;
use super::values::{Absolute, Size};
use crate::path::beneath;
use crate::rules::{SHARED_MEMORY, is_served};
use crate::{Manifest, Mount, MountSource};

const PAGE: u64 = 4096;

pub type Mounts = BTreeMap<Spanned<String>, Written>;

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "{ memory = SIZE }, { read = PATH } or { write = PATH }"
)]
pub struct Written {
    memory: Option<Size>,
    read: Option<Absolute>,
    write: Option<Absolute>,
}

/// Each mount by its normal path, with the key that it was written under.
pub struct Table<'a>(BTreeMap<Absolute, (&'a Spanned<String>, MountSource<'a>)>);

impl<'a> Table<'a> {
    pub fn new(mounts: &'a Mounts) -> Result<Self, Error> {
        let mut table = BTreeMap::new();
        for (key, written) in mounts {
            let path = Absolute::of_key(key)?;
            let source = written.source().map_err(|cause| Error::at(key, cause))?;
            if table.insert(path, (key, source)).is_some() {
                return Err(Error::at(key, "this path is mounted twice"));
            }
        }
        Ok(Self(table))
    }

    pub fn mounts(&self) -> Vec<Mount<'_>> {
        let mounts = self.0.iter().map(|(path, &(_, source))| Mount {
            path: &path.0,
            source,
        });
        mounts.collect()
    }

    pub fn check(&self, manifest: &Manifest) -> Result<(), Error> {
        for (Absolute(path), (key, _)) in &self.0 {
            if let Some(cause) = clash(path, manifest) {
                return Err(Error::at(key, format!("cannot mount at {path}: {cause}")));
            }
        }
        Ok(())
    }
}

impl Written {
    fn source(&self) -> Result<MountSource<'_>, &'static str> {
        match (self.memory, &self.read, &self.write) {
            (Some(Size(..PAGE)), None, None) => {
                Err("a file system in memory needs at least 4K; give a unit, as in \"64M\"")
            }
            (Some(Size(size)), None, None) => Ok(MountSource::Memory { size }),
            (None, Some(path), None) | (None, None, Some(path)) => Ok(MountSource::Linux {
                path: &path.0,
                writable: self.write.is_some(),
            }),
            _ => Err("a mount has exactly one of `memory`, `read` and `write`"),
        }
    }
}

fn clash(path: &str, manifest: &Manifest) -> Option<&'static str> {
    let is_in = |other: &str| beneath(path.as_bytes(), other.as_bytes()).is_some();
    Some(match () {
        _ if path == "/" => "mount the directories beneath it",
        _ if path == "/dev" || is_in("/proc") || is_served(path.as_bytes()) => {
            "the runtime serves that itself"
        }
        _ if manifest.shared_memory && is_in(SHARED_MEMORY) => {
            "`shared-memory` asks for Linux's /dev/shm"
        }
        _ if manifest.protected.iter().any(|it| is_in(it.path)) => {
            "it is a protected directory, or lies in one"
        }
        _ if manifest.pinned.iter().any(|it| is_in(it.0)) => "a pinned file is in the way",
        _ if manifest.readable.contains(&path) || manifest.writable.contains(&path) => {
            "it is also in [paths]"
        }
        _ => return None,
    })
}
