//! The exports, functions and patch sites of the kernel or of one module.
//!
//! It is a hash table, so that it fills in bounded steps with no sort at the end. It lies in frames
//! that Linux donated: first the slots, then the exports' names.

use core::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use veil_abi::kci::KCI_CATALOG_ITEM_SIZE;
use veil_module::{Cause, Refusal};
use veil_service::Frames;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::area::Area;

/// A place in the text whose instruction may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    JumpLabel {
        target: u64,
        size: u8,
    },
    Call,
    TailCall,
    /// `condition` is the second byte of the opcode.
    ConditionalTailCall {
        condition: u8,
    },
}

const FREE: u8 = 0;
const EXPORT: u8 = 1;
const FUNCTION: u8 = 2;
const JUMP_LABEL: u8 = 3;
const CALL: u8 = 4;
const TAIL_CALL: u8 = 5;
const CONDITIONAL_TAIL_CALL: u8 = 6;

#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    /// An address, or the hash of an export's name.
    key: u64,
    value: u64,
    name_offset: u32,
    name_length: u16,
    kind: u8,
    detail: u8,
}

const SLOT_SIZE: usize = size_of::<Slot>();

#[derive(Default)]
pub struct Catalog {
    /// Must be full, and zeroed, before anything is added.
    pub area: Area,
    slots: usize,
    /// How many more items fit, with a quarter of the slots left free to keep searches short.
    room: usize,
    names_end: usize,
}

impl Catalog {
    pub fn size_for(items: usize, name_bytes: usize) -> usize {
        (items + 1) * KCI_CATALOG_ITEM_SIZE + name_bytes
    }

    pub fn reserve(frames: Frames, items: usize, size: usize) -> Result<Self, Refusal> {
        let slots = Self::size_for(items, 0) / SLOT_SIZE;
        Ok(Self {
            area: Area::reserve(frames, size)?,
            slots,
            room: items,
            names_end: slots * SLOT_SIZE,
        })
    }

    pub fn add_export(&mut self, name: &[u8], address: u64) -> Result<(), Refusal> {
        let name_offset = u32::try_from(self.names_end).map_err(|_| full())?;
        let name_length = u16::try_from(name.len()).map_err(|_| full())?;
        let place = self
            .area
            .get_mut(self.names_end..self.names_end + name.len());
        place.ok_or_else(full)?.copy_from_slice(name);
        self.names_end += name.len();
        self.add(Slot {
            name_offset,
            name_length,
            ..Slot::new(EXPORT, FxBuildHasher.hash_one(name), address, 0)
        })
    }

    pub fn add_function(&mut self, address: u64) -> Result<(), Refusal> {
        self.add(Slot::new(FUNCTION, address, 0, 0))
    }

    pub fn add_site(&mut self, address: u64, site: Site) -> Result<(), Refusal> {
        self.add(match site {
            Site::JumpLabel { target, size } => Slot::new(JUMP_LABEL, address, target, size),
            Site::Call => Slot::new(CALL, address, 0, 0),
            Site::TailCall => Slot::new(TAIL_CALL, address, 0, 0),
            Site::ConditionalTailCall { condition } => {
                Slot::new(CONDITIONAL_TAIL_CALL, address, 0, condition)
            }
        })
    }

    pub fn export(&self, name: &[u8]) -> Option<u64> {
        let mut slots = self.with_key(FxBuildHasher.hash_one(name));
        let found = slots.find(|slot| {
            let start = slot.name_offset as usize;
            let stored = self.area.get(start..start + usize::from(slot.name_length));
            slot.kind == EXPORT && stored == Some(name)
        });
        Some(found?.value)
    }

    pub fn has_function(&self, address: u64) -> bool {
        self.with_key(address).any(|slot| slot.kind == FUNCTION)
    }

    pub fn site(&self, address: u64) -> Option<Site> {
        self.with_key(address).find_map(|slot| match slot.kind {
            JUMP_LABEL => Some(Site::JumpLabel {
                target: slot.value,
                size: slot.detail,
            }),
            CALL => Some(Site::Call),
            TAIL_CALL => Some(Site::TailCall),
            CONDITIONAL_TAIL_CALL => Some(Site::ConditionalTailCall {
                condition: slot.detail,
            }),
            _ => None,
        })
    }

    fn add(&mut self, new: Slot) -> Result<(), Refusal> {
        self.room = self.room.checked_sub(1).ok_or_else(full)?;
        let place = self
            .probe(new.key)
            .find(|(_, slot)| slot.kind == FREE || *slot == new);
        let (offset, _) = place.ok_or_else(full)?;
        new.write_to_prefix(&mut self.area[offset..])
            .map_err(|_| full())
    }

    fn with_key(&self, key: u64) -> impl Iterator<Item = Slot> {
        let slots = self.probe(key).map(|(_, slot)| slot);
        let used = slots.take_while(|slot| slot.kind != FREE);
        used.filter(move |slot| slot.key == key)
    }

    /// Each slot with its offset, from the one where `key` belongs.
    fn probe(&self, key: u64) -> impl Iterator<Item = (usize, Slot)> {
        let hash = FxBuildHasher.hash_one(key) as usize;
        let first = hash.checked_rem(self.slots).unwrap_or(0);
        (first..self.slots).chain(0..first).map_while(|index| {
            let offset = index * SLOT_SIZE;
            let (slot, _) = Slot::read_from_prefix(self.area.get(offset..)?).ok()?;
            Some((offset, slot))
        })
    }
}

impl Slot {
    fn new(kind: u8, key: u64, value: u64, detail: u8) -> Self {
        Self {
            key,
            value,
            kind,
            detail,
            ..Self::default()
        }
    }
}

impl Site {
    pub fn tail_call(condition: Option<u8>) -> Self {
        condition.map_or(Self::TailCall, |condition| Self::ConditionalTailCall {
            condition,
        })
    }
}

fn full() -> Refusal {
    Refusal::new(
        Cause::NoRoom,
        "its symbols and patch sites do not fit their catalog",
    )
}
