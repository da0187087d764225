//! What the runtime tells the user on standard error, and the audit log.

use alloc::format;
use alloc::string::String;
use core::fmt;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use linux_raw_sys::general::*;
use sha2::{Digest, Sha256};
use veil_abi::enc::FLAG_CONFINED;
use veil_calls::AuditValue;
use veil_window::{MAX_REPORTED_PATH, Request};
use zerocopy::IntoBytes;

use crate::descriptors::handle::{self, Handle};
use crate::descriptors::{forward, table};
use crate::memory::user::Arg;
use crate::sys::errno::{EPERM, Errno, Result, opaque};
use crate::sys::window::Data;
use crate::sys::{boot, family, outside};

const STANDARD_ERROR: u32 = 2;

/// A path that is safe to print.
pub fn shown(path: &[u8]) -> String {
    String::from_utf8_lossy(path).replace(char::is_control, "?")
}

/// Writes to standard error, unless that is a file in which Linux must not be able to cause a change.
pub fn print(text: fmt::Arguments) {
    match table::inside(STANDARD_ERROR) {
        None => outside::print(text),
        Some(file) if file.takes_reports() => {
            let text = format!("{text}");
            let [descriptor, size] = [STANDARD_ERROR.into(), text.len() as u64].map(Arg::Value);
            let arguments = &mut [descriptor, Arg::In(text.as_bytes()), size];
            let _ = forward::uninterrupted(|| forward::pass_to_file(__NR_write, arguments));
        }
        Some(_) => {}
    }
}

/// Prints a line, unless a process of the family has printed it before. Returns whether it did.
pub fn say_once(text: fmt::Arguments) -> bool {
    let line = format!("veil: {text}\n");
    let hash = Sha256::digest(&line).into();
    let is_news = family::with(|family| family.is_news(&hash));
    if is_news {
        print(format_args!("{line}"));
    }
    is_news
}

/// Says why something is refused, since an `errno` cannot.
pub fn complain(subject: &[u8], cause: impl fmt::Display) -> bool {
    say_once(format_args!("refused {}: {cause}", shown(subject)))
}

/// For a call on a path that the manifest forbids.
pub fn deny(number: u64, path: &[u8]) -> Errno {
    let call = call_name(number);
    deny_because(
        number,
        path,
        format_args!("the manifest does not allow this {call}"),
    )
}

pub fn deny_because(number: u64, subject: &[u8], cause: impl fmt::Display) -> Errno {
    if complain(subject, cause) {
        log_denial(number, subject);
    }
    EPERM
}

fn call_name(number: u64) -> &'static str {
    veil_calls::name_of(number).unwrap_or("call")
}

/// Tells the audit log of a program that is about to start, since Linux sees no `execve`. Its
/// arguments are the program's data, and stay inside.
pub fn log_exec(path: &[u8]) -> Result<()> {
    Data::spare().put(0, &handle::terminated(path));
    outside::request(Request::ReportExec {})
        .map(drop)
        .map_err(opaque)
}

/// It reaches the audit log if the process may write there.
fn log_denial(number: u64, path: &[u8]) {
    const NETLINK_AUDIT_SOCKET: [u64; 3] = [16, 3 | O_CLOEXEC as u64, 9];
    /// `AUDIT_TRUSTED_APP` and `NLM_F_REQUEST`.
    const USER_RECORD: u32 = 1121 | 1 << 16;
    const MAX_RECORDS: u32 = 256;
    static DENIALS: AtomicU32 = AtomicU32::new(0);

    if boot::manifest().flags() & FLAG_CONFINED != 0 {
        // A confined program can have no such socket, so the policy writes the record.
        let path = &path[..path.len().min(MAX_REPORTED_PATH)];
        Data::spare().put(0, path);
        let path_size = path.len() as u64;
        let _ = outside::request(Request::ReportDenial { number, path_size });
    } else if DENIALS.fetch_add(1, Relaxed) < MAX_RECORDS
        && let Ok(socket) = forward::plain(__NR_socket, NETLINK_AUDIT_SOCKET).map(Handle::of)
    {
        let what = format_args!("{}(\"{}\")", call_name(number), path.escape_ascii());
        let text = format!("op=veil-denied res=failed call={}\0", AuditValue(what));
        let header = [16 + text.len() as u32, USER_RECORD, 0, 0];
        let record = [header.as_bytes(), text.as_bytes()].concat();
        let [socket, size] = [socket.descriptor().into(), record.len() as u64].map(Arg::Value);
        let _ = forward::own(__NR_write, &mut [socket, Arg::In(&record), size]);
    }
}
