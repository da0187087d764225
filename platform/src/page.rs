//! Guest-physical pages.

use core::ops::Range;

use veil_abi::layout::{LARGE_PAGE_SIZE, PAGE_SIZE};

/// Every program maps the addresses below this one to themselves.
pub const ADDRESS_LIMIT: u64 = 1 << 41;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Small,
    Large,
}

impl Size {
    pub const fn bytes(self) -> u64 {
        match self {
            Self::Small => PAGE_SIZE,
            Self::Large => LARGE_PAGE_SIZE,
        }
    }
}

/// An aligned page below [`ADDRESS_LIMIT`], so with no C-bit. It says nothing of who owns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    address: u64,
    size: Size,
}

impl Page {
    pub fn new(address: u64, size: Size) -> Option<Self> {
        (address < ADDRESS_LIMIT && address.is_multiple_of(size.bytes()))
            .then_some(Self { address, size })
    }

    /// The pages of an aligned range, large ones wherever they fit.
    pub fn cover(mut range: Range<u64>) -> impl Iterator<Item = Self> {
        core::iter::from_fn(move || {
            let page = [Size::Large, Size::Small]
                .into_iter()
                .filter_map(|size| Self::new(range.start, size))
                .find(|page| page.range().end <= range.end)?;
            range.start = page.range().end;
            Some(page)
        })
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub fn size(self) -> Size {
        self.size
    }

    pub fn range(self) -> Range<u64> {
        self.address..self.address + self.size.bytes()
    }

    pub fn small_pages(self) -> impl Iterator<Item = Self> {
        self.range()
            .step_by(PAGE_SIZE as usize)
            .map(|address| Self {
                address,
                size: Size::Small,
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misaligned_and_high_addresses_are_no_pages() {
        assert!(Page::new(0x1000, Size::Small).is_some());
        assert!(Page::new(0x1001, Size::Small).is_none());
        assert!(Page::new(0x1000, Size::Large).is_none());
        assert!(Page::new(1 << 51 | 0x1000, Size::Small).is_none());
    }

    #[test]
    fn a_cover_is_exact_and_uses_large_pages_where_it_can() {
        let ranges = Page::cover(0x1f_f000..0x40_1000).map(Page::range);
        assert!(ranges.eq([
            0x1f_f000..0x20_0000,
            0x20_0000..0x40_0000,
            0x40_0000..0x40_1000
        ]));
    }
}
