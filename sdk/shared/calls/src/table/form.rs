//! The words in which the table describes a call.

use super::records::Record;
use super::shapes::Shape;
use crate::{Blocking, Manner};

/// The position of an argument, from 0.
pub type Index = u8;

/// What an argument is. A null pointer reaches Linux as null, and a bad one as a bad one, so Linux
/// itself chooses among a call's errors.
#[derive(Clone, Copy, Debug)]
pub enum Arg {
    /// Linux does not read it, so it gets zero.
    Unused,
    /// Linux insists on zero, so it learns only whether it is.
    Reserved,
    Int,
    Uint,
    /// Like `Uint`, but traced in hexadecimal.
    Flags,
    Long,
    Fd,
    Path,
    Text,
    /// A string of which Linux reads no more than this.
    ShortText(u16),
    /// Room for a string. Linux's own are no longer than this, not counting their ends.
    TextOut(u8),
    /// A null-terminated list of strings.
    TextList,
    In(&'static Shape),
    Out(&'static Shape),
    /// Written only if the result is above zero.
    OutIfFound(&'static Shape),
    InOut(&'static Shape),
    Record(&'static Record),
    /// The body of the `Record` in another argument.
    Body,
    /// A time limit, which Linux counts down whatever the result.
    Countdown(&'static Shape),
    /// Gets what remains, after `EINTR`, of the time in that argument.
    Remainder(Index),
    /// Input that cannot be divided.
    Array(Extent),
    /// Output of which the result is the count.
    Filled(Extent, Content),
    /// A transfer that may stop short.
    Data(Transfer),
    /// A socket address, with its length in that argument.
    Address(Index),
    /// Room for a socket address. That argument, a `Length`, points to its size.
    AddressOut(Index),
    /// Room for the value of a socket option. That argument, a `Length`, points to its size.
    OptionOut(Index),
    Length,
    /// As many `struct pollfd` as that argument says.
    PollList(Index),
    /// The three sets of `select`: this argument and the next two, which are `OtherSet`.
    Sets,
    OtherSet,
    /// A signal mask for as long as the call waits.
    Mask,
    /// The pointer to such a mask, and its size, that `pselect6` takes.
    MaskPair,
    /// The event that `epoll_ctl` takes.
    Interest,
    /// The `struct sigevent` of `mq_notify`, which can point to a cookie.
    Notification,
}

impl Arg {
    /// The bits of a register that Linux reads. The others may hold anything.
    pub fn significant(self, register: u64) -> u64 {
        match self {
            Self::Unused => 0,
            Self::Reserved => (register != 0).into(),
            Self::Int | Self::Fd => register as i32 as u64,
            Self::Uint | Self::Flags => register as u32 as u64,
            _ => register,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToLinux,
    FromLinux,
}

/// `header` bytes, and then `unit` bytes times the argument `count`.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub count: Index,
    pub unit: u8,
    pub header: u8,
}

impl Extent {
    pub fn size(self, count: u64) -> Option<usize> {
        let body = usize::try_from(count).ok()?.checked_mul(self.unit.into())?;
        body.checked_add(self.header.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Bytes,
    /// Bytes. With no room at all, the result is the count that there would be.
    BytesOrSize,
    /// A C string.
    Terminated,
    /// Names that each end with a NUL. Like `BytesOrSize` if there is no room.
    Names,
    /// Bytes if all fit, and otherwise none. The result is their count in any case.
    BytesIfAllFit,
    /// As many bytes as fit. The result is the count of all.
    BytesThatFit,
    /// All the room, whatever the result.
    Everything,
    /// A structure that starts with its size in 32 bits, whatever the result.
    SizedStructure,
    DirectoryEntries,
    /// As `getdents` gives them, with each type at the end of its entry.
    OldDirectoryEntries,
    EpollEvents,
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub direction: Direction,
    pub layout: Layout,
    /// The argument that holds the position in the file.
    pub position: Option<Index>,
    /// The argument that holds `MSG_` flags.
    pub flags: Option<Index>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The next argument is the size.
    Flat,
    /// The next argument is the number of `struct iovec`.
    Vector,
    /// A `struct msghdr`.
    Message,
    /// The next argument is the number of `struct mmsghdr`. Linux gets them one by one.
    Messages,
}

/// What a call returns if it succeeds.
#[derive(Clone, Copy, Debug)]
pub enum Returns {
    Zero,
    /// Not negative.
    Natural,
    UpTo(u32),
    /// Any bits: even what looks like an error may be a value.
    Anything,
    /// A user's or a process's number. The call cannot fail.
    Id,
    /// Checked by the argument that it counts.
    Count,
    /// A count that is at most that argument.
    CountOf(Index),
    /// The child that the first argument chooses, or zero.
    Child,
    Signal,
    NewFd,
    /// A new duplicate of the first argument.
    CopyFd,
    /// A new duplicate of the first argument that is not below the third.
    CopyFdFrom,
    /// The second argument, now a duplicate of the first.
    ChosenFd,
    /// The first argument, or a new descriptor if that is -1.
    SameOrNewFd,
    /// Zero, and the first argument is closed whatever the result.
    Closed,
    /// Zero, and the range from the first argument to the second is closed.
    ClosedRange,
    /// Nothing: the call returns only if it fails.
    Never,
}

#[derive(Clone, Copy, Debug)]
pub enum Waits {
    No,
    /// It waits for the file descriptor in the first argument.
    OnFd,
    /// It waits unless that argument is zero.
    UnlessZero(Index),
    /// It waits unless that argument has one of these bits.
    UnlessFlag(Index, u32),
    Yes,
}

/// When the file descriptors that a call makes are close-on-exec.
#[derive(Clone, Copy, Debug)]
pub enum CloseOnExec {
    Off,
    On,
    /// That argument has one of these bits.
    IfFlag(Index, u32),
    /// That argument points to flags with one of these bits.
    IfFlagAt(Index, u32),
}

/// A call, or one case of a call whose arguments depend on a command.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    pub name: &'static str,
    pub args: &'static [Arg],
    pub returns: Returns,
    pub waits: Waits,
    pub thread_bound: bool,
    pub restarts: bool,
    pub close_on_exec: CloseOnExec,
    /// See [`escapes_manifest`](crate::escapes_manifest).
    pub escapes: bool,
    /// See [`is_optional`](crate::is_optional).
    pub optional: bool,
    /// An error with which Linux still writes each `Out`, `InOut` and record's head.
    pub answers_with: Option<u32>,
}

impl Form {
    pub(super) const fn new(name: &'static str, args: &'static [Arg], returns: Returns) -> Self {
        Self {
            name,
            args,
            returns,
            waits: Waits::No,
            thread_bound: false,
            restarts: true,
            close_on_exec: CloseOnExec::Off,
            escapes: false,
            optional: false,
            answers_with: None,
        }
    }

    pub(super) const fn waits(mut self, waits: Waits) -> Self {
        self.waits = waits;
        self
    }

    /// Waits, and fails with `EINTR` whatever the handler's flags.
    pub(super) const fn sleeps(mut self, waits: Waits) -> Self {
        self.restarts = false;
        self.waits(waits)
    }

    pub(super) const fn thread(mut self) -> Self {
        self.thread_bound = true;
        self
    }

    pub(super) const fn cloexec(mut self, when: CloseOnExec) -> Self {
        self.close_on_exec = when;
        self
    }

    pub(super) const fn escapes(mut self) -> Self {
        self.escapes = true;
        self
    }

    pub(super) const fn optional(mut self) -> Self {
        self.optional = true;
        self
    }

    pub(super) const fn answers_with(mut self, errno: u32) -> Self {
        self.answers_with = Some(errno);
        self
    }

    pub fn transfer(&self) -> Option<Transfer> {
        match self.args.get(1) {
            Some(Arg::Data(transfer)) => Some(*transfer),
            _ => None,
        }
    }

    pub fn manner(&self, args: &[u64; 6]) -> Manner {
        let arg = |index: Index| args[usize::from(index)] as u32;
        let flags = self.transfer().and_then(|transfer| transfer.flags);
        let hurried = flags.is_some_and(|at| arg(at) & linux_raw_sys::net::MSG_DONTWAIT != 0);
        let blocking = match self.waits {
            Waits::No => Blocking::Never,
            Waits::OnFd if hurried => Blocking::Never,
            Waits::OnFd => Blocking::OnDescriptor(arg(0)),
            Waits::UnlessZero(at) if arg(at) == 0 => Blocking::Never,
            Waits::UnlessFlag(at, bits) if arg(at) & bits != 0 => Blocking::Never,
            _ => Blocking::Maybe,
        };
        // A signal mask applies to the thread that makes the call.
        let masks = self
            .args
            .iter()
            .zip(args)
            .any(|(kind, &value)| value != 0 && matches!(kind, Arg::Mask | Arg::MaskPair));
        Manner {
            blocking,
            thread_bound: self.thread_bound || masks,
            restarts: self.restarts,
        }
    }
}

#[derive(Debug)]
pub struct Row {
    pub number: u16,
    pub name: &'static str,
    pub forms: Forms,
}

#[derive(Debug)]
pub enum Forms {
    One(Form),
    /// An allow-list. `command` makes of the arguments a key for `cases`.
    ByCommand {
        command: fn(&[u64; 6]) -> u32,
        cases: &'static [(u32, Form)],
        /// The error for any other command.
        refusal: u32,
    },
}

impl Row {
    /// Fails with the `errno` for a command that is not listed.
    pub fn form(&self, args: &[u64; 6]) -> Result<&Form, u32> {
        match &self.forms {
            Forms::One(form) => Ok(form),
            Forms::ByCommand {
                command,
                cases,
                refusal,
            } => {
                let command = command(args);
                let case = cases.iter().find(|(key, _)| *key == command);
                case.map(|(_, form)| form).ok_or(*refusal)
            }
        }
    }

    pub fn all_forms(&self) -> impl Iterator<Item = &Form> {
        let (one, cases) = match &self.forms {
            Forms::One(form) => (Some(form), &[][..]),
            Forms::ByCommand { cases, .. } => (None, *cases),
        };
        one.into_iter().chain(cases.iter().map(|(_, form)| form))
    }

    /// Whether the whole call is [optional](crate::is_optional).
    pub fn is_optional(&self) -> bool {
        self.all_forms().all(|form| form.optional)
    }

    pub fn starts_with_descriptor(&self) -> bool {
        self.all_forms()
            .all(|form| matches!(form.args.first(), Some(Arg::Fd)))
    }
}

/// `SOCK_CLOEXEC`, `EFD_CLOEXEC` and most of their kin have the value of `O_CLOEXEC`.
pub(super) const fn flag_in(index: Index) -> CloseOnExec {
    CloseOnExec::IfFlag(index, linux_raw_sys::general::O_CLOEXEC)
}

/// `Form::new`, as `name(args) -> returns, property(..), ...`.
macro_rules! form {
    ($name:ident($($arg:expr),*) -> $returns:expr $(, $property:ident($($value:expr)?))*) => {
        Form::new(stringify!($name), &[$($arg),*], $returns)$(.$property($($value)?))*
    };
}
pub(super) use form;

/// The forms of a call that has commands. Each is named as the constant that selects it.
macro_rules! cases {
    (
        $list:ident:
        $($name:ident($($arg:expr),*) -> $returns:expr $(, $property:ident($($value:expr)?))*;)*
        $([optional] $($other:ident($($its_arg:expr),*) -> $its_result:expr $(, $its_property:ident($($its_value:expr)?))*;)*)?
    ) => {
        pub const $list: &[(u32, Form)] = &[
            $(($name, form!($name($($arg),*) -> $returns $(, $property($($value)?))*)),)*
            $($(($other, form!($other($($its_arg),*) -> $its_result $(, $its_property($($its_value)?))*).optional()),)*)?
        ];
    };
}
pub(super) use cases;
