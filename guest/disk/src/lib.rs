//! Encrypted data disks: how an image names them, what the owner gives for each, and how a guest
//! knows its own.

#![forbid(unsafe_code)]

pub mod label;

use std::fmt::{self, Display};
use std::path::Path;

use zeroize::Zeroizing;

pub const MAX_DISKS: usize = 8;
/// Starts the names under which disks' keys pass, so no other secret may start so.
pub const NAME_PREFIX: &str = "veil-disk-";

const WORD: &str = "veil.disk=";
/// The system uses these before any disk is open, or mounts on them later.
const TAKEN: [&str; 15] = [
    "/bin",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/mnt/share",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/tmp",
    "/usr",
    "/var/lock",
    "/var/run",
    "/var/tmp",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    /// It is also the serial number of the host's device, and the name in /dev/mapper.
    pub name: String,
    /// Of the file that the host makes.
    pub size: u64,
    pub mount: String,
}

impl Disk {
    pub fn new(name: &str, size: u64, mount: &str) -> Result<Self, &'static str> {
        let is_plain = |it: char| it.is_ascii_alphanumeric() || it == '_';
        if !(1..=16).contains(&name.len()) || !name.chars().all(is_plain) {
            return Err("a disk's name has 1 to 16 letters, digits and _");
        }
        if matches!(name, "root" | "control") {
            return Err("that name is taken in /dev/mapper");
        }
        let mount = mount.trim_end_matches('/');
        let is_part = |part: &str| {
            let is_allowed = |it| is_plain(it) || "-.@+".contains(it);
            !matches!(part, "" | "." | "..") && part.chars().all(is_allowed)
        };
        if !(mount.strip_prefix('/')).is_some_and(|it| it.split('/').all(is_part)) {
            return Err("mount is a full path such as /srv/data, of letters, digits and -_.@+");
        }
        if TAKEN.iter().any(|it| Path::new(mount).starts_with(it)) {
            return Err("the system uses that folder itself; try one in /srv or /var/lib");
        }
        let (name, mount) = (name.into(), mount.into());
        Ok(Self { name, size, mount })
    }

    /// Returns the disks that a kernel's command line names.
    pub fn all_in(command_line: &str) -> Result<Vec<Self>, &'static str> {
        let parse = |text: &str| match Vec::from_iter(text.split(':'))[..] {
            [name, size, mount] => Self::new(name, size.parse().or(Err("bad size"))?, mount),
            _ => Err("expected veil.disk=NAME:SIZE:MOUNT"),
        };
        let words = command_line.split_whitespace();
        words
            .filter_map(|it| it.strip_prefix(WORD))
            .map(parse)
            .collect()
    }
}

/// As a word of the kernel's command line.
impl Display for Disk {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{WORD}{}:{}:{}", self.name, self.size, self.mount)
    }
}

/// The name of the secret that is a disk's [`Grant`]. Under the same name the guest publishes
/// nothing when the disk is ready, or else why it is not.
pub fn grant_name(disk: &str) -> String {
    format!("{NAME_PREFIX}{disk}")
}

/// The name of the empty secret that the owner gives once the records call a ready disk used.
pub fn receipt_name(disk: &str) -> String {
    format!("{NAME_PREFIX}{disk}-used")
}

/// What the owner gives a boot for one disk.
pub struct Grant {
    /// The guest may format it, if it is blank.
    pub is_new: bool,
    pub vm: String,
    pub passphrase: Zeroizing<String>,
}

impl Grant {
    pub fn to_text(&self) -> Zeroizing<String> {
        let state = if self.is_new { "new" } else { "used" };
        Zeroizing::new([state, &self.vm, &self.passphrase].join(" "))
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        match Vec::from_iter(str::from_utf8(bytes).ok()?.split(' '))[..] {
            [state @ ("new" | "used"), vm, passphrase] => Some(Self {
                is_new: state == "new",
                vm: vm.into(),
                passphrase: Zeroizing::new(passphrase.into()),
            }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_passes_through_the_command_line() {
        let disk = Disk::new("data", 1 << 30, "/var/lib/postgresql/").unwrap();
        assert_eq!(disk.mount, "/var/lib/postgresql");
        assert_eq!(Disk::all_in(&format!("quiet {disk}\n")), Ok(vec![disk]));
    }

    #[test]
    fn names_and_places_that_would_break_the_boot_are_refused() {
        for name in ["", "a b", "a-used", "root", "seventeen_letters"] {
            assert!(Disk::new(name, 1, "/srv").is_err(), "{name}");
        }
        for mount in [
            "",
            "/",
            "srv",
            "/a b",
            "/a:b",
            "/srv/../etc",
            "//etc",
            "/usr/x",
        ] {
            assert!(Disk::new("data", 1, mount).is_err(), "{mount}");
        }
        assert!(Disk::new("data", 1, "/library").is_ok());
    }
}
