//! The allow-lists of the calls whose arguments depend on a command.

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::*;
use linux_raw_sys::net;
use linux_raw_sys::prctl::*;

use super::bytes;
use super::form::Arg::*;
use super::form::CloseOnExec::*;
use super::form::Returns::*;
use super::form::Waits::*;
use super::form::{Form, flag_in, form};
use super::shapes::*;

/// Each case is named as the constant that selects it.
macro_rules! cases {
    ($list:ident: $($name:ident($($arg:expr),*) -> $returns:expr $(, $property:ident($($value:expr)?))*;)*) => {
        pub const $list: &[(u32, Form)] =
            &[$(($name, form!($name($($arg),*) -> $returns $(, $property($($value)?))*))),*];
    };
}

cases! { FCNTL:
    F_DUPFD(Fd, Int, Int) -> CopyFdFrom;
    F_DUPFD_CLOEXEC(Fd, Int, Int) -> CopyFdFrom, cloexec(On);
    F_GETFD(Fd, Int) -> UpTo(1);
    F_SETFD(Fd, Int, Flags) -> Zero;
    F_GETFL(Fd, Int) -> Natural;
    F_SETFL(Fd, Int, Flags) -> Zero;
    F_GETLK(Fd, Int, InOut(&FLOCK)) -> Zero;
    F_SETLK(Fd, Int, In(&FLOCK)) -> Zero;
    F_SETLKW(Fd, Int, In(&FLOCK)) -> Zero, waits(Yes);
    F_OFD_GETLK(Fd, Int, InOut(&OFD_FLOCK)) -> Zero;
    F_OFD_SETLK(Fd, Int, In(&OFD_FLOCK)) -> Zero;
    F_OFD_SETLKW(Fd, Int, In(&OFD_FLOCK)) -> Zero, waits(Yes);
    F_GETOWN(Fd, Int) -> Anything;
    F_SETOWN(Fd, Int, Int) -> Zero;
    F_GETOWN_EX(Fd, Int, Out(&OWNER)) -> Zero;
    F_SETOWN_EX(Fd, Int, In(&OWNER)) -> Zero;
    F_GETSIG(Fd, Int) -> UpTo(64);
    F_SETSIG(Fd, Int, Int) -> Zero;
    F_GETLEASE(Fd, Int) -> UpTo(2);
    F_SETLEASE(Fd, Int, Int) -> Zero;
    F_GETPIPE_SZ(Fd, Int) -> Natural;
    F_SETPIPE_SZ(Fd, Int, Uint) -> Natural;
    F_GET_SEALS(Fd, Int) -> Natural;
    F_ADD_SEALS(Fd, Int, Flags) -> Zero;
}

cases! { IOCTL:
    FIONREAD(Fd, Flags, Out(&BYTE_COUNT)) -> Zero;
    FIONBIO(Fd, Flags, In(&INT)) -> Zero;
    FIOASYNC(Fd, Flags, In(&INT)) -> Zero;
    FIOCLEX(Fd, Flags) -> Zero;
    FIONCLEX(Fd, Flags) -> Zero;
    TCGETS(Fd, Flags, Out(&TERMIOS)) -> Zero;
    TCSETS(Fd, Flags, In(&TERMIOS)) -> Zero, waits(Yes);
    TCSETSW(Fd, Flags, In(&TERMIOS)) -> Zero, waits(Yes);
    TCSETSF(Fd, Flags, In(&TERMIOS)) -> Zero, waits(Yes);
    TCGETS2(Fd, Flags, Out(&TERMIOS2)) -> Zero;
    TCSETS2(Fd, Flags, In(&TERMIOS2)) -> Zero, waits(Yes);
    TCSETSW2(Fd, Flags, In(&TERMIOS2)) -> Zero, waits(Yes);
    TCSETSF2(Fd, Flags, In(&TERMIOS2)) -> Zero, waits(Yes);
    TCSBRK(Fd, Flags, Int) -> Zero, sleeps(Yes);
    TCXONC(Fd, Flags, Int) -> Zero, thread();
    TCFLSH(Fd, Flags, Int) -> Zero, thread();
    TIOCOUTQ(Fd, Flags, Out(&BYTE_COUNT)) -> Zero;
    TIOCGWINSZ(Fd, Flags, Out(&WINSIZE)) -> Zero;
    TIOCSWINSZ(Fd, Flags, In(&WINSIZE)) -> Zero;
    TIOCGPGRP(Fd, Flags, Out(&INT)) -> Zero;
    TIOCSPGRP(Fd, Flags, In(&INT)) -> Zero, thread();
    TIOCGSID(Fd, Flags, Out(&INT)) -> Zero;
    TIOCSCTTY(Fd, Flags, Int) -> Zero;
    TIOCNOTTY(Fd, Flags) -> Zero, thread();
    TIOCGPTN(Fd, Flags, Out(&INT)) -> Zero;
    TIOCSPTLCK(Fd, Flags, In(&INT)) -> Zero;
    TIOCGPTPEER(Fd, Flags, Flags) -> NewFd, cloexec(flag_in(2));
    SIOCATMARK(Fd, Flags, Out(&INT)) -> Zero;
    SIOCGIFNAME(Fd, Flags, InOut(&IFREQ_BY_INDEX)) -> Zero;
    SIOCGIFINDEX(Fd, Flags, InOut(&IFREQ_BY_NAME)) -> Zero;
    SIOCGIFFLAGS(Fd, Flags, InOut(&IFREQ_BY_NAME)) -> Zero;
    SIOCGIFADDR(Fd, Flags, InOut(&IFREQ_BY_NAME)) -> Zero;
    SIOCGIFNETMASK(Fd, Flags, InOut(&IFREQ_BY_NAME)) -> Zero;
    SIOCGIFHWADDR(Fd, Flags, InOut(&IFREQ_BY_NAME)) -> Zero;
    SIOCGIFMTU(Fd, Flags, InOut(&IFREQ_BY_NAME)) -> Zero;
}

cases! { PRCTL:
    PR_SET_NAME(Int, Text) -> Zero, thread();
    PR_GET_NAME(Int, Out(&TASK_NAME)) -> Zero, thread();
    PR_SET_PDEATHSIG(Int, Long) -> Zero, thread();
    PR_GET_PDEATHSIG(Int, Out(&INT)) -> Zero, thread();
    PR_SET_DUMPABLE(Int, Long) -> Zero;
    PR_GET_DUMPABLE(Int) -> UpTo(2);
    PR_SET_KEEPCAPS(Int, Long) -> Zero, thread();
    PR_GET_KEEPCAPS(Int) -> UpTo(1), thread();
    PR_CAPBSET_READ(Int, Long) -> UpTo(1), thread();
    PR_SET_TIMERSLACK(Int, Long) -> Zero, thread();
    PR_GET_TIMERSLACK(Int) -> Natural, thread();
    PR_SET_CHILD_SUBREAPER(Int, Long) -> Zero;
    PR_GET_CHILD_SUBREAPER(Int, Out(&INT)) -> Zero;
    PR_SET_NO_NEW_PRIVS(Int, Long) -> Zero, thread();
    PR_GET_NO_NEW_PRIVS(Int) -> UpTo(1), thread();
}

const IPC_RMID: u32 = 0;
const IPC_SET: u32 = 1;
pub const IPC_STAT: u32 = 2;
const GETPID: u32 = 11;
const GETVAL: u32 = 12;
const GETNCNT: u32 = 14;
const GETZCNT: u32 = 15;
const SETVAL: u32 = 16;

cases! { SEMCTL:
    IPC_RMID(Int, Unused, Int) -> Zero;
    IPC_SET(Int, Unused, Int, In(&SEMID_DS)) -> Zero;
    IPC_STAT(Int, Unused, Int, Out(&SEMID_DS)) -> Zero;
    GETPID(Int, Int, Int) -> Natural;
    GETVAL(Int, Int, Int) -> UpTo(32767);
    GETNCNT(Int, Int, Int) -> Natural;
    GETZCNT(Int, Int, Int) -> Natural;
    SETVAL(Int, Int, Int, Int) -> Zero;
    // No GETALL or SETALL: only Linux knows how long their arrays are.
}

cases! { MSGCTL:
    IPC_RMID(Int, Int) -> Zero;
    IPC_SET(Int, Int, In(&MSQID_DS)) -> Zero;
    IPC_STAT(Int, Int, Out(&MSQID_DS)) -> Zero;
}

cases! { SHMCTL:
    IPC_RMID(Int, Int) -> Zero;
    IPC_SET(Int, Int, In(&SHMID_DS)) -> Zero;
    IPC_STAT(Int, Int, Out(&SHMID_DS)) -> Zero;
}

const RELATIVE: u32 = 0;

cases! { CLOCK_NANOSLEEP:
    RELATIVE(Int, Flags, In(&TIMESPEC), Remainder(2)) -> Zero, sleeps(Yes), thread();
    TIMER_ABSTIME(Int, Flags, In(&TIMESPEC)) -> Zero, sleeps(Yes), thread();
}

const FLAT_OPTION: u32 = 1;

cases! { SETSOCKOPT:
    FLAT_OPTION(Fd, Int, Int, Array(bytes(4)), Int) -> Zero;
}

cases! { GETSOCKOPT:
    FLAT_OPTION(Fd, Int, Int, OptionOut(4), Length) -> Zero;
}

const SOL_ICMPV6: u32 = 58;
const SOL_RAW: u32 = 255;
const SOL_NETLINK: u32 = 270;
const SO_PEERPIDFD: u32 = 77;
const NETLINK_LIST_MEMBERSHIPS: u32 = 9;

/// Selects `FLAT_OPTION` if the value holds no pointer or descriptor, is no longer than its stated
/// length, and does not make Linux use a call's buffer after the call.
pub fn socket_option(args: &[u64; 6]) -> u32 {
    let option = args[2] as u32;
    let flat = match args[1] as u32 {
        net::SOL_SOCKET => {
            option < SO_PEERPIDFD
                && !matches!(
                    option,
                    net::SO_ATTACH_FILTER
                        | net::SO_ATTACH_BPF
                        | net::SO_ATTACH_REUSEPORT_CBPF
                        | net::SO_ATTACH_REUSEPORT_EBPF
                        | net::SO_ZEROCOPY
                )
        }
        // The firewall's options start at 64.
        net::SOL_IP => option < 64 && !matches!(option, net::IP_MSFILTER | net::MCAST_MSFILTER),
        net::SOL_IPV6 => option < 80 && !matches!(option, net::MCAST_MSFILTER | 64 | 65 | 68 | 69),
        net::SOL_TCP => option < 38 && option != net::TCP_ZEROCOPY_RECEIVE,
        SOL_NETLINK => option != NETLINK_LIST_MEMBERSHIPS,
        net::SOL_UDP | SOL_ICMPV6 | SOL_RAW => true,
        _ => false,
    };
    if flat { FLAT_OPTION } else { 0 }
}
