//! The changes that a directory can undergo, and their form in the journal.

use alloc::vec::Vec;

use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::blocks::Pointer;
use crate::content::BLOCK;
use crate::state::Line;
use crate::{NodeId, ROOT};

/// A path is relative to the directory, with no `.`, `..` or needless slash. No symbolic link
/// in it is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    /// With a mode that says `S_IFREG` or `S_IFDIR`.
    Create(&'a [u8], u32),
    /// A symbolic link at the path, with this target.
    Symlink(&'a [u8], &'a [u8]),
    /// From the old path, to the new. An empty old path names the node at which it starts.
    Link(&'a [u8], &'a [u8]),
    Rename(&'a [u8], &'a [u8]),
    RenameWithoutReplacing(&'a [u8], &'a [u8]),
    /// Two names, which must both exist, trade their files.
    Exchange(&'a [u8], &'a [u8]),
    /// Anything but a directory.
    RemoveFile(&'a [u8]),
    RemoveDirectory(&'a [u8]),
    /// At an offset, of at most [`MAX_WRITE`](crate::MAX_WRITE) bytes.
    Write(NodeId, u64, &'a [u8]),
    Append(NodeId, &'a [u8]),
    Resize(NodeId, u64),
    /// Resizes the file only if it is shorter.
    Grow(NodeId, u64),
    SetPermissions(NodeId, u32),
    /// Sets the time of modification alone.
    Touch(NodeId),
}

/// A write whose whole blocks are in the data file.
#[derive(Clone, Copy)]
pub(crate) struct Direct<'a> {
    pub node: NodeId,
    pub offset: u64,
    pub pointers: &'a [Pointer],
    /// The bytes before the first whole block, and then those after the last.
    pub edges: &'a [u8],
}

impl Direct<'_> {
    /// How many bytes lie between `offset` and the start of a block.
    pub fn head_size(offset: u64) -> usize {
        (offset.wrapping_neg() % BLOCK) as usize
    }
}

/// Added to a record's kind if its paths do not start at the root. A release that knows nothing of
/// that then refuses the record.
const RELATIVE: u32 = 0x100;

#[derive(Clone, Copy)]
pub(crate) enum Record<'a> {
    /// With its time, in nanoseconds since 1970, and the nodes at which its paths start.
    Change(Change<'a>, i64, [NodeId; 2]),
    /// With its time.
    Direct(Direct<'a>, i64),
    NewLine(Line),
    /// Changes the state, so that other processes look for a new index.
    Checkpoint,
    /// The records that follow are under the key of this version.
    Raise(u64),
}

/// Two strings of bytes follow.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Fields {
    kind: U32,
    first_size: U32,
    node: U64,
    number: U64,
    time: I64,
}

impl<'a> Record<'a> {
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        let (kind, node, number, first, second): (_, _, _, &[u8], &[u8]) = match self {
            Self::NewLine(line) => (1, 0, 0, line, &[]),
            Self::Checkpoint => (2, 0, 0, &[], &[]),
            Self::Raise(version) => (15, 0, *version, &[], &[]),
            Self::Direct(it, _) => (18, it.node, it.offset, it.pointers.as_bytes(), it.edges),
            &Self::Change(change, _, [base, other]) => match change {
                Change::Create(path, mode) => (3, base, mode.into(), path, &[]),
                Change::Link(old, new) => (4, base, other, old, new),
                Change::Rename(old, new) => (5, base, other, old, new),
                Change::RenameWithoutReplacing(old, new) => (6, base, other, old, new),
                Change::RemoveFile(path) => (7, base, 0, path, &[]),
                Change::RemoveDirectory(path) => (8, base, 0, path, &[]),
                Change::Write(node, offset, data) => (9, node, offset, data, &[]),
                Change::Append(node, data) => (10, node, 0, data, &[]),
                Change::Resize(node, size) => (11, node, size, &[], &[]),
                Change::Grow(node, size) => (12, node, size, &[], &[]),
                Change::SetPermissions(node, mode) => (13, node, mode.into(), &[], &[]),
                Change::Touch(node) => (14, node, 0, &[], &[]),
                Change::Symlink(path, target) => (16, base, 0, path, target),
                Change::Exchange(old, new) => (17, base, other, old, new),
            },
        };
        let is_relative = matches!(self, Self::Change(.., bases) if *bases != [ROOT; 2]);
        let fields = Fields {
            kind: U32::new(if is_relative { kind | RELATIVE } else { kind }),
            first_size: U32::new(first.len() as u32),
            node: U64::new(node),
            number: U64::new(number),
            time: I64::new(match self {
                Self::Change(_, time, _) | Self::Direct(_, time) => *time,
                _ => 0,
            }),
        };
        bytes.reserve(size_of::<Fields>() + first.len() + second.len());
        for piece in [fields.as_bytes(), first, second] {
            bytes.extend_from_slice(piece);
        }
    }

    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (fields, rest) = Fields::ref_from_prefix(bytes).ok()?;
        let (first, second) = rest.split_at_checked(fields.first_size.get() as usize)?;
        let (node, number) = (fields.node.get(), fields.number.get());
        let (kind, time) = (fields.kind.get(), fields.time.get());
        let change = match kind & !RELATIVE {
            1 => return first.try_into().ok().map(Self::NewLine),
            2 => return Some(Self::Checkpoint),
            3 => Change::Create(first, number as u32),
            4 => Change::Link(first, second),
            5 => Change::Rename(first, second),
            6 => Change::RenameWithoutReplacing(first, second),
            7 => Change::RemoveFile(first),
            8 => Change::RemoveDirectory(first),
            9 => Change::Write(node, number, first),
            10 => Change::Append(node, first),
            11 => Change::Resize(node, number),
            12 => Change::Grow(node, number),
            13 => Change::SetPermissions(node, number as u32),
            14 => Change::Touch(node),
            15 => return Some(Self::Raise(number)),
            16 => Change::Symlink(first, second),
            17 => Change::Exchange(first, second),
            18 => {
                let write = Direct {
                    node,
                    offset: number,
                    pointers: <[Pointer]>::ref_from_bytes(first).ok()?,
                    edges: second,
                };
                return Some(Self::Direct(write, time));
            }
            _ => return None,
        };
        let bases = match kind & RELATIVE {
            0 => [ROOT; 2],
            _ => [node, number],
        };
        Some(Self::Change(change, time, bases))
    }
}
