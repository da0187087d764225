//! The options of `setsockopt` and `getsockopt`.
//!
//! Most are flat: the value holds no pointer or descriptor, is no longer than its stated length, and
//! does not make Linux use a call's buffer after the call.

use linux_raw_sys::net::{
    IP_MSFILTER, MCAST_MSFILTER, SO_ATTACH_BPF, SO_ATTACH_FILTER, SO_ATTACH_REUSEPORT_CBPF,
    SO_ATTACH_REUSEPORT_EBPF, SO_GET_FILTER, SO_ZEROCOPY, SOL_ALG, SOL_ICMPV6, SOL_IP, SOL_IPV6,
    SOL_NETLINK, SOL_PACKET, SOL_RAW, SOL_SOCKET, SOL_TCP, SOL_UDP, SOL_UDPLITE,
    TCP_ZEROCOPY_RECEIVE,
};

use super::bytes;
use super::form::Arg::*;
use super::form::CloseOnExec::On;
use super::form::Returns::*;
use super::form::{Form, cases, form};
use super::records::*;
use super::shapes::{INT, Shape, scrubbed};
use crate::bytes::u32_at;

const UNKNOWN: u32 = 0;
const FLAT_OPTION: u32 = 1;

const SO_PEERPIDFD: u32 = 77;
const TCP_IS_MPTCP: u32 = 43;
const NETLINK_LIST_MEMBERSHIPS: u32 = 9;
const PACKET_HDRLEN: u32 = 11;
const PACKET_FANOUT_DATA: u32 = 22;
const SOL_VSOCK: u32 = 40;
const SOL_CAN_RAW: u32 = 101;

const NEW_DESCRIPTOR: Shape = Shape {
    descriptors: true,
    ..INT
};
/// A part of a descriptor could not be checked, so Linux gets a length that it refuses.
const ROOM_FOR_DESCRIPTOR: Shape = scrubbed(4, |length| {
    if u32_at(length, 0) < 4 {
        length.fill(0xff);
    }
});

cases! { SETSOCKOPT:
    FLAT_OPTION(Fd, Int, Int, Array(bytes(4)), Int) -> Zero;
    [optional]
    SO_ATTACH_FILTER(Fd, Int, Int, Record(&FILTER_IN), Int) -> Zero;
    SO_ATTACH_REUSEPORT_CBPF(Fd, Int, Int, Record(&FILTER_IN), Int) -> Zero;
    IP_MSFILTER(Fd, Int, Int, Array(bytes(4)), Int) -> Zero;
    MCAST_MSFILTER(Fd, Int, Int, Array(bytes(4)), Int) -> Zero;
    SOL_PACKET(Fd, Int, Int, Array(bytes(4)), Int) -> Zero;
    SOL_ALG(Fd, Int, Int, Array(bytes(4)), Int) -> Zero;
    SOL_UDPLITE(Fd, Int, Int, Array(bytes(4)), Int) -> Zero;
    SOL_CAN_RAW(Fd, Int, Int, Array(bytes(4)), Int) -> Zero;
    SOL_VSOCK(Fd, Int, Int, Array(bytes(4)), Int) -> Zero;
}

cases! { GETSOCKOPT:
    FLAT_OPTION(Fd, Int, Int, OptionOut(4), Length) -> Zero;
    [optional]
    SO_GET_FILTER(Fd, Int, Int, Body, Record(&FILTER_OUT)) -> Zero;
    NETLINK_LIST_MEMBERSHIPS(Fd, Int, Int, Body, Record(&MEMBERSHIPS)) -> Zero;
    SO_PEERPIDFD(Fd, Int, Int, Out(&NEW_DESCRIPTOR), InOut(&ROOM_FOR_DESCRIPTOR)) -> Zero, cloexec(On);
    TCP_IS_MPTCP(Fd, Int, Int, OptionOut(4), Length) -> Zero;
    SOL_PACKET(Fd, Int, Int, OptionOut(4), Length) -> Zero;
    SOL_UDPLITE(Fd, Int, Int, OptionOut(4), Length) -> Zero;
    SOL_CAN_RAW(Fd, Int, Int, OptionOut(4), Length) -> Zero;
    SOL_VSOCK(Fd, Int, Int, OptionOut(4), Length) -> Zero;
}

/// Selects a case of `SETSOCKOPT` or `GETSOCKOPT`.
pub fn socket_option(args: &[u64; 6]) -> u32 {
    let (level, option) = (args[1] as u32, args[2] as u32);
    match (level, option) {
        (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_REUSEPORT_CBPF | SO_PEERPIDFD)
        | (SOL_IP, IP_MSFILTER)
        | (SOL_IP | SOL_IPV6, MCAST_MSFILTER)
        | (SOL_TCP, TCP_IS_MPTCP)
        | (SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS) => option,
        (SOL_SOCKET, SO_ATTACH_BPF | SO_ATTACH_REUSEPORT_EBPF | SO_ZEROCOPY)
        | (SOL_TCP, TCP_ZEROCOPY_RECEIVE)
        | (SOL_PACKET, PACKET_HDRLEN | PACKET_FANOUT_DATA) => UNKNOWN,
        // The firewall's options start at 64.
        (SOL_SOCKET, ..SO_PEERPIDFD)
        | (SOL_IP, ..64)
        | (SOL_IPV6, ..64 | 66 | 67 | 70..80)
        | (SOL_TCP, ..38)
        | (SOL_NETLINK | SOL_UDP | SOL_ICMPV6 | SOL_RAW, _) => FLAT_OPTION,
        (SOL_PACKET | SOL_ALG | SOL_UDPLITE | SOL_VSOCK | SOL_CAN_RAW, _) => level,
        _ => UNKNOWN,
    }
}
