//! The commands of the calls for mounts, quotas, keys, namespaces and the like.

use linux_raw_sys::errno::{E2BIG, EOVERFLOW};
use linux_raw_sys::general::{
    AT_HANDLE_MNT_ID_UNIQUE, CLONE_FS, CLONE_NEWNS, CLONE_NEWUSER, fsconfig_command,
};

use super::bytes;
use super::form::Arg::*;
use super::form::CloseOnExec::*;
use super::form::Content::*;
use super::form::Returns::*;
use super::form::Waits::*;
use super::form::{Form, cases, form};
use super::records::*;
use super::shapes::*;

/// Declares constants of Linux's that `linux-raw-sys` lacks, and keys of the table's own.
macro_rules! numbers {
    ($($name:ident = $value:expr),* $(,)?) => {
        $(const $name: u32 = $value;)*
    };
}

numbers! { OF_PATHS = 1, OF_OTHERS = 0 }

/// A new user namespace implies `CLONE_FS`, and gives the right to mount.
pub fn unshared(args: &[u64; 6]) -> u32 {
    (args[0] as u32 & (CLONE_NEWNS | CLONE_FS | CLONE_NEWUSER) != 0).into()
}

cases! { UNSHARE:
    [optional]
    OF_PATHS(Long) -> Zero, thread(), escapes();
    OF_OTHERS(Long) -> Zero, thread();
}

numbers! { KEEPING_LAYOUT = 1 }

/// The runtime lays out the program's memory, so the flags that would change that have no effect.
pub fn persona(args: &[u64; 6]) -> u32 {
    numbers! {
        QUERY = u32::MAX, ADDR_NO_RANDOMIZE = 0x4_0000, MMAP_PAGE_ZERO = 0x10_0000,
        ADDR_COMPAT_LAYOUT = 0x20_0000, READ_IMPLIES_EXEC = 0x40_0000,
    }
    let layout = ADDR_NO_RANDOMIZE | MMAP_PAGE_ZERO | ADDR_COMPAT_LAYOUT | READ_IMPLIES_EXEC;
    (args[0] as u32 == QUERY || args[0] as u32 & layout == 0).into()
}

cases! { PERSONALITY:
    [optional]
    KEEPING_LAYOUT(Flags) -> Natural, thread();
}

numbers! { SHORT_MOUNT_ID = 0 }

cases! { NAME_TO_HANDLE_AT:
    [optional]
    SHORT_MOUNT_ID(Fd, Path, Record(&HANDLE_OUT), Out(&INT), Flags) -> Zero, answers_with(EOVERFLOW), escapes();
    AT_HANDLE_MNT_ID_UNIQUE(Fd, Path, Record(&HANDLE_OUT), Out(&LONG), Flags) -> Zero, answers_with(EOVERFLOW), escapes();
}

numbers! {
    FSCONFIG_SET_FLAG = fsconfig_command::FSCONFIG_SET_FLAG as u32,
    FSCONFIG_SET_STRING = fsconfig_command::FSCONFIG_SET_STRING as u32,
    FSCONFIG_SET_BINARY = fsconfig_command::FSCONFIG_SET_BINARY as u32,
    FSCONFIG_SET_PATH = fsconfig_command::FSCONFIG_SET_PATH as u32,
    FSCONFIG_SET_PATH_EMPTY = fsconfig_command::FSCONFIG_SET_PATH_EMPTY as u32,
    FSCONFIG_SET_FD = fsconfig_command::FSCONFIG_SET_FD as u32,
    FSCONFIG_CMD_CREATE = fsconfig_command::FSCONFIG_CMD_CREATE as u32,
    FSCONFIG_CMD_RECONFIGURE = fsconfig_command::FSCONFIG_CMD_RECONFIGURE as u32,
    FSCONFIG_CMD_CREATE_EXCL = fsconfig_command::FSCONFIG_CMD_CREATE_EXCL as u32,
}

cases! { FSCONFIG:
    [optional]
    FSCONFIG_SET_FLAG(Fd, Uint, Text, Reserved, Int) -> Zero, escapes();
    FSCONFIG_SET_STRING(Fd, Uint, Text, Text, Int) -> Zero, escapes();
    FSCONFIG_SET_BINARY(Fd, Uint, Text, Array(bytes(4)), Int) -> Zero, escapes();
    FSCONFIG_SET_PATH(Fd, Uint, Text, Text, Fd) -> Zero, escapes();
    FSCONFIG_SET_PATH_EMPTY(Fd, Uint, Text, Text, Fd) -> Zero, escapes();
    FSCONFIG_SET_FD(Fd, Uint, Text, Reserved, Fd) -> Zero, escapes();
    FSCONFIG_CMD_CREATE(Fd, Uint, Reserved, Reserved, Int) -> Zero, waits(Yes), escapes();
    FSCONFIG_CMD_CREATE_EXCL(Fd, Uint, Reserved, Reserved, Int) -> Zero, waits(Yes), escapes();
    FSCONFIG_CMD_RECONFIGURE(Fd, Uint, Reserved, Reserved, Int) -> Zero, waits(Yes), escapes();
}

numbers! {
    Q_SYNC = 0x80_0001, Q_QUOTAON = 0x80_0002, Q_QUOTAOFF = 0x80_0003, Q_GETFMT = 0x80_0004,
    Q_GETINFO = 0x80_0005, Q_SETINFO = 0x80_0006, Q_GETQUOTA = 0x80_0007, Q_SETQUOTA = 0x80_0008,
    Q_GETNEXTQUOTA = 0x80_0009, Q_XQUOTAON = 0x5801, Q_XQUOTAOFF = 0x5802, Q_XGETQUOTA = 0x5803,
    Q_XSETQLIM = 0x5804, Q_XGETQSTAT = 0x5805, Q_XQUOTARM = 0x5806, Q_XQUOTASYNC = 0x5807,
    Q_XGETQSTATV = 0x5808, Q_XGETNEXTQUOTA = 0x5809,
}

const QUOTA: Shape = scrubbed(72, |bytes| bytes[68..].fill(0));
const XFS_QUOTA: Shape = scrubbed(112, |bytes| keep_only(bytes, [(0, 71), (72, 102)]));
/// Linux reads only its version.
const XFS_STATE: Shape = scrubbed(160, |bytes| bytes[1..].fill(0));

/// `quotactl` and `quotactl_fd` differ in their first two arguments.
macro_rules! quota_cases {
    ($list:ident: $a:expr, $b:expr) => {
        cases! { $list:
            [optional]
            Q_SYNC($a, $b) -> Zero, waits(Yes), escapes();
            Q_QUOTAON($a, $b, Int, Text) -> Zero, waits(Yes), escapes();
            Q_QUOTAOFF($a, $b) -> Zero, waits(Yes), escapes();
            Q_GETFMT($a, $b, Unused, Out(&INT)) -> Zero, escapes();
            Q_GETINFO($a, $b, Unused, Out(&plain(24))) -> Zero, escapes();
            Q_SETINFO($a, $b, Unused, In(&plain(24))) -> Zero, escapes();
            Q_GETQUOTA($a, $b, Int, Out(&QUOTA)) -> Zero, escapes();
            Q_GETNEXTQUOTA($a, $b, Int, Out(&QUOTA)) -> Zero, escapes();
            Q_SETQUOTA($a, $b, Int, In(&QUOTA)) -> Zero, escapes();
            Q_XQUOTAON($a, $b, Unused, In(&INT)) -> Zero, waits(Yes), escapes();
            Q_XQUOTAOFF($a, $b, Unused, In(&INT)) -> Zero, waits(Yes), escapes();
            Q_XQUOTARM($a, $b, Unused, In(&INT)) -> Zero, waits(Yes), escapes();
            Q_XQUOTASYNC($a, $b) -> Zero, escapes();
            Q_XGETQUOTA($a, $b, Int, Out(&XFS_QUOTA)) -> Zero, escapes();
            Q_XGETNEXTQUOTA($a, $b, Int, Out(&XFS_QUOTA)) -> Zero, escapes();
            Q_XSETQLIM($a, $b, Int, In(&XFS_QUOTA)) -> Zero, escapes();
            Q_XGETQSTAT($a, $b, Unused, Out(&plain(80))) -> Zero, escapes();
            Q_XGETQSTATV($a, $b, Unused, InOut(&XFS_STATE)) -> Zero, escapes();
        }
    };
}
quota_cases!(QUOTACTL: Flags, Path);
quota_cases!(QUOTACTL_FD: Fd, Flags);

numbers! {
    KEYCTL_GET_KEYRING_ID = 0, KEYCTL_JOIN_SESSION_KEYRING = 1, KEYCTL_UPDATE = 2,
    KEYCTL_REVOKE = 3, KEYCTL_CHOWN = 4, KEYCTL_SETPERM = 5, KEYCTL_DESCRIBE = 6, KEYCTL_CLEAR = 7,
    KEYCTL_LINK = 8, KEYCTL_UNLINK = 9, KEYCTL_SEARCH = 10, KEYCTL_READ = 11,
    KEYCTL_INSTANTIATE = 12, KEYCTL_NEGATE = 13, KEYCTL_SET_REQKEY_KEYRING = 14,
    KEYCTL_SET_TIMEOUT = 15, KEYCTL_ASSUME_AUTHORITY = 16, KEYCTL_GET_SECURITY = 17,
    KEYCTL_SESSION_TO_PARENT = 18, KEYCTL_REJECT = 19, KEYCTL_INVALIDATE = 21,
    KEYCTL_GET_PERSISTENT = 22, KEYCTL_RESTRICT_KEYRING = 29, KEYCTL_MOVE = 30,
    KEYCTL_CAPABILITIES = 31,
}

cases! { KEYCTL:
    [optional]
    KEYCTL_GET_KEYRING_ID(Int, Int, Int) -> Natural, thread();
    KEYCTL_JOIN_SESSION_KEYRING(Int, Text) -> Natural, thread();
    KEYCTL_UPDATE(Int, Int, Array(bytes(3)), Long) -> Zero, thread();
    KEYCTL_REVOKE(Int, Int) -> Zero, thread();
    KEYCTL_CHOWN(Int, Int, Int, Int) -> Zero, thread();
    KEYCTL_SETPERM(Int, Int, Flags) -> Zero, thread();
    KEYCTL_DESCRIBE(Int, Int, Filled(bytes(3), BytesIfAllFit), Uint) -> Count, thread();
    KEYCTL_CLEAR(Int, Int) -> Zero, thread();
    KEYCTL_LINK(Int, Int, Int) -> Zero, thread();
    KEYCTL_UNLINK(Int, Int, Int) -> Zero, thread();
    KEYCTL_SEARCH(Int, Int, Text, Text, Int) -> Natural, thread();
    KEYCTL_READ(Int, Int, Filled(bytes(3), BytesIfAllFit), Long) -> Count, thread();
    KEYCTL_INSTANTIATE(Int, Int, Array(bytes(3)), Long, Int) -> Zero, thread();
    KEYCTL_NEGATE(Int, Int, Uint, Int) -> Zero, thread();
    KEYCTL_SET_REQKEY_KEYRING(Int, Int) -> Natural, thread();
    KEYCTL_SET_TIMEOUT(Int, Int, Uint) -> Zero, thread();
    KEYCTL_ASSUME_AUTHORITY(Int, Int) -> Natural, thread();
    KEYCTL_GET_SECURITY(Int, Int, Filled(bytes(3), BytesThatFit), Long) -> Count, thread();
    KEYCTL_SESSION_TO_PARENT(Int) -> Zero, thread(), escapes();
    KEYCTL_REJECT(Int, Int, Uint, Uint, Int) -> Zero, thread();
    KEYCTL_INVALIDATE(Int, Int) -> Zero, thread();
    KEYCTL_GET_PERSISTENT(Int, Int, Int) -> Natural, thread();
    KEYCTL_RESTRICT_KEYRING(Int, Int, Text, Text) -> Zero, thread();
    KEYCTL_MOVE(Int, Int, Int, Int, Flags) -> Zero, thread();
    KEYCTL_CAPABILITIES(Int, Filled(bytes(2), Everything), Long) -> Natural;
}

numbers! {
    SYSLOG_ACTION_CLOSE = 0, SYSLOG_ACTION_OPEN = 1, SYSLOG_ACTION_READ = 2,
    SYSLOG_ACTION_READ_ALL = 3, SYSLOG_ACTION_READ_CLEAR = 4, SYSLOG_ACTION_CLEAR = 5,
    SYSLOG_ACTION_CONSOLE_OFF = 6, SYSLOG_ACTION_CONSOLE_ON = 7, SYSLOG_ACTION_CONSOLE_LEVEL = 8,
    SYSLOG_ACTION_SIZE_UNREAD = 9, SYSLOG_ACTION_SIZE_BUFFER = 10,
}

cases! { SYSLOG:
    [optional]
    SYSLOG_ACTION_CLOSE(Int) -> Zero;
    SYSLOG_ACTION_OPEN(Int) -> Zero;
    SYSLOG_ACTION_READ(Int, Filled(bytes(2), Bytes), Int) -> Count, waits(Yes);
    SYSLOG_ACTION_READ_ALL(Int, Filled(bytes(2), Bytes), Int) -> Count;
    SYSLOG_ACTION_READ_CLEAR(Int, Filled(bytes(2), Bytes), Int) -> Count;
    SYSLOG_ACTION_CLEAR(Int) -> Zero;
    SYSLOG_ACTION_CONSOLE_OFF(Int) -> Zero;
    SYSLOG_ACTION_CONSOLE_ON(Int) -> Zero;
    SYSLOG_ACTION_CONSOLE_LEVEL(Int, Unused, Int) -> Zero;
    SYSLOG_ACTION_SIZE_UNREAD(Int) -> Natural;
    SYSLOG_ACTION_SIZE_BUFFER(Int) -> Natural;
}

numbers! { WITH_TEXT = 1, WITHOUT_TEXT = 0, LINUX_REBOOT_CMD_RESTART2 = 0xa1b2_c3d4 }

pub fn reboot_form(args: &[u64; 6]) -> u32 {
    (args[2] as u32 == LINUX_REBOOT_CMD_RESTART2).into()
}

cases! { REBOOT:
    [optional]
    WITHOUT_TEXT(Int, Int, Flags) -> Zero, thread();
    WITH_TEXT(Int, Int, Flags, ShortText(255)) -> Zero, thread();
}

numbers! { INDEX_OF_NAME = 1, NAME_OF_INDEX = 2, COUNT_OF_NAMES = 3 }

cases! { SYSFS:
    [optional]
    INDEX_OF_NAME(Int, Text) -> Natural;
    NAME_OF_INDEX(Int, Uint, TextOut(31)) -> Zero;
    COUNT_OF_NAMES(Int) -> Natural;
}

numbers! { KCMP_FILE = 0, WITHOUT_INDEX = 1, KCMP_EPOLL_TFD = 7 }

pub fn comparison(args: &[u64; 6]) -> u32 {
    match args[2] as u32 {
        kind @ (KCMP_FILE | KCMP_EPOLL_TFD) => kind,
        _ => WITHOUT_INDEX,
    }
}

cases! { KCMP:
    [optional]
    KCMP_FILE(Int, Int, Int, Long, Long) -> UpTo(3), thread();
    KCMP_EPOLL_TFD(Int, Int, Int, Long, In(&plain(12))) -> UpTo(3), thread();
    WITHOUT_INDEX(Int, Int, Int) -> UpTo(3), thread();
}

numbers! { NEW_RULESET = 0, QUERY = 1 }

// Landlock would judge the files that the runtime opens, which a manifest can make other than
// those that the program names.
cases! { LANDLOCK_CREATE_RULESET:
    [optional]
    NEW_RULESET(Array(bytes(1)), Long, Flags) -> NewFd, cloexec(On), escapes();
    QUERY(Reserved, Reserved, Flags) -> Natural, escapes();
}

numbers! { LANDLOCK_RULE_PATH_BENEATH = 1, LANDLOCK_RULE_NET_PORT = 2 }

cases! { LANDLOCK_ADD_RULE:
    [optional]
    LANDLOCK_RULE_PATH_BENEATH(Fd, Int, In(&plain(12)), Flags) -> Zero, escapes();
    LANDLOCK_RULE_NET_PORT(Fd, Int, In(&plain(16)), Flags) -> Zero, escapes();
}

numbers! { ALL_MODULES = 0, LSM_FLAG_SINGLE = 1 }

cases! { LSM_GET_SELF_ATTR:
    [optional]
    ALL_MODULES(Uint, Body, Record(&SECURITY_CONTEXTS), Flags) -> Natural, thread(), answers_with(E2BIG);
    LSM_FLAG_SINGLE(Uint, Body, Record(&SECURITY_CONTEXT), Flags) -> Natural, thread(), answers_with(E2BIG);
}
