//! The files of /proc that describe the program, where Linux's would describe the process around it.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt::Write;
use core::ops::Range;

use linux_raw_sys::general::*;
use spin::Once;
use veil_calls::Memory;
use zerocopy::IntoBytes;

use crate::fs::node::{Node, Ref};
use crate::fs::nodes::memory;
use crate::fs::status::{self, Stat};
use crate::memory::regions::*;
use crate::memory::source::Label;
use crate::memory::spans::Spans;
use crate::memory::{space, user};
use crate::process::start;
use crate::sys::boot;
use crate::sys::errno::*;
use crate::sys::layout::{PAGE, PROGRAM};

/// The names in /proc/self that [`about_the_program`] knows.
pub const OWN_FILES: [&[u8]; 8] = [
    b"maps", b"smaps", b"pagemap", b"mem", b"cmdline", b"environ", b"auxv", b"exe",
];

/// Its text is made when it is first read.
struct Generated {
    path: Vec<u8>,
    make: fn() -> Vec<u8>,
    text: Once<Vec<u8>>,
}

/// `pagemap`, in which a page is present if the program can touch it; or `mem`, which nobody may open.
struct ByAddress {
    path: Vec<u8>,
    is_readable: bool,
}

/// A symbolic link.
pub struct Link {
    pub path: Vec<u8>,
    pub target: Vec<u8>,
}

fn generated(path: &[u8], make: fn() -> Vec<u8>) -> Option<Ref> {
    let (path, text) = (path.into(), Once::new());
    Some(Arc::new(Generated { path, make, text }))
}

/// `name` is the last of `path`, which is in /proc/self.
pub fn about_the_program(path: &[u8], name: &[u8]) -> Option<Ref> {
    match name {
        b"maps" => generated(path, || maps(false)),
        b"smaps" => generated(path, || maps(true)),
        b"pagemap" | b"mem" => Some(Arc::new(ByAddress {
            path: path.into(),
            is_readable: name == b"pagemap",
        })),
        b"cmdline" => generated(path, || copy(start::running().arguments)),
        b"environ" => generated(path, || copy(start::running().environment)),
        b"auxv" => generated(path, || start::running().auxiliary.as_bytes().into()),
        b"exe" if !boot::is_from_sdk() => Some(Arc::new(Link {
            path: path.into(),
            target: start::running().path,
        })),
        _ => None,
    }
}

/// For a pinned program, which does not have Linux's mounts. `name` is the last of `path`.
pub fn about_the_mounts(path: &[u8], name: &[u8]) -> Option<Ref> {
    match name {
        b"filesystems" => generated(path, || "nodev\ttmpfs\nnodev\tveil\n".into()),
        b"mounts" => generated(path, mounts),
        _ => None,
    }
}

fn copy(strings: Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; (strings.end - strings.start) as usize];
    let size = Memory::read(&user::PROGRAM, strings.start, &mut bytes);
    bytes.truncate(size);
    bytes
}

/// Linux writes these bytes in octal, so that a line keeps its fields.
fn escaped(path: &[u8], special: &[u8]) -> Vec<u8> {
    let escape = |byte: &u8| {
        if special.contains(byte) {
            format!("\\{byte:03o}").into()
        } else {
            vec![*byte]
        }
    };
    path.iter().flat_map(escape).collect()
}

fn mounts() -> Vec<u8> {
    let protected = boot::manifest()
        .protected
        .iter()
        .map(|it| (it.path.as_bytes(), "veil"));
    let in_memory = memory::roots().iter().map(|it| (it.0, "tmpfs"));
    let all = [(&b"/"[..], "veil")]
        .into_iter()
        .chain(protected)
        .chain(in_memory);
    let line = |(path, kind): (&[u8], &str)| {
        [
            format!("{kind} ").into(),
            escaped(path, b" \t\n\\"),
            format!(" {kind} rw 0 0\n").into(),
        ]
        .concat()
    };
    all.flat_map(line).collect()
}

fn maps(has_details: bool) -> Vec<u8> {
    let (parts, heap) = space::with(|space| (space.regions.parts(PROGRAM), space.heap.clone()));
    let mut text = Vec::new();
    for part in &parts {
        text.extend(describe(part, &heap));
        if has_details {
            text.extend(details(part).bytes());
        }
    }
    text
}

/// Linux can take pages away unseen, so the sizes that depend on that are left out.
fn details((range, kind): &Part) -> String {
    let may = |bit: u32| kind.protection & u64::from(bit) != 0;
    let flags = [
        (may(PROT_READ), "rd "),
        (may(PROT_WRITE), "wr "),
        (may(PROT_EXEC), "ex "),
        (kind.is_shared(), "sh "),
        (kind.marks & LOCKED != 0, "lo "),
        (kind.marks & NOT_FORKED != 0, "dc "),
        (kind.marks & WIPED_BY_FORK != 0, "wf "),
        (kind.marks & SEALED != 0, "sl "),
    ];
    let flags = String::from_iter(flags.iter().filter(|it| it.0).map(|it| it.1));
    let size = (range.end - range.start) >> 10;
    format!(
        "Size:{size:19} kB\nKernelPageSize:{0:9} kB\nMMUPageSize:{0:12} kB\nVmFlags: {flags}\n",
        PAGE >> 10
    )
}

fn describe((range, kind): &Part, heap: &Range<u64>) -> Vec<u8> {
    /// The column at which Linux starts a name.
    const NAME: usize = 73;
    let named = |name: &str| Label {
        path: name.into(),
        ..Label::default()
    };
    let (offset, label) = match &kind.backing {
        Backing::Paged(paged) => (range.start.wrapping_add(paged.shift), paged.source.label()),
        _ if kind.marks & STACK != 0 => (0, named("[stack]")),
        _ if heap.contains(&range.start) => (0, named("[heap]")),
        _ => (0, Label::default()),
    };
    let mut line = format!("{:08x}-{:08x} ", range.start, range.end);
    let rights = [(PROT_READ, 'r'), (PROT_WRITE, 'w'), (PROT_EXEC, 'x')];
    line.extend(rights.map(|(bit, letter)| {
        if kind.protection & u64::from(bit) != 0 {
            letter
        } else {
            '-'
        }
    }));
    let ([major, minor], sharing) = (
        status::split(label.device),
        if kind.is_shared() { 's' } else { 'p' },
    );
    let _ = write!(
        line,
        "{sharing} {offset:08x} {major:02x}:{minor:02x} {} ",
        label.number
    );
    let line: String = if label.path.is_empty() {
        line
    } else {
        format!("{line:NAME$}")
    };
    [line.into(), escaped(&label.path, b"\n"), vec![b'\n']].concat()
}

impl Generated {
    fn text(&self) -> &[u8] {
        // It is made outside the `Once`, which a fork could copy while it is taken.
        self.text.get().unwrap_or_else(|| {
            let text = (self.make)();
            self.text.call_once(|| text)
        })
    }
}

impl Node for Generated {
    fn format(&self) -> u32 {
        S_IFREG
    }

    fn status(&self) -> Result<Stat> {
        Ok(Stat::of_path(&self.path, S_IFREG | 0o444))
    }

    fn path(&self) -> Result<Vec<u8>> {
        Ok(self.path.clone())
    }

    fn size(&self) -> Result {
        Ok(self.text().len() as u64)
    }

    fn check(&self, wanted: u32) -> Result<()> {
        require(wanted & !R_OK == 0, EACCES)
    }

    fn read(&self, _: u32, offset: u64, size: u64, into: &mut Spans) -> Result {
        let count = into.scatter(&self.text()[offset as usize..][..size as usize]);
        require(count > 0, EFAULT).map(|()| count as u64)
    }
}

impl Node for ByAddress {
    fn format(&self) -> u32 {
        S_IFREG
    }

    fn status(&self) -> Result<Stat> {
        let mode = if self.is_readable { 0o400 } else { 0 };
        Ok(Stat::of_path(&self.path, S_IFREG | mode))
    }

    fn path(&self) -> Result<Vec<u8>> {
        Ok(self.path.clone())
    }

    fn size(&self) -> Result {
        Ok(PROGRAM.end / PAGE * 8)
    }

    fn check(&self, wanted: u32) -> Result<()> {
        require(wanted == 0 || self.is_readable && wanted == R_OK, EACCES)
    }

    fn read(&self, _: u32, offset: u64, size: u64, into: &mut Spans) -> Result {
        require((offset | size).is_multiple_of(8), EINVAL)?;
        for done in (0..size).step_by(8) {
            let kind = space::kind_at((offset + done) / 8 * PAGE);
            let entry = u64::from(kind.is_some_and(|it| it.protection != 0)) << 63;
            if into.scatter(entry.as_bytes()) < 8 {
                return unless_moved(done, EFAULT);
            }
        }
        Ok(size)
    }
}

impl Node for Link {
    fn format(&self) -> u32 {
        S_IFLNK
    }

    fn status(&self) -> Result<Stat> {
        Ok(Stat::of_path(&self.path, S_IFLNK | 0o777))
    }

    fn path(&self) -> Result<Vec<u8>> {
        Ok(self.path.clone())
    }

    fn link_target(&self) -> Result<Vec<u8>> {
        Ok(self.target.clone())
    }
}
