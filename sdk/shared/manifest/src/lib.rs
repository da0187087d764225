//! What `veil run` lets a program load, read and write.
//!
//! The owner writes TOML, which `source` compiles. The compiled form is what gets measured, and
//! what the runtime reads. It does not depend on comments, spacing or the order of keys.

#![cfg_attr(not(feature = "source"), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

mod arguments;
mod compiled;
pub mod path;
mod rules;
#[cfg(feature = "source")]
pub mod source;
pub mod tree;

use alloc::vec::Vec;
use core::fmt;
use core::str::FromStr;

pub use arguments::{MORE_ARGUMENTS, is_path_pattern};
pub use rules::{Access, Place};
use tree::Tree;
use veil_abi::enc::identity::{BIND_MEASUREMENT, BIND_SIGNER};
use veil_abi::enc::inside::Name;
use veil_abi::enc::{FLAG_CONFINED, FLAG_DEBUG, FLAG_UNPINNED, FLAG_VAULT};

/// The SHA-256 of a file.
pub type Hash = [u8; 32];

/// The rules for one program. All paths are absolute and [normal](path::normalize).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest<'a> {
    pub profile: Profile,
    pub debug: bool,
    /// If there is none, nothing is pinned: any program runs, with any inputs.
    pub program: Option<&'a str>,
    /// The working directory to start in.
    pub directory: Option<&'a str>,
    /// A pattern for each argument after the program's name.
    pub arguments: Vec<&'a str>,
    /// Whether the program gets Linux's standard input. Otherwise that reads as empty.
    pub stdin: bool,
    /// The other inherited file descriptors that the program may read, in rising order.
    pub descriptors: Vec<u32>,
    /// Whether /dev/shm and System V IPC are Linux's, which processes outside share, in place of the
    /// family's own. It holds whether or not the manifest pins.
    pub shared_memory: bool,
    /// Whether the program may hand its own pipes, socket pairs and memfds to a program outside.
    pub hands_out: bool,
    /// Patterns for the names of the variables that Linux may supply.
    pub passed_variables: Vec<&'a str>,
    pub set_variables: Vec<(&'a str, &'a str)>,
    /// Files and whole directories that are Linux's to change.
    pub readable: Vec<&'a str>,
    pub writable: Vec<&'a str>,
    /// The pinned files, in the order of their paths.
    pub pinned: Vec<(&'a str, &'a Hash)>,
    /// Pinned paths that lead through symbolic links, in order, each with its real path. That is
    /// pinned too, with the same hash, and is no link.
    pub links: Vec<(&'a str, &'a str)>,
    /// The hash trees of the larger pinned files, in the order of those files' hashes.
    pub trees: Vec<(Hash, Tree)>,
    pub protected: Vec<Protected<'a>>,
    /// In the order of their paths. They hold whether or not the manifest pins.
    pub mounts: Vec<Mount<'a>>,
    pub max_threads: Option<u64>,
    /// The most bytes that one process may have in its enclave. Linux enforces it.
    pub max_memory: Option<u64>,
    /// The compiled `[confine]` section, or nothing.
    pub confine: &'a [u8],
    /// The compiled `[vault]` section, or nothing.
    pub vault: &'a [u8],
}

impl<'a> Manifest<'a> {
    /// The enclave's `FLAG_` bits.
    pub fn flags(&self) -> u64 {
        let of_profile = match self.profile {
            Profile::Enclave => 0,
            Profile::Confined => FLAG_CONFINED | FLAG_UNPINNED,
            Profile::TwoWay => FLAG_CONFINED,
            Profile::Vault => FLAG_VAULT,
        };
        let when = |condition, flag| if condition { flag } else { 0 };
        of_profile | when(self.debug, FLAG_DEBUG) | when(!self.pins(), FLAG_UNPINNED)
    }

    /// Whether the runtime holds files, arguments and environment to this manifest.
    pub fn pins(&self) -> bool {
        self.program.is_some() && self.profile != Profile::Confined
    }

    /// Where the pinned file at `path` really is, if that normal path leads through a symbolic link.
    pub fn real_path(&self, path: &[u8]) -> Option<&'a str> {
        let found = self.links.binary_search_by_key(&path, |it| it.0.as_bytes());
        found.ok().map(|index| self.links[index].1)
    }

    /// The tree of the pinned file with this hash. A small file has none.
    pub fn tree(&self, hash: &Hash) -> Option<Tree> {
        let found = self.trees.binary_search_by_key(&hash, |it| &it.0);
        found.ok().map(|index| self.trees[index].1)
    }
}

/// What the program finds at a path, in place of what Linux has there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mount<'a> {
    pub path: &'a str,
    pub source: MountSource<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountSource<'a> {
    /// A file system of at most `size` bytes that starts empty, and that the family shares.
    Memory { size: u64 },
    /// A file or directory of Linux's.
    Linux { path: &'a str, writable: bool },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Profile {
    /// The program is protected from Linux.
    #[default]
    Enclave,
    /// Linux is protected from the program.
    Confined,
    /// Both.
    TwoWay,
    /// The program serves one client, and cannot reach Linux meanwhile.
    Vault,
}

impl Profile {
    const ALL: [Self; 4] = [Self::Enclave, Self::Confined, Self::TwoWay, Self::Vault];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Enclave => "enclave",
            Self::Confined => "confined",
            Self::TwoWay => "two-way",
            Self::Vault => "vault",
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name())
    }
}

impl FromStr for Profile {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|it| it.name() == name);
        found.ok_or("the profiles are enclave, confined, two-way and vault")
    }
}

/// The `[vault]` section. All are sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VaultSettings {
    pub input: u64,
    /// Every client gets this much, whatever the program wrote.
    pub output: u64,
    /// What a sandbox can use beyond its program, its input and its output.
    pub memory: u64,
}

impl VaultSettings {
    pub fn to_bytes(self) -> Vec<u8> {
        [self.input, self.output, self.memory]
            .map(u64::to_le_bytes)
            .concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[input, output, memory], []) = bytes.as_chunks() else {
            return None;
        };
        let [input, output, memory] = [input, output, memory].map(u64::from_le_bytes);
        Some(Self {
            input,
            output,
            memory,
        })
    }
}

/// A directory whose files are encrypted and authenticated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protected<'a> {
    pub path: &'a str,
    /// The name of its key and of its state in VMPL1. At most as long as a [`Name`].
    pub name: &'a str,
    pub key: KeySource,
    /// Whether it stays shut until the owner has given VMPL1 its state.
    pub needs_state: bool,
}

impl Protected<'_> {
    pub fn padded_name(&self) -> Name {
        let mut name = Name::default();
        name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        name
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "source", derive(serde::Deserialize))]
#[cfg_attr(feature = "source", serde(rename_all = "kebab-case"))]
#[repr(u8)]
pub enum KeySource {
    /// Derived from the chip, the VM's image and the enclave's measurement.
    Sealed,
    /// Derived from the owner's root and the enclave's measurement.
    Portable,
    /// Derived from the owner's root and the manifest's signer and product.
    #[default]
    Signer,
    /// The secret of the directory's name.
    Provisioned,
}

impl KeySource {
    const ALL: [Self; 4] = [
        Self::Sealed,
        Self::Portable,
        Self::Signer,
        Self::Provisioned,
    ];

    /// Returns the part of an enclave's identity to which the directory's state is bound, as is a
    /// derived key.
    pub fn binding(self) -> u8 {
        match self {
            Self::Signer => BIND_SIGNER,
            Self::Sealed | Self::Portable | Self::Provisioned => BIND_MEASUREMENT,
        }
    }
}
