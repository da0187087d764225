//! Where a policy against the enclave is enforced.

use core::ops::Range;

use spin::Once;
use veil_calls::Call;
use veil_window::Request;

/// Sees all that the enclave asks for, in copies that the enclave cannot reach.
pub trait Filter: Sync {
    /// Returns the result of a forwarded call, which `make` carries out. The call's pointers should be
    /// into `data`, which the enclave can change at any time.
    fn call(&self, call: &Call, data: Range<u64>, make: &dyn Fn(&Call) -> i64) -> i64;

    /// Judges any other request. A refusal is an `errno`.
    fn permits(&self, request: &Request) -> Result<(), u32>;

    /// Returns the result of `map`, which maps `descriptor`, or an error in its place.
    fn map(&self, descriptor: u64, map: &dyn Fn() -> i64) -> i64;

    /// The enclave says that it has itself denied the call `number` on `path`.
    fn report_denial(&self, number: u64, path: &[u8]);

    /// Returns the result of `fork`, in both processes, or an error in its place. The enclave has
    /// forked already, without asking.
    fn fork(&self, fork: &dyn Fn() -> i64) -> i64;
}

pub static FILTER: Once<&'static dyn Filter> = Once::new();
