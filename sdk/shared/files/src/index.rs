//! The index: a [`Header`], a [label](Header::label), and then the history and the whole tree,
//! encrypted.
//!
//! The first format has no label and no list of versions: all of it is under version 0. The second has
//! security versions, of 4 bytes each. The third has TCB versions, of 8. The fourth and fifth are
//! as those two, and may have symbolic links, and a journal with more kinds of records.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::{S_IFLNK, S_IFMT};
use sha2::{Digest, Sha256};
use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::cipher::{Cipher, Nonces, Seal, key_check};
use crate::history::History;
use crate::storage::{read_all, write_all};
use crate::tree::{Node, Tree};
use crate::{Error, Keys, Part, Storage};

const MAGIC: [u8; 8] = *b"VEILFILE";
const MAX_SIZE: u32 = 1 << 30;
const DAMAGED: Error = Error::Damaged(Part::Index);

/// Each index has another.
pub type Salt = [u8; 32];
type Digested = [u8; 32];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    magic: [u8; 8],
    format: U32,
    size: U32,
    pub salt: Salt,
    seal: Seal,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    First = 1,
    BySecurityVersion = 2,
    ByTcb = 3,
    LinksBySecurityVersion = 4,
    LinksByTcb = 5,
}

impl Format {
    fn of(keys: &Keys) -> Self {
        match keys.are_by_tcb() {
            true => Self::LinksByTcb,
            false => Self::LinksBySecurityVersion,
        }
    }

    fn is_by_tcb(self) -> bool {
        matches!(self, Self::ByTcb | Self::LinksByTcb)
    }

    /// Keeps an index from being read as one of another format.
    fn context(self) -> &'static [u8] {
        match self {
            Self::First => &MAGIC,
            Self::BySecurityVersion => b"VEILFILE2",
            Self::ByTcb => b"VEILFILE3",
            Self::LinksBySecurityVersion => b"VEILFILE4",
            Self::LinksByTcb => b"VEILFILE5",
        }
    }

    fn version_size(self) -> usize {
        match self {
            Self::First => 0,
            Self::BySecurityVersion | Self::LinksBySecurityVersion => 4,
            Self::ByTcb | Self::LinksByTcb => 8,
        }
    }

    fn take_version(self, bytes: &mut &[u8]) -> Option<u64> {
        let (mut version, size) = ([0; 8], self.version_size());
        version[..size].copy_from_slice(bytes.split_off(..size)?);
        Some(u64::from_le_bytes(version))
    }

    /// Whose key a label checks. Every security version has that of version 0 at hand, but the key
    /// of an old TCB version takes a request to the secure processor.
    fn checked_version(self, version: u64) -> u64 {
        if self.is_by_tcb() { version } else { 0 }
    }
}

/// Its tables follow, each after its group's number, and then its names, each after its node and
/// its length. A symbolic link has its target in their place.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredNode {
    id: U64,
    mode: U32,
    links: U32,
    modified: I64,
    size: U64,
    tables: U64,
    names: U64,
}

impl Header {
    /// Gives nothing if there is no index.
    pub fn read(storage: &mut dyn Storage) -> Result<Option<Self>, Error> {
        let mut header = Self::new_zeroed();
        match storage.read(Part::Index, 0, header.as_mut_bytes())? {
            0 => Ok(None),
            size if size < size_of::<Self>() || header.magic != MAGIC => Err(DAMAGED),
            _ if header.size > MAX_SIZE => header.format().and(Err(DAMAGED)),
            _ => header.format().and(Ok(Some(header))),
        }
    }

    fn format(&self) -> Result<Format, Error> {
        match self.format.get() {
            1 => Ok(Format::First),
            2 => Ok(Format::BySecurityVersion),
            3 => Ok(Format::ByTcb),
            4 => Ok(Format::LinksBySecurityVersion),
            5 => Ok(Format::LinksByTcb),
            other => Err(Error::UnknownFormat(other)),
        }
    }

    pub fn load(
        &self,
        keys: &mut Keys,
        storage: &mut dyn Storage,
    ) -> Result<(History, Tree), Error> {
        let (mut start, size) = (size_of::<Self>(), self.size.get() as usize);
        let (format, mut version) = (self.format()?, 0);
        if format == Format::First && keys.are_by_tcb() {
            return Err(Error::OtherKey);
        }
        if format != Format::First {
            let mut label = vec![0; format.version_size() + 2 * size_of::<Digested>()];
            if storage.read(Part::Index, start as u64, &mut label)? < label.len() {
                return Err(DAMAGED);
            }
            version = self.check_label(format, &label, keys)?;
            start += label.len();
        }
        let cipher = Cipher::of_index(keys.get(version)?, &self.salt);
        // The size is not yet authentic, so see that there is that much before making room.
        if storage.read(Part::Index, (start + size - 1) as u64, &mut [0])? == 0 {
            return Err(DAMAGED);
        }
        let mut body = vec![0; size];
        read_all(storage, Part::Index, start as u64, &mut body)?;
        let is_intact = cipher.open(&self.seal, format.context(), (&mut *body).into());
        let parsed = is_intact.then(|| parse(&body, format)).flatten();
        parsed
            .filter(|it| it.0.versions.last() == Some(&version))
            .ok_or(DAMAGED)
    }

    /// Returns the version whose key opens the index.
    fn check_label(&self, format: Format, label: &[u8], keys: &mut Keys) -> Result<u64, Error> {
        let mut rest = label;
        let version = format.take_version(&mut rest).ok_or(DAMAGED)?;
        let check = rest.first_chunk().ok_or(DAMAGED)?;
        if label != self.label(format, version, check) {
            return Err(DAMAGED);
        }
        if format.is_by_tcb() != keys.are_by_tcb()
            || *check != key_check(keys.get(format.checked_version(version))?, &self.salt)
        {
            return Err(Error::OtherKey);
        }
        Ok(version)
    }

    /// Says which key opens the index: its version, a check of the key, and a checksum, so that damage
    /// does not look like another key. Whoever forges it only changes the cause that a refusal names.
    fn label(&self, format: Format, version: u64, check: &Digested) -> Vec<u8> {
        let fields = [&version.to_le_bytes()[..format.version_size()], check].concat();
        let checksum = Sha256::new_with_prefix(self.as_bytes()).chain_update(&fields);
        [&fields[..], &checksum.finalize()].concat()
    }
}

/// Replaces the index, durably, with one of a tree that has no patches.
pub fn store(
    keys: &mut Keys,
    history: &History,
    tree: &Tree,
    storage: &mut dyn Storage,
) -> Result<Salt, Error> {
    let format = Format::of(keys);
    let mut body = serialize(format, history, tree);
    let size = u32::try_from(body.len()).ok().filter(|it| *it <= MAX_SIZE);
    let mut salt = Salt::default();
    storage.random(&mut salt);
    let cipher = Cipher::of_index(keys.get(history.version())?, &salt);
    let header = Header {
        magic: MAGIC,
        format: U32::new(format as u32),
        size: size.ok_or(linux_raw_sys::errno::ENOSPC)?.into(),
        salt,
        seal: cipher.seal(
            &mut Nonces::new(storage),
            format.context(),
            (&mut *body).into(),
        ),
    };
    let check = key_check(keys.get(format.checked_version(history.version()))?, &salt);
    let label = header.label(format, history.version(), &check);
    let bytes = [header.as_bytes(), &label, &body].concat();
    storage.remove(Part::NewIndex)?;
    write_all(storage, Part::NewIndex, 0, &bytes)?;
    storage.sync(Part::NewIndex)?;
    // New data files must have their names before an index refers to them.
    storage.sync_folder()?;
    storage.replace_index()?;
    storage.sync_folder()?;
    Ok(salt)
}

fn serialize(format: Format, history: &History, tree: &Tree) -> Vec<u8> {
    let mut bytes = Vec::from(history.head.as_bytes());
    bytes.extend((history.ends.len() as u64).to_le_bytes());
    bytes.extend(history.ends.as_bytes());
    bytes.extend((history.versions.len() as u64).to_le_bytes());
    for version in &history.versions {
        bytes.extend(&version.to_le_bytes()[..format.version_size()]);
    }
    bytes.extend(tree.next_node.to_le_bytes());
    for (&id, node) in &tree.nodes {
        let stored = StoredNode {
            id: id.into(),
            mode: node.mode.into(),
            links: node.links.into(),
            modified: node.modified.into(),
            size: U64::new(node.content.size + node.target.len() as u64),
            tables: U64::new(node.content.tables.len() as u64),
            names: U64::new(node.names.len() as u64),
        };
        bytes.extend(stored.as_bytes());
        bytes.extend(&node.target);
        for (group, pointer) in &node.content.tables {
            bytes.extend(group.to_le_bytes());
            bytes.extend(pointer.as_bytes());
        }
        for (name, child) in &node.names {
            bytes.extend(child.to_le_bytes());
            bytes.push(name.len() as u8);
            bytes.extend(name);
        }
    }
    bytes
}

fn parse(mut bytes: &[u8], format: Format) -> Option<(History, Tree)> {
    fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
        T::read_from_bytes(bytes.split_off(..size_of::<T>())?).ok()
    }
    let bytes = &mut bytes;
    let number = |bytes: &mut &[u8]| take(bytes).map(U64::get);
    let history = History {
        head: take(bytes)?,
        ends: Option::from_iter((0..number(bytes)?).map(|_| take(bytes)))?,
        versions: match format {
            Format::First => vec![0],
            _ => Option::from_iter((0..number(bytes)?).map(|_| format.take_version(bytes)))?,
        },
    };
    let mut tree = Tree::new();
    tree.next_node = number(bytes)?;
    while !bytes.is_empty() {
        let stored: StoredNode = take(bytes)?;
        let mut node = Node {
            mode: stored.mode.get(),
            links: stored.links.get(),
            modified: stored.modified.get(),
            ..Node::default()
        };
        if node.mode & S_IFMT == S_IFLNK {
            node.target = bytes.split_off(..stored.size.get() as usize)?.into();
        } else {
            node.content.size = stored.size.get();
            node.content.stored_size = stored.size.get();
        }
        for _ in 0..stored.tables.get() {
            node.content.tables.insert(number(bytes)?, take(bytes)?);
        }
        for _ in 0..stored.names.get() {
            let (child, size) = (number(bytes)?, take::<u8>(bytes)?);
            let name = bytes.split_off(..usize::from(size))?;
            node.names.insert(name.into(), child);
        }
        tree.nodes.insert(stored.id.get(), node);
    }
    tree.find_parents()?;
    Some((history, tree))
}
