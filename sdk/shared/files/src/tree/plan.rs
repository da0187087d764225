//! The rules for changing a tree.

use linux_raw_sys::errno::{
    EEXIST, EFBIG, EINVAL, EISDIR, ENAMETOOLONG, ENOENT, ENOTDIR, ENOTEMPTY, EOPNOTSUPP, EPERM,
};
use linux_raw_sys::general::{PATH_MAX, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};

use super::{MAX_FILE_SIZE, NameInDirectory, Node, NodeId, Tree, require};
use crate::change::Direct;
use crate::content::{BLOCK, BLOCK_SIZE};
use crate::{Change, Errno, MAX_WRITE};

const PERMISSIONS: u32 = 0o7777;

/// A change that has passed its checks.
pub(crate) struct Plan<'a>(Step<'a>);

impl<'a> Plan<'a> {
    /// Its node, offset and bytes, if it is a write.
    pub fn as_write(&self) -> Option<(NodeId, u64, &'a [u8])> {
        match self.0 {
            Step::Write(node, offset, data) => Some((node, offset, data)),
            _ => None,
        }
    }
}

enum Step<'a> {
    /// With a mode, and a symbolic link's target.
    Create(NameInDirectory<'a>, u32, &'a [u8]),
    Link(NodeId, NameInDirectory<'a>),
    Move(NodeId, NameInDirectory<'a>, NameInDirectory<'a>),
    Exchange([(NodeId, NameInDirectory<'a>); 2]),
    Remove(NameInDirectory<'a>),
    Write(NodeId, u64, &'a [u8]),
    Direct(Direct<'a>),
    Resize(NodeId, u64),
    SetMode(NodeId, u32),
    Touch(NodeId),
    Nothing(NodeId),
}

impl Tree {
    fn free_slot<'a>(&self, base: NodeId, path: &'a [u8]) -> Result<NameInDirectory<'a>, Errno> {
        require(self.find(base, path).is_err(), EEXIST)?;
        self.slot(base, path)
    }

    fn check_removal(&self, slot: &NameInDirectory, as_directory: bool) -> Result<(), Errno> {
        let status = slot.taken_by.ok_or(ENOENT)?;
        match (status.is_directory(), as_directory) {
            (true, false) => Err(EISDIR),
            (false, true) => Err(ENOTDIR),
            _ => require(self.nodes[&status.node].names.is_empty(), ENOTEMPTY),
        }
    }

    /// The change's first and second path start at `bases`.
    pub fn plan<'a>(&self, bases: [NodeId; 2], change: Change<'a>) -> Result<Plan<'a>, Errno> {
        let [first, second] = bases;
        let step = match change {
            Change::Create(path, mode) => {
                require(matches!(mode & !PERMISSIONS, S_IFREG | S_IFDIR), EINVAL)?;
                Step::Create(self.free_slot(first, path)?, mode, &[])
            }
            Change::Symlink(path, target) => {
                require(!target.is_empty(), ENOENT)?;
                require(target.len() < PATH_MAX as usize, ENAMETOOLONG)?;
                require(!target.contains(&0), EINVAL)?;
                Step::Create(self.free_slot(first, path)?, S_IFLNK | 0o777, target)
            }
            Change::Link(old, new) => {
                let (old, new) = (self.find(first, old)?, self.free_slot(second, new)?);
                require(!old.is_directory(), EPERM)?;
                Step::Link(old.node, new)
            }
            Change::Rename(old, new) => {
                self.plan_move(self.slot(first, old)?, self.slot(second, new)?)?
            }
            Change::RenameWithoutReplacing(old, new) => {
                self.find(first, old)?;
                let to = self.free_slot(second, new)?;
                self.plan_move(self.slot(first, old)?, to)?
            }
            Change::Exchange(one, other) => {
                self.plan_exchange(self.slot(first, one)?, self.slot(second, other)?)?
            }
            Change::RemoveFile(path) | Change::RemoveDirectory(path) => {
                let slot = self.slot(first, path)?;
                self.check_removal(&slot, matches!(change, Change::RemoveDirectory(_)))?;
                Step::Remove(slot)
            }
            Change::Write(node, offset, data) => {
                self.check_write(node, offset, data.len())?;
                Step::Write(node, offset, data)
            }
            Change::Append(node, data) => {
                return self.plan(bases, Change::Write(node, self.size(node)?, data));
            }
            Change::Resize(node, size) => {
                self.size(node)?;
                require(size <= MAX_FILE_SIZE, EFBIG)?;
                Step::Resize(node, size)
            }
            Change::Grow(node, size) => {
                return self.plan(bases, Change::Resize(node, size.max(self.size(node)?)));
            }
            Change::SetPermissions(node, mode) => {
                let status = self.status(node)?;
                require(!status.is_link(), EOPNOTSUPP)?;
                Step::SetMode(node, status.mode & S_IFMT | mode & PERMISSIONS)
            }
            Change::Touch(node) => Step::Touch(self.status(node)?.node),
        };
        Ok(Plan(step))
    }

    pub fn plan_direct<'a>(&self, write: Direct<'a>) -> Result<Plan<'a>, Errno> {
        let size = write.pointers.len() * BLOCK_SIZE + write.edges.len();
        self.check_write(write.node, write.offset, size)?;
        require(write.edges.len() >= Direct::head_size(write.offset), EINVAL)?;
        Ok(Plan(Step::Direct(write)))
    }

    fn check_write(&self, node: NodeId, offset: u64, size: usize) -> Result<(), Errno> {
        self.size(node)?;
        require((1..=MAX_WRITE).contains(&size), EINVAL)?;
        require(offset <= MAX_FILE_SIZE - size as u64, EFBIG)
    }

    fn plan_move<'a>(
        &self,
        from: NameInDirectory<'a>,
        to: NameInDirectory<'a>,
    ) -> Result<Step<'a>, Errno> {
        let moved = from.taken_by.ok_or(ENOENT)?;
        if to.taken_by == Some(moved) {
            return Ok(Step::Nothing(moved.node));
        }
        require(!self.holds(moved.node, to.parent), EINVAL)?;
        if to.taken_by.is_some() {
            self.check_removal(&to, moved.is_directory())?;
        }
        Ok(Step::Move(moved.node, from, to))
    }

    fn plan_exchange<'a>(
        &self,
        one: NameInDirectory<'a>,
        other: NameInDirectory<'a>,
    ) -> Result<Step<'a>, Errno> {
        let (first, second) = one.taken_by.zip(other.taken_by).ok_or(ENOENT)?;
        if first == second {
            return Ok(Step::Nothing(first.node));
        }
        require(!self.holds(first.node, other.parent), EINVAL)?;
        require(!self.holds(second.node, one.parent), EINVAL)?;
        Ok(Step::Exchange([(second.node, one), (first.node, other)]))
    }

    /// Carries out a plan that was made for the tree as it is. Gives the node that it was about.
    pub fn apply(&mut self, plan: Plan, time: i64) -> NodeId {
        match plan.0 {
            Step::Create(slot, mode, target) => {
                let node = self.next_node;
                self.next_node += 1;
                let new = Node {
                    mode,
                    modified: time,
                    target: target.into(),
                    ..Node::default()
                };
                self.nodes.insert(node, new);
                self.put(slot, Some(node), time)
            }
            Step::Link(node, slot) => self.put(slot, Some(node), time),
            Step::Move(node, from, to) => {
                self.put(from, None, time);
                self.put(to, Some(node), time)
            }
            Step::Exchange([(second, one), (first, other)]) => {
                self.put(one, Some(second), time);
                self.put(other, Some(first), time)
            }
            Step::Remove(slot) => self.put(slot, None, time),
            Step::Write(node, offset, data) => {
                self.patches += self.touch(node, time).content.write(offset, data);
                node
            }
            Step::Direct(write) => {
                let (head, tail) = write.edges.split_at(Direct::head_size(write.offset));
                let first = write.offset.div_ceil(BLOCK);
                let end = (first + write.pointers.len() as u64) * BLOCK;
                let content = &mut self.touch(write.node, time).content;
                content.place(first, write.pointers);
                self.patches += content.write(write.offset, head) + content.write(end, tail);
                write.node
            }
            Step::Resize(node, size) => {
                self.touch(node, time).content.resize(size);
                node
            }
            Step::SetMode(node, mode) => {
                self.node(node).mode = mode;
                node
            }
            Step::Touch(node) => {
                self.touch(node, time);
                node
            }
            Step::Nothing(node) => node,
        }
    }

    /// Gives the slot's new node, or else its old one.
    fn put(&mut self, slot: NameInDirectory, node: Option<NodeId>, time: i64) -> NodeId {
        let names = &mut self.touch(slot.parent, time).names;
        let old = match node {
            Some(node) => names.insert(slot.name.into(), node),
            None => names.remove(slot.name),
        };
        if let Some(old) = old {
            self.node(old).links -= 1;
        }
        if let Some(node) = node {
            self.node(node).links += 1;
            self.node(node).parent = slot.parent;
        }
        node.or(old).expect("the plan found it")
    }

    fn touch(&mut self, node: NodeId, time: i64) -> &mut Node {
        let node = self.node(node);
        node.modified = time;
        node
    }

    pub(super) fn node(&mut self, node: NodeId) -> &mut Node {
        self.nodes.get_mut(&node).expect("the plan found it")
    }
}
