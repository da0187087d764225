//! The calls behind `veil.h`.

use ::veil_calls::Call;

use crate::errno::{ENOSYS, Result};

pub fn answer(_call: &Call) -> Result {
    Err(ENOSYS)
}
