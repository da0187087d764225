//! What the program finds at each path: Linux's file, or something that the runtime has mounted there.

use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::S_IFDIR;
use veil_family::{Id, New};
use veil_manifest::path::{beneath, names};
use veil_manifest::{Access, MountSource, Place};

use crate::fs::node::{Ref, join};
use crate::fs::nodes::device::Device;
use crate::fs::nodes::pinned::Pinned;
use crate::fs::nodes::protected::{mirror, node as protected};
use crate::fs::nodes::{generated, memory};
use crate::process::credentials;
use crate::process::thread::PROCESS;
use crate::sys::errno::Result;
use crate::sys::{boot, family};

const SHARED_MEMORY: &[u8] = b"/dev/shm";
/// Of a /dev/shm that the manifest does not mount.
const SHARED_MEMORY_SIZE: u64 = 256 << 20;
const STREAMS: [&[u8]; 3] = [b"stdin", b"stdout", b"stderr"];

#[derive(Clone)]
pub enum Spot {
    /// At this normal path, which no mount of the runtime's covers.
    Outer(Vec<u8>),
    Inside(Ref),
}

/// Before the first program is loaded.
pub fn start() -> Result<()> {
    let manifest = boot::manifest();
    let in_memory = manifest.mounts.iter().filter_map(|it| match it.source {
        MountSource::Memory { size } => Some((it.path.as_bytes(), size)),
        MountSource::Linux { .. } => None,
    });
    let mut wanted = Vec::from_iter(in_memory);
    let mounts = manifest.mounts.iter().map(|it| &it.path);
    let mut named = mounts.chain(&manifest.readable).chain(&manifest.writable);
    if !boot::uses_linuxs_memory() && !named.any(|it| it.as_bytes() == SHARED_MEMORY) {
        wanted.push((SHARED_MEMORY, SHARED_MEMORY_SIZE));
    }
    // A sandbox's memory is the limit.
    if boot::is_vault() {
        wanted.push((b"/", u64::MAX >> 1));
    }
    let (caller, mut roots) = (credentials::reader(), Vec::new());
    for (path, size) in wanted {
        let root = family::with(|family| family.make_volume(size, caller));
        if path == b"/" {
            for (name, path) in [(&b"dev"[..], &b"/dev"[..]), (b"proc", b"/proc")] {
                create(root, name, New::MountPoint(path))?;
            }
        }
        furnish(root, path)?;
        if path == b"/" {
            let _ = create(root, b"tmp", New::Directory(0o1777));
        }
        roots.push((path, root));
    }
    memory::set_roots(roots);
    mirror::start();
    Ok(())
}

fn create(directory: Id, name: &[u8], new: New) -> Result<Id> {
    family::with(|family| family.create(directory, name, new, credentials::reader()))
}

/// Gives a directory in memory the way to all that the manifest names beneath it.
fn furnish(directory: Id, path: &[u8]) -> Result<()> {
    for (name, _) in boot::manifest().listing(path) {
        let path = join(path, name);
        if boot::is_vault() && matches!(&path[..], b"/dev" | b"/proc") {
            continue;
        }
        match boot::manifest().place(&path) {
            Place::Plain(Access::Pass) => {
                furnish(create(directory, name, New::Directory(0o1777))?, &path)?
            }
            _ => _ = create(directory, name, New::MountPoint(&path))?,
        }
    }
    Ok(())
}

/// What is mounted exactly at a normal path.
pub fn at(path: Vec<u8>) -> Spot {
    mounted(&path).map_or(Spot::Outer(path), Spot::Inside)
}

fn mounted(path: &[u8]) -> Option<Ref> {
    let (manifest, pins) = (boot::manifest(), boot::pins());
    if pins && let Some(index) = Pinned::index_of(path) {
        return Some(Arc::new(Pinned::new(index)));
    }
    if pins
        && let Some(index) = manifest
            .protected
            .iter()
            .position(|it| it.path.as_bytes() == path)
    {
        return Some(protected::root(index));
    }
    if let Some((_, root)) = memory::roots().iter().find(|it| it.0 == path) {
        // A program from `veil-cc` asks for Linux's only once it runs.
        return (!boot::is_from_sdk() || !boot::uses_linuxs_memory())
            .then(|| memory::node(*root, S_IFDIR));
    }
    if let Some(device) = Device::ALL.into_iter().find(|it| it.name().0 == path) {
        return (pins || device.is_random()).then(|| Arc::new(device) as Ref);
    }
    let own = in_own_directory(path);
    let is_hidden = || {
        pins && matches!(
            manifest.place(path),
            Place::Plain(Access::None | Access::Pass)
        )
    };
    own.and_then(|name| generated::about_the_program(path, name))
        .or_else(|| {
            let name = own.or(beneath(path, b"/proc"))?;
            generated::about_the_mounts(path, name).filter(|_| is_hidden())
        })
}

/// The rest of a path that is in this process's directory of /proc.
pub fn in_own_directory(path: &[u8]) -> Option<&[u8]> {
    let mut pieces = beneath(path, b"/proc")?.splitn(2, |&byte| byte == b'/');
    let name = pieces.next()?;
    let is_own =
        matches!(name, b"self" | b"thread-self") || name == format!("{}", PROCESS.get()).as_bytes();
    pieces.next().filter(|_| is_own)
}

/// The file descriptor that a normal path names.
pub fn descriptor_at(path: &[u8]) -> Option<u32> {
    let number = match beneath(path, b"/dev") {
        Some(name) if let Some(number) = STREAMS.iter().position(|it| *it == name) => {
            return Some(number as u32);
        }
        Some(rest) => rest,
        None => in_own_directory(path)?,
    };
    let number = number
        .strip_prefix(b"fd/")
        .filter(|it| it.iter().all(u8::is_ascii_digit))?;
    str::from_utf8(number).ok()?.parse().ok()
}

/// Whether a path, from wherever it starts, could lead to anything that is not Linux's. It is for a
/// program that is not pinned, most of whose paths cannot.
pub fn could_meet(path: &[u8]) -> bool {
    let mounts = boot::manifest().mounts.iter();
    let last_names = mounts.filter_map(|it| names(it.path.as_bytes()).next_back());
    names(path).any(|name| {
        matches!(name, b"shm" | b"random" | b"urandom" | b"fd" | b"cwd")
            || STREAMS.contains(&name)
            || generated::OWN_FILES.contains(&name)
            || last_names.clone().any(|it| it == name)
    })
}

/// What Linux calls a normal path that is its own, and the access to it that the program has.
pub fn in_linux(path: &[u8]) -> (Vec<u8>, Access) {
    let manifest = boot::manifest();
    match manifest.place(path) {
        _ if boot::is_vault() => (path.into(), Access::None),
        Place::Plain(access) => (path.into(), access),
        Place::Renamed(index, rest)
            if let MountSource::Linux { path, writable } = manifest.mounts[index].source =>
        {
            (
                join(path.as_bytes(), rest),
                if writable {
                    Access::Write
                } else {
                    Access::Read
                },
            )
        }
        _ => (path.into(), Access::None),
    }
}

/// Whether Linux's word may count, that the directory which was at `old` is at `new` by now. No path
/// from there may come under another rule for it.
pub fn may_have_moved(old: &[u8], new: &[u8]) -> bool {
    let manifest = boot::manifest();
    let grants = manifest
        .readable
        .iter()
        .chain(&manifest.writable)
        .map(|it| it.as_bytes());
    let grant = grants
        .filter(|it| beneath(old, it).is_some())
        .max_by_key(|it| it.len());
    grant.is_some_and(|grant| beneath(new, grant).is_some() && manifest.listing(grant).is_empty())
        && new == veil_manifest::path::normalize(b"/", new)
        && names(old).count() == names(new).count()
        && !matches!(names(old).next(), Some(b"dev" | b"proc"))
}
