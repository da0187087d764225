//! How the store's free bytes are divided between Linux's records and a reserve for VMPL1's.

const MAX_RESERVE: usize = 1 << 20;
/// Two gap records and the boot's end.
const ROOM_FOR_END: usize = 1024;

/// What a record is for. Each after the first may take more of the reserve than the one before.
#[derive(Clone, Copy)]
pub enum Need {
    /// Takes none of the reserve.
    Linux,
    /// What anyone can repeat: an enclave's start, a refusal, a gap that a reader asks for.
    Routine,
    /// A change to the rules, in a full store that drops records.
    Change,
    /// An act of the owner's, or the approval of a module.
    Act,
    /// An event that has happened already.
    Event,
    /// The last records of the boot.
    End,
}

pub struct Room {
    pub reserve: usize,
    /// The free bytes that Linux's records may take. The rest is what is left of the reserve.
    pub for_linux: usize,
    /// How many of them VMPL1's records must leave, for calls that Linux was allowed to batch.
    promised: usize,
}

impl Room {
    pub fn new(size: usize, promised: usize) -> Self {
        let reserve = MAX_RESERVE.min(size / 16);
        Self {
            reserve,
            for_linux: size - reserve,
            promised,
        }
    }

    /// Whether a record of `size` fits, when the store has `free` bytes.
    pub fn fits(&self, need: Need, size: usize, free: usize) -> bool {
        let spare = match need {
            Need::Linux => return size <= self.for_linux,
            Need::End => return size <= free,
            Need::Routine => self.reserve * 3 / 4,
            Need::Change => self.reserve / 2,
            Need::Act => self.reserve / 4,
            Need::Event => ROOM_FOR_END,
        };
        size <= self.unpromised() + (free - self.for_linux).saturating_sub(spare)
    }

    /// Accounts for a record that fits. The reserve is the last to be used.
    pub fn take(&mut self, need: Need, size: usize) {
        self.for_linux -= size.min(match need {
            Need::Linux | Need::End => self.for_linux,
            _ => self.unpromised(),
        });
    }

    /// After a trim, the reserve is the first to be filled again.
    pub fn refill(&mut self, free: usize) {
        self.for_linux = self.for_linux.max(free.saturating_sub(self.reserve));
    }

    fn unpromised(&self) -> usize {
        self.for_linux.saturating_sub(self.promised)
    }
}
