//! The options for the VM's network, and their checks.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result};
use rustix::net::netdevice::name_to_index;
use sha2::{Digest, Sha256};

/// A unicast Ethernet address.
pub type Mac = [u8; 6];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forward {
    pub host: u16,
    pub guest: u16,
}

pub fn parse_port(text: &str) -> Result<u16, &'static str> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or("expected a port from 1 to 65535")
}

pub fn parse_forward(text: &str) -> Result<Forward, &'static str> {
    let (host, guest) = text
        .split_once(':')
        .ok_or("expected the host's port and the guest's, such as 8080:80")?;
    Ok(Forward {
        host: parse_port(host)?,
        guest: parse_port(guest)?,
    })
}

pub fn parse_mac(text: &str) -> Result<Mac, &'static str> {
    let bytes = text.split(':').map(|it| u8::from_str_radix(it, 16).ok());
    let mac = bytes.collect::<Option<Vec<_>>>();
    let mac = mac.and_then(|it| Mac::try_from(it).ok());
    mac.filter(|it| it[0] & 1 == 0 && *it != [0; 6])
        .ok_or("expected a unicast address, such as 52:54:00:12:34:56")
}

/// The same at each boot, so that a DHCP server knows the VM, and another for each tap of each host.
pub fn default_mac(tap: &str) -> Mac {
    const LOCALLY_ADMINISTERED: u8 = 2;
    let host = fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
    let hash = Sha256::new_with_prefix(host).chain_update(tap).finalize();
    let mut mac = [LOCALLY_ADMINISTERED; 6];
    mac[1..].copy_from_slice(&hash[..5]);
    mac
}

/// Run by root, QEMU would make a missing device, which would then lead nowhere.
pub fn check_tap(name: &str) -> Result<()> {
    let found = name_to_index(UnixDatagram::unbound()?, name);
    found.map(drop).with_context(|| {
        format!(
            "--tap: cannot find {name:?}; root makes one with `ip tuntap add NAME mode tap user USER`"
        )
    })
}

pub fn listen(option: &str, address: Ipv4Addr, port: u16) -> Result<TcpListener> {
    TcpListener::bind((address, port))
        .with_context(|| format!("{option}: cannot listen on {address}:{port}"))
}
