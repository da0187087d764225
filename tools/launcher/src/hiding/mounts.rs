//! The table of mounts, by which one file may have several paths.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::is_same;

pub struct Mounts(Vec<Mount>);

struct Mount {
    device: Vec<u8>,
    /// What it shows, as a path in its file system.
    root: PathBuf,
    place: PathBuf,
    is_proc: bool,
}

impl Mounts {
    pub fn of_this_process() -> Result<Self> {
        let table = fs::read("/proc/self/mountinfo").context("cannot read the table of mounts")?;
        Ok(Self::parse(&table))
    }

    /// proc_pid_mountinfo(5) has the format.
    pub fn parse(table: &[u8]) -> Self {
        let mounts = table.split(|&byte| byte == b'\n').filter_map(|line| {
            let fields = Vec::from_iter(line.split(|&byte| byte == b' '));
            let kind = fields.iter().skip_while(|it| **it != b"-").nth(1)?;
            Some(Mount {
                device: fields.get(2)?.to_vec(),
                root: unescape(fields.get(3)?),
                place: unescape(fields.get(4)?),
                is_proc: *kind == b"proc",
            })
        });
        Self(mounts.collect())
    }

    pub fn of_proc(&self) -> impl Iterator<Item = PathBuf> {
        let mounts = self.0.iter().filter(|it| it.is_proc && it.place.exists());
        mounts.map(|it| it.place.clone())
    }

    /// Each path without symbolic links that leads to one of these files, through any mount.
    pub fn ways_to(&self, files: &[PathBuf]) -> BTreeSet<PathBuf> {
        let mut ways = BTreeSet::new();
        for file in files {
            let (Ok(path), Ok(metadata)) = (file.canonicalize(), file.metadata()) else {
                continue;
            };
            // A later mount may have covered the other way.
            let leads_there =
                |way: &PathBuf| way.metadata().is_ok_and(|it| is_same(&it, &metadata));
            let others = self.twins(&path).filter(leads_there);
            ways.extend(others.flat_map(|it| it.canonicalize()));
            ways.insert(path);
        }
        ways
    }

    /// Where else the file systems on the way to `path` would show it.
    fn twins(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        let holders = self.0.iter().filter_map(move |mount| {
            Some((
                mount,
                mount.root.join(path.strip_prefix(&mount.place).ok()?),
            ))
        });
        holders.flat_map(|(holder, inner)| {
            let others = self.0.iter().filter(|it| it.device == holder.device);
            others.filter_map(move |it| {
                let rest = inner.strip_prefix(&it.root).ok()?;
                Some(it.place.components().chain(rest.components()).collect())
            })
        })
    }
}

/// Linux writes a blank, a tab, a newline and a backslash as three octal digits after a backslash.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(<[u8]>::split_first_chunk::<3>) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}
