//! The `[links]` and `[trees]` sections, which say more of the pinned files.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use toml::Spanned;

use super::Error;
use super::values::{Absolute, Sha256};
use crate::Hash;
use crate::tree::{MAX_SIZE, Tree};

pub type Pinned<'a> = BTreeMap<Absolute, &'a Sha256>;
pub type Links = BTreeMap<Spanned<String>, Absolute>;
pub type Trees = BTreeMap<Spanned<String>, WrittenTree>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenTree {
    size: u64,
    root: Sha256,
    position: u64,
}

pub fn links<'a>(written: &Links, pinned: &'a Pinned) -> Result<Vec<(&'a str, &'a str)>, Error> {
    let mut links = BTreeMap::new();
    for (key, real) in written {
        let find = |path: &Absolute| {
            let found = pinned.get_key_value(path);
            found.ok_or_else(|| Error::at(key, format!("{} is not in [pinned]", path.0)))
        };
        let ((path, hash), (real, real_hash)) = (find(&Absolute::of_key(key)?)?, find(real)?);
        if hash != real_hash {
            return Err(Error::at(key, format!("{} has another hash", real.0)));
        }
        if links.insert(&*path.0, (key, &*real.0)).is_some() {
            return Err(Error::at(key, "this link is given twice"));
        }
    }
    if let Some((key, real)) = links.values().find(|it| links.contains_key(it.1)) {
        let cause = format!("{real} is a link too: give the file's real path");
        return Err(Error::at(key, cause));
    }
    Ok(links.iter().map(|(&path, it)| (path, it.1)).collect())
}

/// Leaves out the trees of files that are not pinned, so that a pin can be removed or changed alone.
pub fn trees(written: &Trees, pinned: &Pinned) -> Result<Vec<(Hash, Tree)>, Error> {
    let hashes = BTreeSet::from_iter(pinned.values().map(|it| &it.0));
    let mut trees = BTreeMap::new();
    for (key, it) in written {
        let hash = Sha256::try_from(key.get_ref().clone());
        let Sha256(hash) = hash.map_err(|cause| Error::at(key, cause))?;
        if !(1..=MAX_SIZE).contains(&it.size) || it.position > MAX_SIZE {
            return Err(Error::at(key, "no tree has this size or position"));
        }
        let tree = Tree {
            size: it.size,
            root: it.root.0,
            position: it.position,
        };
        if trees.insert(hash, tree).is_some() {
            return Err(Error::at(key, "this file has two trees"));
        }
    }
    trees.retain(|hash, _| hashes.contains(hash));
    Ok(trees.into_iter().collect())
}
