//! The arguments of the calls that a sandbox answers for itself. They lie in the window, which is
//! private memory by now, where they would lie for Linux.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::sys::clock::SECOND;
use crate::sys::errno::{EFAULT, EINVAL, Result, require};
use crate::sys::window::Data;

fn offset_of(data: &Data, address: u64, size: usize) -> Result<usize> {
    let offset = address.checked_sub(data.process_address()).ok_or(EFAULT)? as usize;
    require(offset <= data.size() - size, EFAULT).map(|()| offset)
}

pub fn get<T: FromBytes + IntoBytes>(address: u64) -> Result<T> {
    let (data, mut value) = (Data::whole(), T::new_zeroed());
    data.get(
        offset_of(&data, address, size_of::<T>())?,
        value.as_mut_bytes(),
    );
    Ok(value)
}

/// Returns 0, as the call then does.
pub fn put<T: IntoBytes + Immutable>(address: u64, value: &T) -> Result {
    let data = Data::whole();
    data.put(offset_of(&data, address, size_of::<T>())?, value.as_bytes());
    Ok(0)
}

/// Reads a `timespec`, or with a `unit` of 1,000 a `timeval`, as nanoseconds.
pub fn time(address: u64, unit: u64) -> Result {
    let [seconds, fraction]: [u64; 2] = get(address)?;
    require(seconds as i64 >= 0 && fraction < SECOND / unit, EINVAL)?;
    Ok(seconds
        .saturating_mul(SECOND)
        .saturating_add(fraction * unit))
}
