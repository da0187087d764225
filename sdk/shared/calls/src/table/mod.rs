//! Every system call that an enclave forwards. A row says all that the engine, the tracer and a
//! policy know of its call.

mod administration;
pub(crate) mod commands;
mod form;
mod ioctls;
mod records;
pub(crate) mod shapes;
mod socket_options;

use linux_raw_sys::errno::{E2BIG, EINVAL, ENOPROTOOPT, ENOTTY, EOPNOTSUPP};
use linux_raw_sys::general::{
    AT_HANDLE_MNT_ID_UNIQUE, FSMOUNT_CLOEXEC, FSOPEN_CLOEXEC, FSPICK_CLOEXEC, LOCK_NB, LOCK_UN,
    MFD_CLOEXEC, O_CLOEXEC, O_DIRECTORY, O_EXCL, O_NONBLOCK, O_PATH, TIMER_ABSTIME, WNOHANG,
};
use linux_raw_sys::net::MSG_CMSG_CLOEXEC;

use self::Arg::*;
use self::CloseOnExec::*;
use self::Content::*;
use self::Direction::*;
use self::Layout::*;
use self::Returns::*;
use self::Waits::*;
use self::administration::*;
use self::commands::*;
use self::form::form;
pub use self::form::*;
use self::ioctls::IOCTL;
use self::records::*;
pub use self::records::{Place, Record};
pub use self::shapes::Shape;
use self::shapes::*;
use self::socket_options::{GETSOCKOPT, SETSOCKOPT, socket_option};
use crate::Call;

pub fn lookup(number: u64) -> Option<&'static Row> {
    let position = POSITIONS.get(usize::try_from(number).ok()?)?;
    ROWS.get(usize::from(*position))
}

/// The form that describes `call`, if the table serves it.
pub fn form_of(call: &Call) -> Option<&'static Form> {
    lookup(call.number)?.form(&call.args).ok()
}

pub fn named(name: &str) -> Option<&'static Row> {
    ROWS.iter().find(|row| row.name == name)
}

/// No call in the table has this number or a higher one.
pub const NUMBERS: usize = 463;

static POSITIONS: [u16; NUMBERS] = {
    let mut positions = [u16::MAX; NUMBERS];
    let mut position = 0;
    while position < ROWS.len() {
        let number = ROWS[position].number as usize;
        assert!(positions[number] == u16::MAX);
        positions[number] = position as u16;
        position += 1;
    }
    positions
};

const fn units(count: Index, unit: u8) -> Extent {
    Extent {
        count,
        unit,
        header: 0,
    }
}

const fn bytes(count: Index) -> Extent {
    units(count, 1)
}

/// A System V message: its type, and then its text.
const TYPED_TEXT: Extent = Extent {
    header: 8,
    ..bytes(2)
};

const fn data(
    direction: Direction,
    layout: Layout,
    position: Option<Index>,
    flags: Option<Index>,
) -> Arg {
    Data(Transfer {
        direction,
        layout,
        position,
        flags,
    })
}

const fn stream(direction: Direction, layout: Layout) -> Arg {
    data(direction, layout, None, None)
}

const fn positioned(direction: Direction, layout: Layout) -> Arg {
    data(direction, layout, Some(3), None)
}

const fn socket(direction: Direction, layout: Layout, flags: Index) -> Arg {
    data(direction, layout, None, Some(flags))
}

/// With any of these, `open` does not wait for the other end of a FIFO.
const PROMPT: u32 = O_NONBLOCK | O_DIRECTORY | O_PATH | O_EXCL;
const FAN_CLOEXEC: u32 = 1;
const IPC_NOWAIT: u32 = 0o4000;

macro_rules! table {
    (
        $($number:literal $name:ident($($arg:expr),*) -> $returns:expr $(, $property:ident($($value:expr)?))*;)*
        [optional]
        $($its_number:literal $other:ident($($its_arg:expr),*) -> $its_result:expr $(, $its_property:ident($($its_value:expr)?))*;)*
        by command:
        $($multiplexer:literal $called:ident: $cases:ident by $command:expr, else $refusal:ident;)*
    ) => {
        pub static ROWS: &[Row] = &[
            $(Row {
                number: $number,
                name: stringify!($name),
                forms: Forms::One(form!($name($($arg),*) -> $returns $(, $property($($value)?))*)),
            },)*
            $(Row {
                number: $its_number,
                name: stringify!($other),
                forms: Forms::One(
                    form!($other($($its_arg),*) -> $its_result $(, $its_property($($its_value)?))*).optional(),
                ),
            },)*
            $(Row {
                number: $multiplexer,
                name: stringify!($called),
                forms: Forms::ByCommand { command: $command, cases: $cases, refusal: $refusal },
            },)*
        ];
    };
}

table! {
    // Reading and writing
    0 read(Fd, stream(FromLinux, Flat), Long) -> Count, waits(OnFd);
    1 write(Fd, stream(ToLinux, Flat), Long) -> Count, waits(OnFd);
    19 readv(Fd, stream(FromLinux, Vector), Uint) -> Count, waits(OnFd);
    20 writev(Fd, stream(ToLinux, Vector), Uint) -> Count, waits(OnFd);
    17 pread64(Fd, positioned(FromLinux, Flat), Long, Long) -> Count, waits(OnFd);
    18 pwrite64(Fd, positioned(ToLinux, Flat), Long, Long) -> Count, waits(OnFd);
    295 preadv(Fd, positioned(FromLinux, Vector), Uint, Long) -> Count, waits(OnFd);
    296 pwritev(Fd, positioned(ToLinux, Vector), Uint, Long) -> Count, waits(OnFd);
    327 preadv2(Fd, positioned(FromLinux, Vector), Uint, Long, Unused, Flags) -> Count, waits(OnFd);
    328 pwritev2(Fd, positioned(ToLinux, Vector), Uint, Long, Unused, Flags) -> Count, waits(OnFd);
    8 lseek(Fd, Long, Uint) -> Natural;
    40 sendfile(Fd, Fd, InOut(&LONG), Long) -> CountOf(3), waits(Yes);
    275 splice(Fd, InOut(&LONG), Fd, InOut(&LONG), Long, Flags) -> CountOf(4), waits(Yes);
    276 tee(Fd, Fd, Long, Flags) -> CountOf(2), waits(Yes);
    326 copy_file_range(Fd, InOut(&LONG), Fd, InOut(&LONG), Long, Flags) -> CountOf(4), waits(Yes);

    // Descriptors
    2 open(Path, Flags, Flags) -> NewFd, waits(UnlessFlag(1, PROMPT)), cloexec(flag_in(1));
    257 openat(Fd, Path, Flags, Flags) -> NewFd, waits(UnlessFlag(2, PROMPT)), cloexec(flag_in(2));
    437 openat2(Fd, Path, Array(bytes(3)), Long) -> NewFd, waits(Yes), cloexec(IfFlagAt(2, O_CLOEXEC));
    85 creat(Path, Flags) -> NewFd, waits(Yes);
    319 memfd_create(Text, Flags) -> NewFd, cloexec(IfFlag(1, MFD_CLOEXEC));
    3 close(Fd) -> Closed;
    436 close_range(Uint, Uint, Flags) -> ClosedRange;
    32 dup(Fd) -> CopyFd;
    33 dup2(Fd, Fd) -> ChosenFd;
    292 dup3(Fd, Fd, Flags) -> ChosenFd, cloexec(flag_in(2));
    22 pipe(Out(&FD_PAIR)) -> Zero;
    293 pipe2(Out(&FD_PAIR), Flags) -> Zero, cloexec(flag_in(1));
    73 flock(Fd, Flags) -> Zero, waits(UnlessFlag(1, LOCK_NB | LOCK_UN));

    // Contents of files
    74 fsync(Fd) -> Zero, waits(Yes);
    75 fdatasync(Fd) -> Zero, waits(Yes);
    162 sync() -> Zero, waits(Yes);
    306 syncfs(Fd) -> Zero, waits(Yes);
    277 sync_file_range(Fd, Long, Long, Flags) -> Zero, waits(Yes);
    76 truncate(Path, Long) -> Zero, thread();
    77 ftruncate(Fd, Long) -> Zero, thread();
    285 fallocate(Fd, Flags, Long, Long) -> Zero, thread();
    221 fadvise64(Fd, Long, Long, Int) -> Zero;
    187 readahead(Fd, Long, Long) -> Zero;

    // Attributes of files
    4 stat(Path, Out(&STAT)) -> Zero;
    5 fstat(Fd, Out(&STAT)) -> Zero;
    6 lstat(Path, Out(&STAT)) -> Zero;
    262 newfstatat(Fd, Path, Out(&STAT), Flags) -> Zero;
    332 statx(Fd, Path, Flags, Flags, Out(&STATX)) -> Zero;
    137 statfs(Path, Out(&STATFS)) -> Zero;
    138 fstatfs(Fd, Out(&STATFS)) -> Zero;
    21 access(Path, Flags) -> Zero;
    269 faccessat(Fd, Path, Flags) -> Zero;
    439 faccessat2(Fd, Path, Flags, Flags) -> Zero;
    90 chmod(Path, Flags) -> Zero;
    91 fchmod(Fd, Flags) -> Zero;
    268 fchmodat(Fd, Path, Flags) -> Zero;
    452 fchmodat2(Fd, Path, Flags, Flags) -> Zero;
    92 chown(Path, Int, Int) -> Zero;
    93 fchown(Fd, Int, Int) -> Zero;
    94 lchown(Path, Int, Int) -> Zero;
    260 fchownat(Fd, Path, Int, Int, Flags) -> Zero;
    132 utime(Path, In(&UTIMBUF)) -> Zero;
    235 utimes(Path, In(&ITIMERVAL)) -> Zero;
    261 futimesat(Fd, Path, In(&ITIMERVAL)) -> Zero;
    280 utimensat(Fd, Path, In(&FILE_TIMES), Flags) -> Zero;
    95 umask(Flags) -> UpTo(0o777);
    188 setxattr(Path, Text, Array(bytes(3)), Long, Flags) -> Zero;
    189 lsetxattr(Path, Text, Array(bytes(3)), Long, Flags) -> Zero;
    190 fsetxattr(Fd, Text, Array(bytes(3)), Long, Flags) -> Zero;
    191 getxattr(Path, Text, Filled(bytes(3), BytesOrSize), Long) -> Count;
    192 lgetxattr(Path, Text, Filled(bytes(3), BytesOrSize), Long) -> Count;
    193 fgetxattr(Fd, Text, Filled(bytes(3), BytesOrSize), Long) -> Count;
    194 listxattr(Path, Filled(bytes(2), Names), Long) -> Count;
    195 llistxattr(Path, Filled(bytes(2), Names), Long) -> Count;
    196 flistxattr(Fd, Filled(bytes(2), Names), Long) -> Count;
    197 removexattr(Path, Text) -> Zero;
    198 lremovexattr(Path, Text) -> Zero;
    199 fremovexattr(Fd, Text) -> Zero;

    // Directories
    217 getdents64(Fd, Filled(bytes(2), DirectoryEntries), Uint) -> Count;
    79 getcwd(Filled(bytes(1), Terminated), Long) -> Count;
    80 chdir(Path) -> Zero;
    81 fchdir(Fd) -> Zero;
    161 chroot(Path) -> Zero, escapes();
    83 mkdir(Path, Flags) -> Zero;
    258 mkdirat(Fd, Path, Flags) -> Zero;
    84 rmdir(Path) -> Zero;
    133 mknod(Path, Flags, Flags) -> Zero;
    259 mknodat(Fd, Path, Flags, Flags) -> Zero;
    82 rename(Path, Path) -> Zero;
    264 renameat(Fd, Path, Fd, Path) -> Zero;
    316 renameat2(Fd, Path, Fd, Path, Flags) -> Zero;
    86 link(Path, Path) -> Zero;
    265 linkat(Fd, Path, Fd, Path, Flags) -> Zero;
    87 unlink(Path) -> Zero;
    263 unlinkat(Fd, Path, Flags) -> Zero;
    88 symlink(Text, Path) -> Zero;
    266 symlinkat(Text, Fd, Path) -> Zero;
    89 readlink(Path, Filled(bytes(2), Bytes), Int) -> Count;
    267 readlinkat(Fd, Path, Filled(bytes(3), Bytes), Int) -> Count;
    253 inotify_init() -> NewFd;
    294 inotify_init1(Flags) -> NewFd, cloexec(flag_in(0));
    254 inotify_add_watch(Fd, Path, Flags) -> Natural;
    255 inotify_rm_watch(Fd, Int) -> Zero;

    // Sockets
    41 socket(Int, Flags, Int) -> NewFd, cloexec(flag_in(1));
    53 socketpair(Int, Flags, Int, Out(&FD_PAIR)) -> Zero, cloexec(flag_in(1));
    49 bind(Fd, Address(2), Int) -> Zero;
    50 listen(Fd, Int) -> Zero;
    42 connect(Fd, Address(2), Int) -> Zero, waits(OnFd);
    43 accept(Fd, AddressOut(2), Length) -> NewFd, waits(OnFd);
    288 accept4(Fd, AddressOut(2), Length, Flags) -> NewFd, waits(OnFd), cloexec(flag_in(3));
    48 shutdown(Fd, Int) -> Zero;
    51 getsockname(Fd, AddressOut(2), Length) -> Zero;
    52 getpeername(Fd, AddressOut(2), Length) -> Zero;
    44 sendto(Fd, socket(ToLinux, Flat, 3), Long, Flags, Address(5), Int) -> Count, waits(OnFd);
    45 recvfrom(Fd, socket(FromLinux, Flat, 3), Long, Flags, AddressOut(5), Length) -> Count, waits(OnFd);
    46 sendmsg(Fd, socket(ToLinux, Message, 2), Flags) -> Count, waits(OnFd);
    47 recvmsg(Fd, socket(FromLinux, Message, 2), Flags) -> Count, waits(OnFd), cloexec(IfFlag(2, MSG_CMSG_CLOEXEC));
    307 sendmmsg(Fd, socket(ToLinux, Messages, 3), Uint, Flags) -> Count, waits(OnFd);
    299 recvmmsg(Fd, socket(FromLinux, Messages, 3), Uint, Flags, Countdown(&TIMESPEC)) -> Count, waits(OnFd), cloexec(IfFlag(3, MSG_CMSG_CLOEXEC));

    // Waiting for descriptors
    7 poll(PollList(1), Uint, Int) -> Count, sleeps(UnlessZero(2));
    271 ppoll(PollList(1), Uint, Countdown(&TIMESPEC), Mask, Long) -> Count, sleeps(Yes);
    23 select(Int, Sets, OtherSet, OtherSet, Countdown(&TIMEVAL)) -> Count, sleeps(Yes);
    270 pselect6(Int, Sets, OtherSet, OtherSet, Countdown(&TIMESPEC), MaskPair) -> Count, sleeps(Yes);
    213 epoll_create(Int) -> NewFd;
    291 epoll_create1(Flags) -> NewFd, cloexec(flag_in(0));
    233 epoll_ctl(Fd, Int, Fd, Interest) -> Zero;
    232 epoll_wait(Fd, Filled(units(2, 12), EpollEvents), Int, Int) -> Count, sleeps(UnlessZero(3));
    281 epoll_pwait(Fd, Filled(units(2, 12), EpollEvents), Int, Int, Mask, Long) -> Count, sleeps(UnlessZero(3));
    441 epoll_pwait2(Fd, Filled(units(2, 12), EpollEvents), Int, In(&TIMESPEC), Mask, Long) -> Count, sleeps(Yes);
    284 eventfd(Uint) -> NewFd;
    290 eventfd2(Uint, Flags) -> NewFd, cloexec(flag_in(1));

    // Time
    228 clock_gettime(Int, Out(&TIMESPEC)) -> Zero, thread();
    229 clock_getres(Int, Out(&TIMESPEC)) -> Zero;
    227 clock_settime(Int, In(&TIMESPEC)) -> Zero;
    96 gettimeofday(Out(&TIMEVAL), Out(&TIMEZONE)) -> Zero;
    201 time(Out(&LONG)) -> Natural;
    100 times(Out(&TMS)) -> Natural;
    35 nanosleep(In(&TIMESPEC), Remainder(0)) -> Zero, sleeps(Yes);
    37 alarm(Uint) -> Natural;
    36 getitimer(Int, Out(&ITIMERVAL)) -> Zero;
    38 setitimer(Int, In(&ITIMERVAL), Out(&ITIMERVAL)) -> Zero;
    222 timer_create(Int, In(&SIGEVENT), Out(&INT)) -> Zero, thread();
    223 timer_settime(Int, Flags, In(&ITIMERSPEC), Out(&ITIMERSPEC)) -> Zero;
    224 timer_gettime(Int, Out(&ITIMERSPEC)) -> Zero;
    225 timer_getoverrun(Int) -> Natural;
    226 timer_delete(Int) -> Zero;
    283 timerfd_create(Int, Flags) -> NewFd, cloexec(flag_in(1));
    286 timerfd_settime(Fd, Flags, In(&ITIMERSPEC), Out(&ITIMERSPEC)) -> Zero;
    287 timerfd_gettime(Fd, Out(&ITIMERSPEC)) -> Zero;

    // Signals
    62 kill(Int, Int) -> Zero, thread();
    200 tkill(Int, Int) -> Zero, thread();
    234 tgkill(Int, Int, Int) -> Zero, thread();
    129 rt_sigqueueinfo(Int, Int, In(&QUEUED_SIGINFO)) -> Zero, thread();
    297 rt_tgsigqueueinfo(Int, Int, Int, In(&QUEUED_SIGINFO)) -> Zero, thread();
    14 rt_sigprocmask(Int, In(&SIGSET), Out(&SIGSET), Long) -> Zero, thread();
    127 rt_sigpending(Out(&SIGSET), Long) -> Zero, thread();
    128 rt_sigtimedwait(In(&SIGSET), Out(&SIGINFO), In(&TIMESPEC), Long) -> Signal, sleeps(Yes), thread();
    130 rt_sigsuspend(In(&SIGSET), Long) -> Never, sleeps(Yes), thread();
    34 pause() -> Never, sleeps(Yes), thread();
    282 signalfd(Fd, In(&SIGSET), Long) -> SameOrNewFd;
    289 signalfd4(Fd, In(&SIGSET), Long, Flags) -> SameOrNewFd, cloexec(flag_in(3));

    // Processes
    59 execve(Path, TextList, TextList) -> Never, thread();
    322 execveat(Fd, Path, TextList, TextList, Flags) -> Never, thread();
    61 wait4(Int, OutIfFound(&INT), Flags, OutIfFound(&RUSAGE)) -> Child, waits(UnlessFlag(2, WNOHANG)), thread();
    247 waitid(Int, Int, Out(&CHILD_SIGINFO), Flags, Out(&RUSAGE)) -> Zero, waits(UnlessFlag(3, WNOHANG)), thread();
    434 pidfd_open(Int, Flags) -> NewFd, cloexec(On);
    424 pidfd_send_signal(Fd, Int, In(&QUEUED_SIGINFO), Flags) -> Zero, thread();
    39 getpid() -> Id;
    110 getppid() -> Id;
    186 gettid() -> Id, thread();
    111 getpgrp() -> Id;
    121 getpgid(Int) -> Natural;
    109 setpgid(Int, Int) -> Zero;
    124 getsid(Int) -> Natural;
    112 setsid() -> Natural;
    63 uname(Out(&UTSNAME)) -> Zero;
    99 sysinfo(Out(&SYSINFO)) -> Zero;

    // Users and groups
    102 getuid() -> Id, thread();
    107 geteuid() -> Id, thread();
    104 getgid() -> Id, thread();
    108 getegid() -> Id, thread();
    118 getresuid(Out(&INT), Out(&INT), Out(&INT)) -> Zero, thread();
    120 getresgid(Out(&INT), Out(&INT), Out(&INT)) -> Zero, thread();
    115 getgroups(Int, Filled(units(0, 4), BytesOrSize)) -> Count, thread();
    105 setuid(Int) -> Zero, thread();
    106 setgid(Int) -> Zero, thread();
    113 setreuid(Int, Int) -> Zero, thread();
    114 setregid(Int, Int) -> Zero, thread();
    117 setresuid(Int, Int, Int) -> Zero, thread();
    119 setresgid(Int, Int, Int) -> Zero, thread();
    122 setfsuid(Int) -> Natural, thread();
    123 setfsgid(Int) -> Natural, thread();
    116 setgroups(Int, Array(units(0, 4))) -> Zero, thread();

    // Limits and scheduling
    97 getrlimit(Uint, Out(&RLIMIT)) -> Zero;
    160 setrlimit(Uint, In(&RLIMIT)) -> Zero;
    302 prlimit64(Int, Uint, In(&RLIMIT), Out(&RLIMIT)) -> Zero;
    98 getrusage(Int, Out(&RUSAGE)) -> Zero, thread();
    140 getpriority(Int, Int) -> UpTo(40), thread();
    141 setpriority(Int, Int, Int) -> Zero, thread();
    24 sched_yield() -> Zero, thread();
    142 sched_setparam(Int, In(&INT)) -> Zero, thread();
    143 sched_getparam(Int, Out(&INT)) -> Zero, thread();
    144 sched_setscheduler(Int, Flags, In(&INT)) -> Zero, thread();
    145 sched_getscheduler(Int) -> Natural, thread();
    146 sched_get_priority_max(Int) -> UpTo(99);
    147 sched_get_priority_min(Int) -> UpTo(99);
    148 sched_rr_get_interval(Int, Out(&TIMESPEC)) -> Zero, thread();
    203 sched_setaffinity(Int, Uint, Array(bytes(1))) -> Zero, thread();
    204 sched_getaffinity(Int, Uint, Filled(bytes(1), Bytes)) -> Count, thread();
    309 getcpu(Out(&INT), Out(&INT)) -> Zero, thread();

    // Message queues, semaphores and shared memory
    240 mq_open(Text, Flags, Flags, In(&MQ_LIMITS)) -> NewFd, cloexec(On);
    241 mq_unlink(Text) -> Zero;
    242 mq_timedsend(Fd, Array(bytes(2)), Long, Uint, In(&TIMESPEC)) -> Zero, waits(Yes), thread();
    243 mq_timedreceive(Fd, Filled(bytes(2), Bytes), Long, Out(&INT), In(&TIMESPEC)) -> Count, waits(Yes);
    244 mq_notify(Fd, Notification) -> Zero;
    245 mq_getsetattr(Fd, In(&MQ_FLAGS), Out(&MQ_ATTR)) -> Zero;
    68 msgget(Int, Flags) -> Natural;
    69 msgsnd(Int, Array(TYPED_TEXT), Long, Flags) -> Zero, sleeps(UnlessFlag(3, IPC_NOWAIT));
    70 msgrcv(Int, Filled(TYPED_TEXT, Bytes), Long, Long, Flags) -> Count, sleeps(UnlessFlag(4, IPC_NOWAIT));
    64 semget(Int, Int, Flags) -> Natural;
    65 semop(Int, Array(units(2, 6)), Uint) -> Zero, sleeps(Yes);
    220 semtimedop(Int, Array(units(2, 6)), Uint, In(&TIMESPEC)) -> Zero, sleeps(Yes);
    29 shmget(Int, Long, Flags) -> Natural;

    // A new row goes below, so that no policy that was written before it comes to allow more.
    [optional]

    // Files
    78 getdents(Fd, Filled(bytes(2), OldDirectoryEntries), Uint) -> Count;
    136 ustat(Flags, Out(&USTAT)) -> Zero;
    451 cachestat(Fd, In(&RANGE), Out(&CACHESTAT), Flags) -> Zero;
    304 open_by_handle_at(Fd, Record(&HANDLE_IN), Flags) -> NewFd, waits(UnlessFlag(2, PROMPT)), cloexec(flag_in(2)), escapes();
    438 pidfd_getfd(Fd, Int, Flags) -> NewFd, cloexec(On), escapes();
    // Each event that is read brings a descriptor for its file.
    300 fanotify_init(Flags, Flags) -> NewFd, cloexec(IfFlag(0, FAN_CLOEXEC)), escapes();
    301 fanotify_mark(Fd, Flags, Long, Fd, Path) -> Zero, escapes();

    // Mounts and namespaces
    165 mount(Text, Path, Text, Long, Text) -> Zero, waits(Yes), escapes();
    166 umount2(Path, Flags) -> Zero, waits(Yes), escapes();
    155 pivot_root(Path, Path) -> Zero, thread(), escapes();
    428 open_tree(Fd, Path, Flags) -> NewFd, cloexec(flag_in(2)), escapes();
    429 move_mount(Fd, Path, Fd, Path, Flags) -> Zero, escapes();
    430 fsopen(Text, Flags) -> NewFd, cloexec(IfFlag(1, FSOPEN_CLOEXEC)), escapes();
    432 fsmount(Fd, Flags, Flags) -> NewFd, cloexec(IfFlag(1, FSMOUNT_CLOEXEC)), escapes();
    433 fspick(Fd, Path, Flags) -> NewFd, cloexec(IfFlag(2, FSPICK_CLOEXEC)), escapes();
    442 mount_setattr(Fd, Path, Flags, Array(bytes(4)), Long) -> Zero, escapes();
    457 statmount(Record(&MOUNT_REQUEST), Filled(bytes(2), SizedStructure), Long, Flags) -> Zero, escapes();
    458 listmount(Record(&MOUNT_REQUEST), Filled(units(2, 8), Bytes), Long, Flags) -> Count, escapes();
    308 setns(Fd, Flags) -> Zero, thread(), escapes();

    // Privileges and keys
    125 capget(Record(&CAPABILITIES_OUT), Body) -> Zero, thread(), answers_with(EINVAL);
    126 capset(Record(&CAPABILITIES_IN), Body) -> Zero, thread(), answers_with(EINVAL);
    446 landlock_restrict_self(Fd, Flags) -> Zero, thread(), escapes();
    460 lsm_set_self_attr(Uint, Array(bytes(2)), Uint, Flags) -> Zero, thread(), escapes();
    461 lsm_list_modules(Body, Record(&MODULE_IDS), Flags) -> Natural, answers_with(E2BIG);
    248 add_key(Text, Text, Array(bytes(3)), Long, Int) -> Natural, thread();
    249 request_key(Text, Text, Text, Int) -> Natural, waits(Yes), thread();

    // Scheduling and other processes
    251 ioprio_set(Int, Int, Int) -> Zero, thread();
    252 ioprio_get(Int, Int) -> UpTo(0xffff), thread();
    314 sched_setattr(Int, Record(&SCHED_ATTR), Flags) -> Zero, thread(), answers_with(E2BIG);
    315 sched_getattr(Int, Filled(bytes(2), SizedStructure), Uint, Flags) -> Zero, thread();
    448 process_mrelease(Fd, Flags) -> Zero, waits(Yes);

    // The whole system
    159 adjtimex(InOut(&TIMEX)) -> UpTo(5);
    305 clock_adjtime(Int, InOut(&TIMEX)) -> UpTo(5);
    164 settimeofday(In(&TIMEVAL), In(&TIMEZONE)) -> Zero;
    170 sethostname(Array(bytes(1)), Int) -> Zero;
    171 setdomainname(Array(bytes(1)), Int) -> Zero;
    153 vhangup() -> Zero, thread();
    163 acct(Path) -> Zero, escapes();
    167 swapon(Path, Flags) -> Zero, waits(Yes), escapes();
    168 swapoff(Path) -> Zero, sleeps(Yes), escapes();
    175 init_module(Array(bytes(1)), Long, Text) -> Zero, waits(Yes);
    313 finit_module(Fd, Text, Flags) -> Zero, waits(Yes);
    176 delete_module(Text, Flags) -> Zero, waits(Yes);
    320 kexec_file_load(Fd, Fd, Long, Array(bytes(2)), Long) -> Zero, waits(Yes);

    by command:
    16 ioctl: IOCTL by |args| args[1] as u32, else ENOTTY;
    72 fcntl: FCNTL by |args| args[1] as u32, else EINVAL;
    157 prctl: PRCTL by |args| args[0] as u32, else EINVAL;
    54 setsockopt: SETSOCKOPT by socket_option, else ENOPROTOOPT;
    55 getsockopt: GETSOCKOPT by socket_option, else ENOPROTOOPT;
    230 clock_nanosleep: CLOCK_NANOSLEEP by |args| args[1] as u32 & TIMER_ABSTIME, else EINVAL;
    66 semctl: SEMCTL by |args| args[2] as u32, else EINVAL;
    71 msgctl: MSGCTL by |args| args[1] as u32, else EINVAL;
    31 shmctl: SHMCTL by |args| args[1] as u32, else EINVAL;
    272 unshare: UNSHARE by unshared, else EINVAL;
    135 personality: PERSONALITY by persona, else EINVAL;
    303 name_to_handle_at: NAME_TO_HANDLE_AT by |args| args[4] as u32 & AT_HANDLE_MNT_ID_UNIQUE, else EINVAL;
    431 fsconfig: FSCONFIG by |args| args[1] as u32, else EOPNOTSUPP;
    179 quotactl: QUOTACTL by |args| args[0] as u32 >> 8, else EINVAL;
    443 quotactl_fd: QUOTACTL_FD by |args| args[1] as u32 >> 8, else EINVAL;
    250 keyctl: KEYCTL by |args| args[0] as u32, else EOPNOTSUPP;
    103 syslog: SYSLOG by |args| args[0] as u32, else EINVAL;
    169 reboot: REBOOT by reboot_form, else EINVAL;
    139 sysfs: SYSFS by |args| args[0] as u32, else EINVAL;
    312 kcmp: KCMP by comparison, else EINVAL;
    444 landlock_create_ruleset: LANDLOCK_CREATE_RULESET by |args| (args[2] as u32 != 0).into(), else EINVAL;
    445 landlock_add_rule: LANDLOCK_ADD_RULE by |args| args[1] as u32, else EINVAL;
    459 lsm_get_self_attr: LSM_GET_SELF_ATTR by |args| (args[3] as u32 != 0).into(), else EINVAL;
}
