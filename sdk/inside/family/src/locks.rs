//! Advisory locks on files in memory.

use alloc::vec::Vec;

use crate::errno::Result;
use crate::members::Target;
use crate::{Family, Id};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A member, through `F_SETLK`.
    Member(Id),
    /// An opening, through `F_OFD_SETLK`.
    Opening(Id),
    /// An opening, through `flock`. These meet only each other.
    Whole(Id),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lock {
    pub owner: Owner,
    pub process: u32,
    pub start: u64,
    pub end: u64,
    pub is_exclusive: bool,
}

impl Lock {
    fn hinders(&self, other: &Self) -> bool {
        let is_whole = |it: &Self| matches!(it.owner, Owner::Whole(_));
        self.owner != other.owner
            && is_whole(self) == is_whole(other)
            && (self.is_exclusive || other.is_exclusive)
            && self.start < other.end
            && other.start < self.end
    }
}

impl Family {
    /// The first lock that stands in the way of `wanted`.
    pub fn obstacle(&mut self, node: Id, wanted: &Lock) -> Result<Option<Lock>> {
        let find = |family: &mut Self| {
            let locks = family.node(node)?.locks.iter();
            Ok(locks
                .filter(|it| it.hinders(wanted))
                .min_by_key(|it| it.start)
                .copied())
        };
        if find(self)?.is_none() {
            return Ok(None);
        }
        self.reap();
        find(self)
    }

    /// Returns whether it got the lock. Those who did not can wait on `node`.
    pub fn lock(&mut self, node: Id, mut lock: Lock) -> Result<bool> {
        if self.obstacle(node, &lock)?.is_some() {
            // `flock` lets go of the old lock first, so two that upgrade cannot wait for each other.
            if let Owner::Whole(_) = lock.owner {
                self.unlock_all(node, lock.owner);
            }
            return Ok(false);
        }
        self.unlock(node, &lock)?;
        let locks = &mut self.node(node)?.locks;
        locks.retain(|it| {
            let is_alike = (it.owner, it.is_exclusive) == (lock.owner, lock.is_exclusive);
            let joins = is_alike && (it.end == lock.start || it.start == lock.end);
            if joins {
                (lock.start, lock.end) = (lock.start.min(it.start), lock.end.max(it.end));
            }
            !joins
        });
        locks.push(lock);
        Ok(true)
    }

    /// Takes the range of `gone` out of its owner's locks.
    pub fn unlock(&mut self, node: Id, gone: &Lock) -> Result<()> {
        let locks = &mut self.node(node)?.locks;
        let is_hit =
            |it: &mut Lock| it.owner == gone.owner && it.start < gone.end && gone.start < it.end;
        let hit = Vec::from_iter(locks.extract_if(.., is_hit));
        for it in &hit {
            let rests = [(it.start, gone.start), (gone.end, it.end)].into_iter();
            let rests = rests.filter(|(start, end)| start < end);
            locks.extend(rests.map(|(start, end)| Lock { start, end, ..*it }));
        }
        if !hit.is_empty() {
            self.wake(node);
        }
        Ok(())
    }

    pub(crate) fn unlock_all(&mut self, node: Id, owner: Owner) {
        let everything = Lock {
            owner,
            process: 0,
            start: 0,
            end: u64::MAX,
            is_exclusive: true,
        };
        let _ = self.unlock(node, &everything);
    }

    /// A process loses its locks on a file when it closes any descriptor of it.
    pub fn unlock_for_close(&mut self, member: Id, opening: Id) {
        if let Ok(Target::Node(node)) = self.opening(opening).map(|it| it.target) {
            self.unlock_all(node, Owner::Member(member));
        }
    }
}
