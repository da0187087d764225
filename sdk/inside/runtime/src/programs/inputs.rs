//! Keeps from a pinned program each input of Linux's that its manifest does not name: standard
//! input, inherited file descriptors, the terminal and shared memory.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ::veil_calls::Call;
use ::veil_calls::table::{self, Direction};
use linux_raw_sys::general::*;
use veil_manifest::Profile;
use veil_manifest::path::beneath;

use super::linux::{self, File};
use super::manifest;
use super::open::{self, Kind};
use crate::descriptors::{self, Source, TIOCGPTPEER};
use crate::errno::{EBADF, EINVAL, ENXIO, EPERM, Errno, Result};
use crate::program;

pub const TERMINAL: &[u8] = b"/dev/tty";
const NULL_DEVICE: &[u8] = b"/dev/null";

/// Whether the user has yet to be told that the program does not get its standard input.
static OWES_NOTICE: AtomicBool = AtomicBool::new(false);

/// Decides what the first program inherits. Linux's word on that does not count: if it could deny
/// that a descriptor is open, it could give that number to a protected file.
pub fn inherit() -> Result<()> {
    let manifest = manifest();
    let streams = [(0, Source::Linux), (1, Source::None), (2, Source::None)];
    let named = manifest.descriptors.iter().map(|it| (*it, Source::Linux));
    descriptors::inherit_only(streams.into_iter().chain(named));
    // A vault's descriptor 0 is its listening socket, which only the runtime uses.
    if manifest.stdin || manifest.profile == Profile::Vault {
        return Ok(());
    }
    OWES_NOTICE.store(!linux::status(0).is_ok_and(|it| it.is_null()), Relaxed);
    // This only keeps `poll` from waiting. Whatever Linux does, the runtime answers each read.
    if let Ok(null) = File::open(NULL_DEVICE, O_RDONLY) {
        let _ = null.call(__NR_dup2, 0);
    }
    descriptors::set_source(0, Source::Withheld);
    open::serve(File::inherited(0), NULL_DEVICE, Kind::Null, O_RDONLY).map(drop)
}

/// Fails for a call that would use an input that the manifest does not name.
pub fn check(call: &Call) -> Result<()> {
    let number = call.number as u32;
    let [first, second, _, fourth, fifth, _] = call.args.map(|it| it as u32);
    match number {
        __NR_memfd_create | __NR_shmget | __NR_shmat => return check_shared_memory(number),
        __NR_mmap if fourth & MAP_ANONYMOUS == 0 => return check_source(number, fifth),
        __NR_sendfile => check_source(number, second)?,
        __NR_close => return Ok(()),
        _ if ::veil_calls::escapes_manifest(call) && ::veil_calls::is_optional(call) => {
            return Err(Errno(::veil_calls::error_if_absent(call)));
        }
        __NR_signalfd | __NR_signalfd4 if first == u32::MAX => return Ok(()),
        _ => {}
    }
    let Some(form) = table::lookup(call.number).and_then(|row| row.form(&call.args).ok()) else {
        return Ok(());
    };
    let reads = match number {
        __NR_splice | __NR_tee | __NR_copy_file_range => true,
        __NR_accept | __NR_accept4 | __NR_mq_timedreceive => true,
        __NR_getdents | __NR_getdents64 => true,
        __NR_ioctl => second == TIOCGPTPEER,
        _ => (form.transfer()).is_some_and(|it| it.direction == Direction::FromLinux),
    };
    match form.args {
        _ if reads => check_source(number, first),
        // The descriptor before a path is only where a relative one starts.
        [table::Arg::Fd, table::Arg::Path, ..] => Ok(()),
        // The program may have closed it in order to open a protected file in its place, or it is
        // the -1 of an `open` that Linux has made fail.
        [table::Arg::Fd, ..] => descriptors::source(first).map(drop).ok_or(EBADF),
        _ => Ok(()),
    }
}

fn check_source(number: u32, descriptor: u32) -> Result<()> {
    match (descriptors::source(descriptor).ok_or(EBADF)?, number) {
        (Source::Linux, _) => Ok(()),
        (Source::Random, __NR_read | __NR_pread64 | __NR_readv | __NR_preadv | __NR_preadv2) => {
            Ok(())
        }
        // Linux would supply the bytes. The callers of `sendfile` and its kin then read.
        (Source::Random, _) => Err(EINVAL),
        (Source::Withheld, _) => {
            if OWES_NOTICE.swap(false, Relaxed) {
                let cause = "it reads as empty unless the manifest has `stdin = true`";
                linux::complain(b"standard input", cause);
            }
            Ok(())
        }
        (Source::None, _) => Err(EBADF),
    }
}

/// Fails if the manifest keeps the program from memory that Linux can read and change.
pub fn check_shared_memory(number: u32) -> Result<()> {
    if program::is_from_sdk() || !manifest().pins() || manifest().shared_memory {
        return Ok(());
    }
    let subject = b"Linux's shared memory";
    linux::complain(subject, "the manifest lacks `shared-memory = true`");
    linux::log_denial(number.into(), subject);
    Err(EPERM)
}

/// The error for opening the terminal to read it: that of a process that has none.
pub fn refuse_terminal(flags: u32) -> Errno {
    // Shells probe for a terminal in this way whenever they start.
    if flags & O_NONBLOCK == 0 {
        linux::complain(TERMINAL, "to read it, name it in the manifest's `paths`");
    }
    ENXIO
}

/// The file descriptor that a normal path goes through, and the rest of the path.
pub fn named_descriptor(path: &[u8]) -> Option<(u32, &[u8])> {
    let streams: [&[u8]; _] = [b"/dev/stdin", b"/dev/stdout", b"/dev/stderr"];
    if let Some(number) = streams.iter().position(|it| *it == path) {
        return Some((number as u32, b""));
    }
    let rest = beneath(path, b"/dev/fd").or_else(|| beneath(path, b"/proc/self/fd"))?;
    let mut pieces = rest.splitn(2, |&byte| byte == b'/');
    let number = str::from_utf8(pieces.next()?).ok()?.parse().ok()?;
    Some((number, pieces.next().unwrap_or_default()))
}
