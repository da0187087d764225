//! The GHCB page. A request is copied once, and only the fields of the reply are written back.

use crate::{Host, PAGE_SIZE, PageData, field};

/// The offset of a field that has a bit in the valid bitmap.
#[derive(Clone, Copy)]
pub enum Field {
    Cpl = 0xc8,
    Rax = 0x1f8,
    Rcx = 0x308,
    Rdx = 0x310,
    Rbx = 0x318,
    ExitCode = 0x390,
    Info1 = 0x398,
    Info2 = 0x3a0,
    Scratch = 0x3a8,
    Xcr0 = 0x3e8,
}

impl Field {
    fn valid_bit(self) -> u128 {
        1 << (self as usize / 8)
    }
}

pub const VALID_BITMAP: usize = 0x3f0;
pub const BUFFER: u64 = 0x800;
const BUFFER_END: u64 = 0xff0;
const USAGE: usize = 0xffc;

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    InvalidUsage,
    InvalidScratch,
    MissingInput,
    InvalidInput,
    InvalidEvent,
    /// The guest is to raise #GP.
    GeneralProtection,
}

impl Refusal {
    fn exit_information(self) -> (u64, u64) {
        const VALID_GP_WITH_ERROR_CODE: u64 = 1 << 31 | 1 << 11 | 3 << 8 | 13;
        match self {
            Self::GeneralProtection => (1, VALID_GP_WITH_ERROR_CODE),
            Self::InvalidUsage => (2, 2),
            Self::InvalidScratch => (2, 3),
            Self::MissingInput => (2, 4),
            Self::InvalidInput => (2, 5),
            Self::InvalidEvent => (2, 6),
        }
    }
}

/// The second exit information field of a reply, or the refusal.
pub type Reply = Result<u64, Refusal>;

pub struct Ghcb<'a> {
    host: &'a dyn Host,
    address: u64,
    request: PageData,
    written: u128,
}

impl<'a> Ghcb<'a> {
    pub fn read(host: &'a dyn Host, address: u64) -> Self {
        let mut request = [0; PAGE_SIZE as usize];
        host.read(address, &mut request);
        Self {
            host,
            address,
            request,
            written: 0,
        }
    }

    /// The exit code and both information fields.
    pub fn exit(&self) -> Result<(u64, u64, u64), Refusal> {
        if field::<4>(&self.request, USAGE) != 0 {
            return Err(Refusal::InvalidUsage);
        }
        let code = self.get(Field::ExitCode)?;
        Ok((code, self.get(Field::Info1)?, self.get(Field::Info2)?))
    }

    pub fn get(&self, wanted: Field) -> Result<u64, Refusal> {
        let half = |offset| u128::from(field::<8>(&self.request, offset));
        let valid = half(VALID_BITMAP + 8) << 64 | half(VALID_BITMAP);
        match valid & wanted.valid_bit() {
            0 => Err(Refusal::MissingInput),
            _ => Ok(field::<8>(&self.request, wanted as usize)),
        }
    }

    pub fn set(&mut self, field: Field, value: u64) {
        self.written |= field.valid_bit();
        self.host
            .write(self.address + field as u64, &value.to_le_bytes());
    }

    /// The buffer from the scratch address to its end, which must be `length` bytes at least.
    pub fn scratch(&self, length: u64) -> Result<&[u8], Refusal> {
        let start = self.get(Field::Scratch)?.wrapping_sub(self.address);
        if length == 0 || start < BUFFER || start.saturating_add(length) > BUFFER_END {
            return Err(Refusal::InvalidScratch);
        }
        Ok(&self.request[start as usize..BUFFER_END as usize])
    }

    pub fn write_scratch(&self, data: &[u8]) -> Result<(), Refusal> {
        self.scratch(data.len() as u64)?;
        self.host.write(self.get(Field::Scratch)?, data);
        Ok(())
    }

    pub fn reply(mut self, reply: Reply) {
        let (info1, info2) = reply.map_or_else(Refusal::exit_information, |info2| (0, info2));
        self.set(Field::Info1, info1);
        self.set(Field::Info2, info2);
        let bitmap = self.address + VALID_BITMAP as u64;
        self.host.write(bitmap, &self.written.to_le_bytes());
    }
}
