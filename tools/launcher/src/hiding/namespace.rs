//! The mount namespace in which QEMU finds the views.

#![allow(
    unsafe_code,
    reason = "std has no safe way to give a child a namespace"
)]

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{io, ptr};

use libc::{MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REC, MS_REMOUNT, MS_SLAVE};
use rustix::fs::{Mode, OFlags, mkdir, open};
use rustix::process::{getegid, geteuid};

use super::{View, Views};

/// Every Linux has this folder, QEMU does not need it, and no view shows it.
const STAGE: &CStr = c"/proc/fs";
const EMPTY_FILE: &CStr = c"/proc/fs/file";
/// A user's namespace may not drop any of the last three, so all are asked for.
const READ_ONLY: libc::c_ulong = MS_REMOUNT | MS_RDONLY | MS_NODEV | MS_NOEXEC | MS_NOSUID;

/// All that the child needs, made beforehand since it may not allocate.
pub struct Namespace {
    maps: [(&'static CStr, String); 3],
    folders: Vec<CString>,
    /// Source, target and flags.
    mounts: Vec<(CString, CString, libc::c_ulong)>,
}

impl Namespace {
    /// Where the views are, for a process in the namespace.
    pub const SHARE: &str = "/proc/fs/share";
    pub const HOST_ROOT: &str = "/proc/fs/root";

    pub fn new(views: &Views) -> Self {
        let same = |id| format!("{id} {id} 1");
        let mut namespace = Self {
            maps: [
                (c"/proc/self/setgroups", "deny".into()),
                (c"/proc/self/uid_map", same(geteuid().as_raw())),
                (c"/proc/self/gid_map", same(getegid().as_raw())),
            ],
            folders: Vec::new(),
            mounts: vec![(STAGE.into(), STAGE.into(), READ_ONLY)],
        };
        for (view, place) in [
            (&views.share, Self::SHARE),
            (&views.host_root, Self::HOST_ROOT),
        ] {
            if let Some(view) = view {
                namespace.add(view, Path::new(place));
            }
        }
        namespace
    }

    fn add(&mut self, view: &View, place: &Path) {
        let text = |path: &Path| CString::new(path.as_os_str().as_bytes()).expect("it exists");
        let at = |path| text(&place.join(path));
        self.folders.push(text(place));
        let mounts = &mut self.mounts;
        mounts.push((text(&view.folder), text(place), MS_BIND | MS_REC));
        for path in view.fixed.iter().chain(&view.read_only) {
            mounts.push((at(path), at(path), MS_BIND | MS_REC));
        }
        for path in &view.read_only {
            mounts.push((at(path), at(path), MS_BIND | READ_ONLY));
        }
        for path in &view.hidden {
            // Each folder gets a cover of its own: a guest would take one inode for one folder.
            mounts.push(match view.folder.join(path).is_dir() {
                true => (c"none".into(), at(path), MS_RDONLY),
                false => (EMPTY_FILE.into(), at(path), MS_BIND),
            });
        }
    }

    /// The command starts in the namespace, or not at all.
    pub fn confine(self, command: &mut Command) {
        // SAFETY: the closure only makes system calls; it takes no lock and allocates nothing.
        unsafe { command.pre_exec(move || self.enter()) };
    }

    fn enter(&self) -> io::Result<()> {
        // Only root may do without a user namespace.
        if unshare(libc::CLONE_NEWNS).is_err() {
            unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS)?;
            for (file, text) in &self.maps {
                let file = open(*file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
                rustix::io::write(file, text.as_bytes())?;
            }
        }
        // No mount of ours may reach the host's namespace.
        mount(c"none", c"/", MS_SLAVE | MS_REC)?;
        mount(c"none", STAGE, 0)?;
        open(EMPTY_FILE, OFlags::CREATE | OFlags::CLOEXEC, Mode::RUSR)?;
        for folder in &self.folders {
            mkdir(folder, Mode::RWXU)?;
        }
        let mut mounts = self.mounts.iter();
        mounts.try_for_each(|(source, target, flags)| mount(source, target, *flags))
    }
}

fn unshare(flags: libc::c_int) -> io::Result<()> {
    // SAFETY: a new namespace of either kind changes no memory and no descriptor.
    checked(unsafe { libc::unshare(flags) })
}

/// Unless the flags ask for something else, it mounts a new tmpfs.
fn mount(source: &CStr, target: &CStr, flags: libc::c_ulong) -> io::Result<()> {
    let [source, target, kind] = [source, target, c"tmpfs"].map(CStr::as_ptr);
    // SAFETY: the three strings end in NUL and outlive the call, and the data may be null.
    checked(unsafe { libc::mount(source, target, kind, flags, ptr::null()) })
}

fn checked(result: libc::c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
