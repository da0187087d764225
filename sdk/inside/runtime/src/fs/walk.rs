//! Follows a path to what it names.
//!
//! Among Linux's files it goes by the text alone, so neither a link nor a working directory of Linux's
//! decides which rule applies. Inside, it goes from node to node and follows links.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_manifest::path::{names, normalize};

use crate::descriptors::{handle, table};
use crate::fs::linux;
use crate::fs::mounts::{self, Spot};
use crate::fs::node::{Ref, Step, join};
use crate::fs::nodes::generated::Link;
use crate::fs::opened::Opened;
use crate::fs::status::Stat;
use crate::memory::user;
use crate::sys::boot;
use crate::sys::errno::{EBADF, ELOOP, ENOENT, ENOTDIR, NOT_STARTED, Result, require};
use crate::sys::sync::Mutex;

/// As Linux's.
const MAX_LINKS: u32 = 40;

/// With none, it is Linux's, wherever that is.
static WORKING_DIRECTORY: Mutex<Option<Spot>> = Mutex::new(None);

pub enum Found {
    Outer(Outer),
    Inside(Inside),
}

pub struct Outer {
    /// It is normal. It is empty if the path is all Linux's, and nothing needs to know where it leads.
    pub path: Vec<u8>,
    /// Linux gets to the same file by the path as it was given.
    pub is_as_given: bool,
    /// The descriptor that the path names, as /dev/stdout does.
    pub descriptor: Option<u32>,
}

pub struct Inside {
    /// There is none if the last name is missing.
    pub node: Option<Ref>,
    /// The directory and the last name, unless that is a mount point, `.` or `..`.
    pub entry: Option<(Ref, Vec<u8>)>,
}

pub fn read(address: u64) -> Result<Vec<u8>> {
    user::string(address, PATH_MAX as usize)
}

pub fn set_working_directory(spot: Option<Spot>) {
    let _old = core::mem::replace(&mut *WORKING_DIRECTORY.lock(), spot);
}

/// The working directory's path, unless Linux can answer for it.
pub fn working_directory() -> Option<Result<Vec<u8>>> {
    Some(match start_of(AT_FDCWD, true).transpose()? {
        Ok(Spot::Outer(path)) => Ok(path),
        Ok(Spot::Inside(node)) => node.refresh().and_then(|()| node.path()),
        Err(error) => Err(error),
    })
}

/// The node of a descriptor that is not Linux's.
pub fn node_of(descriptor: u32) -> Option<Ref> {
    Some(table::inside(descriptor)?.as_a::<Opened>()?.node.clone())
}

/// Where a relative path starts, if the runtime knows. With `is_exact` it learns of a rename.
fn start_of(base: i32, is_exact: bool) -> Result<Option<Spot>> {
    let spot = match base {
        AT_FDCWD => WORKING_DIRECTORY.lock().clone(),
        _ if let Some(node) = node_of(base as u32) => Some(Spot::Inside(node)),
        _ if !boot::pins() => None,
        // One that came from Linux could be anywhere.
        _ => Some(Spot::Outer(linux::path_of(base as u32).ok_or_else(
            || {
                if table::is_known(base as u32) && Stat::of_linuxs(base as u32).is_ok() {
                    ENOTDIR
                } else {
                    EBADF
                }
            },
        )?)),
    };
    Ok(match spot {
        Some(Spot::Outer(old)) if is_exact && mounts::may_have_moved(&old, &old) => {
            let claimed = handle::claimed_path(base).ok();
            Some(Spot::Outer(
                claimed
                    .filter(|new| mounts::may_have_moved(&old, new))
                    .unwrap_or(old),
            ))
        }
        spot => spot,
    })
}

/// `follows` says whether a link in the last place is followed.
pub fn walk(base: i32, path: &[u8], follows: bool) -> Result<Found> {
    require(!path.is_empty(), ENOENT)?;
    let (is_absolute, climbs) = (path.starts_with(b"/"), names(path).any(|it| it == b".."));
    let known = if is_absolute {
        None
    } else {
        start_of(base, climbs)?
    };
    let linuxs = || {
        Found::Outer(Outer {
            path: Vec::new(),
            is_as_given: true,
            descriptor: None,
        })
    };
    let start = match &known {
        Some(spot) => spot.clone(),
        None if !boot::pins() && !mounts::could_meet(path) => return Ok(linuxs()),
        None if is_absolute => root(),
        None => match handle::claimed_path(base) {
            Ok(path) if path.starts_with(b"/") => Spot::Outer(path),
            _ => return Ok(linuxs()),
        },
    };
    let mut walk = Walk {
        at: start.clone(),
        rest: Vec::new(),
        entry: None,
        links: 0,
        has_been_inside: false,
    };
    walk.prepend(path);
    let mut found = walk.run(start.clone(), follows)?;
    if let Found::Outer(outer) = &mut found {
        let (real, access) = mounts::in_linux(&outer.path);
        outer.is_as_given &= match start {
            _ if known.is_none() => !boot::pins() && real == outer.path,
            // So the path follows a directory that has been renamed.
            Spot::Outer(start) if !climbs || !boot::pins() => {
                let (real_start, granted) = mounts::in_linux(&start);
                granted.min(access) >= veil_manifest::Access::Read
                    && normalize(&real_start, path) == real
            }
            _ => false,
        };
    }
    Ok(found)
}

fn root() -> Spot {
    mounts::at(b"/".into())
}

struct Walk {
    at: Spot,
    /// The names still to go, the next one last.
    rest: Vec<Vec<u8>>,
    entry: Option<(Ref, Vec<u8>)>,
    links: u32,
    has_been_inside: bool,
}

impl Walk {
    fn prepend(&mut self, path: &[u8]) {
        let names = path
            .rsplit(|&byte| byte == b'/')
            .filter(|name| !name.is_empty());
        self.rest.extend(names.map(Vec::from));
    }

    fn arrive(&mut self, spot: Spot) -> Result<()> {
        if let Spot::Inside(node) = &spot {
            self.has_been_inside = true;
            node.refresh()?;
        }
        self.at = spot;
        Ok(())
    }

    /// Goes on at another path, which starts at the root or else at `directory`.
    fn jump(&mut self, path: &[u8], directory: Option<Ref>) -> Result<()> {
        self.prepend(path);
        self.entry = None;
        match directory.filter(|_| !path.starts_with(b"/")) {
            Some(directory) => self.at = Spot::Inside(directory),
            None => self.arrive(root())?,
        }
        Ok(())
    }

    fn follow(&mut self, target: &[u8]) -> Result<()> {
        (self.links, self.has_been_inside) = (self.links + 1, true);
        require(self.links <= MAX_LINKS, ELOOP)?;
        let directory = self.entry.take().map(|it| it.0);
        self.jump(target, directory)
    }

    fn run(mut self, start: Spot, follows: bool) -> Result<Found> {
        self.arrive(start)?;
        let mut descriptor = None;
        while let Some(name) = self.rest.pop() {
            let (is_followed, at) = (follows || !self.rest.is_empty(), self.at.clone());
            (self.entry, descriptor) = (None, None);
            let step = match (&at, &name[..]) {
                (Spot::Outer(_), b".") => continue,
                (Spot::Outer(path), b"..") => Step::Path(normalize(path, b"..")),
                (Spot::Outer(path), _) => Step::Mount(join(path, &name)),
                (Spot::Inside(node), _) if node.format() != S_IFDIR => return Err(ENOTDIR),
                (Spot::Inside(_), b".") => continue,
                (Spot::Inside(node), b"..") => node.parent()?,
                (Spot::Inside(node), _) => {
                    let (child, entry) = (node.child(&name)?, Some((node.clone(), name)));
                    match child {
                        None if self.rest.is_empty() => {
                            return Ok(Found::Inside(Inside { node: None, entry }));
                        }
                        Some(Step::Node(_)) => self.entry = entry,
                        _ => {}
                    }
                    child.ok_or(ENOENT)?
                }
            };
            match step {
                Step::Node(node) => self.at = Spot::Inside(node),
                Step::Path(path) => self.jump(&path, None)?,
                Step::Mount(path) if let Some(number) = mounts::descriptor_at(&path) => {
                    descriptor = self.through_descriptor(number, path, is_followed)?;
                    // A descriptor that is open on a link itself leads no further.
                    continue;
                }
                Step::Mount(path) => {
                    self.arrive(own_directory_link(&path).unwrap_or_else(|| mounts::at(path)))?
                }
            }
            if let Spot::Inside(node) = &self.at
                && node.format() == S_IFLNK
                && is_followed
            {
                // If another process has replaced the link meanwhile, the call starts again.
                self.follow(
                    &node
                        .link_target()
                        .map_err(|it| if it == ENOENT { NOT_STARTED } else { it })?,
                )?;
            }
        }
        Ok(match self.at {
            Spot::Outer(path) => Found::Outer(Outer {
                path,
                is_as_given: !self.has_been_inside,
                descriptor,
            }),
            Spot::Inside(node) => Found::Inside(Inside {
                node: Some(node),
                entry: self.entry,
            }),
        })
    }

    /// Returns the descriptor if the path is left to Linux.
    fn through_descriptor(
        &mut self,
        descriptor: u32,
        path: Vec<u8>,
        is_followed: bool,
    ) -> Result<Option<u32>> {
        require(!boot::pins() || table::is_known(descriptor), ENOENT)?;
        let link = |target| {
            Spot::Inside(Arc::new(Link {
                path: path.clone(),
                target,
            }))
        };
        match (node_of(descriptor), linux::path_of(descriptor)) {
            (Some(node), _) if is_followed => self.arrive(Spot::Inside(node))?,
            (Some(node), _) => {
                let target = node.refresh().and_then(|()| node.path());
                self.arrive(link(target.unwrap_or_else(|_| "/ (deleted)".into())))?;
            }
            (None, Some(target)) if is_followed => self.follow(&target)?,
            (None, Some(target)) => self.arrive(link(target))?,
            (None, None) => {
                // Linux could make a directory of it.
                require(!boot::pins() || self.rest.is_empty(), ENOTDIR)?;
                self.at = Spot::Outer(path);
                return Ok(Some(descriptor));
            }
        }
        Ok(None)
    }
}

/// /proc/self/cwd, if the working directory is not Linux's to name.
fn own_directory_link(path: &[u8]) -> Option<Spot> {
    mounts::in_own_directory(path).filter(|name| *name == b"cwd")?;
    let target = working_directory()?.ok()?;
    Some(Spot::Inside(Arc::new(Link {
        path: path.into(),
        target,
    })))
}
