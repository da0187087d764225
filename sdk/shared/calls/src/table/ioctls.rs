//! The commands of `ioctl`, and their structures.

use linux_raw_sys::errno::{EBADR, EBUSY};
use linux_raw_sys::ioctl::*;
use linux_raw_sys::net::{AF_INET, SIOCGSTAMPNS_OLD};

use super::form::Arg::*;
use super::form::CloseOnExec::*;
use super::form::Returns::*;
use super::form::Waits::*;
use super::form::{Form, cases, flag_in, form};
use super::records::*;
use super::shapes::*;
use crate::Lie;
use crate::bytes::u16_at;

// `linux_raw_sys::ioctl` lacks these.
const FS_IOC_GETFSUUID: u32 = 0x8011_1500;
const FS_IOC_GETFSSYSFSPATH: u32 = 0x8081_1501;
const EXT4_IOC_MOVE_EXT: u32 = 0xc028_660f;
const EXT4_IOC_GETFSUUID: u32 = 0x8008_662c;
const EXT4_IOC_SETFSUUID: u32 = 0x4008_662c;
const HDIO_GETGEO: u32 = 0x301;
const LOOP_SET_FD: u32 = 0x4c00;
const LOOP_CLR_FD: u32 = 0x4c01;
const LOOP_SET_STATUS64: u32 = 0x4c04;
const LOOP_GET_STATUS64: u32 = 0x4c05;
const LOOP_CHANGE_FD: u32 = 0x4c06;
const LOOP_SET_CAPACITY: u32 = 0x4c07;
const LOOP_SET_DIRECT_IO: u32 = 0x4c08;
const LOOP_SET_BLOCK_SIZE: u32 = 0x4c09;
const LOOP_CONFIGURE: u32 = 0x4c0a;
const LOOP_CTL_ADD: u32 = 0x4c80;
const LOOP_CTL_REMOVE: u32 = 0x4c81;
const LOOP_CTL_GET_FREE: u32 = 0x4c82;
const SIOCGSTAMPNS: u32 = SIOCGSTAMPNS_OLD;
const SIOCETHTOOL: u32 = 0x8946;
const SIOCOUTQNSD: u32 = 0x894b;
const SIOCGSKNS: u32 = 0x894c;
const NS_GET_MNTNS_ID: u32 = 0x8008_b705;
const NS_GET_PID_FROM_PIDNS: u32 = 0x8004_b706;
const NS_GET_TGID_FROM_PIDNS: u32 = 0x8004_b707;
const NS_GET_PID_IN_PIDNS: u32 = 0x8004_b708;
const NS_GET_TGID_IN_PIDNS: u32 = 0x8004_b709;

const TERMIO: Shape = scrubbed(18, |bytes| bytes[17] = 0);
const TERMIOS: Shape = plain(36);
const TERMIOS2: Shape = plain(44);
const WINSIZE: Shape = plain(8);

const FSXATTR: Shape = scrubbed(28, |bytes| keep_only(bytes, [(0, 8), (12, 20)]));
const LABEL: Shape = scrubbed(256, end_at_nul);
/// A length, and then room for a name of that length.
const fn counted_name<const ROOM: u8>() -> Shape {
    checked(1 + ROOM as usize, |bytes| {
        Lie::BadLength.unless(bytes[0] <= ROOM)
    })
}
const MOVE_EXTENT: Shape = Shape {
    unwritten: &[0..4, 4..32],
    ..scrubbed(40, |bytes| keep_only(bytes, [(4, 32)]))
};

fn loop_settings(bytes: &mut [u8]) {
    keep_only(bytes, [(24, 40), (44, 120)]);
    end_at_nul(&mut bytes[56..]);
}
const LOOP_INFO: Shape = Shape {
    check: |bytes| Lie::BadString.unless(bytes[56..120].contains(&0)),
    ..scrubbed(232, loop_settings)
};
const LOOP_CONFIG: Shape = scrubbed(304, |bytes| loop_settings(&mut bytes[8..]));
/// Linux ignores the day of the week and of the year, and whether it is summer.
const RTC_TIME: Shape = scrubbed(36, |bytes| bytes[24..].fill(0));
const RTC_ALARM: Shape = scrubbed(40, |bytes| keep_only(bytes, [(0, 1), (4, 28)]));

/// Keeps the interface's name in a `struct ifreq`, and the first `SIZE` bytes of its value.
fn name_and<const SIZE: usize>(bytes: &mut [u8]) {
    keep_only(bytes, [(0, 15), (16, 16 + SIZE)]);
    end_at_nul(&mut bytes[..16]);
}
fn is_named(bytes: &[u8]) -> Result<(), Lie> {
    Lie::BadString.unless(bytes[..16].contains(&0))
}
const fn ifreq_in<const SIZE: usize>() -> Shape {
    scrubbed(40, name_and::<SIZE>)
}
/// A `struct ifreq` that names an interface, and gets a value of this size.
macro_rules! ifreq_out {
    ($size:literal) => {
        Shape {
            unwritten: &[0..15, 16 + $size..40],
            ..ifreq_in::<0>()
        }
    };
}
/// An IPv6 socket takes an address in place of the name, and a prefix in place of the family.
const IFREQ_ADDRESS: Shape = scrubbed(40, |bytes| match u16_at(bytes, 16).into() {
    AF_INET => name_and::<8>(bytes),
    _ => bytes[24..].fill(0),
});
const IFREQ_NEW_NAME: Shape = scrubbed(40, |bytes| {
    name_and::<15>(bytes);
    end_at_nul(&mut bytes[16..]);
});
const IFREQ_BY_INDEX: Shape = Shape {
    check: is_named,
    ..scrubbed(40, |bytes| keep_only(bytes, [(16, 20)]))
};
/// Linux completes the name of a tunnel.
const IFREQ_TUNNEL: Shape = Shape {
    check: is_named,
    unwritten: &[16..18, 18..40],
    ..ifreq_in::<2>()
};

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
    SIOCGIFINDEX(Fd, Flags, InOut(&ifreq_out!(4))) -> Zero;
    SIOCGIFFLAGS(Fd, Flags, InOut(&ifreq_out!(2))) -> Zero;
    SIOCGIFADDR(Fd, Flags, InOut(&ifreq_out!(16))) -> Zero;
    SIOCGIFNETMASK(Fd, Flags, InOut(&ifreq_out!(16))) -> Zero;
    SIOCGIFHWADDR(Fd, Flags, InOut(&ifreq_out!(16))) -> Zero;
    SIOCGIFMTU(Fd, Flags, InOut(&ifreq_out!(4))) -> Zero;
    [optional]
    // Files. A descriptor that only names the source of data is beyond the manifest's rules.
    FIOQSIZE(Fd, Flags, Out(&LONG)) -> Zero;
    FIGETBSZ(Fd, Flags, Out(&INT)) -> Zero;
    FIBMAP(Fd, Flags, InOut(&INT)) -> Zero;
    FICLONE(Fd, Flags, Fd) -> Zero, waits(Yes), escapes();
    FICLONERANGE(Fd, Flags, In(&plain(32))) -> Zero, waits(Yes), escapes();
    FIDEDUPERANGE(Fd, Flags, Record(&DUPLICATES)) -> Zero, waits(Yes), escapes();
    FS_IOC_GETFLAGS(Fd, Flags, Out(&INT)) -> Zero;
    FS_IOC_SETFLAGS(Fd, Flags, In(&INT)) -> Zero;
    FS_IOC_GETVERSION(Fd, Flags, Out(&INT)) -> Zero;
    FS_IOC_SETVERSION(Fd, Flags, In(&INT)) -> Zero;
    FS_IOC_FSGETXATTR(Fd, Flags, Out(&FSXATTR)) -> Zero;
    FS_IOC_FSSETXATTR(Fd, Flags, In(&FSXATTR)) -> Zero;
    FS_IOC_FIEMAP(Fd, Flags, Record(&EXTENT_MAP)) -> Zero, waits(Yes), answers_with(EBADR);
    EXT4_IOC_GET_ES_CACHE(Fd, Flags, Record(&EXTENT_MAP)) -> Zero, waits(Yes), answers_with(EBADR);
    EXT4_IOC_GETVERSION(Fd, Flags, Out(&INT)) -> Zero;
    EXT4_IOC_SETVERSION(Fd, Flags, In(&INT)) -> Zero;
    EXT4_IOC_ALLOC_DA_BLKS(Fd, Flags) -> Zero, waits(Yes);
    EXT4_IOC_PRECACHE_EXTENTS(Fd, Flags) -> Zero, waits(Yes);
    EXT4_IOC_MOVE_EXT(Fd, Flags, InOut(&MOVE_EXTENT)) -> Zero, waits(Yes), answers_with(EBUSY), escapes();

    // File systems
    FIFREEZE(Fd, Flags) -> Zero, waits(Yes);
    FITHAW(Fd, Flags) -> Zero, waits(Yes);
    FITRIM(Fd, Flags, InOut(&plain(24))) -> Zero, waits(Yes);
    FS_IOC_GETFSLABEL(Fd, Flags, TextOut(255)) -> Zero;
    FS_IOC_SETFSLABEL(Fd, Flags, In(&LABEL)) -> Zero, waits(Yes);
    FS_IOC_GETFSUUID(Fd, Flags, Out(&counted_name::<16>())) -> Zero;
    FS_IOC_GETFSSYSFSPATH(Fd, Flags, Out(&counted_name::<128>())) -> Zero;
    FS_IOC_GETFSMAP(Fd, Flags, Record(&SPACE_MAP)) -> Zero, waits(Yes);
    EXT4_IOC_GETFSUUID(Fd, Flags, Record(&UUID_OUT)) -> Zero;
    EXT4_IOC_SETFSUUID(Fd, Flags, Record(&UUID_IN)) -> Zero, waits(Yes);
    EXT4_IOC_GROUP_EXTEND(Fd, Flags, In(&INT)) -> Zero, waits(Yes);
    EXT4_IOC_RESIZE_FS(Fd, Flags, In(&LONG)) -> Zero, waits(Yes);

    // Block devices
    BLKGETSIZE(Fd, Flags, Out(&LONG)) -> Zero;
    BLKGETSIZE64(Fd, Flags, Out(&LONG)) -> Zero;
    BLKGETDISKSEQ(Fd, Flags, Out(&LONG)) -> Zero;
    BLKROGET(Fd, Flags, Out(&INT)) -> Zero;
    BLKROSET(Fd, Flags, In(&INT)) -> Zero;
    BLKRAGET(Fd, Flags, Out(&LONG)) -> Zero;
    BLKRASET(Fd, Flags, Long) -> Zero;
    BLKFRAGET(Fd, Flags, Out(&LONG)) -> Zero;
    BLKFRASET(Fd, Flags, Long) -> Zero;
    BLKBSZGET(Fd, Flags, Out(&INT)) -> Zero;
    BLKBSZSET(Fd, Flags, In(&INT)) -> Zero;
    BLKSSZGET(Fd, Flags, Out(&INT)) -> Zero;
    BLKPBSZGET(Fd, Flags, Out(&INT)) -> Zero;
    BLKSECTGET(Fd, Flags, Out(&SHORT)) -> Zero;
    BLKIOMIN(Fd, Flags, Out(&INT)) -> Zero;
    BLKIOOPT(Fd, Flags, Out(&INT)) -> Zero;
    BLKALIGNOFF(Fd, Flags, Out(&INT)) -> Zero;
    BLKROTATIONAL(Fd, Flags, Out(&SHORT)) -> Zero;
    BLKDISCARDZEROES(Fd, Flags, Out(&INT)) -> Zero;
    BLKDISCARD(Fd, Flags, In(&RANGE)) -> Zero, waits(Yes);
    BLKSECDISCARD(Fd, Flags, In(&RANGE)) -> Zero, waits(Yes);
    BLKZEROOUT(Fd, Flags, In(&RANGE)) -> Zero, waits(Yes);
    BLKFLSBUF(Fd, Flags) -> Zero, waits(Yes);
    BLKRRPART(Fd, Flags) -> Zero, waits(Yes);
    BLKPG(Fd, Flags, Record(&PARTITION)) -> Zero, waits(Yes);
    BLKGETZONESZ(Fd, Flags, Out(&INT)) -> Zero;
    BLKGETNRZONES(Fd, Flags, Out(&INT)) -> Zero;
    BLKREPORTZONE(Fd, Flags, Record(&ZONES)) -> Zero, waits(Yes);
    BLKRESETZONE(Fd, Flags, In(&RANGE)) -> Zero, waits(Yes);
    BLKOPENZONE(Fd, Flags, In(&RANGE)) -> Zero, waits(Yes);
    BLKCLOSEZONE(Fd, Flags, In(&RANGE)) -> Zero, waits(Yes);
    BLKFINISHZONE(Fd, Flags, In(&RANGE)) -> Zero, waits(Yes);
    HDIO_GETGEO(Fd, Flags, Out(&plain(16))) -> Zero;
    LOOP_CTL_GET_FREE(Fd, Flags) -> Natural;
    LOOP_CTL_ADD(Fd, Flags, Int) -> Natural;
    LOOP_CTL_REMOVE(Fd, Flags, Int) -> Natural, waits(Yes);
    LOOP_CONFIGURE(Fd, Flags, In(&LOOP_CONFIG)) -> Zero, waits(Yes), escapes();
    LOOP_SET_FD(Fd, Flags, Fd) -> Zero, waits(Yes), escapes();
    LOOP_CHANGE_FD(Fd, Flags, Fd) -> Zero, waits(Yes), escapes();
    LOOP_CLR_FD(Fd, Flags) -> Zero, waits(Yes);
    LOOP_GET_STATUS64(Fd, Flags, Out(&LOOP_INFO)) -> Zero;
    LOOP_SET_STATUS64(Fd, Flags, In(&LOOP_INFO)) -> Zero, waits(Yes);
    LOOP_SET_CAPACITY(Fd, Flags) -> Zero;
    LOOP_SET_DIRECT_IO(Fd, Flags, Long) -> Zero, waits(Yes);
    LOOP_SET_BLOCK_SIZE(Fd, Flags, Long) -> Zero, waits(Yes);

    // Terminals
    TCGETA(Fd, Flags, Out(&TERMIO)) -> Zero;
    TCSETA(Fd, Flags, In(&TERMIO)) -> Zero, waits(Yes);
    TCSETAW(Fd, Flags, In(&TERMIO)) -> Zero, waits(Yes);
    TCSETAF(Fd, Flags, In(&TERMIO)) -> Zero, waits(Yes);
    TCSBRKP(Fd, Flags, Int) -> Zero, sleeps(Yes);
    TIOCSBRK(Fd, Flags) -> Zero, sleeps(Yes);
    TIOCCBRK(Fd, Flags) -> Zero, thread();
    TIOCEXCL(Fd, Flags) -> Zero;
    TIOCNXCL(Fd, Flags) -> Zero;
    TIOCGEXCL(Fd, Flags, Out(&INT)) -> Zero;
    TIOCGETD(Fd, Flags, Out(&INT)) -> Zero;
    TIOCSETD(Fd, Flags, In(&INT)) -> Zero, waits(Yes);
    TIOCGDEV(Fd, Flags, Out(&INT)) -> Zero;
    TIOCGSOFTCAR(Fd, Flags, Out(&INT)) -> Zero;
    TIOCSSOFTCAR(Fd, Flags, In(&INT)) -> Zero;
    TIOCGLCKTRMIOS(Fd, Flags, Out(&TERMIOS)) -> Zero;
    TIOCSLCKTRMIOS(Fd, Flags, In(&TERMIOS)) -> Zero;
    TIOCMGET(Fd, Flags, Out(&INT)) -> Zero;
    TIOCMSET(Fd, Flags, In(&INT)) -> Zero;
    TIOCMBIS(Fd, Flags, In(&INT)) -> Zero;
    TIOCMBIC(Fd, Flags, In(&INT)) -> Zero;
    TIOCGICOUNT(Fd, Flags, Out(&plain(80))) -> Zero;
    TIOCPKT(Fd, Flags, In(&INT)) -> Zero;
    TIOCGPKT(Fd, Flags, Out(&INT)) -> Zero;
    TIOCGPTLCK(Fd, Flags, Out(&INT)) -> Zero;
    TIOCSIG(Fd, Flags, Int) -> Zero, thread();
    TIOCVHANGUP(Fd, Flags) -> Zero, thread();
    // These type for whoever reads the terminal next, and take the console's output.
    TIOCSTI(Fd, Flags, In(&BYTE)) -> Zero, thread(), escapes();
    TIOCCONS(Fd, Flags) -> Zero, escapes();

    // Sockets and interfaces
    FIOGETOWN(Fd, Flags, Out(&INT)) -> Zero;
    FIOSETOWN(Fd, Flags, In(&INT)) -> Zero;
    SIOCGPGRP(Fd, Flags, Out(&INT)) -> Zero;
    SIOCSPGRP(Fd, Flags, In(&INT)) -> Zero;
    SIOCGSTAMP(Fd, Flags, Out(&TIMEVAL)) -> Zero;
    SIOCGSTAMPNS(Fd, Flags, Out(&TIMESPEC)) -> Zero;
    SIOCOUTQNSD(Fd, Flags, Out(&BYTE_COUNT)) -> Zero;
    SIOCGSKNS(Fd, Flags) -> NewFd, cloexec(On);
    SIOCGIFCONF(Fd, Flags, Record(&INTERFACES)) -> Zero;
    SIOCGIFBRDADDR(Fd, Flags, InOut(&ifreq_out!(16))) -> Zero;
    SIOCGIFDSTADDR(Fd, Flags, InOut(&ifreq_out!(16))) -> Zero;
    SIOCGIFMETRIC(Fd, Flags, InOut(&ifreq_out!(4))) -> Zero;
    SIOCGIFTXQLEN(Fd, Flags, InOut(&ifreq_out!(4))) -> Zero;
    SIOCGIFMAP(Fd, Flags, InOut(&ifreq_out!(21))) -> Zero;
    SIOCSIFFLAGS(Fd, Flags, In(&ifreq_in::<2>())) -> Zero;
    SIOCSIFMTU(Fd, Flags, In(&ifreq_in::<4>())) -> Zero;
    SIOCSIFTXQLEN(Fd, Flags, In(&ifreq_in::<4>())) -> Zero;
    SIOCSIFNAME(Fd, Flags, In(&IFREQ_NEW_NAME)) -> Zero;
    SIOCSIFADDR(Fd, Flags, In(&IFREQ_ADDRESS)) -> Zero;
    SIOCSIFDSTADDR(Fd, Flags, In(&IFREQ_ADDRESS)) -> Zero;
    SIOCSIFBRDADDR(Fd, Flags, In(&ifreq_in::<8>())) -> Zero;
    SIOCSIFNETMASK(Fd, Flags, In(&ifreq_in::<8>())) -> Zero;
    SIOCSIFHWADDR(Fd, Flags, In(&ifreq_in::<16>())) -> Zero;
    SIOCSIFHWBROADCAST(Fd, Flags, In(&ifreq_in::<16>())) -> Zero;
    SIOCADDMULTI(Fd, Flags, In(&ifreq_in::<16>())) -> Zero;
    SIOCDELMULTI(Fd, Flags, In(&ifreq_in::<16>())) -> Zero;
    SIOCETHTOOL(Fd, Flags, Record(&DRIVER_INFO)) -> Zero;
    IOCTL_VM_SOCKETS_GET_LOCAL_CID(Fd, Flags, Out(&INT)) -> Zero;
    TUNSETIFF(Fd, Flags, InOut(&IFREQ_TUNNEL)) -> Zero;
    TUNGETIFF(Fd, Flags, Out(&checked(40, is_named))) -> Zero;
    TUNGETFEATURES(Fd, Flags, Out(&INT)) -> Zero;
    TUNSETPERSIST(Fd, Flags, Long) -> Zero;
    TUNSETOWNER(Fd, Flags, Uint) -> Zero;
    TUNSETGROUP(Fd, Flags, Uint) -> Zero;
    TUNSETOFFLOAD(Fd, Flags, Long) -> Zero;

    // Namespaces
    NS_GET_USERNS(Fd, Flags) -> NewFd, cloexec(On);
    NS_GET_PARENT(Fd, Flags) -> NewFd, cloexec(On);
    NS_GET_NSTYPE(Fd, Flags) -> Natural;
    NS_GET_OWNER_UID(Fd, Flags, Out(&INT)) -> Zero;
    NS_GET_MNTNS_ID(Fd, Flags, Out(&LONG)) -> Zero;
    NS_GET_PID_FROM_PIDNS(Fd, Flags, Int) -> Natural;
    NS_GET_TGID_FROM_PIDNS(Fd, Flags, Int) -> Natural;
    NS_GET_PID_IN_PIDNS(Fd, Flags, Int) -> Natural;
    NS_GET_TGID_IN_PIDNS(Fd, Flags, Int) -> Natural;

    // Linux's random numbers, the real-time clock and watchdogs
    RNDGETENTCNT(Fd, Flags, Out(&INT)) -> Zero;
    RNDADDTOENTCNT(Fd, Flags, In(&INT)) -> Zero;
    RNDADDENTROPY(Fd, Flags, Record(&ENTROPY)) -> Zero;
    RNDRESEEDCRNG(Fd, Flags) -> Zero;
    RTC_RD_TIME(Fd, Flags, Out(&RTC_TIME)) -> Zero;
    RTC_SET_TIME(Fd, Flags, In(&RTC_TIME)) -> Zero;
    RTC_UIE_ON(Fd, Flags) -> Zero;
    RTC_UIE_OFF(Fd, Flags) -> Zero;
    RTC_WKALM_RD(Fd, Flags, Out(&RTC_ALARM)) -> Zero;
    RTC_WKALM_SET(Fd, Flags, In(&RTC_ALARM)) -> Zero;
    WDIOC_GETSUPPORT(Fd, Flags, Out(&plain(40))) -> Zero;
    WDIOC_GETSTATUS(Fd, Flags, Out(&INT)) -> Zero;
    WDIOC_GETBOOTSTATUS(Fd, Flags, Out(&INT)) -> Zero;
    WDIOC_GETTIMEOUT(Fd, Flags, Out(&INT)) -> Zero;
    WDIOC_GETPRETIMEOUT(Fd, Flags, Out(&INT)) -> Zero;
    WDIOC_GETTIMELEFT(Fd, Flags, Out(&INT)) -> Zero;
    WDIOC_SETTIMEOUT(Fd, Flags, InOut(&INT)) -> Zero;
    WDIOC_SETPRETIMEOUT(Fd, Flags, In(&INT)) -> Zero;
    WDIOC_SETOPTIONS(Fd, Flags, In(&INT)) -> Zero;
    WDIOC_KEEPALIVE(Fd, Flags) -> Zero;
}
