//! The commands of `fcntl`, `prctl`, `clock_nanosleep` and System V's calls.

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::*;

use super::form::Arg::*;
use super::form::CloseOnExec::*;
use super::form::Returns::*;
use super::form::Waits::*;
use super::form::{Form, cases, form};
use super::shapes::*;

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
    [optional]
    F_NOTIFY(Fd, Int, Flags) -> Zero;
    F_DUPFD_QUERY(Fd, Int, Fd) -> UpTo(1);
    F_CREATED_QUERY(Fd, Int) -> UpTo(1);
    F_GETOWNER_UIDS(Fd, Int, Out(&LONG)) -> Zero;
    F_GET_RW_HINT(Fd, Int, Out(&LONG)) -> Zero;
    F_SET_RW_HINT(Fd, Int, In(&LONG)) -> Zero;
}

cases! { PRCTL:
    PR_SET_NAME(Int, ShortText(15)) -> Zero, thread();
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
    PR_SET_NO_NEW_PRIVS(Int, Long, Reserved, Reserved, Reserved) -> Zero, thread();
    PR_GET_NO_NEW_PRIVS(Int, Reserved, Reserved, Reserved, Reserved) -> UpTo(1), thread();
    [optional]
    PR_CAPBSET_DROP(Int, Long) -> Zero, thread();
    PR_CAP_AMBIENT(Int, Long, Long, Reserved, Reserved) -> UpTo(1), thread();
    PR_GET_SECUREBITS(Int) -> Natural, thread();
    PR_SET_SECUREBITS(Int, Long) -> Zero, thread();
    PR_SET_PTRACER(Int, Long) -> Zero;
    PR_GET_SECCOMP(Int) -> UpTo(2), thread();
    PR_GET_TIMING(Int) -> Zero;
    PR_SET_TIMING(Int, Long) -> Zero;
    PR_GET_TSC(Int, Out(&INT)) -> Zero, thread();
    PR_MCE_KILL(Int, Long, Long, Reserved, Reserved) -> Zero, thread();
    PR_MCE_KILL_GET(Int, Reserved, Reserved, Reserved, Reserved) -> UpTo(2), thread();
    PR_GET_THP_DISABLE(Int, Reserved, Reserved, Reserved, Reserved) -> UpTo(1);
    PR_SET_THP_DISABLE(Int, Long, Reserved, Reserved, Reserved) -> Zero;
    PR_GET_IO_FLUSHER(Int, Reserved, Reserved, Reserved, Reserved) -> UpTo(1), thread();
    PR_SET_IO_FLUSHER(Int, Long, Reserved, Reserved, Reserved) -> Zero, thread();
    PR_SCHED_CORE(Int, Uint, Int, Uint, Out(&LONG)) -> Zero, thread(), escapes();
    PR_TASK_PERF_EVENTS_DISABLE(Int) -> Zero, thread();
    PR_TASK_PERF_EVENTS_ENABLE(Int) -> Zero, thread();
}

const IPC_RMID: u32 = 0;
const IPC_SET: u32 = 1;
pub const IPC_STAT: u32 = 2;
const IPC_INFO: u32 = 3;
const GETPID: u32 = 11;
const GETVAL: u32 = 12;
const GETNCNT: u32 = 14;
const GETZCNT: u32 = 15;
const SETVAL: u32 = 16;
const SEM_STAT: u32 = 18;
const SEM_INFO: u32 = 19;
const SEM_STAT_ANY: u32 = 20;
const MSG_STAT: u32 = 11;
const MSG_INFO: u32 = 12;
const MSG_STAT_ANY: u32 = 13;
const SHM_LOCK: u32 = 11;
const SHM_UNLOCK: u32 = 12;
const SHM_STAT: u32 = 13;
const SHM_INFO: u32 = 14;
const SHM_STAT_ANY: u32 = 15;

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
    [optional]
    IPC_INFO(Int, Unused, Int, Out(&plain(40))) -> Natural;
    SEM_INFO(Int, Unused, Int, Out(&plain(40))) -> Natural;
    SEM_STAT(Int, Unused, Int, Out(&SEMID_DS)) -> Natural;
    SEM_STAT_ANY(Int, Unused, Int, Out(&SEMID_DS)) -> Natural;
}

cases! { MSGCTL:
    IPC_RMID(Int, Int) -> Zero;
    IPC_SET(Int, Int, In(&MSQID_DS)) -> Zero;
    IPC_STAT(Int, Int, Out(&MSQID_DS)) -> Zero;
    [optional]
    IPC_INFO(Int, Int, Out(&plain(32))) -> Natural;
    MSG_INFO(Int, Int, Out(&plain(32))) -> Natural;
    MSG_STAT(Int, Int, Out(&MSQID_DS)) -> Natural;
    MSG_STAT_ANY(Int, Int, Out(&MSQID_DS)) -> Natural;
}

cases! { SHMCTL:
    IPC_RMID(Int, Int) -> Zero;
    IPC_SET(Int, Int, In(&SHMID_DS)) -> Zero;
    IPC_STAT(Int, Int, Out(&SHMID_DS)) -> Zero;
    [optional]
    IPC_INFO(Int, Int, Out(&plain(72))) -> Natural;
    SHM_INFO(Int, Int, Out(&plain(48))) -> Natural;
    SHM_STAT(Int, Int, Out(&SHMID_DS)) -> Natural;
    SHM_STAT_ANY(Int, Int, Out(&SHMID_DS)) -> Natural;
    SHM_LOCK(Int, Int) -> Zero;
    SHM_UNLOCK(Int, Int) -> Zero;
}

const RELATIVE: u32 = 0;

cases! { CLOCK_NANOSLEEP:
    RELATIVE(Int, Flags, In(&TIMESPEC), Remainder(2)) -> Zero, sleeps(Yes), thread();
    TIMER_ABSTIME(Int, Flags, In(&TIMESPEC)) -> Zero, sleeps(Yes), thread();
}
