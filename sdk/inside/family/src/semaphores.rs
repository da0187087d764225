//! System V semaphores.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::{R_OK, W_OK};

use crate::errno::*;
use crate::node::Caller;
use crate::system_v::{Table, seconds};
use crate::{Family, Id};

/// Linux's defaults.
pub const MAX_SEMAPHORES: usize = 32_000;
pub const MAX_OPERATIONS: usize = 500;
const MAX_VALUE: i32 = 32_767;
const IPC_NOWAIT: u16 = 0o4000;
const SEM_UNDO: u16 = 0x1000;

/// A `struct sembuf`.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub index: u16,
    pub change: i16,
    pub flags: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Semaphore {
    pub value: u16,
    /// The last to change it.
    pub process: u32,
}

pub struct Set {
    semaphores: Vec<Semaphore>,
    /// What to add when a member ends, by the member and the index.
    undoing: BTreeMap<(Id, u16), i32>,
    /// By a member and one of its threads: the operation that keeps it waiting.
    sleepers: BTreeMap<(Id, usize), Operation>,
}

impl Set {
    pub fn new(count: usize) -> Self {
        Self {
            semaphores: vec![Semaphore::default(); count],
            undoing: BTreeMap::new(),
            sleepers: BTreeMap::new(),
        }
    }
}

impl Family {
    /// Carries out all the operations or none. Returns false if `thread` must wait and try again.
    pub fn operate(
        &mut self,
        id: u32,
        operations: &[Operation],
        thread: (Id, usize),
        caller: Caller,
    ) -> Result<bool> {
        if !self.object(Table::Semaphores, id)?.set.undoing.is_empty() {
            self.reap();
        }
        let object = self.object(Table::Semaphores, id)?;
        let set = &mut object.set;
        set.sleepers.remove(&thread);
        require(
            operations
                .iter()
                .all(|it| usize::from(it.index) < set.semaphores.len()),
            EFBIG,
        )?;
        let changes = operations.iter().any(|it| it.change != 0);
        object
            .header
            .check(caller, if changes { W_OK } else { R_OK })?;
        let mut values = BTreeMap::new();
        for it in operations {
            let now = set.semaphores[usize::from(it.index)].value;
            let value = values.entry(it.index).or_insert(i32::from(now));
            *value += i32::from(it.change);
            require(*value <= MAX_VALUE, ERANGE)?;
            if *value < 0 || it.change == 0 && *value != 0 {
                require(it.flags & IPC_NOWAIT == 0, EAGAIN)?;
                set.sleepers.insert(thread, *it);
                return Ok(false);
            }
        }
        for (index, value) in values {
            let (value, process) = (value as u16, caller.process);
            set.semaphores[usize::from(index)] = Semaphore { value, process };
        }
        for it in operations.iter().filter(|it| it.flags & SEM_UNDO != 0) {
            let sum = set.undoing.entry((thread.0, it.index)).or_default();
            *sum = sum.saturating_sub(it.change.into());
        }
        set.undoing.retain(|_, sum| *sum != 0);
        object.header.times[0] = seconds(caller);
        let node = object.header.node;
        if changes {
            self.wake(node);
        }
        Ok(true)
    }

    pub fn stop_sleeping(&mut self, id: u32, thread: (Id, usize)) {
        if let Ok(object) = self.object(Table::Semaphores, id) {
            object.set.sleepers.remove(&thread);
        }
    }

    pub fn semaphores(&mut self, id: u32, caller: Caller) -> Result<&[Semaphore]> {
        self.reap();
        let object = self.object(Table::Semaphores, id)?;
        object.header.check(caller, R_OK)?;
        Ok(&object.set.semaphores)
    }

    /// How many threads wait for a semaphore to become zero, or else to grow.
    pub fn sleepers(&mut self, id: u32, index: u16, for_zero: bool) -> Result<usize> {
        let sleepers = self.object(Table::Semaphores, id)?.set.sleepers.values();
        Ok(sleepers
            .filter(|it| it.index == index && (it.change == 0) == for_zero)
            .count())
    }

    /// Sets the semaphores from `first` on.
    pub fn set_semaphores(
        &mut self,
        id: u32,
        first: usize,
        values: &[u16],
        caller: Caller,
    ) -> Result<()> {
        let object = self.object(Table::Semaphores, id)?;
        let indices = first..first + values.len();
        let semaphores = object
            .set
            .semaphores
            .get_mut(indices.clone())
            .ok_or(EINVAL)?;
        object.header.check(caller, W_OK)?;
        require(values.iter().all(|it| i32::from(*it) <= MAX_VALUE), ERANGE)?;
        for (it, value) in semaphores.iter_mut().zip(values) {
            (it.value, it.process) = (*value, caller.process);
        }
        (object.set.undoing).retain(|(_, index), _| !indices.contains(&usize::from(*index)));
        object.header.times[2] = seconds(caller);
        let node = object.header.node;
        self.wake(node);
        Ok(())
    }

    pub(crate) fn forget_sleepers(&mut self, member: Id) {
        for object in self.system_v[Table::Semaphores as usize].by_id.values_mut() {
            object.set.sleepers.retain(|thread, _| thread.0 != member);
        }
    }

    pub(crate) fn undo_semaphores(&mut self, member: Id) {
        let mut changed = Vec::new();
        for object in self.system_v[Table::Semaphores as usize].by_id.values_mut() {
            let own = (member, 0)..=(member, u16::MAX);
            for ((_, index), sum) in object.set.undoing.extract_if(own, |_, _| true) {
                let value = &mut object.set.semaphores[usize::from(index)].value;
                *value = sum.saturating_add((*value).into()).clamp(0, MAX_VALUE) as u16;
                changed.push(object.header.node);
            }
        }
        changed.into_iter().for_each(|node| self.wake(node));
    }
}
