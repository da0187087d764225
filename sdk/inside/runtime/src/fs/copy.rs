//! `sendfile`, `splice`, `tee` and `copy_file_range`, where a file is not Linux's. The bytes go through
//! the runtime.

use alloc::vec;

use linux_raw_sys::general::*;
use veil_calls::Call;
use zerocopy::{FromZeros, IntoBytes};

use crate::descriptors::{forward, handle, table};
use crate::fs::channel::end::end_of;
use crate::fs::linux;
use crate::fs::status::Stat;
use crate::memory::spans::MAX_TRANSFER;
use crate::memory::user::{self, Arg};
use crate::sys::errno::*;
use crate::sys::layout::PAGE;
use crate::sys::{family, outside};

const PIECE: u64 = 1 << 20;

#[derive(Clone, Copy)]
struct Side {
    descriptor: u64,
    /// Where the program keeps an offset for this call, or 0.
    offset_at: u64,
    status: Stat,
}

impl Side {
    fn new(descriptor: u64, offset_at: u64) -> Result<Self> {
        let (descriptor, mut status) = (u64::from(descriptor as u32), Stat::new_zeroed());
        forward::pass_to_file(
            __NR_fstat,
            &mut [Arg::Value(descriptor), Arg::Out(status.as_mut_bytes())],
        )?;
        Ok(Self {
            descriptor,
            offset_at,
            status,
        })
    }

    fn call(&self, number: u32, [a, b]: [u64; 2]) -> Result {
        forward::pass_to_file(number, &mut [self.descriptor, a, b].map(Arg::Value))
    }

    fn offset(&self) -> Result<Option<u64>> {
        require(self.offset_at == 0 || !self.is_stream(), ESPIPE)?;
        let offset = user::get_if::<u64>(self.offset_at)?;
        require(offset.is_none_or(|it| it as i64 >= 0), EINVAL).map(|()| offset)
    }

    fn is_stream(&self) -> bool {
        self.status.is(S_IFIFO) || self.status.is(S_IFSOCK)
    }

    fn flags(&self) -> Result<u32> {
        self.call(__NR_fcntl, [F_GETFL.into(), 0])
            .map(|it| it as u32)
    }

    fn transfer(&self, writes: bool, buffer: Arg, size: u64, offset: Option<u64>) -> Result {
        let number = [[__NR_read, __NR_pread64], [__NR_write, __NR_pwrite64]][usize::from(writes)]
            [usize::from(offset.is_some())];
        let [descriptor, size, offset] =
            [self.descriptor, size, offset.unwrap_or(0)].map(Arg::Value);
        forward::pass_to_file(number, &mut [descriptor, buffer, size, offset])
    }

    fn wait(&self, event: u32, hurries: bool) -> Result<()> {
        let hurries = hurries || self.flags()? & O_NONBLOCK != 0;
        match handle::poll(self.descriptor as u32, event, if hurries { 0 } else { -1 }) {
            Err(EINTR) => Err(INTERRUPTED),
            ready => require(ready? != 0, EAGAIN),
        }
    }
}

/// Returns nothing if both files are Linux's.
pub fn answer(call: &Call) -> Option<Result> {
    let (number, [a, b, c, d, e, f]) = (call.number as u32, call.args);
    let (from, to, size, flags) = match number {
        __NR_sendfile => ([b, c], [a, 0], d, 0),
        __NR_tee => ([a, 0], [b, 0], c, d as u32),
        _ => ([a, b], [c, d], e, f as u32),
    };
    table::inside(from[0] as u32).or_else(|| table::inside(to[0] as u32))?;
    let sides = Side::new(from[0], from[1]).and_then(|from| Ok((from, Side::new(to[0], to[1])?)));
    Some(sides.and_then(|(from, to)| {
        check(number, from, to, flags)?;
        let (size, hurries) = (size.min(MAX_TRANSFER), flags & SPLICE_F_NONBLOCK != 0);
        match from.is_stream() {
            _ if size == 0 => Ok(0),
            true => from_stream(from, to, size, hurries, number == __NR_tee),
            false => from_file(from, to, size, hurries, number == __NR_copy_file_range),
        }
    }))
}

fn check(number: u32, from: Side, to: Side, flags: u32) -> Result<()> {
    let to_flags = to.flags()?;
    require(
        from.flags()? & O_ACCMODE != O_WRONLY && to_flags & O_ACCMODE != O_RDONLY,
        EBADF,
    )?;
    let both = |format| [from, to].map(|it| it.status.is(format));
    let appends = to_flags & O_APPEND != 0 && !to.is_stream();
    let is_one_file =
        (from.status.device, from.status.number) == (to.status.device, to.status.number);
    let is_valid = match number {
        __NR_copy_file_range => {
            require(both(S_IFDIR) == [false; 2], EISDIR)?;
            require(!appends, EBADF)?;
            flags == 0 && both(S_IFREG) == [true; 2]
        }
        __NR_sendfile => !from.is_stream() || from.status.is(S_IFSOCK) && to.status.is(S_IFIFO),
        __NR_tee => both(S_IFIFO) == [true; 2] && !is_one_file,
        _ => both(S_IFIFO) != [false; 2] && !is_one_file,
    };
    require(
        is_valid && flags < 16 && !appends && !from.status.is(S_IFDIR),
        EINVAL,
    )
}

/// A file can be read again, so only what has been written counts.
fn from_file(from: Side, to: Side, size: u64, hurries: bool, refuses_overlap: bool) -> Result {
    let own_offset = |side: Side| side.call(__NR_lseek, [0, SEEK_CUR.into()]);
    let (start, target) = (
        from.offset()?.map_or_else(|| own_offset(from), Ok)?,
        to.offset()?,
    );
    if refuses_overlap
        && (from.status.device, from.status.number) == (to.status.device, to.status.number)
    {
        let size = size.min(from.status.size.saturating_sub(start));
        require(
            target.map_or_else(|| own_offset(to), Ok)?.abs_diff(start) >= size,
            EINVAL,
        )?;
    }
    // A pipe that is ready takes a page, and the call must not wait for it to take more.
    let is_pipe = to.status.is(S_IFIFO);
    if is_pipe {
        to.wait(POLLOUT, hurries)?;
    }
    let piece = if is_pipe {
        PAGE
    } else if to.is_stream() {
        PIECE / 8
    } else {
        PIECE
    };
    let (mut bytes, mut done) = (vec![0; size.min(piece) as usize], 0);
    let mut step = |done: u64| {
        if is_pipe && done > 0 {
            to.wait(POLLOUT, true)?;
        }
        let count = from.transfer(
            false,
            Arg::Out(&mut bytes),
            piece.min(size - done),
            Some(start + done),
        )?;
        let written = match count {
            0 => 0,
            _ => to.transfer(true, Arg::In(&bytes), count, target.map(|it| it + done))?,
        };
        Ok(written)
    };
    while done < size {
        match step(done) {
            Ok(count) if count < piece => {
                done += count;
                break;
            }
            Ok(count) => done += count,
            Err(error) => {
                unless_moved(done, error)?;
                break;
            }
        }
    }
    match from.offset_at {
        0 => from
            .call(__NR_lseek, [start + done, SEEK_SET.into()])
            .map(drop),
        place => user::put(place, &(start + done)),
    }?;
    user::put_if(to.offset_at, &(target.unwrap_or(0) + done)).map(|()| done)
}

/// Moves what is there and fits, and waits only for the first of it.
fn from_stream(from: Side, to: Side, size: u64, hurries: bool, keeps: bool) -> Result {
    let (_, target) = (from.offset()?, to.offset()?);
    let wait = |hurries| {
        from.wait(POLLIN, hurries)?;
        match to.is_stream() {
            true => to.wait(POLLOUT, hurries),
            false => Ok(()),
        }
    };
    wait(hurries)?;
    let mut bytes = vec![0; size.min(16 * PAGE) as usize];
    let mut size = size;
    if keeps {
        let end = end_of(from.descriptor as u32).ok_or(EINVAL)?;
        size = family::with(|family| {
            require(!family.is_plain(end), EINVAL)?;
            let taken = family.take(family::member(), end, &mut bytes, true, &mut []);
            Ok(taken.map_or(0, |it| it.size.min(bytes.len()) as u64))
        })?;
    }
    // What is read cannot be put back, so it reads no more than the other side is ready for.
    let piece = if to.is_stream() { PAGE } else { 16 * PAGE };
    let mut done = 0;
    while done < size && (done == 0 || wait(true).is_ok()) {
        let wanted = piece.min(size - done);
        let (start, count) = match keeps {
            true => (done, Ok(wanted)),
            false => (0, from.transfer(false, Arg::Out(&mut bytes), wanted, None)),
        };
        let moved = count.and_then(|count| {
            let bytes = &bytes[start as usize..][..count as usize];
            write_all(to, bytes, target.map(|it| it + done))
        });
        let count = moved.or_else(|error| unless_moved(done, error).map(|_| 0))?;
        done += count;
        if count < wanted {
            break;
        }
    }
    user::put_if(to.offset_at, &(target.unwrap_or(0) + done)).map(|()| done)
}

fn write_all(to: Side, bytes: &[u8], offset: Option<u64>) -> Result {
    let (size, mut done) = (bytes.len() as u64, 0);
    while done < size {
        let rest = Arg::In(&bytes[done as usize..]);
        let write = || to.transfer(true, rest, size - done, offset.map(|it| it + done));
        match forward::uninterrupted(write) {
            Ok(written) => done += written,
            // Another writer has filled it meanwhile.
            Err(EAGAIN | EINTR | INTERRUPTED | NOT_STARTED) => outside::pause(),
            Err(error) => return unless_moved(done, error),
        }
    }
    Ok(done)
}

/// `vmsplice`, which copies here.
pub fn vmsplice([descriptor, vector, count, flags, ..]: [u64; 6]) -> Result {
    let side = Side::new(descriptor, 0)?;
    require(flags < 16, EINVAL)?;
    require(side.status.is(S_IFIFO), EBADF)?;
    let writes = side.flags()? & O_ACCMODE != O_RDONLY;
    require(writes || linux::is_readable(descriptor as u32), EBADF)?;
    let transfer = |number, flags: u32| {
        let arguments = [descriptor, vector, count, u64::MAX, 0, flags.into()];
        forward::to_file(&Call::new(number, &arguments), user::PROGRAM)
    };
    let hurries = flags as u32 & SPLICE_F_NONBLOCK != 0;
    if !writes {
        return (side.wait(POLLIN, hurries)).and_then(|()| transfer(__NR_readv, 0));
    }
    // Unlike `writev`, it waits only until some of the bytes fit.
    loop {
        side.wait(POLLOUT, hurries)?;
        match transfer(__NR_pwritev2, RWF_NOWAIT) {
            Err(EAGAIN) => {}
            // A pipe that was opened by a name cannot be told not to wait.
            Err(EOPNOTSUPP) => return transfer(__NR_writev, 0),
            result => return result,
        }
    }
}
