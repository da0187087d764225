//! A directory that only leads to what the manifest names, and shows nothing else.

use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_manifest::Profile;

use crate::descriptors::handle::{self, Handle};
use crate::descriptors::report::{self, shown};
use crate::descriptors::table;
use crate::fs::node::{Entry, Node, Step, join};
use crate::fs::status::Stat;
use crate::sys::boot;
use crate::sys::errno::Result;
use crate::sys::sync::Mutex;

/// How many hidden names of one directory a message has.
const MAX_NAMED: usize = 8;

static LISTED: Mutex<BTreeSet<Vec<u8>>> = Mutex::new(BTreeSet::new());

pub struct Passage(pub Vec<u8>);

impl Node for Passage {
    fn format(&self) -> u32 {
        S_IFDIR
    }

    fn status(&self) -> Result<Stat> {
        Ok(Stat::of_path(&self.0, S_IFDIR | 0o555))
    }

    fn path(&self) -> Result<Vec<u8>> {
        Ok(self.0.clone())
    }

    fn child(&self, name: &[u8]) -> Result<Option<Step>> {
        Ok(Some(Step::Mount(join(&self.0, name))))
    }

    fn parent(&self) -> Result<Step> {
        Ok(Step::Path(veil_manifest::path::normalize(&self.0, b"..")))
    }

    fn list(&self) -> Result<Vec<Entry>> {
        LISTED.lock().insert(self.0.clone());
        let entries = boot::manifest()
            .listing(&self.0)
            .into_iter()
            .map(|(name, is_pinned)| Entry {
                name: name.into(),
                number: 1,
                format: if is_pinned { S_IFREG } else { 0 },
            });
        Ok(entries.collect())
    }

    fn open(&self, flags: u32) -> Result<Handle> {
        Handle::open(b"/", O_PATH | flags & O_CLOEXEC)
    }
}

/// For a program that fails. One that looks for its modules in a listing never asks for the one that is
/// missing, so no refusal has named that.
pub fn name_what_was_hidden() {
    // A policy would refuse the listing. And the names are Linux's, so they must stay out of the
    // program's own pipes.
    if boot::manifest().profile != Profile::Enclave || table::inside(2).is_some() {
        return;
    }
    for path in core::mem::take(&mut *LISTED.lock()) {
        let Ok(directory) = Handle::open(&path, O_DIRECTORY | O_CLOEXEC) else {
            continue;
        };
        let (named, mut hidden) = (boot::manifest().listing(&path), Vec::<String>::new());
        let has_more = handle::find_name(directory.descriptor(), |name| {
            let is_named = named.binary_search_by_key(&name, |it| it.0).is_ok();
            hidden.extend((!is_named && !matches!(name, b"." | b"..")).then(|| shown(name)));
            hidden.len() > MAX_NAMED
        });
        if !hidden.is_empty() {
            hidden.truncate(MAX_NAMED);
            hidden.sort();
            let names = format!(
                "{}{}",
                hidden.join(", "),
                if has_more == Ok(true) {
                    " and more"
                } else {
                    ""
                }
            );
            report::say_once(format_args!(
                "the program listed {}, where the manifest hides {names}",
                shown(&path)
            ));
        }
    }
}
