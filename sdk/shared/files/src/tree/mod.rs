//! Names and files in memory.

mod plan;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::iter;

use linux_raw_sys::errno::{EBUSY, EINVAL, EISDIR, ENAMETOOLONG, ENOENT, ENOTDIR, ESTALE};
use linux_raw_sys::general::{NAME_MAX, PATH_MAX, S_IFDIR, S_IFLNK, S_IFMT};

use crate::Errno;
use crate::content::Content;

/// Like an inode's number, but never used again.
pub type NodeId = u64;

/// The protected directory itself.
pub const ROOT: NodeId = 1;
/// The most bytes that a file can have.
pub const MAX_FILE_SIZE: u64 = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub node: NodeId,
    /// As `st_mode`.
    pub mode: u32,
    pub links: u32,
    pub size: u64,
    /// In nanoseconds since 1970.
    pub modified: i64,
}

impl Status {
    pub fn is_directory(&self) -> bool {
        self.mode & S_IFMT == S_IFDIR
    }

    /// Whether it is a symbolic link. Its size is then that of its target.
    pub fn is_link(&self) -> bool {
        self.mode & S_IFMT == S_IFLNK
    }
}

pub type Entry = (Vec<u8>, Status);

#[derive(Default)]
pub(crate) struct Node {
    pub mode: u32,
    /// With none, it lasts while it is open.
    pub links: u32,
    pub modified: i64,
    pub content: Content,
    pub names: BTreeMap<Box<[u8]>, NodeId>,
    /// Of a symbolic link.
    pub target: Box<[u8]>,
    /// The directory that last gave it a name.
    pub parent: NodeId,
}

pub(crate) struct Tree {
    pub nodes: BTreeMap<NodeId, Node>,
    pub next_node: NodeId,
    /// How many patches have been made since the checkpoint.
    pub patches: usize,
}

/// A name in a directory, and what has that name now.
struct NameInDirectory<'a> {
    parent: NodeId,
    name: &'a [u8],
    taken_by: Option<Status>,
}

fn require(condition: bool, otherwise: Errno) -> Result<(), Errno> {
    condition.then_some(()).ok_or(otherwise)
}

impl Tree {
    pub fn new() -> Self {
        let root = Node {
            mode: S_IFDIR | 0o700,
            links: 1,
            parent: ROOT,
            ..Node::default()
        };
        Self {
            nodes: [(ROOT, root)].into(),
            next_node: ROOT + 1,
            patches: 0,
        }
    }

    pub fn status(&self, node: NodeId) -> Result<Status, Errno> {
        let found = self.nodes.get(&node).ok_or(ESTALE)?;
        Ok(Status {
            node,
            mode: found.mode,
            links: found.links,
            size: found.content.size + found.target.len() as u64,
            modified: found.modified,
        })
    }

    /// The status of a node that still has a name.
    fn named(&self, node: NodeId) -> Result<Status, Errno> {
        let status = self.status(node).ok();
        status.filter(|it| it.links > 0).ok_or(ENOENT)
    }

    pub fn find(&self, base: NodeId, path: &[u8]) -> Result<Status, Errno> {
        match path {
            [] => self.named(base),
            _ => self.slot(base, path)?.taken_by.ok_or(ENOENT),
        }
    }

    pub fn parent(&self, directory: NodeId) -> Result<NodeId, Errno> {
        require(self.named(directory)?.is_directory(), ENOTDIR)?;
        Ok(self.nodes[&directory].parent)
    }

    /// Whether `directory` is `node`, or lies beneath it.
    fn holds(&self, node: NodeId, directory: NodeId) -> bool {
        let up = |it: &NodeId| (*it != ROOT).then(|| self.nodes[it].parent);
        iter::successors(Some(directory), up).any(|it| it == node)
    }

    pub fn path_of(&self, mut node: NodeId) -> Result<Vec<u8>, Errno> {
        self.named(node)?;
        let mut names = Vec::new();
        while node != ROOT {
            // A file may have lost its latest name, and kept one elsewhere.
            let likely = self.nodes.get_key_value(&self.nodes[&node].parent);
            let found = (likely.into_iter().chain(&self.nodes)).find_map(|(&id, directory)| {
                let (name, _) = directory.names.iter().find(|it| *it.1 == node)?;
                Some((id, &**name))
            });
            let (parent, name) = found.ok_or(ENOENT)?;
            require(names.len() < self.nodes.len(), ENOENT)?;
            names.push(name);
            node = parent;
        }
        names.reverse();
        Ok(names.join(&b'/'))
    }

    pub fn link_target(&self, node: NodeId) -> Result<&[u8], Errno> {
        require(self.status(node)?.is_link(), EINVAL)?;
        Ok(&self.nodes[&node].target)
    }

    pub fn list(&self, node: NodeId) -> Result<Vec<Entry>, Errno> {
        require(self.status(node)?.is_directory(), ENOTDIR)?;
        let names = self.nodes[&node].names.iter();
        let entries = names.map(|(name, &child)| Ok((name.to_vec(), self.status(child)?)));
        entries.collect()
    }

    /// The size of a regular file.
    pub fn size(&self, node: NodeId) -> Result<u64, Errno> {
        let status = self.status(node)?;
        require(!status.is_link(), EINVAL)?;
        require(!status.is_directory(), EISDIR).map(|()| status.size)
    }

    fn slot<'a>(&self, base: NodeId, path: &'a [u8]) -> Result<NameInDirectory<'a>, Errno> {
        require(!path.is_empty(), EBUSY)?;
        require(path.len() < PATH_MAX as usize, ENAMETOOLONG)?;
        let mut slot = NameInDirectory {
            parent: base,
            name: &[],
            taken_by: Some(self.named(base)?),
        };
        for name in path.split(|&byte| byte == b'/') {
            let parent = slot.taken_by.ok_or(ENOENT)?;
            require(parent.is_directory(), ENOTDIR)?;
            require(!matches!(name, b"" | b"." | b".."), EINVAL)?;
            require(name.len() <= NAME_MAX as usize, ENAMETOOLONG)?;
            let child = self.nodes[&parent.node].names.get(name);
            slot = NameInDirectory {
                parent: parent.node,
                name,
                taken_by: child.map(|&child| self.status(child)).transpose()?,
            };
        }
        Ok(slot)
    }

    /// Works out each node's parent, which an index does not store.
    pub fn find_parents(&mut self) -> Option<()> {
        let mut pairs = Vec::new();
        for (&id, node) in &self.nodes {
            pairs.extend(node.names.values().map(|&child| (id, child)));
        }
        for (parent, child) in pairs.into_iter().chain([(ROOT, ROOT)]) {
            self.nodes.get_mut(&child)?.parent = parent;
        }
        Some(())
    }

    /// Gives some files a new node with this content, and leaves their old nodes with no name.
    pub fn renumber(&mut self, files: BTreeMap<NodeId, (NodeId, Content)>) {
        for child in self.nodes.values_mut().flat_map(|it| it.names.values_mut()) {
            *child = files.get(child).map_or(*child, |(new, _)| *new);
        }
        for (old, (new, content)) in files {
            let node = core::mem::take(self.node(old));
            self.nodes.insert(new, Node { content, ..node });
            self.next_node = self.next_node.max(new + 1);
        }
    }

    /// The nodes that have no name.
    pub fn orphans(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        let nodes = self.nodes.iter().map(|(&id, node)| (id, node));
        nodes.filter(|(_, node)| node.links == 0)
    }
}
