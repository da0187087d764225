//! The interface of everything that a descriptor can refer to.

use core::any::Any;

use veil_calls::Call;
use veil_family::Id;

use crate::memory::mapping::Order;
use crate::memory::user::View;
use crate::sys::errno::{ENODEV, Result};

pub trait File: Any + Send + Sync {
    /// Answers any call whose first argument is a descriptor of this file, but for those that copy or
    /// close descriptors. So none reaches Linux by oversight.
    fn answer(&self, call: &Call, view: View) -> Result;

    /// `mmap`, of a file that is not Linux's.
    fn map(&self, _descriptor: u32, _order: &Order) -> Result {
        Err(ENODEV)
    }

    /// The family's record of it. A file that has none is Linux's.
    fn opening(&self) -> Option<Id>;

    /// Whether the runtime may write its own messages there, as standard error.
    fn takes_reports(&self) -> bool {
        self.opening().is_none()
    }

    /// One of its descriptors is gone. Calls on it may still be under way.
    fn closed(&self, _was_last: bool) {}
}

impl dyn File {
    pub fn as_a<T: File>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}
