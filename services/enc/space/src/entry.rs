//! Page-table entries. One that is not present still says what belongs there, so the tables are the
//! only record of an enclave's memory.

use veil_abi::enc::{PROT_ALL, PROT_EXECUTE, PROT_WRITE};
use veil_abi::layout::{C_BIT, PAGE_SIZE};

const PRESENT: u64 = 1 << 0;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const DIRTY: u64 = 1 << 6;
const PROTECTION_KEY_1: u64 = 1 << 59;
const NO_EXECUTE: u64 = 1 << 63;
const TABLE: u64 = PRESENT | WRITABLE | USER | Entry::ACCESSED;
const ADDRESS: u64 = (1 << C_BIT) - PAGE_SIZE;

// The processor ignores these bits.
const PROTECTION_SHIFT: u32 = 9;
const KIND_SHIFT: u32 = 52;
const KIND: u64 = 7 << KIND_SHIFT;
const FAMILY: u64 = 7;
const MAY_WRITE: u64 = 1 << 55;
const ABSENT_KIND_SHIFT: u32 = 1;
const EVICTED: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Private = 1,
    /// Within a family of forks.
    Shared = 2,
    /// Linux's own.
    Outside = 3,
    /// Was private until a fork. The first write makes it private again.
    Inherited = 4,
    /// Shows a page of the family's area, until the first write makes it private.
    Copied = 5,
}

/// `protection` is the enclave's own choice of `PROT_` bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Empty,
    Table(u64),
    /// The top table of the family's area. The processor takes it for a table, but no walk under the
    /// enclave's own lock goes past it.
    Family(u64),
    /// Has no frame yet. At any level of the tables, it stands for all the pages below it. Outside
    /// memory lies `offset` bytes further on in the Linux process.
    Promised {
        kind: Kind,
        protection: u64,
        offset: u64,
    },
    /// Only the ciphertext with this `version`, which is below 2^52, can bring it back.
    Evicted {
        protection: u64,
        version: u64,
    },
    /// Without `may_write`, no protection makes it writable.
    Frame {
        kind: Kind,
        protection: u64,
        address: u64,
        may_write: bool,
    },
}

impl Entry {
    /// The processor sets this bit. A new entry has it too.
    pub const ACCESSED: u64 = 1 << 5;

    #[inline]
    pub fn decode(bits: u64) -> Self {
        let protection = bits >> PROTECTION_SHIFT & PROT_ALL;
        let kind = |number| match number {
            1 => Kind::Private,
            2 => Kind::Shared,
            4 => Kind::Inherited,
            5 => Kind::Copied,
            _ => Kind::Outside,
        };
        match (
            bits & PRESENT,
            (bits & KIND) >> KIND_SHIFT,
            bits >> ABSENT_KIND_SHIFT & 7,
        ) {
            (PRESENT, 0, _) => Self::Table(bits & ADDRESS),
            (PRESENT, FAMILY, _) => Self::Family(bits & ADDRESS),
            (PRESENT, number, _) => Self::Frame {
                kind: kind(number),
                protection,
                address: bits & ADDRESS,
                may_write: bits & MAY_WRITE != 0,
            },
            (_, _, 0) => Self::Empty,
            (_, _, EVICTED) => Self::Evicted {
                protection,
                version: bits / PAGE_SIZE,
            },
            (_, _, number) => Self::Promised {
                kind: kind(number),
                protection,
                offset: bits & !(PAGE_SIZE - 1),
            },
        }
    }

    pub fn encode(self) -> u64 {
        let when = |condition: bool, bits| if condition { bits } else { 0 };
        let protection = self.protection();
        protection << PROTECTION_SHIFT
            | match self {
                Self::Empty => 0,
                Self::Table(address) => address | TABLE,
                Self::Family(address) => address | TABLE | FAMILY << KIND_SHIFT,
                Self::Promised { kind, offset, .. } => offset | (kind as u64) << ABSENT_KIND_SHIFT,
                Self::Evicted { version, .. } => {
                    (version * PAGE_SIZE) | EVICTED << ABSENT_KIND_SHIFT
                }
                Self::Frame {
                    kind,
                    address,
                    may_write,
                    ..
                } => {
                    (address | 1 << C_BIT | PRESENT | Self::ACCESSED | DIRTY)
                        | (kind as u64) << KIND_SHIFT
                        | when(may_write, MAY_WRITE)
                        | when(protection != 0, USER)
                        | when(may_write && protection & PROT_WRITE != 0, WRITABLE)
                        | when(protection == PROT_EXECUTE, PROTECTION_KEY_1)
                        | when(protection & PROT_EXECUTE == 0, NO_EXECUTE)
                }
            }
    }

    /// The RMP does not let outside memory be executed, and so neither may its entry.
    pub fn protection(self) -> u64 {
        match self {
            Self::Empty | Self::Table(_) | Self::Family(_) => 0,
            Self::Promised {
                kind, protection, ..
            }
            | Self::Frame {
                kind, protection, ..
            } if kind == Kind::Outside => protection & !PROT_EXECUTE,
            Self::Promised { protection, .. }
            | Self::Evicted { protection, .. }
            | Self::Frame { protection, .. } => protection,
        }
    }

    pub fn with_protection(mut self, new: u64) -> Self {
        if let Self::Promised { protection, .. }
        | Self::Evicted { protection, .. }
        | Self::Frame { protection, .. } = &mut self
        {
            *protection = new;
        }
        self
    }

    /// A frame that is the enclave's alone.
    pub fn private(address: u64, protection: u64) -> Self {
        Self::Frame {
            kind: Kind::Private,
            protection,
            address,
            may_write: true,
        }
    }

    /// What a fork makes of the bits of a private frame's entry.
    #[inline]
    pub fn inherit(bits: u64) -> u64 {
        bits & !(KIND | MAY_WRITE | WRITABLE) | (Kind::Inherited as u64) << KIND_SHIFT
    }

    pub fn kind(self) -> Option<Kind> {
        match self {
            Self::Promised { kind, .. } | Self::Frame { kind, .. } => Some(kind),
            _ => None,
        }
    }

    /// Whether only the service may unmap the page: Linux has a record of it, or could tell from a
    /// shared frame's fate what a vault has done.
    pub fn needs_service(self, is_open: bool) -> bool {
        match self {
            Self::Evicted { .. } => true,
            Self::Frame { kind, .. } => kind == Kind::Outside || (kind == Kind::Shared && !is_open),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KINDS: [Kind; 3] = [Kind::Private, Kind::Shared, Kind::Outside];

    #[test]
    fn every_entry_survives_encoding() {
        let (protection, address, offset) =
            (3, (1 << 41) - PAGE_SIZE, 0_u64.wrapping_sub(PAGE_SIZE));
        let version = (1 << 52) - 1;
        let plain = [
            Entry::Empty,
            Entry::Table(address),
            Entry::Family(address),
            Entry::Evicted {
                protection,
                version,
            },
        ];
        let promised = KINDS.map(|kind| Entry::Promised {
            kind,
            protection,
            offset,
        });
        let frames = [KINDS, [Kind::Inherited, Kind::Copied, Kind::Private]].concat();
        let frames = frames.into_iter().map(|kind| Entry::Frame {
            kind,
            protection,
            address,
            may_write: false,
        });
        for entry in plain.into_iter().chain(promised).chain(frames) {
            assert_eq!(Entry::decode(entry.encode()), entry);
        }
    }

    #[test]
    fn an_inherited_page_is_not_writable() {
        for protection in 0..=PROT_ALL {
            let inherited = Entry::Frame {
                kind: Kind::Inherited,
                protection,
                address: PAGE_SIZE,
                may_write: false,
            };
            let bits = Entry::inherit(Entry::private(PAGE_SIZE, protection).encode());
            assert_eq!((bits, bits & WRITABLE), (inherited.encode(), 0));
        }
    }

    #[test]
    fn no_protection_gives_more_than_the_frame_allows() {
        for protection in 0..=PROT_ALL {
            let lent = Entry::Frame {
                kind: Kind::Outside,
                protection,
                address: 0,
                may_write: false,
            };
            assert_eq!(lent.encode() & (WRITABLE | NO_EXECUTE), NO_EXECUTE);
        }
        let own = Entry::private(0, PROT_ALL).encode();
        assert_eq!(own & (WRITABLE | NO_EXECUTE), WRITABLE);
    }
}
