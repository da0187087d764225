//! Sends each call on a path or a descriptor to the file that it concerns.

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FICLONE, FICLONERANGE, FIOCLEX, FIONCLEX};
use veil_calls::{Call, table as calls};

use crate::descriptors::{forward, table};
use crate::fs::channel::end;
use crate::fs::nodes::protected::{directory, mirror};
use crate::fs::nodes::{memory, passage};
use crate::fs::{copy, handout, linux, paths, system_v, walk};
use crate::memory::mapping::Order;
use crate::memory::user::{self, PROGRAM};
use crate::sys::errno::{EPERM, EXDEV, Result};
use crate::sys::frame::Frame;
use crate::sys::{boot, sync};

const CLOSE_RANGE_UNSHARE: u32 = 2;
const CLOSE_RANGE_CLOEXEC: u32 = 4;

/// Linux gets any call that concerns no file of the runtime's.
pub fn answer(call: &Call, frame: &mut Frame) -> Result {
    let (number, [a, b, c, ..]) = (call.number as u32, call.args);
    match number {
        __NR_mmap => return mmap(call),
        __NR_getcwd => return paths::getcwd(call),
        __NR_fchdir => return paths::fchdir(call),
        __NR_pipe | __NR_pipe2 | __NR_socketpair if boot::protects() => return end::make(call),
        __NR_memfd_create if boot::protects() => return memory::memfd_create(a, b as u32),
        __NR_shmget..=__NR_shmctl | __NR_semget..=__NR_shmdt | __NR_semtimedop => {
            return system_v::answer(call);
        }
        __NR_vmsplice => return copy::vmsplice(call.args),
        __NR_sendfile | __NR_splice | __NR_tee | __NR_copy_file_range => {
            return copy::answer(call).unwrap_or_else(|| forward::program(call));
        }
        __NR_fcntl | __NR_ioctl | __NR_close_range if let Some(result) = close_on_exec(call) => {
            return result;
        }
        // A child must have a descriptor both in Linux and in its table, or in neither.
        __NR_close | __NR_close_range | __NR_dup | __NR_dup2 | __NR_dup3 => {
            return sync::without_fork(|| forward::program(call));
        }
        __NR_fcntl if matches!(b as u32, F_DUPFD | F_DUPFD_CLOEXEC) => {
            return sync::without_fork(|| forward::program(call));
        }
        __NR_epoll_ctl if walk::node_of(c as u32).is_some_and(|it| it.format() != S_IFCHR) => {
            return Err(EPERM);
        }
        // Linux would copy what it has in the file's place.
        __NR_ioctl if b as u32 == FICLONE && table::inside(c as u32).is_some() => {
            return Err(EXDEV);
        }
        __NR_ioctl
            if b as u32 == FICLONERANGE && user::get(c).ok().and_then(table::inside).is_some() =>
        {
            return Err(EXDEV);
        }
        __NR_sendmsg | __NR_sendmmsg => handout::before_sending(frame, call)?,
        __NR_bind | __NR_connect => paths::check_socket_address(call)?,
        _ if let Some(result) = paths::answer(call) => return result,
        _ => {}
    }
    match calls::lookup(call.number).is_some_and(calls::Row::starts_with_descriptor) {
        true => forward::to_file(call, PROGRAM),
        false => forward::program(call),
    }
}

fn mmap(call: &Call) -> Result {
    let (order, descriptor) = (Order::new(call.args)?, call.args[4] as u32);
    if order.wish.flags & MAP_ANONYMOUS != 0 {
        return order.map_zeros();
    }
    match table::inside(descriptor) {
        Some(file) => file.map(descriptor, &order),
        None => linux::map(descriptor, &order),
    }
}

/// Returns nothing for a call that neither reads nor sets the flag. Linux needs to know only for a
/// program from `veil-cc`, whose `exec` it carries out.
fn close_on_exec(call: &Call) -> Option<Result> {
    let [descriptor, second, third, ..] = call.args.map(|it| it as u32);
    let (last, closes) = match (call.number as u32, second) {
        (__NR_fcntl, F_GETFD) if boot::is_from_sdk() => return Some(forward::program(call)),
        (__NR_fcntl, F_GETFD) => return Some(Ok(table::closes_on_exec(descriptor)?.into())),
        (__NR_fcntl, F_SETFD) => (descriptor, third & FD_CLOEXEC != 0),
        (__NR_ioctl, FIOCLEX | FIONCLEX) => (descriptor, second == FIOCLEX),
        (__NR_close_range, last)
            if descriptor <= last && third & !CLOSE_RANGE_UNSHARE == CLOSE_RANGE_CLOEXEC =>
        {
            (last, true)
        }
        _ => return None,
    };
    let is_new = call.number != __NR_close_range.into() && !table::is_known(descriptor);
    if (is_new || boot::is_from_sdk())
        && let Err(error) = forward::program(call)
    {
        return Some(Err(error));
    }
    if is_new {
        table::adopt(descriptor);
    }
    table::set_close_on_exec(descriptor..=last, closes);
    Some(Ok(0))
}

/// The process is about to exit with `status`.
pub fn exiting(status: u8) {
    if boot::pins() {
        mirror::store_every_file();
        directory::checkpoint_all();
    }
    if status != 0 {
        passage::name_what_was_hidden();
    }
}
