//! The calls that take a path.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_calls::Call;
use veil_calls::table::{self as calls, Forms};
use veil_family::{New, Renaming};
use veil_manifest::Access;
use veil_manifest::path::names;

use crate::descriptors::handle;
use crate::descriptors::{forward, report, table};
use crate::fs::action::{Action, is_exclusive};
use crate::fs::channel::end;
use crate::fs::mounts::{self, Spot};
use crate::fs::node::Ref;
use crate::fs::nodes::passage::Passage;
use crate::fs::nodes::pinned::Pinned;
use crate::fs::walk::{self, Found, Inside, Outer};
use crate::fs::{linux, opened};
use crate::memory::user::{self, Arg, PROGRAM};
use crate::process::credentials::masked;
use crate::sys::boot;
use crate::sys::errno::*;

const TERMINAL: &[u8] = b"/dev/tty";
/// Every dynamic program asks for it, and does as well without.
const LOADER_CACHE: &[u8] = b"/etc/ld.so.cache";

/// A path that a call names.
struct Named {
    /// Which argument it is.
    position: usize,
    given: Vec<u8>,
    found: Found,
}

impl Named {
    fn wants_directory(&self) -> bool {
        self.given.ends_with(b"/") || self.given.ends_with(b"/.")
    }

    fn outer(&self) -> Option<&Outer> {
        match &self.found {
            Found::Outer(outer) => Some(outer),
            Found::Inside(_) => None,
        }
    }
}

/// The positions of a call's paths, each with the descriptor that it starts from.
fn paths_of(call: &Call) -> impl Iterator<Item = (usize, i32)> {
    let args = match calls::lookup(call.number).map(|row| &row.forms) {
        Some(Forms::One(form)) => form.args,
        _ => &[],
    };
    let positions = (0..args.len()).filter(|&it| matches!(args[it], calls::Arg::Path));
    positions.map(|position| {
        let is_relative = call.number != u64::from(__NR_inotify_add_watch)
            && matches!(args[..position], [.., calls::Arg::Fd]);
        (
            position,
            if is_relative {
                call.args[position - 1] as i32
            } else {
                AT_FDCWD
            },
        )
    })
}

/// Returns nothing for a call that takes no path.
pub fn answer(call: &Call) -> Option<Result> {
    let (last, _) = paths_of(call).last()?;
    Some(match Action::of(call, last + 1) {
        Some((action, flags)) => act(call, action, flags),
        None => other(call),
    })
}

/// For a call that only Linux's files have.
fn other(call: &Call) -> Result {
    // The callers of `openat2` fall back on `openat`.
    let is_openat2 = call.number == __NR_openat2.into();
    for (position, base) in paths_of(call) {
        let path = walk::read(call.args[position]);
        if boot::pins() {
            return Err(if is_openat2 {
                ENOSYS
            } else {
                report::deny(call.number, &path?)
            });
        }
        if let Ok(path @ [_, ..]) = path.as_deref()
            && !matches!(
                walk::walk(base, path, true)?,
                Found::Outer(Outer {
                    is_as_given: true,
                    descriptor: None,
                    ..
                })
            )
        {
            return Err(if is_openat2 { ENOSYS } else { EOPNOTSUPP });
        }
    }
    forward::program(call)
}

/// All the `AT_` flags that any call with a path takes.
const KNOWN_FLAGS: u32 = 0x7f00;

fn act(call: &Call, action: Action, flags: u32) -> Result {
    let mut named = Vec::new();
    for (position, base) in paths_of(call) {
        let (address, is_first) = (call.args[position], named.is_empty());
        let names_descriptor = address == 0
            && (flags & AT_EMPTY_PATH != 0 || matches!(action, Action::SetTimes(..)) && base >= 0);
        let given = match walk::read(address) {
            _ if names_descriptor => Vec::new(),
            // Linux puts its errors in its own order.
            Err(_) if !boot::pins() && is_first => return forward::program(call),
            given => given?,
        };
        let follows = is_first && flags & AT_SYMLINK_NOFOLLOW == 0
            || given.ends_with(b"/") && !action.is_on_a_name();
        let found = match &given[..] {
            [] if !is_first || !names_descriptor && flags & AT_EMPTY_PATH == 0 => {
                require(flags & !KNOWN_FLAGS == 0, EINVAL)?;
                return Err(ENOENT);
            }
            [] if base == AT_FDCWD => walk::walk(base, b".", true)?,
            [] if let Some(node) = walk::node_of(base as u32) => {
                node.refresh()?;
                Found::Inside(Inside {
                    node: Some(node),
                    entry: None,
                })
            }
            [] if boot::pins() && matches!(action, Action::Link) => return Err(ENOENT),
            [] if boot::pins() => return forward::program(call),
            [] => Found::Outer(Outer {
                path: Vec::new(),
                is_as_given: true,
                descriptor: None,
            }),
            _ => walk::walk(base, &given, follows)?,
        };
        named.push(Named {
            position,
            given,
            found,
        });
    }
    let result = match &named[..] {
        [
            one @ Named {
                found: Found::Outer(outer),
                ..
            },
        ] => on_outer(call, action, one, outer),
        [
            one @ Named {
                found: Found::Inside(inside),
                ..
            },
        ] => on_inside(call, action, one, inside),
        both => on_two(call, action, both),
    };
    // Another process has replaced or removed the file meanwhile. The call starts again.
    let has_gone = |it: &Named| matches!(&it.found, Found::Inside(Inside { node: Some(node), entry: Some(_) }) if node.status().err() == Some(ENOENT));
    if result == Err(ENOENT) && named.iter().any(has_gone) {
        Err(NOT_STARTED)
    } else {
        result
    }
}

fn on_outer(call: &Call, action: Action, named: &Named, outer: &Outer) -> Result {
    let (path, only_reads) = (&outer.path[..], action.needs() == Access::Read);
    let access = match outer.descriptor {
        _ if path.is_empty() => Access::Write,
        Some(_) if !boot::is_vault() => Access::Write,
        _ => mounts::in_linux(path).1,
    };
    match action {
        Action::Enter if access >= Access::Pass => {
            forward_with(call, core::slice::from_ref(named))?;
            walk::set_working_directory(
                (boot::pins() || !outer.is_as_given).then(|| Spot::Outer(path.into())),
            );
            Ok(0)
        }
        _ if access >= action.needs() => in_linux(
            call,
            action,
            named,
            outer,
            outer.descriptor.is_none_or(linux::is_readable),
        ),
        _ if boot::is_vault() => Err(if only_reads { ENOENT } else { EPERM }),
        _ if !boot::pins() && access == Access::Read => Err(EROFS),
        Action::Open { flags, .. } if path == TERMINAL && flags & O_ACCMODE != O_WRONLY => {
            // Shells probe for a terminal in this way whenever they start.
            if flags & O_NONBLOCK == 0 {
                report::complain(TERMINAL, "to read it, name it in the manifest's `paths`");
            }
            Err(ENXIO)
        }
        _ if path == TERMINAL => in_linux(call, action, named, outer, false),
        _ if access == Access::Pass && only_reads => {
            let node = Some(Arc::new(Passage(path.into())) as Ref);
            on_inside(call, action, named, &Inside { node, entry: None })
        }
        Action::MakeDirectory(_) if exists(path) => Err(EEXIST),
        _ if only_reads => Err(deny_if_present(call.number, path)),
        _ => Err(report::deny(call.number, path)),
    }
}

fn in_linux(
    call: &Call,
    action: Action,
    named: &Named,
    outer: &Outer,
    is_readable: bool,
) -> Result {
    let forward = || forward_with(call, core::slice::from_ref(named));
    let Action::Open { flags, .. } = action else {
        return forward();
    };
    let (handle, is_inside) = end::reopen(flags, outer.descriptor, forward)?;
    if !is_inside && boot::pins() {
        linux::note(
            handle.descriptor(),
            outer.descriptor.is_none().then(|| outer.path.clone()),
            is_readable,
        );
    }
    Ok(handle.keep())
}

fn forward_with(call: &Call, named: &[Named]) -> Result {
    let outers = || named.iter().filter_map(|it| Some((it, it.outer()?)));
    if !boot::pins() && outers().all(|(_, outer)| outer.is_as_given) {
        return forward::program(call);
    }
    let texts = Vec::from_iter(outers().map(|(it, outer)| match outer.is_as_given {
        true => handle::terminated(&it.given),
        false if it.wants_directory() => [&mounts::in_linux(&outer.path).0[..], b"/\0"].concat(),
        false => handle::terminated(&mounts::in_linux(&outer.path).0),
    }));
    let mut args = call.args.map(Arg::Value);
    for (it, text) in named.iter().zip(&texts) {
        args[it.position] = Arg::In(text);
    }
    PROGRAM.lend(&mut args, |args, view| {
        forward::to_linux(&Call { args, ..*call }, view)
    })
}

fn on_inside(call: &Call, action: Action, named: &Named, inside: &Inside) -> Result {
    let create = |new| {
        let (directory, name) = inside
            .entry
            .as_ref()
            .filter(|_| inside.node.is_none())
            .ok_or(EEXIST)?;
        require(
            !named.wants_directory() || matches!(new, New::Directory(_)),
            ENOENT,
        )?;
        directory.create(name, new).map(|_| 0)
    };
    let node = match action {
        Action::Open { flags, mode } => return open(call, named, inside, flags, mode),
        Action::MakeDirectory(mode) => return create(New::Directory(masked(mode) & 0o1777)),
        Action::MakeNode(mode) if matches!(mode & S_IFMT, 0 | S_IFREG) => {
            return create(New::File(masked(mode)));
        }
        Action::MakeNode(_) => return Err(if inside.node.is_some() { EEXIST } else { EPERM }),
        Action::MakeLink(target) => {
            let target = walk::read(target)?;
            return require(!target.is_empty(), ENOENT)
                .and_then(|()| create(New::SymbolicLink(&target)));
        }
        _ => inside.node.as_ref().ok_or(ENOENT)?,
    };
    let is_directory = node.format() == S_IFDIR;
    require(is_directory || !named.wants_directory(), ENOTDIR)?;
    if action.needs() == Access::Write {
        check_unpinned(call, node)?;
    }
    match (action, &inside.entry) {
        (Action::Enter, _) => enter(node),
        (Action::Remove { is_directory }, Some((directory, name))) => {
            directory.remove(name, is_directory).map(|()| 0)
        }
        (
            Action::Remove {
                is_directory: false,
            },
            None,
        ) if is_directory => Err(EISDIR),
        (Action::Remove { .. }, None) => Err(
            match named
                .given
                .rsplit(|it| *it == b'/')
                .find(|it| !it.is_empty())
            {
                Some(b".") => EINVAL,
                Some(b"..") => ENOTEMPTY,
                _ => EBUSY,
            },
        ),
        (Action::Truncate(_), _) => node.check(W_OK).and_then(|()| action.on(&**node, PROGRAM)),
        _ => action.on(&**node, PROGRAM),
    }
}

/// Fails for a change to a pinned file.
fn check_unpinned(call: &Call, node: &Ref) -> Result<()> {
    match node.as_a::<Pinned>() {
        Some(_) => Err(report::deny(call.number, &node.path()?)),
        None => Ok(()),
    }
}

fn enter(node: &Ref) -> Result {
    require(node.format() == S_IFDIR, ENOTDIR)?;
    node.check(X_OK)?;
    walk::set_working_directory(Some(Spot::Inside(node.clone())));
    Ok(0)
}

fn open(call: &Call, named: &Named, inside: &Inside, flags: u32, mode: u32) -> Result {
    let flags = if flags & O_PATH != 0 {
        flags & (O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
    } else {
        flags
    };
    let (new, writes) = (New::File(masked(mode)), flags & O_ACCMODE != O_RDONLY);
    if flags & __O_TMPFILE != 0 {
        require(
            writes && flags & (O_DIRECTORY | O_CREAT) == O_DIRECTORY,
            EINVAL,
        )?;
        let directory = inside.node.as_ref().ok_or(ENOENT)?;
        return opened::open(directory.create(b"", new)?, flags);
    }
    require(
        flags & (O_CREAT | O_DIRECTORY) != O_CREAT | O_DIRECTORY,
        EINVAL,
    )?;
    let node = match (&inside.node, &inside.entry) {
        (Some(_), _) if is_exclusive(flags) => return Err(EEXIST),
        (Some(node), _) => node,
        (None, Some((directory, name))) if flags & O_CREAT != 0 => {
            require(!named.wants_directory(), EISDIR)?;
            return match directory.create(name, new) {
                // Another process was quicker. The call starts again, and finds that one's file.
                Err(EEXIST) if flags & O_EXCL == 0 => Err(NOT_STARTED),
                node => node.and_then(|node| opened::open(node, flags)),
            };
        }
        (None, _) => return Err(ENOENT),
    };
    let changes = writes || flags & O_TRUNC != 0;
    match node.format() {
        S_IFDIR => require(!changes && flags & O_CREAT == 0, EISDIR)?,
        _ if flags & O_DIRECTORY != 0 || named.wants_directory() => return Err(ENOTDIR),
        S_IFLNK => require(flags & O_PATH != 0, ELOOP)?,
        _ if changes => check_unpinned(call, node)?,
        _ => {}
    }
    if flags & O_PATH == 0 {
        node.check(
            if changes { W_OK } else { 0 }
                | if flags & O_ACCMODE != O_WRONLY {
                    R_OK
                } else {
                    0
                },
        )?;
    }
    opened::serve(node.clone(), flags, |node| {
        let handle = node.open(flags)?;
        if flags & O_TRUNC != 0 && node.format() == S_IFREG && node.size()? > 0 {
            node.resize(0)?;
        }
        Ok(handle)
    })
}

fn on_two(call: &Call, action: Action, named: &[Named]) -> Result {
    let is_writable =
        |it: &Outer| it.path.is_empty() || mounts::in_linux(&it.path).1 == Access::Write;
    for it in named {
        if let Found::Inside(Inside {
            node: Some(node), ..
        }) = &it.found
        {
            check_unpinned(call, node)?;
        }
    }
    let (Found::Inside(old), Found::Inside(new)) = (&named[0].found, &named[1].found) else {
        return match [named[0].outer(), named[1].outer()] {
            [Some(old), Some(new)] => match [old, new].into_iter().find(|it| !is_writable(it)) {
                None => forward_with(call, named),
                Some(refused) if boot::pins() => Err(report::deny(call.number, &refused.path)),
                Some(_) => Err(EROFS),
            },
            _ => Err(EXDEV),
        };
    };
    let node = old.node.as_ref().ok_or(ENOENT)?;
    require(
        node.format() == S_IFDIR || !named.iter().any(Named::wants_directory),
        ENOTDIR,
    )?;
    let how = match action {
        Action::Rename(0) => Renaming::Replace,
        Action::Rename(RENAME_NOREPLACE) => Renaming::KeepExisting,
        Action::Rename(RENAME_EXCHANGE) => Renaming::Exchange,
        Action::Rename(_) => return Err(EINVAL),
        _ => {
            let (directory, name) = new.entry.as_ref().ok_or(EEXIST)?;
            return directory.link(name, &**node).map(|()| 0);
        }
    };
    let ((from, name), (to, new_name)) = old.entry.as_ref().zip(new.entry.as_ref()).ok_or(EBUSY)?;
    from.rename(name, (&**to, new_name), how).map(|()| 0)
}

fn exists(path: &[u8]) -> bool {
    let (path, _) = mounts::in_linux(path);
    !matches!(
        handle::on_path(__NR_access, &path, [0; 2]),
        Err(ENOENT | ENOTDIR)
    )
}

/// Programs look in many places for what they need, and some give up at any error but `ENOENT`.
pub fn deny_if_present(number: u64, path: &[u8]) -> Errno {
    match path != LOADER_CACHE && exists(path) {
        true => report::deny(number, path),
        false => ENOENT,
    }
}

/// Makes the manifest's `directory` the working directory.
pub fn start_in(path: &[u8]) -> Result<()> {
    match walk::walk(AT_FDCWD, path, true)? {
        Found::Inside(inside) => enter(&inside.node.ok_or(ENOENT)?).map(drop),
        Found::Outer(outer) => {
            let path = if outer.path.is_empty() {
                path
            } else {
                &outer.path
            };
            let (real, access) = mounts::in_linux(path);
            if names(path).next().is_some() || !boot::pins() || access >= Access::Read {
                handle::on_path(__NR_chdir, &real, [0; 2])?;
            }
            walk::set_working_directory(
                (boot::pins() || real != path).then(|| Spot::Outer(path.into())),
            );
            Ok(())
        }
    }
}

pub fn fchdir(call: &Call) -> Result {
    let descriptor = call.args[0] as u32;
    if let Some(node) = walk::node_of(descriptor) {
        return node.refresh().and_then(|()| enter(&node));
    }
    let path = linux::path_of(descriptor);
    require(
        path.is_some() || !boot::pins(),
        if table::is_known(descriptor) {
            ENOTDIR
        } else {
            EBADF
        },
    )?;
    forward::program(call)?;
    walk::set_working_directory(path.map(Spot::Outer));
    Ok(0)
}

pub fn getcwd(call: &Call) -> Result {
    let Some(path) = walk::working_directory() else {
        return forward::program(call);
    };
    let path = handle::terminated(&path?);
    require(path.len() as u64 <= call.args[1], ERANGE)?;
    user::write(call.args[0], &path).map(|()| path.len() as u64)
}

/// For `bind` and `connect`. A socket with a name is Linux's, so it cannot lie in a file system that is not.
pub fn check_socket_address(call: &Call) -> Result<()> {
    const AF_UNIX: [u8; 2] = [1, 0];
    let mut address = [0; 111];
    let size = (call.args[2] as u32 as usize).min(address.len() - 1);
    if user::read(call.args[1], &mut address[..size]).is_ok()
        && let Some(rest) = address.strip_prefix(&AF_UNIX)
        && let Some(path @ [_, ..]) = rest.split(|it| *it == 0).next()
        && let Found::Inside(inside) = walk::walk(AT_FDCWD, path, true)?
    {
        if call.number != __NR_bind.into() {
            return Err(if inside.node.is_some() {
                ECONNREFUSED
            } else {
                ENOENT
            });
        }
        report::complain(
            b"a named socket",
            "it is Linux's, so it needs a directory of Linux's, as in `paths.write`",
        );
        return Err(EOPNOTSUPP);
    }
    Ok(())
}
