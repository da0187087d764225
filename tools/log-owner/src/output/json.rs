//! One event as one line of JSON.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use serde_json::{Map, Value, json};
use syscalls::x86_64::Sysno;
use veil_abi::log::{LOG_FLAG_CUT, LOG_ORIGIN_SERVICES, LOG_TYPE_ARGV, LOG_TYPE_CALL};

use super::fields::{self, Field};
use super::types::{self, EXECVE, SYSCALL};
use crate::record::Record;

const VERSION: u32 = 1;

/// Fields that are always decimal, and small enough for any reader of JSON.
const NUMBERS: [&str; 23] = [
    "argc",
    "auid",
    "changes",
    "egid",
    "entry_syscall",
    "euid",
    "events",
    "exit",
    "fsgid",
    "fsuid",
    "gid",
    "item",
    "items",
    "ogid",
    "ouid",
    "pid",
    "ppid",
    "records",
    "ses",
    "sgid",
    "suid",
    "syscall",
    "uid",
];

#[derive(Serialize)]
struct Event<'a> {
    version: u32,
    epoch: &'a str,
    sequence: u64,
    origin: &'static str,
    time: Option<String>,
    serial: Option<u32>,
    complete: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    syscall: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    argv: Option<Vec<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<Value>,
    records: Vec<Value>,
}

struct Parsed<'a> {
    record: &'a Record,
    body: &'a [u8],
    fields: Vec<Field<'a>>,
    fields_are_all: bool,
}

pub fn write_event(
    out: &mut impl Write,
    epoch: &str,
    records: &[Record],
    complete: bool,
) -> io::Result<()> {
    let parsed: Vec<_> = records.iter().map(Parsed::new).collect();
    let of_kind = |kind| parsed.iter().filter(move |p| p.record.header.kind == kind);
    let argv = |kind| fields::argv(of_kind(kind).flat_map(|parsed| &parsed.fields));
    let (first, stamp) = (records[0].header, records[0].split().0);
    let event = Event {
        version: VERSION,
        epoch,
        sequence: first.sequence,
        origin: match first.origin {
            LOG_ORIGIN_SERVICES => "vmpl1",
            _ => "linux",
        },
        time: stamp.map(|stamp| format!("{}.{:03}", stamp.seconds, stamp.millis)),
        serial: stamp.map(|stamp| stamp.serial),
        complete,
        syscall: (of_kind(SYSCALL).chain(of_kind(LOG_TYPE_CALL))).find_map(Parsed::syscall),
        argv: (argv(LOG_TYPE_ARGV).or_else(|| argv(EXECVE)))
            .map(|argv| argv.iter().map(|argument| bytes(argument)).collect()),
        address: parsed.iter().find_map(|p| address(p.value("saddr")?)),
        records: parsed.iter().map(Parsed::to_json).collect(),
    };
    event.serialize(&mut Serializer::with_formatter(&mut *out, Ascii))?;
    writeln!(out)
}

impl<'a> Parsed<'a> {
    fn new(record: &'a Record) -> Self {
        let body = record.split().1;
        let (fields, fields_are_all) = fields::parse(record.header.kind, body);
        Self {
            record,
            body,
            fields,
            fields_are_all,
        }
    }

    fn value(&self, name: &str) -> Option<&[u8]> {
        let field = self.fields.iter().find(|field| field.name == name)?;
        field.value.as_deref()
    }

    fn syscall(&self) -> Option<&'static str> {
        self.value("arch").filter(|arch| arch == b"c000003e")?;
        let number = self.value("syscall").or(self.value("entry_syscall"))?;
        Some(Sysno::new(str::from_utf8(number).ok()?.parse().ok()?)?.name())
    }

    fn to_json(&self) -> Value {
        let header = self.record.header;
        let mut fields = Map::new();
        for field in &self.fields {
            fields.entry(field.name).or_insert_with(|| value(field));
        }
        let lost_nothing = self.fields_are_all && fields.len() == self.fields.len();
        let mut json = json!({ "sequence": header.sequence, "type": types::name(header.kind) });
        json["fields"] = fields.into();
        if !lost_nothing {
            json["text"] = bytes(self.body);
        }
        if header.flags & LOG_FLAG_CUT != 0 {
            json["cut"] = true.into();
        }
        json
    }
}

fn value(field: &Field<'_>) -> Value {
    match &field.value {
        None => Value::Null,
        Some(title) if field.name == "proctitle" => title.split(|&b| b == 0).map(bytes).collect(),
        Some(value) if NUMBERS.contains(&field.name) => number(value).unwrap_or(bytes(value)),
        Some(value) => bytes(value),
    }
}

fn number(text: &[u8]) -> Option<Value> {
    let number: i64 = str::from_utf8(text).ok()?.parse().ok()?;
    let is_exact = number.unsigned_abs() < 1 << 53 && number.to_string().as_bytes() == text;
    is_exact.then(|| number.into())
}

fn bytes(bytes: &[u8]) -> Value {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => json!({ "hex": hex::encode(bytes) }),
    }
}

/// An IP address with its port, or the path of a Unix socket.
fn address(saddr: &[u8]) -> Option<Value> {
    let saddr = hex::decode(saddr).ok()?;
    let (&family, rest) = saddr.split_first_chunk()?;
    let with_port = |ip| {
        let port = u16::from_be_bytes(*rest.first_chunk()?);
        Some(SocketAddr::new(ip, port).to_string().into())
    };
    match u16::from_le_bytes(family) {
        // An abstract name starts with a NUL, and may hold more.
        1 if rest.starts_with(&[0]) => Some(bytes(rest)),
        1 => rest.split(|&byte| byte == 0).next().map(bytes),
        2 => with_port(Ipv4Addr::from(*rest.get(2..)?.first_chunk()?).into()),
        10 => with_port(Ipv6Addr::from(*rest.get(6..)?.first_chunk::<16>()?).into()),
        _ => None,
    }
}

/// Escapes all but printable ASCII. JSON itself lets DEL and Unicode's controls through.
struct Ascii;

impl Formatter for Ascii {
    fn write_string_fragment<W>(&mut self, out: &mut W, mut text: &str) -> io::Result<()>
    where
        W: Write + ?Sized,
    {
        while let Some((place, other)) = text.char_indices().find(|&(_, c)| c > '~') {
            out.write_all(&text.as_bytes()[..place])?;
            for unit in other.encode_utf16(&mut [0; 2]) {
                write!(out, "\\u{unit:04x}")?;
            }
            text = &text[place + other.len_utf8()..];
        }
        out.write_all(text.as_bytes())
    }
}
