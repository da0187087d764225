//! The rules on paths, which Linux applies to the file that a path leads to when it is used.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, Scope,
};
use linux_raw_sys::general::O_PATH;
use veil_manifest::Manifest;
use veil_policy::Policy;

use crate::paths::Names;

/// The first that confines signals and abstract sockets.
const NEEDED_ABI: ABI = ABI::V6;

const HARMLESS_DEVICES: [&str; 5] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
];
const SYSTEM: [&str; 16] = [
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/usr",
    "/etc/ld.so.cache",
    "/etc/locale.alias",
    "/etc/localtime",
    "/etc/passwd",
    "/etc/group",
    "/etc/nsswitch.conf",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/sys/devices/system/cpu",
];

/// With no symbolic link in them.
pub struct Places {
    readable: Vec<PathBuf>,
    writable: Vec<PathBuf>,
}

fn resolve(path: &str) -> io::Result<PathBuf> {
    fs::canonicalize(path)
        .map_err(|cause| io::Error::other(format!("the policy names {path}: {cause}")))
}

impl Places {
    pub fn of(policy: &Policy, manifest: &Manifest, program: &Path) -> io::Result<Self> {
        let mut readable = policy
            .readable
            .iter()
            .copied()
            .map(resolve)
            .collect::<io::Result<Vec<_>>>()?;
        let mut writable = policy
            .writable
            .iter()
            .copied()
            .map(resolve)
            .collect::<io::Result<Vec<_>>>()?;
        // The runtime reports those of the manifest's other paths that are missing.
        let present = |path: &str| fs::canonicalize(path).ok();
        let system = policy.system.unwrap_or(!manifest.pins()).then_some(SYSTEM);
        let pinned = manifest.pinned.iter().map(|(path, _)| *path);
        let others = system.into_iter().flatten().chain(pinned);
        readable.extend(others.filter_map(present).chain(fs::canonicalize(program)));
        for (path, is_writable) in manifest.linux_paths() {
            match is_writable {
                true => writable.extend(present(path)),
                false => readable.extend(present(path)),
            }
        }
        for directory in &manifest.protected {
            // Once confined, the runtime could no longer make it.
            let _ = fs::create_dir(directory.path);
            writable.extend(present(directory.path));
        }
        writable.iter().try_for_each(|path| check_writable(path))?;
        Ok(Self { readable, writable })
    }

    pub fn names(&self, policy: &Policy) -> Names {
        // A server may make its socket later.
        let socket = |path: &&str| {
            let path = Path::new(path);
            let beside = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
            path.canonicalize()
                .ok()
                .or_else(beside)
                .unwrap_or(path.into())
        };
        let bytes = |paths: Vec<PathBuf>| {
            let all = paths.into_iter().chain(self.writable.clone());
            all.map(|path| path.into_os_string().into_vec()).collect()
        };
        Names {
            readable: bytes(self.readable.clone()),
            writable: bytes(Vec::new()),
            sockets: bytes(policy.sockets.iter().map(socket).collect()),
        }
    }

    /// Returns files that must stay open for their rules to hold.
    pub fn restrict(&self) -> io::Result<Vec<File>> {
        let every_right = AccessFs::from_all(NEEDED_ABI);
        let mut rules = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(every_right)
            .and_then(|it| it.scope(Scope::AbstractUnixSocket | Scope::Signal))
            .map_err(|_| io::Error::other("confining needs the Landlock of Linux 6.12 or later"))?
            .create()
            .map_err(io::Error::other)?;
        let read = AccessFs::ReadFile | AccessFs::ReadDir;
        let write = every_right & !(AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock);
        let readable = self.readable.iter().map(|path| (&**path, read));
        let writable = self.writable.iter().map(|path| (&**path, write));
        let devices = HARMLESS_DEVICES.map(|path| (Path::new(path), write));
        let devices = devices.into_iter().filter(|(path, _)| path.exists());
        let (forgetful, mut anchors) = (forgetful_devices(), Vec::new());
        for (path, mut rights) in readable.chain(writable).chain(devices) {
            let file = File::options()
                .read(true)
                .custom_flags(O_PATH as i32)
                .open(path)?;
            let metadata = file.metadata()?;
            if !metadata.is_dir() {
                rights &= AccessFs::from_file(NEEDED_ABI);
            }
            let failure =
                |cause| io::Error::other(format!("cannot allow {}: {cause}", path.display()));
            rules = rules
                .add_rule(PathBeneath::new(&file, rights))
                .map_err(failure)?;
            if forgetful.contains(&metadata.dev()) {
                anchors.push(file);
            }
        }
        rules.restrict_self().map_err(io::Error::other)?;
        Ok(anchors)
    }
}

struct Mount {
    place: PathBuf,
    kind: String,
    options: String,
}

fn mounts() -> Vec<Mount> {
    const ESCAPES: [(&str, &str); 4] = [
        ("\\040", " "),
        ("\\011", "\t"),
        ("\\012", "\n"),
        ("\\134", "\\"),
    ];
    let parse = |line: &str| {
        let mut fields = line.split(' ').skip(1).map(str::to_owned);
        let place = ESCAPES
            .iter()
            .fold(fields.next()?, |text, (from, to)| text.replace(from, to));
        Some(Mount {
            place: place.into(),
            kind: fields.next()?,
            options: fields.next()?,
        })
    };
    let table = fs::read("/proc/self/mounts").unwrap_or_default();
    String::from_utf8_lossy(&table)
        .lines()
        .filter_map(parse)
        .collect()
}

/// A rule belongs to an inode. Without its full cache, 9p, which shared folders use, makes a new one
/// for each lookup of a file that is not open.
fn forgetful_devices() -> Vec<u64> {
    let forgets = |mount: &Mount| mount.kind == "9p" && !mount.options.contains("cache=0xf");
    let device = |mount: Mount| Some(mount.place.metadata().ok()?.dev());
    mounts()
        .into_iter()
        .filter(forgets)
        .filter_map(device)
        .collect()
}

/// Through /proc/self/mem the program could rewrite the process that holds it to its policy.
fn check_writable(path: &Path) -> io::Result<()> {
    let overlaps = |place: &Path| place.starts_with(path) || path.starts_with(place);
    match mounts()
        .iter()
        .find(|it| it.kind == "proc" && overlaps(&it.place))
    {
        Some(mount) => Err(io::Error::other(format!(
            "{} cannot be writable: by {} the program could undo its policy",
            path.display(),
            mount.place.display()
        ))),
        None => Ok(()),
    }
}
