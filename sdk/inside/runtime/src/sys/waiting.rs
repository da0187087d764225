//! Waiting for another process of the family.

use veil_family::{Family, Id};
use veil_window::REALTIME;

use crate::sys::clock::{self, Clock, SECOND};
use crate::sys::errno::{ETIMEDOUT, Result};
use crate::sys::family;
use crate::sys::sleep::{Patience, Turn};

/// A process that is killed wakes nobody, so a sleeper looks again after naps that grow to the longest.
const FIRST_NAP: u64 = SECOND / 50;
const LONGEST_NAP: u64 = SECOND / 2;

/// Tries `attempt` under the family's lock until it gives something. In between it sleeps until
/// something happens to `id`.
pub fn until<T: Copy>(
    id: Id,
    patience: Patience,
    mut attempt: impl FnMut(&mut Family) -> Result<Option<T>>,
) -> Result<T> {
    if let Some(value) = family::with(&mut attempt)? {
        return Ok(value);
    }
    let clock = match patience.flags & REALTIME {
        0 => Clock::Monotonic,
        _ => Clock::Realtime,
    };
    let mut nap = FIRST_NAP;
    loop {
        let deadline = patience.deadline.min(clock::now(clock) + nap);
        let mut outcome = Ok(None);
        let slept = Turn::in_family(id).wait_if(
            Patience {
                deadline,
                ..patience
            },
            || {
                outcome = family::with(|family| {
                    let outcome = attempt(family);
                    if let Ok(None) = outcome {
                        family.expect(id);
                    }
                    outcome
                });
                matches!(outcome, Ok(None))
            },
        );
        match (outcome?, slept) {
            (Some(value), _) => return Ok(value),
            (_, Err(ETIMEDOUT)) if deadline < patience.deadline => nap = LONGEST_NAP.min(2 * nap),
            (_, slept) => _ = slept?,
        }
    }
}
