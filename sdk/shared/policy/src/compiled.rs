//! The form in which a manifest holds a policy, and so in which it is measured.
//!
//! It is a version, and then records: a tag, a 16-bit size, and that many bytes. Numbers are
//! little-endian. The default policy is no bytes at all.

use alloc::vec;
use alloc::vec::Vec;

use crate::{CallRule, Endpoint, Policy, Test};

const VERSION: u8 = 1;

const SYSTEM: u8 = 1;
const READABLE: u8 = 2;
const WRITABLE: u8 = 3;
const SOCKET: u8 = 4;
const CONNECT: u8 = 5;
const BIND: u8 = 6;
const ALLOWED: u8 = 7;
const DENIED: u8 = 8;
const IPC: u8 = 9;
const PROCESSES: u8 = 10;
const TRACE: u8 = 11;
const EXECUTE_ONLY: u8 = 12;
const BREAKPOINT: u8 = 13;
const GRANTED: u8 = 14;

impl<'a> Policy<'a> {
    /// Returns the measured form, which does not depend on the order of a list or on repeats in it.
    /// Each path must be shorter than 64 KiB.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut records: Vec<(u8, Vec<u8>)> = Vec::new();
        records.extend(self.system.map(|system| (SYSTEM, vec![system.into()])));
        for (tag, paths) in [
            (READABLE, &self.readable),
            (WRITABLE, &self.writable),
            (SOCKET, &self.sockets),
            (GRANTED, &self.granted),
        ] {
            records.extend(paths.iter().map(|path| (tag, path.as_bytes().into())));
        }
        for (tag, endpoints) in [(CONNECT, &self.connect), (BIND, &self.bind)] {
            records.extend(endpoints.iter().map(|it| (tag, it.to_bytes())));
        }
        for (tag, rules) in [(ALLOWED, &self.allowed), (DENIED, &self.denied)] {
            records.extend(rules.iter().map(|it| (tag, it.to_bytes())));
        }
        for (tag, set) in [
            (IPC, self.ipc),
            (TRACE, self.trace),
            (EXECUTE_ONLY, self.execute_only),
        ] {
            records.extend(set.then_some((tag, Vec::new())));
        }
        records.extend(
            self.processes
                .map(|it| (PROCESSES, it.to_le_bytes().into())),
        );
        records.extend(
            self.breakpoints
                .iter()
                .map(|it| (BREAKPOINT, it.to_le_bytes().into())),
        );
        records.sort();
        records.dedup();

        let mut bytes = Vec::from_iter(records.first().map(|_| VERSION));
        for (tag, body) in records {
            bytes.push(tag);
            bytes.extend(
                u16::try_from(body.len())
                    .expect("a short path")
                    .to_le_bytes(),
            );
            bytes.extend(body);
        }
        bytes
    }

    pub fn from_bytes(mut bytes: &'a [u8]) -> Option<Self> {
        let mut policy = Self::default();
        if !bytes.is_empty() && take(&mut bytes)? != [VERSION] {
            return None;
        }
        while let Some([tag]) = take(&mut bytes) {
            let size = u16::from_le_bytes(take(&mut bytes)?);
            let body = bytes.split_off(..usize::from(size))?;
            let path = || str::from_utf8(body).ok();
            match (tag, body) {
                (SYSTEM, [system @ (0 | 1)]) => policy.system = Some(*system == 1),
                (READABLE, _) => policy.readable.push(path()?),
                (WRITABLE, _) => policy.writable.push(path()?),
                (SOCKET, _) => policy.sockets.push(path()?),
                (GRANTED, _) => policy.granted.push(path()?),
                (CONNECT, _) => policy.connect.push(Endpoint::from_bytes(body)?),
                (BIND, _) => policy.bind.push(Endpoint::from_bytes(body)?),
                (ALLOWED, _) => policy.allowed.push(CallRule::from_bytes(body)?),
                (DENIED, _) => policy.denied.push(CallRule::from_bytes(body)?),
                (IPC, []) => policy.ipc = true,
                (TRACE, []) => policy.trace = true,
                (EXECUTE_ONLY, []) => policy.execute_only = true,
                (PROCESSES, _) => {
                    policy.processes = Some(u16::from_le_bytes(body.try_into().ok()?))
                }
                (BREAKPOINT, _) => policy
                    .breakpoints
                    .push(u64::from_le_bytes(body.try_into().ok()?)),
                _ => return None,
            }
        }
        Some(policy)
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

impl Endpoint {
    fn to_bytes(self) -> Vec<u8> {
        let ports = [self.ports.0, self.ports.1].map(u16::to_le_bytes);
        [
            &self.network.to_le_bytes()[..],
            &[self.prefix],
            ports.as_flattened(),
        ]
        .concat()
    }

    fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        Some(Self {
            network: u128::from_le_bytes(take(bytes)?),
            prefix: u8::from_le_bytes(take(bytes)?),
            ports: (
                u16::from_le_bytes(take(bytes)?),
                u16::from_le_bytes(take(bytes)?),
            ),
        })
    }
}

impl CallRule {
    fn to_bytes(self) -> Vec<u8> {
        let mut bytes = Vec::from(self.number.to_le_bytes());
        if let Some(test) = self.test {
            bytes.push(test.argument);
            bytes.extend([test.mask, test.value].map(u64::to_le_bytes).as_flattened());
        }
        bytes
    }

    fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let number = u16::from_le_bytes(take(bytes)?);
        let test = match take(bytes) {
            None => None,
            Some([argument]) => Some(Test {
                argument,
                mask: u64::from_le_bytes(take(bytes)?),
                value: u64::from_le_bytes(take(bytes)?),
            }),
        };
        Some(Self { number, test })
    }
}
