//! Linux's own files: what a pinned program must remember of them, and their mappings.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::*;
use veil_calls::Call;
use veil_family::{CHUNK, Id};

use crate::descriptors::file::File;
use crate::descriptors::{forward, handle, report, table};
use crate::fs::status::Stat;
use crate::memory::arena::FileView;
use crate::memory::mapping::Order;
use crate::memory::source::{Home, Label, Source};
use crate::memory::user::View;
use crate::sys::errno::{EACCES, EBADF, ENODEV, Result, require};
use crate::sys::{boot, family};

const DEV_ZERO: u64 = 1 << 8 | 5;
/// How far past its end `mremap` can grow a private mapping.
const HEADROOM: u64 = 1 << 30;
const ELF_HEADER_SIZE: u64 = 64;

/// What the first `read` of a file gave.
const UNREAD: u8 = 0;
const DATA: u8 = 1;
const ELF: u8 = 2;

pub struct LinuxFile {
    /// Under which the program opened it. Other paths may start there.
    pub path: Option<Vec<u8>>,
    /// Otherwise it is only for output.
    pub is_readable: bool,
    start: AtomicU8,
}

/// Notes what a pinned program's descriptor is.
pub fn note(descriptor: u32, path: Option<Vec<u8>>, is_readable: bool) {
    let start = AtomicU8::new(UNREAD);
    table::attach(
        descriptor,
        Arc::new(LinuxFile {
            path,
            is_readable,
            start,
        }),
    );
}

pub fn path_of(descriptor: u32) -> Option<Vec<u8>> {
    table::file(descriptor)?.as_a::<LinuxFile>()?.path.clone()
}

pub fn is_readable(descriptor: u32) -> bool {
    let file = table::file(descriptor);
    file.as_deref()
        .and_then(<dyn File>::as_a::<LinuxFile>)
        .is_none_or(|it| it.is_readable)
}

impl File for LinuxFile {
    fn answer(&self, call: &Call, view: View) -> Result {
        let result = forward::to_linux(call, view)?;
        // It notes what the program got. Linux could show other bytes to a look of the runtime's own.
        if call.number == __NR_read.into() && self.start.load(Relaxed) == UNREAD {
            // The kind is all that musl's loader checks in a header: ET_EXEC or ET_DYN.
            let kind = view.get::<u16>(call.args[1].wrapping_add(16));
            let is_header = result >= ELF_HEADER_SIZE && matches!(kind, Ok(2 | 3) | Err(_));
            self.start
                .store(if is_header { ELF } else { DATA }, Relaxed);
        }
        Ok(result)
    }

    fn opening(&self) -> Option<Id> {
        None
    }
}

/// Keeps a dynamic loader from taking a file of Linux's as a library. One needs no code to take a
/// program over: its symbols and relocations are enough.
fn check_no_library(descriptor: u32, order: &Order) -> Result<()> {
    let file = table::file(descriptor);
    let file = file.as_deref().and_then(<dyn File>::as_a::<LinuxFile>);
    // glibc's loader marks its mappings. musl's does not, but it has read the header before.
    let could_load = order.protection & u64::from(PROT_EXEC) != 0
        || order.wish.flags & MAP_DENYWRITE != 0
        || !order.is_shared && file.is_some_and(|it| it.start.load(Relaxed) == ELF);
    let path = file
        .and_then(|it| it.path.as_deref())
        .unwrap_or(b"a descriptor");
    if could_load {
        Err(report::deny(__NR_mmap.into(), path))
    } else {
        Ok(())
    }
}

pub fn map(descriptor: u32, order: &Order) -> Result {
    require(descriptor as i32 >= 0, EBADF)?;
    if boot::pins() {
        check_no_library(descriptor, order)?;
    }
    let status = Stat::of_linuxs(descriptor)?;
    if status.is(S_IFCHR) && status.special_device == DEV_ZERO {
        return order.map_zeros();
    }
    if order.is_shared {
        if boot::pins() && !boot::uses_linuxs_memory() {
            let cause = "the manifest lacks `shared-memory = true`";
            return Err(report::deny_because(
                __NR_mmap.into(),
                b"Linux's shared memory",
                cause,
            ));
        }
        return order.map_linuxs(descriptor);
    }
    if !status.is(S_IFREG) && !status.is(S_IFBLK) {
        let flags = forward::plain(__NR_fcntl, [descriptor.into(), F_GETFL.into()])? as u32;
        return Err(if flags & O_ACCMODE == O_WRONLY {
            EACCES
        } else {
            ENODEV
        });
    }
    let end = order.position + order.wish.size;
    let end = status.size.clamp(end, end + HEADROOM);
    order.map(pages(descriptor, &status, order.position..end)?, false)
}

/// These bytes of a file, for private mappings. Linux cannot change a page once it has come in.
pub fn pages(
    descriptor: u32,
    status: &Stat,
    bytes: core::ops::Range<u64>,
) -> Result<Arc<dyn Source>> {
    let view = FileView::new(
        descriptor,
        bytes.start / CHUNK * CHUNK..bytes.end.next_multiple_of(CHUNK),
    )?;
    let path = match boot::pins() {
        true => path_of(descriptor),
        false => handle::claimed_path(descriptor as i32).ok(),
    };
    let label = Label {
        device: status.device,
        number: status.number,
        path: path.unwrap_or_default(),
    };
    let id = family::with(|family| family.new_id());
    Ok(Arc::new(Pages { view, id, label }))
}

struct Pages {
    view: FileView,
    id: Id,
    label: Label,
}

impl Source for Pages {
    fn home(&self) -> Home {
        Home::Cache(self.id)
    }

    fn label(&self) -> Label {
        self.label.clone()
    }

    fn read_block(&self, number: u64, into: &mut [u8]) -> Result<usize> {
        self.view.read(number * CHUNK, into)
    }
}
