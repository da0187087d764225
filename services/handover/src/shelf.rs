//! Named values in places of one size. A name keeps its place for the whole boot.

use veil_abi::handover::{MAX_ITEMS, Name};
use veil_service::Error;
use zeroize::Zeroize;

pub struct Shelf {
    /// Filled in order. A value that has been wiped has no size.
    items: [Option<(Name, Option<usize>)>; MAX_ITEMS],
    memory: &'static mut [u8],
}

impl Shelf {
    pub fn new(memory: &'static mut [u8]) -> Self {
        let items = [None; _];
        Self { items, memory }
    }

    fn places(&mut self) -> impl Iterator<Item = (&mut Option<(Name, Option<usize>)>, &mut [u8])> {
        let size = self.memory.len() / MAX_ITEMS;
        self.items.iter_mut().zip(self.memory.chunks_mut(size))
    }

    /// Fails with `NOT_FOUND` if the name has never had a value, and with `DENIED` if that is wiped.
    pub fn get(&mut self, name: &Name) -> Result<&[u8], Error> {
        let mut known = self.places().filter_map(|it| Some(((*it.0)?, it.1)));
        let ((_, size), bytes) = known.find(|it| it.0.0 == *name).ok_or(Error::NOT_FOUND)?;
        Ok(&bytes[..size.ok_or(Error::DENIED)?])
    }

    /// The name must be new.
    pub fn add(&mut self, name: &Name, value: &[u8]) -> Result<(), Error> {
        let (item, bytes) = self.places().find(|it| it.0.is_none()).ok_or(Error::FULL)?;
        let bytes = bytes.get_mut(..value.len()).ok_or(Error::TOO_LARGE)?;
        bytes.copy_from_slice(value);
        *item = Some((*name, Some(value.len())));
        Ok(())
    }

    pub fn wipe(&mut self, is_chosen: impl Fn(&Name) -> bool) {
        for (item, bytes) in self.places() {
            if let Some((_, size)) = item.as_mut().filter(|it| is_chosen(&it.0)) {
                bytes[..size.take().unwrap_or(0)].zeroize();
            }
        }
    }

    /// How many values are not wiped.
    pub fn count(&self) -> usize {
        self.items.iter().flatten().flat_map(|it| it.1).count()
    }
}
