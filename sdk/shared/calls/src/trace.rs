//! Shows a call as its row describes it.

use core::fmt::{self, Display, Formatter};

use crate::table::{self, Arg, Direction, Forms, Layout};
use crate::{Call, Memory};

/// Shows a call as `openat(-100, "/etc/passwd", 0x0, 0x0) = 3`, with no newline. Of a call that has
/// no result yet, it leaves out the `=`.
pub struct Trace<'a> {
    pub call: &'a Call,
    pub result: Option<i64>,
    pub memory: &'a dyn Memory,
}

const SHOWN_TEXT: usize = 256;
const SHOWN_DATA: usize = 32;

impl Display for Trace<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let row = table::lookup(self.call.number);
        let form = row.and_then(|row| row.form(&self.call.args).ok());
        match (crate::name_of(self.call.number), row, form) {
            (Some(name), Some(row), Some(form)) if matches!(row.forms, Forms::ByCommand { .. }) => {
                write!(f, "{name}[{}](", form.name)?;
            }
            (Some(name), ..) => write!(f, "{name}(")?,
            (None, ..) => write!(f, "call_{}(", self.call.number)?,
        }
        let kinds = form.map_or(&[Arg::Length; 6][..], |form| form.args);
        for (index, kind) in kinds.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { ", " })?;
            self.argument(f, index, *kind)?;
        }
        f.write_str(")")?;
        match self.result {
            None => Ok(()),
            Some(result @ -4095..0) => match error_name(-result as u32) {
                Some(name) => write!(f, " = -{name}"),
                None => write!(f, " = {result}"),
            },
            Some(address @ 0x1_0000_0000..) => write!(f, " = {address:#x}"),
            Some(result) => write!(f, " = {result}"),
        }
    }
}

impl Trace<'_> {
    fn argument(&self, f: &mut Formatter<'_>, index: usize, kind: Arg) -> fmt::Result {
        let value = kind.significant(self.call.args[index]);
        let mut buffer = [0; SHOWN_TEXT];
        let (shown, whole) = match kind {
            Arg::Unused | Arg::Reserved | Arg::Int | Arg::Uint | Arg::Long | Arg::Fd => {
                return write!(f, "{}", value as i64);
            }
            Arg::Path | Arg::Text | Arg::ShortText(_) => {
                let got = self.memory.read(value, &mut buffer);
                let end = buffer[..got].iter().position(|&byte| byte == 0);
                (end.or((got != 0).then_some(got)), end.is_some())
            }
            Arg::Data(transfer) if transfer.layout == Layout::Flat => {
                let size = match transfer.direction {
                    Direction::ToLinux => Some(self.call.args[index + 1] as usize),
                    Direction::FromLinux => self.result.and_then(|count| count.try_into().ok()),
                };
                let wanted = size.unwrap_or(0).min(SHOWN_DATA);
                let got = self.memory.read(value, &mut buffer[..wanted]);
                (
                    (size.is_some() && got == wanted).then_some(got),
                    size == Some(got),
                )
            }
            Arg::Address(length) => {
                let wanted = (self.call.args[usize::from(length)] as u32 as usize).min(128);
                let got = self.memory.read(value, &mut buffer[..wanted]);
                return match crate::SocketAddress::parse(&buffer[..got]) {
                    Some(address) => write!(f, "{address}"),
                    None => write!(f, "{value:#x}"),
                };
            }
            _ => (None, true),
        };
        match shown {
            Some(size) => {
                let more = if whole { "" } else { "..." };
                write!(f, "\"{}\"{more}", buffer[..size].escape_ascii())
            }
            None => write!(f, "{value:#x}"),
        }
    }
}

fn error_name(errno: u32) -> Option<&'static str> {
    macro_rules! names {
        ($($name:ident)*) => {
            match errno {
                $(linux_raw_sys::errno::$name => Some(stringify!($name)),)*
                _ => None,
            }
        };
    }
    names! {
        EPERM ENOENT ESRCH EINTR EIO ENXIO E2BIG ENOEXEC EBADF ECHILD EAGAIN ENOMEM EACCES EFAULT
        EBUSY EEXIST EXDEV ENODEV ENOTDIR EISDIR EINVAL ENFILE EMFILE ENOTTY EFBIG ENOSPC ESPIPE
        EROFS EPIPE ERANGE EDEADLK ENAMETOOLONG ENOSYS ENOTEMPTY ELOOP ENOMSG ENODATA EBADMSG
        ENOTSOCK EMSGSIZE ENOPROTOOPT EOPNOTSUPP EAFNOSUPPORT EADDRINUSE EADDRNOTAVAIL ENETUNREACH
        ECONNRESET EISCONN ENOTCONN ETIMEDOUT ECONNREFUSED EINPROGRESS ENOKEY
    }
}
