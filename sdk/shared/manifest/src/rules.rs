//! What a manifest says of a path and of the environment.

use alloc::vec::Vec;

use crate::arguments::matches;
use crate::path::{beneath, names};
use crate::{Hash, Manifest, MountSource};

const NULL_DEVICE: &[u8] = b"/dev/null";
const DESCRIPTORS: &[u8] = b"/dev/fd";
pub(crate) const SHARED_MEMORY: &str = "/dev/shm";
/// Devices of which the runtime decides what can be read. Linux could make each a directory, so
/// what lies beneath them is not covered.
const ALWAYS_WRITABLE: [&str; 5] = [
    "/dev/random",
    "/dev/urandom",
    "/dev/stdin",
    "/dev/stdout",
    "/dev/stderr",
];

/// Whether `path` is one of the runtime's own devices, or lies beneath one.
pub(crate) fn is_served(path: &[u8]) -> bool {
    let devices = ALWAYS_WRITABLE.into_iter().map(str::as_bytes);
    (devices.chain([NULL_DEVICE, DESCRIPTORS])).any(|it| beneath(path, it).is_some())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    None,
    /// Only its status can be read, as with a directory on the way to an allowed path.
    Pass,
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place<'a, 'p> {
    Pinned(&'a Hash),
    /// At this relative path in the protected directory with this index.
    Protected(usize, &'p [u8]),
    /// At this relative path in the mount with this index, whose source is memory.
    Memory(usize, &'p [u8]),
    /// At this relative path in the mount with this index, whose source is Linux's.
    Renamed(usize, &'p [u8]),
    /// At this relative path in /dev/null, which has nothing beneath it.
    Null(&'p [u8]),
    /// A file of Linux's, with the access that the manifest allows.
    Plain(Access),
}

impl<'a> Manifest<'a> {
    /// Which rule applies to `path`, which is normal. Pinned files and protected directories hold
    /// wherever they are. A mount hides what is granted above it, and not what is granted within it.
    pub fn place<'p>(&self, path: &'p [u8]) -> Place<'a, 'p> {
        if !self.pins() {
            return self.mounted(path).unwrap_or(Place::Plain(Access::Write));
        }
        if let Ok(index) = (self.pinned).binary_search_by_key(&path, |it| it.0.as_bytes()) {
            return Place::Pinned(self.pinned[index].1);
        }
        for (index, directory) in self.protected.iter().enumerate() {
            if let Some(rest) = beneath(path, directory.path.as_bytes()) {
                return Place::Protected(index, rest);
            }
        }
        if let Some(rest) = beneath(path, NULL_DEVICE) {
            return Place::Null(rest);
        }
        if let Some(place) = self.mounted(path) {
            return place;
        }
        let is_device = ALWAYS_WRITABLE.iter().any(|it| it.as_bytes() == path);
        let is_number =
            |text: &[u8]| (1..10).contains(&text.len()) && text.iter().all(u8::is_ascii_digit);
        let is_descriptor = beneath(path, DESCRIPTORS).is_some_and(is_number);
        Place::Plain(match self.granted(path, "/") {
            _ if is_device || is_descriptor => Access::Write,
            Some(access) => access,
            None if self.is_on_the_way(path) => Access::Pass,
            None => Access::None,
        })
    }

    /// What applies to `path` if it lies in a mount.
    fn mounted<'p>(&self, path: &'p [u8]) -> Option<Place<'a, 'p>> {
        // Of nested mounts, the innermost comes last.
        let mut mounts = self.mounts.iter().enumerate().rev();
        let (index, mount, rest) =
            mounts.find_map(|(index, it)| Some((index, it, beneath(path, it.path.as_bytes())?)))?;
        Some(match (self.granted(path, mount.path), mount.source) {
            (Some(access), _) => Place::Plain(access),
            (None, MountSource::Linux { .. }) => Place::Renamed(index, rest),
            // The file system starts empty, so it has no directories that lead to what lies in it.
            _ if !rest.is_empty() && self.is_on_the_way(path) => Place::Plain(Access::Pass),
            _ => Place::Memory(index, rest),
        })
    }

    /// Whether `path` is the directory to start in, or leads to something that the manifest names.
    fn is_on_the_way(&self, path: &[u8]) -> bool {
        self.directory.map(str::as_bytes) == Some(path) || self.named_beneath(path).next().is_some()
    }

    /// The access to `path` that the grants of Linux's files beneath `top` give.
    fn granted(&self, path: &[u8], top: &str) -> Option<Access> {
        let covers = |it: &&str| {
            beneath(path, it.as_bytes()).is_some()
                && beneath(it.as_bytes(), top.as_bytes()).is_some()
        };
        match self.writable.iter().chain(self.shared_path()).any(covers) {
            true => Some(Access::Write),
            false => self.readable.iter().any(covers).then_some(Access::Read),
        }
    }

    fn shared_path(&self) -> Option<&'a &'a str> {
        self.shared_memory.then_some(&SHARED_MEMORY)
    }

    /// The files and directories of Linux's that the manifest grants, as Linux names them, each with
    /// whether it may be written.
    pub fn linux_paths(&self) -> impl Iterator<Item = (&'a str, bool)> {
        let renamed = self.mounts.iter().filter_map(|it| match it.source {
            MountSource::Linux { path, writable } => Some((path, writable)),
            MountSource::Memory { .. } => None,
        });
        let writable = self.writable.iter().chain(self.shared_path());
        let readable = self.readable.iter().map(|&it| (it, false));
        readable
            .chain(writable.map(|&it| (it, true)))
            .chain(renamed)
    }

    /// The names in `directory` that lead to what the manifest names, in order, each with whether
    /// it is a pinned file.
    pub fn listing(&self, directory: &[u8]) -> Vec<(&'a [u8], bool)> {
        let mut listing = Vec::from_iter(self.named_beneath(directory));
        listing.sort_unstable();
        listing.dedup_by_key(|entry| entry.0);
        listing
    }

    fn named_beneath(&self, directory: &[u8]) -> impl Iterator<Item = (&'a [u8], bool)> {
        let first = (self.pinned).partition_point(|it| it.0.as_bytes() < directory);
        let pinned = self.pinned[first..].iter().map(|it| (it.0, true));
        let pinned = pinned.take_while(|it| it.0.as_bytes().starts_with(directory));
        let protected = self.protected.iter().map(|it| &it.path);
        let others = protected.chain(&self.readable).chain(&self.writable);
        let others = others.chain(self.mounts.iter().map(|it| &it.path));
        let others = others
            .chain(self.shared_path())
            .chain(&self.directory)
            .map(|path| (*path, false));
        pinned.chain(others).filter_map(|(path, is_pinned)| {
            let mut rest = names(beneath(path.as_bytes(), directory)?);
            Some((rest.next()?, is_pinned && rest.next().is_none()))
        })
    }

    /// Whether Linux may supply the variable with this name.
    pub(crate) fn passes(&self, name: &[u8]) -> bool {
        let is_passed = self.passed_variables.iter().any(|it| matches(it, name));
        let is_set = self.set_variables.iter().any(|it| it.0.as_bytes() == name);
        (is_passed || !self.pins()) && !is_set
    }

    /// The program's environment, from the `NAME=VALUE` strings that Linux offers.
    pub fn environment(&self, mut offered: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
        offered.retain(|variable| {
            let name = variable.split(|&byte| byte == b'=').next();
            self.passes(name.unwrap_or_default())
        });
        let set = self.set_variables.iter();
        offered.extend(set.map(|(name, value)| [name, "=", value].concat().into_bytes()));
        offered
    }
}
