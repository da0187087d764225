//! Why an enclave ended, as the reason that Linux is given.

use core::fmt;

use veil_abi::enc;
use veil_calls::Lie;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    Killed(u8),
    Lied(Lie),
    Failed(Failure),
    /// The gate's or the service's reason, or one that nobody gives.
    Other(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    ForgedFault,
    ImpossibleSignal,
    ImpossibleId,
    BadGreeting,
    NoWindow,
    RuntimeFault,
    RuntimePanic,
    BrokenFamily,
}

impl Failure {
    const ALL: [Self; 8] = [
        Self::ForgedFault,
        Self::ImpossibleSignal,
        Self::ImpossibleId,
        Self::BadGreeting,
        Self::NoWindow,
        Self::RuntimeFault,
        Self::RuntimePanic,
        Self::BrokenFamily,
    ];
}

const EXITED: u64 = enc::END_FIRST_OWN;
const KILLED: u64 = EXITED + 0x100;
const LIED: u64 = KILLED + 0x100;
const FAILED: u64 = LIED + 0x100;

impl Ending {
    pub fn reason(self) -> u64 {
        match self {
            Self::Exited(status) => EXITED + u64::from(status),
            Self::Killed(signal) => KILLED + u64::from(signal),
            Self::Lied(lie) => LIED + u64::from(lie.code()),
            Self::Failed(failure) => FAILED + failure as u64,
            Self::Other(reason) => reason,
        }
    }

    pub fn of_reason(reason: u64) -> Self {
        let detail = reason as u8;
        let known = match reason & !0xff {
            EXITED => Some(Self::Exited(detail)),
            KILLED => Some(Self::Killed(detail)),
            LIED => Lie::ALL.get(usize::from(detail)).copied().map(Self::Lied),
            FAILED => Failure::ALL
                .get(usize::from(detail))
                .copied()
                .map(Self::Failed),
            _ => None,
        };
        known.unwrap_or(Self::Other(reason))
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match *self {
            Self::Exited(status) => return write!(out, "it exited with status {status}"),
            Self::Killed(signal) => return write!(out, "it was killed by signal {signal}"),
            Self::Lied(lie) => return lie.fmt(out),
            Self::Failed(Failure::ForgedFault) => "Linux forged a fault",
            Self::Failed(Failure::ImpossibleSignal) => "Linux sent a blocked or unknown signal",
            Self::Failed(Failure::ImpossibleId) => "Linux returned an impossible thread ID",
            Self::Failed(Failure::BadGreeting) => "Linux passed broken arguments",
            Self::Failed(Failure::NoWindow) => "Linux withheld the window",
            Self::Failed(Failure::RuntimeFault) => "its runtime faulted",
            Self::Failed(Failure::RuntimePanic) => "its runtime panicked",
            Self::Failed(Failure::BrokenFamily) => {
                "a process of its family was destroyed while it changed what they share"
            }
            Self::Other(enc::END_UNSPECIFIED) => "Linux destroyed it",
            Self::Other(enc::END_MEMORY_TAMPERED) => "the host replaced one of its pages",
            Self::Other(enc::END_BAD_EVICTED_PAGE) => {
                "Linux returned an evicted page that was stale, changed or misplaced"
            }
            Self::Other(enc::END_BAD_STACK) => "a thread has no stack for upcalls",
            Self::Other(reason) => return write!(out, "reason {reason:#x}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_ending_has_a_reason_of_its_own() {
        let plain = [Ending::Exited(0), Ending::Exited(255), Ending::Killed(11)];
        let lies = Lie::ALL.map(Ending::Lied);
        let failures = Failure::ALL.map(Ending::Failed);
        for ending in plain.into_iter().chain(lies).chain(failures) {
            assert!(ending.reason() >= enc::END_FIRST_OWN);
            assert_eq!(Ending::of_reason(ending.reason()), ending);
        }
        assert_eq!(Ending::of_reason(u64::MAX), Ending::Other(u64::MAX));
    }
}
