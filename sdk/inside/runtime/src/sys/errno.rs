//! The errors of system calls.

pub use veil_family::errno::*;

/// The program never sees these two. The call is made again, or gives `EINTR`, once the signal has
/// been delivered.
pub const INTERRUPTED: Errno = Errno(-veil_window::INTERRUPTED as u32);
pub const NOT_STARTED: Errno = Errno(-veil_window::NOT_STARTED as u32);

/// Reads a result as Linux gives it.
pub fn decode(raw: i64) -> Result {
    match raw {
        -4095..0 => Err(Errno(-raw as u32)),
        _ => Ok(raw as u64),
    }
}

pub fn encode(result: Result) -> i64 {
    result.map_or_else(|errno| -i64::from(errno.0), |value| value as i64)
}

/// For an error about a file that must be there. Linux may refuse it, but not make it look absent.
pub fn opaque(error: Errno) -> Errno {
    match error {
        ENOSPC | EDQUOT | EFBIG | EMFILE | ENFILE | ENOMEM | EROFS => error,
        _ => EIO,
    }
}

/// As in Linux, what a call has moved counts for more than the error that stopped it.
pub fn unless_moved(done: u64, error: Errno) -> Result {
    if done > 0 { Ok(done) } else { Err(error) }
}
