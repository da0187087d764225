//! An append request from Linux, checked as a whole before any of it is stored.

use veil_abi::log::{
    LOG_FLAG_CUT, LOG_FLAG_EVENT, LOG_MAX_TEXT, LOG_TYPE_EVENT, LOG_TYPE_GAP, LogAppend, LogEntry,
};
use veil_service::Error;
use zerocopy::FromBytes;

/// Yields each entry with its text.
pub struct Batch<'a> {
    pub header: LogAppend,
    rest: &'a [u8],
}

impl<'a> Batch<'a> {
    pub fn check(request: &'a [u8]) -> Result<Self, Error> {
        let (header, rest) = LogAppend::read_from_prefix(request).or(Err(Error::BAD_REQUEST))?;
        let mut unchecked = rest;
        while !unchecked.is_empty() {
            take_entry(&mut unchecked)?;
        }
        Ok(Self { header, rest })
    }
}

impl<'a> Iterator for Batch<'a> {
    type Item = (LogEntry, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        take_entry(&mut self.rest).ok()
    }
}

fn take_entry<'a>(bytes: &mut &'a [u8]) -> Result<(LogEntry, &'a [u8]), Error> {
    let (entry, rest) = LogEntry::read_from_prefix(bytes).or(Err(Error::BAD_REQUEST))?;
    let size = entry.size as usize;
    if size > LOG_MAX_TEXT {
        return Err(Error::TOO_LARGE);
    }
    if entry.reserved != 0 || entry.flags & !(LOG_FLAG_EVENT | LOG_FLAG_CUT) != 0 {
        return Err(Error::BAD_REQUEST);
    }
    // Audit's text format has no room for the origin, so there the type must tell it.
    if [LOG_TYPE_EVENT, LOG_TYPE_GAP].contains(&entry.kind) {
        return Err(Error::DENIED);
    }
    let (text, rest) = rest.split_at_checked(size).ok_or(Error::BAD_REQUEST)?;
    *bytes = rest;
    Ok((entry, text))
}
