//! The system calls that a sandbox answers in Linux's place. One that neither this nor the rest of
//! the runtime answers ends the sandbox.

use alloc::vec::Vec;

use ::veil_calls::{Call, error_if_absent, is_optional};
use linux_raw_sys::errno;
use linux_raw_sys::general::*;
use zerocopy::IntoBytes;

use super::super::action::Action;
use super::super::paths;
use super::files::{FILES, Node, Open};
use super::stand_in;
use crate::clock::{self, Clock};
use crate::errno::{EBADF, EINVAL, ENOTDIR, EPERM, Errno, Result, require};
use crate::memory::{self, Backing};
use crate::sync::Mutex;
use crate::{end, thread, user};

const ENOTTY: Errno = Errno(errno::ENOTTY);
const ESPIPE: Errno = Errno(errno::ESPIPE);
const ERANGE: Errno = Errno(errno::ERANGE);

pub fn intercept(call: &Call) -> Option<Result> {
    let number = call.number as u32;
    about_the_process(number, call.args)
        .or_else(|| by_path(call))
        .or_else(|| by_descriptor(call))
        .or_else(|| is_optional(call).then(|| Err(Errno(error_if_absent(call)))))
}

fn about_the_process(number: u32, [a, b, c, d, ..]: [u64; 6]) -> Option<Result> {
    let done = |result: Result<()>| result.map(|()| 0);
    Some(match number {
        __NR_getuid | __NR_geteuid | __NR_getgid | __NR_getegid | __NR_getppid | __NR_umask
        | __NR_sched_yield => Ok(0),
        __NR_mmap if d as u32 & MAP_ANONYMOUS != 0 => {
            // With no fork, nothing could tell shared memory from private.
            memory::mmap(a, b, c, d as u32 & !MAP_TYPE | MAP_PRIVATE, 0, 0)
        }
        __NR_munmap if memory::backing(a) == Some(Backing::Shared) => Ok(0),
        __NR_uname => {
            let mut names = [[0_u8; 65]; 6];
            for (place, name) in names
                .iter_mut()
                .zip(["Linux", "vault", "6.12.0", "", "x86_64"])
            {
                place[..name.len()].copy_from_slice(name.as_bytes());
            }
            done(user::put(a, &names))
        }
        __NR_getrlimit => done(user::put(b, &[limit(a); 2])),
        __NR_prlimit64 => done(user::put_if(d, &[limit(b); 2])),
        __NR_sched_getaffinity => require(b >= 8, EINVAL)
            .and_then(|()| user::put(c, &(u64::MAX >> (64 - thread::limit().min(64)))))
            .map(|()| 8),
        __NR_nanosleep => sleep(CLOCK_MONOTONIC, 0, a),
        __NR_clock_nanosleep => sleep(a as u32, b as u32, c),
        __NR_kill | __NR_tkill => raise(b as u32),
        __NR_tgkill => raise(c as u32),
        __NR_getcwd => {
            let path = [&FILES.lock().directory[..], b"\0"].concat();
            require(path.len() as u64 <= b, ERANGE)
                .and_then(|()| user::write(a, &path))
                .map(|()| path.len() as u64)
        }
        // C libraries ask, and do without.
        __NR_sysinfo | __NR_prctl | __NR_membarrier | __NR_openat2 => Err(crate::errno::ENOSYS),
        _ => return None,
    })
}

fn limit(resource: u64) -> u64 {
    match resource as u32 {
        RLIMIT_STACK => 8 << 20,
        RLIMIT_NOFILE => 1024,
        _ => u64::MAX,
    }
}

fn sleep(clock: u32, flags: u32, time: u64) -> Result {
    let (time, is_absolute) = (clock::read_timespec(time)?, flags & TIMER_ABSTIME != 0);
    let deadline = if is_absolute {
        time
    } else {
        time + clock::now(Clock::Monotonic)
    };
    stand_in::spin(deadline, is_absolute && clock == CLOCK_REALTIME, || true);
    Ok(0)
}

/// Only a fault runs a handler. A signal that is sent has its default effect.
fn raise(signal: u32) -> Result {
    match signal {
        0 | SIGCHLD | SIGCONT | SIGURG | SIGWINCH => Ok(0),
        1..=64 => end::kill(signal),
        _ => Err(EINVAL),
    }
}

fn by_path(call: &Call) -> Option<Result> {
    let named = Vec::from_iter(paths::paths_of(call));
    let action = Action::of(call.number, &call.args[named.last()?.0 + 1..])?;
    let act = || {
        let mut files = FILES.lock();
        let mut paths = Vec::new();
        for &(position, base) in &named {
            let path = match call.args[position] {
                0 => Vec::new(),
                address => paths::read(address)?,
            };
            if path.is_empty() && base != AT_FDCWD {
                return on_node(&files.get(base as u64)?.node, action);
            }
            paths.push(files.resolve(base, &path)?);
        }
        let path = paths.swap_remove(0);
        match action {
            Action::Open { flags, .. } => return files.open(path, flags),
            Action::MakeDirectory(_) => files.create(&path, Node::Directory.into()).map(drop),
            Action::RemoveFile => files.remove(&path, false),
            Action::RemoveDirectory => files.remove(&path, true),
            Action::Rename(0) => files.rename(&path, &paths[0]),
            Action::Rename(_) => Err(EINVAL),
            Action::Link | Action::MakeSpecial => Err(EPERM),
            Action::Enter => {
                require(files.find(&path)?.is_directory(), ENOTDIR).map(|()| files.directory = path)
            }
            _ => return on_node(&*files.find(&path)?, action),
        }
        .map(|()| 0)
    };
    Some(act())
}

fn on_node(node: &Node, action: Action) -> Result {
    match action {
        Action::Truncate(size) => node.resize(size).map(|()| 0),
        Action::SetMode(_) | Action::SetOwner | Action::SetTimes(..) => Ok(0),
        Action::FileSystemStatus(_) => Err(crate::errno::ENOSYS),
        _ => action.on_fixed(&node.status()),
    }
}

fn by_descriptor(call: &Call) -> Option<Result> {
    let (number, [descriptor, b, c, d, e, _]) = (call.number as u32, call.args);
    let file = |descriptor| FILES.lock().get(descriptor);
    let with = |action: &dyn Fn(&Open) -> Result| file(descriptor).and_then(|it| action(&it));
    let duplicate = |lowest| file(descriptor).and_then(|it| FILES.lock().add(lowest, it));
    Some(match number {
        __NR_read => with(&|it| it.transfer(false, &it.offset, &[[b, c]])),
        __NR_write => with(&|it| it.transfer(true, &it.offset, &[[b, c]])),
        __NR_pread64 => with(&|it| it.transfer(false, &Mutex::new(d), &[[b, c]])),
        __NR_pwrite64 => with(&|it| it.transfer(true, &Mutex::new(d), &[[b, c]])),
        __NR_readv => with(&|it| it.transfer(false, &it.offset, &vectors(b, c)?)),
        __NR_writev => with(&|it| it.transfer(true, &it.offset, &vectors(b, c)?)),
        __NR_lseek => with(&|it| it.seek(b as i64, c as u32)),
        __NR_getdents64 => with(&|it| it.list(b, c as u32 as usize)),
        __NR_mmap => file(e).and_then(|it| it.node.map(call.args)),
        __NR_close => FILES
            .lock()
            .descriptors
            .remove(&(descriptor as u32))
            .map(|_| 0)
            .ok_or(EBADF),
        __NR_dup => duplicate(0),
        __NR_dup2 | __NR_dup3 => file(descriptor).map(|it| {
            FILES.lock().descriptors.insert(b as u32, it);
            b
        }),
        __NR_fcntl => match b as u32 {
            F_DUPFD | F_DUPFD_CLOEXEC => duplicate(c as u32),
            F_GETFL => with(&|it| Ok(it.flags.into())),
            // There is no other process to hold a lock.
            F_GETLK => with(&|_| user::put(c, &(F_UNLCK as u16)).map(|()| 0)),
            _ => with(&|_| Ok(0)),
        },
        __NR_fsync | __NR_fdatasync | __NR_flock | __NR_fadvise64 => with(&|_| Ok(0)),
        __NR_ioctl => with(&|_| Err(ENOTTY)),
        // Their callers fall back on reading and writing.
        __NR_sendfile | __NR_splice | __NR_copy_file_range => Err(EINVAL),
        _ => {
            let action = Action::of(call.number, &call.args[1..])?;
            with(&|it| on_node(&it.node, action))
        }
    })
}

fn vectors(address: u64, count: u64) -> Result<Vec<[u64; 2]>> {
    require(count <= UIO_MAXIOV.into(), EINVAL)?;
    (0..count)
        .map(|index| user::get(address.wrapping_add(16 * index)))
        .collect()
}

impl Open {
    fn transfer(&self, writes: bool, offset: &Mutex<u64>, buffers: &[[u64; 2]]) -> Result {
        require(
            self.flags & O_ACCMODE != if writes { O_RDONLY } else { O_WRONLY },
            EBADF,
        )?;
        let (mut offset, mut total) = (offset.lock(), 0);
        if writes && self.flags & O_APPEND != 0 {
            *offset = self.node.status().size;
        }
        for &[address, size] in buffers {
            let moved = match writes {
                true => self.node.write(*offset, address, size),
                false => self.node.read(*offset, address, size),
            };
            let moved = moved.or_else(|error| require(total > 0, error).map(|()| 0))?;
            (*offset, total) = (offset.saturating_add(moved), total + moved);
            if moved < size {
                break;
            }
        }
        Ok(total)
    }

    fn seek(&self, distance: i64, whence: u32) -> Result {
        require(!matches!(*self.node, Node::Output { .. }), ESPIPE)?;
        let mut offset = self.offset.lock();
        let base = match whence {
            SEEK_SET => 0,
            SEEK_CUR => *offset,
            SEEK_END => self.node.status().size,
            _ => return Err(EINVAL),
        };
        *offset = base
            .checked_add_signed(distance)
            .filter(|it| *it as i64 >= 0)
            .ok_or(EINVAL)?;
        Ok(*offset)
    }

    fn list(&self, address: u64, room: usize) -> Result {
        require(self.node.is_directory(), ENOTDIR)?;
        let (files, mut next) = (FILES.lock(), self.offset.lock());
        let mut bytes = Vec::new();
        for (name, node) in files.list(&self.path).skip(*next as usize) {
            let kind = (node.status().mode >> 12) as u8;
            let entry = linux_dirent(&raw const *node as u64, *next + 1, kind, name);
            if bytes.len() + entry.len() > room {
                require(!bytes.is_empty(), EINVAL)?;
                break;
            }
            bytes.extend(entry);
            *next += 1;
        }
        user::write(address, &bytes).map(|()| bytes.len() as u64)
    }
}

fn linux_dirent(number: u64, next: u64, kind: u8, name: &[u8]) -> Vec<u8> {
    let size = (19 + name.len() + 1).next_multiple_of(8);
    let mut entry = [
        [number, next].as_bytes(),
        (size as u16).as_bytes(),
        &[kind],
        name,
    ]
    .concat();
    entry.resize(size, 0);
    entry
}
