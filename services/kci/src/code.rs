//! Text under the service's protection, with what is known of it.

use core::ops::Range;

use crate::area::Area;
use crate::catalog::{Catalog, Site};

#[derive(Default)]
pub struct Text {
    /// The virtual address that the text is linked for.
    pub base: u64,
    pub area: Area,
}

impl Text {
    pub fn range(&self) -> Range<u64> {
        self.base..self.base.saturating_add(self.area.len() as u64)
    }

    fn offsets(&self, address: u64, size: usize) -> Option<Range<usize>> {
        let start = address.checked_sub(self.base)? as usize;
        let end = start.checked_add(size)?;
        (end <= self.area.len()).then_some(start..end)
    }
}

/// The kernel's or a module's. The catalog's entries for init text count while that text is held.
#[derive(Default)]
pub struct Code {
    pub core: Text,
    pub init: Text,
    pub catalog: Catalog,
}

impl Code {
    pub fn holds(&self, address: u64) -> bool {
        self.core.range().contains(&address) || self.init.range().contains(&address)
    }

    pub fn overlaps(&self, other: &Range<u64>) -> bool {
        let ranges = [self.core.range(), self.init.range()];
        ranges
            .iter()
            .any(|own| own.start.max(other.start) < own.end.min(other.end))
    }

    pub fn has_function(&self, address: u64) -> bool {
        self.holds(address) && self.catalog.has_function(address)
    }

    pub fn site(&self, address: u64) -> Option<Site> {
        self.holds(address).then(|| self.catalog.site(address))?
    }

    pub fn bytes_mut(&mut self, address: u64, size: usize) -> Option<&mut [u8]> {
        [&mut self.core, &mut self.init]
            .into_iter()
            .find_map(|text| {
                let offsets = text.offsets(address, size)?;
                Some(&mut text.area[offsets])
            })
    }

    pub fn pages(&self) -> usize {
        self.core.area.pages() + self.init.area.pages() + self.catalog.area.pages()
    }
}
