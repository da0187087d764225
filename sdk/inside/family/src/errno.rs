//! The errors of system calls.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub u32);

pub type Result<T = u64> = core::result::Result<T, Errno>;

macro_rules! names {
    ($($name:ident)*) => { $(pub const $name: Errno = Errno(linux_raw_sys::errno::$name);)* };
}

names! {
    E2BIG EACCES EAGAIN EBADF EBADMSG EBUSY EDEADLK EDQUOT EEXIST EFAULT EFBIG EIDRM EINTR EINVAL EIO
    ECHILD ECONNREFUSED EISCONN EISDIR EKEYREJECTED EKEYREVOKED ELIBBAD ELOOP EMFILE EMSGSIZE ENAMETOOLONG ENFILE ENOBUFS ENODATA
    ENODEV ENOENT ENOEXEC ENOKEY ENOMEM ENOSPC ENOSYS ENOTDIR ENOTEMPTY ENOTSOCK ENOTTY ENXIO
    EOPNOTSUPP EOVERFLOW EPERM EPIPE ERANGE EROFS ESPIPE ESRCH ETIMEDOUT EXDEV
}

pub fn require(condition: bool, otherwise: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}
