//! What a call does to a file, whether it names that by a path or by a descriptor.

use linux_raw_sys::general::*;
use veil_calls::Call;
use veil_family::Attribute;
use veil_manifest::Access;

use crate::fs::node::Node;
use crate::fs::status::NANOSECONDS;
use crate::memory::user::View;
use crate::sys::clock;
use crate::sys::errno::*;

#[derive(Clone, Copy)]
pub enum Action {
    Open {
        flags: u32,
        mode: u32,
    },
    /// These three have the address of their answer.
    Status(u64),
    ExtendedStatus(u64),
    FileSystemStatus(u64),
    /// With the bits of `access`.
    Check(u32),
    /// With the buffer's address and size.
    ReadLink(u64, i32),
    /// Those are the extended ones.
    ReadAttributes,
    ListAttributes,
    SetAttributes,
    Enter,
    Watch,
    MakeDirectory(u32),
    /// With the address of its target.
    MakeLink(u64),
    /// With a mode that has its type.
    MakeNode(u32),
    Remove {
        is_directory: bool,
    },
    Rename(u32),
    Link,
    Truncate(u64),
    Set(Attribute),
    /// With the address of the two times, and the nanoseconds in the unit of their fractions, which is 0
    /// if they have none.
    SetTimes(u64, i64),
}

impl Action {
    /// `first` is the place of the argument after the last path, or else after the descriptor. Returns
    /// the call's `AT_` flags too, as the call's name or its arguments give them.
    pub fn of(call: &Call, first: usize) -> Option<(Self, u32)> {
        let [a, b, c] = [0, 1, 2].map(|index| call.args.get(first + index).copied().unwrap_or(0));
        let number = u32::try_from(call.number).ok()?;
        let open = |flags, mode: u64| Self::Open {
            flags,
            mode: mode as u32,
        };
        let action = match number {
            __NR_open | __NR_openat => open(a as u32, b),
            __NR_creat => open(O_CREAT | O_WRONLY | O_TRUNC, a),
            __NR_stat | __NR_lstat | __NR_fstat | __NR_newfstatat => Self::Status(a),
            __NR_statx => Self::ExtendedStatus(c),
            __NR_statfs | __NR_fstatfs => Self::FileSystemStatus(a),
            __NR_access | __NR_faccessat | __NR_faccessat2 => Self::Check(a as u32),
            __NR_readlink | __NR_readlinkat => Self::ReadLink(a, b as i32),
            __NR_getxattr..=__NR_fgetxattr => Self::ReadAttributes,
            __NR_listxattr..=__NR_flistxattr => Self::ListAttributes,
            __NR_setxattr..=__NR_fsetxattr | __NR_removexattr..=__NR_fremovexattr => {
                Self::SetAttributes
            }
            __NR_chdir | __NR_fchdir => Self::Enter,
            __NR_inotify_add_watch => Self::Watch,
            __NR_mkdir | __NR_mkdirat => Self::MakeDirectory(a as u32),
            __NR_symlink | __NR_symlinkat => Self::MakeLink(call.args[0]),
            __NR_mknod | __NR_mknodat => Self::MakeNode(a as u32),
            __NR_unlink | __NR_unlinkat | __NR_rmdir => Self::Remove {
                is_directory: number == __NR_rmdir
                    || number == __NR_unlinkat && a as u32 & AT_REMOVEDIR != 0,
            },
            __NR_rename | __NR_renameat => Self::Rename(0),
            __NR_renameat2 => Self::Rename(a as u32),
            __NR_link | __NR_linkat => Self::Link,
            __NR_truncate | __NR_ftruncate => Self::Truncate(a),
            __NR_chmod | __NR_fchmod | __NR_fchmodat | __NR_fchmodat2 => {
                Self::Set(Attribute::Permissions(a as u32))
            }
            __NR_chown..=__NR_lchown | __NR_fchownat => {
                Self::Set(Attribute::Owner([a as u32, b as u32]))
            }
            __NR_utime => Self::SetTimes(a, 0),
            __NR_utimes | __NR_futimesat => Self::SetTimes(a, 1000),
            __NR_utimensat => Self::SetTimes(a, 1),
            _ => return None,
        };
        let flags = match (number, action) {
            (__NR_statx, _) => a as u32,
            (__NR_newfstatat | __NR_faccessat2 | __NR_fchmodat2 | __NR_utimensat, _) => b as u32,
            (__NR_fchownat, _) => c as u32,
            (__NR_linkat, _) if a as u32 & AT_SYMLINK_FOLLOW != 0 => a as u32,
            (__NR_linkat, _) => a as u32 | AT_SYMLINK_NOFOLLOW,
            (_, Self::Open { flags, .. }) if flags & O_NOFOLLOW == 0 && !is_exclusive(flags) => 0,
            (_, Self::ReadLink(..)) => AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH,
            (__NR_lstat | __NR_lchown | __NR_lgetxattr | __NR_llistxattr, _)
            | (__NR_lsetxattr | __NR_lremovexattr, _)
            | (_, Self::Open { .. } | Self::Link) => AT_SYMLINK_NOFOLLOW,
            _ if action.is_on_a_name() => AT_SYMLINK_NOFOLLOW,
            _ => 0,
        };
        Some((action, flags))
    }

    /// Whether it makes, removes or moves the last name of its path.
    pub fn is_on_a_name(self) -> bool {
        matches!(
            self,
            Self::MakeDirectory(_)
                | Self::MakeLink(_)
                | Self::MakeNode(_)
                | Self::Remove { .. }
                | Self::Rename(_)
        )
    }

    pub fn needs(self) -> Access {
        match self {
            Self::Open { flags, .. } if flags & (O_ACCMODE | O_CREAT | O_TRUNC) == 0 => {
                Access::Read
            }
            Self::Check(bits) if bits & W_OK == 0 => Access::Read,
            Self::Status(_) | Self::ExtendedStatus(_) | Self::FileSystemStatus(_) => Access::Read,
            Self::ReadLink(..) | Self::ReadAttributes | Self::ListAttributes => Access::Read,
            Self::Enter | Self::Watch => Access::Read,
            _ => Access::Write,
        }
    }

    /// Carries out an action that neither opens a file nor concerns its names.
    pub fn on(self, node: &dyn Node, view: View) -> Result {
        match self {
            Self::Status(address) => view.put(address, &node.status()?),
            Self::ExtendedStatus(address) => view.put(address, &node.status()?.extended()),
            Self::FileSystemStatus(address) => view.put(address, &node.file_system()?),
            Self::Check(bits) => require(bits < 8, EINVAL).and_then(|()| node.check(bits)),
            Self::ReadLink(address, room) => {
                require(room > 0, EINVAL)?;
                let target = node.link_target()?;
                let target = &target[..target.len().min(room as usize)];
                return view.write(address, target).map(|()| target.len() as u64);
            }
            Self::ListAttributes => Ok(()),
            Self::ReadAttributes | Self::SetAttributes => Err(EOPNOTSUPP),
            Self::Truncate(size) if (size as i64) < 0 => Err(EINVAL),
            Self::Truncate(_) if node.format() == S_IFDIR => Err(EISDIR),
            Self::Truncate(size) => node.resize(size),
            Self::Set(attribute) => node.set(attribute),
            Self::SetTimes(address, unit) => match read_times(view, address, unit)? {
                Attribute::Times([None, None]) => Ok(()),
                times => node.set(times),
            },
            _ => Err(EPERM),
        }
        .map(|()| 0)
    }
}

pub fn is_exclusive(flags: u32) -> bool {
    flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL
}

fn read_times(view: View, address: u64, unit: i64) -> Result<Attribute> {
    const NOW: i64 = UTIME_NOW as i64;
    const OMIT: i64 = UTIME_OMIT as i64;
    let times: [[i64; 2]; 2] = match (address, unit) {
        (0, _) => return Ok(Attribute::Touched),
        (_, 0) => view.get::<[i64; 2]>(address)?.map(|seconds| [seconds, 0]),
        _ => view.get(address)?,
    };
    if unit == 1 && times.iter().all(|it| it[1] == NOW) {
        return Ok(Attribute::Touched);
    }
    let [accessed, modified] = times.map(|[seconds, fraction]| match (unit, fraction) {
        (1, OMIT) => Ok(None),
        (1, NOW) => Ok(Some(clock::date())),
        _ if !(0..NANOSECONDS).contains(&fraction.saturating_mul(unit)) => Err(EINVAL),
        _ => Ok(Some(
            seconds
                .saturating_mul(NANOSECONDS)
                .saturating_add(fraction * unit),
        )),
    });
    Ok(Attribute::Times([accessed?, modified?]))
}
