//! The files, directories and links of the file systems in memory, and their attributes.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use linux_raw_sys::general::*;

use crate::chunks::PAGE;
use crate::contents::Contents;
use crate::errno::{EACCES, EBUSY, EINVAL, EISDIR, ENOENT, EPERM, Result, require};
use crate::locks::Lock;
use crate::{Family, Id};

/// One file system. The first has no limit, and holds the files that have no name.
pub struct Volume {
    pub pages: u64,
    pub free_pages: u64,
    /// It can have as many names as pages.
    pub free_names: u64,
}

impl Volume {
    pub fn new(size: u64) -> Self {
        let pages = size.div_ceil(PAGE);
        Self {
            pages,
            free_pages: pages,
            free_names: pages,
        }
    }
}

pub enum Kind {
    File(Contents),
    Directory(BTreeMap<Vec<u8>, Id>),
    /// A symbolic link, or else the place where something else is mounted, with that one's path.
    Link(Vec<u8>),
}

pub struct Node {
    pub kind: Kind,
    pub volume: usize,
    /// A mount point has no type.
    pub mode: u32,
    pub owner: [u32; 2],
    pub times: [i64; 3],
    pub links: u32,
    /// Those of mappings count too.
    pub openings: u32,
    pub mappings: u32,
    pub writable_mappings: u32,
    /// Where it was last given a name. A root is its own parent.
    pub parent: Id,
    pub name: Vec<u8>,
    pub locks: Vec<Lock>,
    /// The program has given it to Linux, which has its bytes now.
    pub is_handed_out: bool,
}

/// Who makes a call, and when.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    pub process: u32,
    pub user: u32,
    pub group: u32,
    /// In nanoseconds since 1970.
    pub now: i64,
}

impl Caller {
    /// Fails unless the caller has all of the `R_OK`, `W_OK` and `X_OK` in `wanted`.
    pub fn check(&self, mode: u32, [user, group]: [u32; 2], wanted: u32) -> Result<()> {
        let granted = match self.user {
            0 if mode & S_IFMT == S_IFDIR || mode & 0o111 != 0 => 7,
            0 => 6,
            _ if self.user == user => mode >> 6,
            _ if self.group == group => mode >> 3,
            _ => mode,
        };
        require(wanted & !granted & 7 == 0, EACCES)
    }

    pub(crate) fn owns(&self, owner: [u32; 2]) -> bool {
        self.user == 0 || self.user == owner[0]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub volume: usize,
    pub mode: u32,
    pub owner: [u32; 2],
    /// Of access, modification and change.
    pub times: [i64; 3],
    pub links: u32,
    pub size: u64,
    pub pages: u64,
    pub seals: u32,
    /// Those of mappings count too.
    pub openings: u32,
    pub mappings: u32,
    pub is_handed_out: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Attribute {
    Permissions(u32),
    /// `u32::MAX` leaves the user or the group as it is.
    Owner([u32; 2]),
    /// Of access and modification.
    Times([Option<i64>; 2]),
    /// Sets both times to now, for which the right to write is enough.
    Touched,
}

impl Node {
    pub fn new(kind: Kind, volume: usize, mode: u32, caller: Caller) -> Self {
        Self {
            kind,
            volume,
            mode,
            owner: [caller.user, caller.group],
            times: [caller.now; 3],
            links: 0,
            openings: 0,
            mappings: 0,
            writable_mappings: 0,
            parent: 0,
            name: Vec::new(),
            locks: Vec::new(),
            is_handed_out: false,
        }
    }

    pub fn contents(&mut self) -> Result<&mut Contents> {
        match &mut self.kind {
            Kind::File(contents) => Ok(contents),
            Kind::Directory(_) => Err(EISDIR),
            Kind::Link(_) => Err(EINVAL),
        }
    }

    pub fn modified(&mut self, now: i64) {
        self.times[1..].fill(now);
    }
}

impl Family {
    pub(crate) fn node(&mut self, node: Id) -> Result<&mut Node> {
        self.nodes.get_mut(&node).ok_or(ENOENT)
    }

    pub(crate) fn contents(&mut self, node: Id) -> Result<&mut Contents> {
        self.node(node)?.contents()
    }

    pub(crate) fn add_node(&mut self, node: Node) -> Id {
        let id = self.new_id();
        self.nodes.insert(id, node);
        id
    }

    /// Makes a file system of `size` bytes, and returns its root.
    pub fn make_volume(&mut self, size: u64, caller: Caller) -> Id {
        self.volumes.push(Volume::new(size));
        let (kind, volume) = (Kind::Directory(BTreeMap::new()), self.volumes.len() - 1);
        let mut root = Node::new(kind, volume, S_IFDIR | S_ISVTX | 0o777, caller);
        (root.links, root.parent) = (2, self.last_id + 1);
        self.add_node(root)
    }

    /// Returns a volume's pages, its free pages, and the names that it has room for.
    pub fn room(&mut self, node: Id) -> Result<[u64; 3]> {
        let volume = self.node(node)?.volume;
        let it = &self.volumes[volume];
        Ok([it.pages, it.free_pages, it.free_names])
    }

    /// Makes a file that lasts only while it is open. The caller must open it at once.
    pub fn make_nameless(&mut self, size: u64, seals: u32, caller: Caller) -> Id {
        let contents = Contents {
            size,
            seals,
            ..Contents::default()
        };
        self.add_node(Node::new(Kind::File(contents), 0, S_IFREG | 0o777, caller))
    }

    pub(crate) fn free_if_unused(&mut self, node: Id) {
        if self
            .node(node)
            .is_ok_and(|it| it.links == 0 && it.openings == 0)
        {
            let _ = self.clear(node, 0..1 << 63);
            self.nodes.remove(&node);
        }
    }

    pub fn status(&mut self, node: Id) -> Result<Status> {
        let it = self.node(node)?;
        let (size, pages, seals) = match &it.kind {
            Kind::File(contents) => (contents.size, contents.pages, contents.seals),
            // As tmpfs reckons.
            Kind::Directory(entries) => (20 * (entries.len() as u64 + 2), 0, 0),
            Kind::Link(target) => (target.len() as u64, 0, 0),
        };
        Ok(Status {
            volume: it.volume,
            mode: it.mode,
            owner: it.owner,
            times: it.times,
            links: it.links,
            size,
            pages,
            seals,
            openings: it.openings,
            mappings: it.mappings,
            is_handed_out: it.is_handed_out,
        })
    }

    pub fn set(&mut self, node: Id, attribute: Attribute, caller: Caller) -> Result<()> {
        let it = self.node(node)?;
        let owns = require(caller.owns(it.owner), EPERM);
        match attribute {
            Attribute::Permissions(mode) => {
                owns.map(|()| it.mode = it.mode & S_IFMT | mode & 0o7777)?
            }
            Attribute::Owner(asked) => {
                let [user, group] = [0, 1].map(|at| match asked[at] {
                    u32::MAX => it.owner[at],
                    id => id,
                });
                let is_modest = user == it.owner[0] && [it.owner[1], caller.group].contains(&group);
                let may = asked == [u32::MAX; 2] || caller.user == 0 || owns.is_ok() && is_modest;
                require(may, EPERM)?;
                it.owner = [user, group];
            }
            Attribute::Times(times) => {
                owns?;
                (it.times.iter_mut().zip(times)).for_each(|(old, new)| *old = new.unwrap_or(*old));
            }
            Attribute::Touched => {
                owns.or_else(|_| caller.check(it.mode, it.owner, W_OK))?;
                it.times.fill(caller.now);
            }
        }
        it.times[2] = caller.now;
        Ok(())
    }

    pub fn add_seals(&mut self, node: Id, seals: u32) -> Result<()> {
        let it = self.node(node)?;
        let is_written = it.writable_mappings > 0;
        let contents = it.contents().map_err(|_| EINVAL)?;
        require(seals < F_SEAL_EXEC << 1, EINVAL)?;
        require(contents.seals & F_SEAL_SEAL == 0, EPERM)?;
        require(
            seals & !contents.seals & F_SEAL_WRITE == 0 || !is_written,
            EBUSY,
        )?;
        contents.seals |= seals;
        Ok(())
    }

    /// Notes that Linux has the file's bytes from now on, and frees them here.
    pub fn hand_out_node(&mut self, node: Id) -> Result<()> {
        self.node(node)?.is_handed_out = true;
        self.clear(node, 0..1 << 63)
    }
}
