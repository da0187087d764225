//! Storage in memory, whose process can be killed and whose machine can lose power.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use linux_raw_sys::errno::{ENOENT, ENOSPC, EROFS};
use veil_files::{
    Change, Errno, Error, Key, Keys, MAX_TRANSFER, NodeId, Part, State, StateBytes, Storage, Volume,
};

pub const KEY: Key = [7; 32];
pub const FILE: u32 = 0o100644;
pub const DIRECTORY: u32 = 0o40755;
pub const KILLED: Errno = 1000;
const SECTOR: usize = 512;

/// Each path, with a file's bytes.
pub type Contents = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

#[derive(Clone, Default)]
struct File {
    cached: Vec<u8>,
    durable: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Calls {
    pub reads: usize,
    pub writes: usize,
    /// In bytes.
    pub written: usize,
    pub syncs: usize,
    pub locks: usize,
}

#[derive(Clone)]
pub struct Mock {
    files: Vec<File>,
    names: BTreeMap<Part, usize>,
    durable_names: BTreeMap<Part, usize>,
    pub state: StateBytes,
    /// The last state that was said to be durable.
    pub settled: StateBytes,
    pub is_read_only: bool,
    pub open: BTreeSet<NodeId>,
    /// How many more calls that change something will succeed.
    pub steps_left: usize,
    /// How many bytes the disk has for all parts together.
    pub capacity: usize,
    pub calls: Calls,
    random: Rng,
}

impl Mock {
    pub fn new(seed: u64) -> Self {
        Self {
            files: Vec::new(),
            names: BTreeMap::new(),
            durable_names: BTreeMap::new(),
            state: [0; 64],
            settled: [0; 64],
            is_read_only: false,
            open: BTreeSet::new(),
            steps_left: usize::MAX,
            capacity: usize::MAX,
            calls: Calls::default(),
            random: Rng::with_seed(seed),
        }
    }

    pub fn parts(&self) -> Vec<Part> {
        self.names.keys().copied().collect()
    }

    pub fn used(&self) -> usize {
        self.names
            .values()
            .map(|&it| self.files[it].cached.len())
            .sum()
    }

    pub fn bytes(&mut self, part: Part) -> &mut Vec<u8> {
        let index = *self.names.entry(part).or_insert_with(|| {
            self.files.push(File::default());
            self.files.len() - 1
        });
        &mut self.files[index].cached
    }

    /// The same folder in another boot, where VMPL1 has `state`.
    pub fn rebooted(&self, seed: u64, state: StateBytes) -> Self {
        Self {
            state,
            random: Rng::with_seed(seed),
            ..self.clone()
        }
    }

    /// Each name, length and sector that was not synced may or may not have reached the disk.
    pub fn lose_power(&mut self) {
        self.state = [0; 64];
        for File { cached, durable } in &mut self.files {
            if self.random.bool() {
                durable.resize(cached.len(), 0);
            }
            for (old, new) in durable.chunks_mut(SECTOR).zip(cached.chunks(SECTOR)) {
                if self.random.u8(..8) > 0 {
                    let size = old.len().min(new.len());
                    old[..size].copy_from_slice(&new[..size]);
                }
            }
            cached.clone_from(durable);
        }
        let parts = self.names.keys().chain(self.durable_names.keys());
        for part in BTreeSet::from_iter(parts.copied()) {
            match self.names.get(&part) {
                _ if self.random.bool() => None,
                Some(&file) => self.durable_names.insert(part, file),
                None => self.durable_names.remove(&part),
            };
        }
        self.names.clone_from(&self.durable_names);
    }

    fn step(&mut self) -> Result<(), Errno> {
        if self.is_read_only {
            return Err(EROFS);
        }
        self.live()
    }

    fn live(&mut self) -> Result<(), Errno> {
        self.steps_left = self.steps_left.checked_sub(1).ok_or(KILLED)?;
        Ok(())
    }
}

impl Storage for Mock {
    fn read(&mut self, part: Part, offset: u64, into: &mut [u8]) -> Result<usize, Errno> {
        assert!(into.len() <= MAX_TRANSFER);
        self.calls.reads += 1;
        let bytes = self.names.get(&part).map(|&it| &self.files[it].cached);
        let rest = bytes.and_then(|it| it.get(offset as usize..));
        Ok(std::io::Read::read(&mut rest.unwrap_or_default(), into).unwrap())
    }

    fn write(&mut self, part: Part, offset: u64, from: &[u8]) -> Result<(), Errno> {
        self.step()?;
        assert!(from.len() <= MAX_TRANSFER);
        self.calls.writes += 1;
        self.calls.written += from.len();
        let room = self.capacity.saturating_sub(self.used());
        let (bytes, start) = (self.bytes(part), offset as usize);
        let growth = (start + from.len()).saturating_sub(bytes.len());
        if growth > room {
            return Err(ENOSPC);
        }
        bytes.extend(vec![0; growth]);
        bytes[start..][..from.len()].copy_from_slice(from);
        Ok(())
    }

    fn resize(&mut self, part: Part, size: u64) -> Result<(), Errno> {
        self.step()?;
        self.bytes(part).truncate(size as usize);
        Ok(())
    }

    fn remove(&mut self, part: Part) -> Result<(), Errno> {
        self.step()?;
        self.names.remove(&part);
        Ok(())
    }

    fn has_parts(&mut self) -> Result<bool, Errno> {
        let mut names = self.names.keys().map(Part::to_string);
        Ok(names.any(|it| Part::is_lasting(it.as_bytes())))
    }

    fn replace_index(&mut self) -> Result<(), Errno> {
        self.step()?;
        let file = self.names.remove(&Part::NewIndex).unwrap();
        self.names.insert(Part::Index, file);
        Ok(())
    }

    fn sync(&mut self, part: Part) -> Result<(), Errno> {
        self.step()?;
        self.calls.syncs += 1;
        let File { cached, durable } = &mut self.files[*self.names.get(&part).ok_or(ENOENT)?];
        durable.clone_from(cached);
        Ok(())
    }

    fn sync_folder(&mut self) -> Result<(), Errno> {
        self.step()?;
        self.calls.syncs += 1;
        self.durable_names.clone_from(&self.names);
        Ok(())
    }

    fn lock(&mut self) -> Result<(), Errno> {
        self.calls.locks += 1;
        Ok(())
    }

    fn unlock(&mut self) {}

    fn is_open(&mut self, node: NodeId) -> bool {
        self.open.contains(&node)
    }

    fn state(&mut self) -> Result<StateBytes, Errno> {
        Ok(self.state)
    }

    fn swap_state(&mut self, old: &StateBytes, new: &StateBytes) -> Result<(), Errno> {
        self.live()?;
        assert_eq!(self.state, *old);
        self.state = *new;
        Ok(())
    }

    fn settle_state(&mut self, state: &StateBytes) -> Result<(), Errno> {
        self.live()?;
        assert_eq!(self.state, *state);
        self.settled = State::from_bytes(state).unwrap().to_bytes();
        Ok(())
    }

    fn random(&mut self, into: &mut [u8]) {
        self.random.fill(into);
    }
}

pub fn process() -> Volume {
    Volume::stored(&KEY, false)
}

/// Version 0 has [`KEY`].
pub fn keys(version: u32) -> Keys {
    Keys::up_to(version, |it| Ok([KEY[0] + it as u8; 32].into()))
}

pub fn at_version(version: u32) -> Volume {
    Volume::stored(keys(version), false)
}

/// The state as the owner would keep it.
pub fn saved(mock: &Mock) -> StateBytes {
    State::from_bytes(&mock.state).unwrap().to_bytes()
}

/// Has a new process write a file, and leaves that in the journal.
pub fn put(mock: &mut Mock, path: &str, data: &[u8]) -> NodeId {
    put_as(0, mock, path, data)
}

pub fn put_as(version: u32, mock: &mut Mock, path: &str, data: &[u8]) -> NodeId {
    let mut volume = at_version(version);
    let _ = volume.change(mock, Change::Create(path.as_bytes(), FILE), 0);
    let node = volume.find(mock, path.as_bytes()).unwrap().node;
    let write = Change::Write(node, 0, data);
    volume.change(mock, write, 0).unwrap();
    node
}

pub fn contents(volume: &mut Volume, mock: &mut Mock) -> Result<Contents, Error> {
    let mut contents = Contents::new();
    let mut pending = vec![(Vec::new(), volume.find(mock, b"")?.node)];
    while let Some((prefix, directory)) = pending.pop() {
        for (name, status) in volume.list(mock, directory)? {
            let path = [&prefix[..], &name].concat();
            if status.is_directory() {
                pending.push(([&path[..], b"/"].concat(), status.node));
                contents.insert(path, None);
            } else {
                let mut bytes = vec![0xee; status.size as usize];
                assert_eq!(volume.read(mock, status.node, 0, &mut bytes)?, bytes.len());
                contents.insert(path, Some(bytes));
            }
        }
    }
    Ok(contents)
}

/// As a new process sees them.
pub fn reopen(mock: &mut Mock) -> Result<Contents, Error> {
    contents(&mut process(), mock)
}
