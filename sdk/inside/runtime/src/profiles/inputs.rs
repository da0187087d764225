//! Keeps from a pinned program each input of Linux's that its manifest does not name: standard input,
//! inherited file descriptors, and the calls that would reach files by other ways than their paths.

use alloc::sync::Arc;

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::TIOCGPTPEER;
use veil_calls::Call;
use veil_calls::table::{Arg, Direction, form_of};

use crate::descriptors::handle::Handle;
use crate::descriptors::table;
use crate::fs::nodes::device::Device;
use crate::fs::{linux, opened};
use crate::sys::boot;
use crate::sys::errno::{EBADF, Errno, Result, require};

/// Decides what the first program inherits. Linux's word on that does not count: if it could deny that
/// a descriptor is open, it could give that number to a protected file.
pub fn inherit() -> Result<()> {
    let manifest = boot::manifest();
    for descriptor in (0..3).chain(manifest.descriptors.iter().copied()) {
        table::adopt(descriptor);
        linux::note(
            descriptor,
            None,
            descriptor == 0 || manifest.descriptors.contains(&descriptor),
        );
    }
    // A vault's descriptor 0 is its listening socket, which only the runtime uses.
    if manifest.stdin || boot::is_vault() {
        return Ok(());
    }
    let device = if Device::Null.is_at(0) {
        Device::Null
    } else {
        Device::Withheld
    };
    // This only keeps `poll` from waiting. Whatever Linux does, the runtime answers each read.
    if let Ok(null) = Handle::open(device.name().0, O_RDONLY) {
        let _ = null.call(__NR_dup2, 0);
    }
    opened::serve(Arc::new(device), O_RDONLY, |_| Ok(Handle::of(0))).map(drop)
}

/// Fails for a call that would use an input that the manifest does not name.
pub fn check(call: &Call) -> Result<()> {
    let number = call.number as u32;
    let [first, second, third, fourth, fifth, _] = call.args.map(|it| it as u32);
    match number {
        __NR_mmap if fourth & MAP_ANONYMOUS == 0 => return check_source(fifth),
        __NR_sendfile => check_source(second)?,
        __NR_splice | __NR_copy_file_range => check_known(third)?,
        __NR_tee => check_known(second)?,
        __NR_vmsplice => return check_known(first),
        __NR_close => return Ok(()),
        __NR_signalfd | __NR_signalfd4 if first == u32::MAX => return Ok(()),
        _ => {}
    }
    let Some(form) = form_of(call) else {
        return Ok(());
    };
    if veil_calls::escapes_manifest(call) && veil_calls::is_optional(call) {
        return Err(Errno(veil_calls::error_if_absent(call)));
    }
    let reads = match number {
        __NR_splice | __NR_tee | __NR_copy_file_range => true,
        __NR_accept | __NR_accept4 | __NR_getdents | __NR_getdents64 | __NR_mq_timedreceive => true,
        __NR_ioctl => second == TIOCGPTPEER,
        _ => (form.transfer()).is_some_and(|it| it.direction == Direction::FromLinux),
    };
    match form.args {
        _ if reads => check_source(first),
        // The descriptor before a path is only where a relative one starts.
        [Arg::Fd, Arg::Path, ..] => Ok(()),
        // The program may have closed it in order to open a protected file in its place, or it is
        // the -1 of an `open` that Linux has made fail.
        [Arg::Fd, ..] => check_known(first),
        _ => Ok(()),
    }
}

fn check_known(descriptor: u32) -> Result<()> {
    require(table::is_known(descriptor), EBADF)
}

fn check_source(descriptor: u32) -> Result<()> {
    check_known(descriptor).and_then(|()| require(linux::is_readable(descriptor), EBADF))
}
