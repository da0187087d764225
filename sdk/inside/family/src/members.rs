//! The family's processes, and what each holds open.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::channel::End;
use crate::errno::{EBADF, ESRCH, Result};
use crate::locks::Owner;
use crate::{Family, Id};

pub struct Member {
    /// A page that only this process has mapped, which shows whether it lives.
    token: u64,
    holds: BTreeMap<Id, u32>,
}

/// What Linux calls an open file description. Forks and passed descriptors share it.
#[derive(Clone, Copy, Debug)]
pub struct Opening {
    pub target: Target,
    pub offset: u64,
    /// As `F_GETFL` returns them.
    pub flags: u32,
    /// By members, and by messages that are on their way.
    holds: u32,
    pub(crate) in_flight: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Node(Id),
    /// A shared mapping that is or can become writable prevents `F_SEAL_WRITE`.
    Mapping {
        node: Id,
        may_write: bool,
    },
    End(End),
    /// A file that is kept elsewhere. The words say which.
    Other([u64; 3]),
}

impl Opening {
    pub(crate) fn is_held_by_a_member(&self) -> bool {
        self.holds > self.in_flight
    }

    pub(crate) fn holds(&self) -> u32 {
        self.holds
    }
}

impl Family {
    /// Adds a member that holds all that `parent` does. Returns it and its token, which the caller must
    /// map before it lets go of the lock.
    pub fn join(&mut self, parent: Option<Id>) -> Result<(Id, u64)> {
        // So that children whom nobody waits for do not pile up.
        if self.members.len() >= 8 && self.members.len().is_power_of_two() {
            self.reap();
        }
        let token = self.chunks.take_token()?;
        let parent = parent.and_then(|it| self.members.get(&it));
        let holds = parent.map(|it| it.holds.clone()).unwrap_or_default();
        for (opening, count) in &holds {
            self.opening(*opening)?.holds += count;
        }
        let id = self.new_id();
        self.members.insert(id, Member { token, holds });
        Ok((id, token))
    }

    /// Lets go of all that a member holds. Its token is used again once its process has gone.
    pub fn leave(&mut self, member: Id) {
        let Some(Member { token, holds }) = self.members.remove(&member) else {
            return;
        };
        self.chunks.give_back_token(token);
        self.forget_threads(member);
        self.undo_semaphores(member);
        for (opening, count) in holds {
            self.unlock_for_close(member, opening);
            self.release(opening, count);
        }
    }

    /// For a process of which only one thread is left.
    pub fn forget_threads(&mut self, member: Id) {
        self.forget_waiters(member);
        self.end_turns(member);
        self.forget_sleepers(member);
    }

    pub fn is_alive(&self, member: Id) -> bool {
        let member = self.members.get(&member);
        member.is_some_and(|it| self.chunks.area.is_mapped(it.token))
    }

    /// Lets go of what the members that were killed held.
    pub fn reap(&mut self) {
        let dead = self.members.keys().filter(|it| !self.is_alive(**it));
        for member in Vec::from_iter(dead.copied()) {
            self.leave(member);
        }
    }

    pub fn opening(&mut self, opening: Id) -> Result<&mut Opening> {
        self.openings.get_mut(&opening).ok_or(EBADF)
    }

    pub fn open(&mut self, member: Id, target: Target, flags: u32) -> Result<Id> {
        match target {
            Target::Node(node) => self.node(node)?.openings += 1,
            Target::Mapping { node, may_write } => {
                let it = self.node(node)?;
                it.contents()?.version += 1;
                it.openings += 1;
                it.mappings += 1;
                it.writable_mappings += u32::from(may_write);
            }
            Target::End(_) | Target::Other(_) => {}
        }
        let opening = Opening {
            target,
            offset: 0,
            flags,
            holds: 0,
            in_flight: 0,
        };
        let id = self.new_id();
        self.openings.insert(id, opening);
        self.hold(member, id).map(|()| id)
    }

    pub fn hold(&mut self, member: Id, opening: Id) -> Result<()> {
        self.opening(opening)?;
        let holds = &mut self.members.get_mut(&member).ok_or(ESRCH)?.holds;
        *holds.entry(opening).or_default() += 1;
        self.opening(opening).map(|it| it.holds += 1)
    }

    /// How many holds a member has on mappings of `node`, and how many all members have.
    pub fn mappings_of(&self, member: Id, node: Id) -> [u32; 2] {
        let mut counts = [0; 2];
        for (id, it) in &self.openings {
            if matches!(it.target, Target::Mapping { node: mapped, .. } if mapped == node) {
                let own = self.members.get(&member).and_then(|it| it.holds.get(id));
                counts = [counts[0] + own.unwrap_or(&0), counts[1] + it.holds()];
            }
        }
        counts
    }

    pub fn close(&mut self, member: Id, opening: Id) {
        if let Some(Member { holds, .. }) = self.members.get_mut(&member)
            && let Some(count) = holds.get_mut(&opening)
        {
            *count -= 1;
            if *count == 0 {
                holds.remove(&opening);
            }
            self.release(opening, 1);
        }
    }

    pub(crate) fn send_off(&mut self, opening: Id) {
        if let Ok(it) = self.opening(opening) {
            (it.holds, it.in_flight) = (it.holds + 1, it.in_flight + 1);
        }
    }

    /// Ends the holds of messages that have arrived, or never will.
    pub(crate) fn land(&mut self, mut rights: Vec<Id>) {
        // A loop, since sockets can carry each other to any depth.
        while let Some(opening) = rights.pop() {
            if let Ok(it) = self.opening(opening) {
                it.in_flight -= 1;
                rights.extend(self.release_alone(opening, 1));
            }
        }
    }

    fn release(&mut self, opening: Id, count: u32) {
        let rights = self.release_alone(opening, count);
        self.land(rights);
    }

    /// Returns the rights that were on their way to it, if it is gone.
    fn release_alone(&mut self, opening: Id, count: u32) -> Vec<Id> {
        let Ok(it) = self.opening(opening) else {
            return Vec::new();
        };
        it.holds -= count;
        let target = it.target;
        if it.holds > 0 {
            return Vec::new();
        }
        self.openings.remove(&opening);
        let node = match target {
            Target::End(end) => return self.close_end(end),
            Target::Other(_) => return Vec::new(),
            Target::Node(node) | Target::Mapping { node, .. } => node,
        };
        self.unlock_all(node, Owner::Opening(opening));
        self.unlock_all(node, Owner::Whole(opening));
        if let Ok(it) = self.node(node) {
            it.openings -= 1;
            if let Target::Mapping { may_write, .. } = target {
                it.mappings -= 1;
                it.writable_mappings -= u32::from(may_write);
            }
        }
        self.free_if_unused(node);
        Vec::new()
    }
}
