//! The measured form: [`MAGIC`], then records of a tag, a key and a value. A key or value is its
//! 32-bit length and its bytes. What is absent has no record, so a new kind of record changes no
//! measurement.

use alloc::vec::Vec;

use veil_abi::enc::inside::Name;

use crate::tree::{MAX_SIZE, Tree};
use crate::{Hash, KeySource, Manifest, Mount, MountSource, Profile, Protected};

const MAGIC: &[u8] = b"VEILMAN1";

const PROFILE: u8 = 1;
const DEBUG: u8 = 2;
const PROGRAM: u8 = 3;
const DIRECTORY: u8 = 4;
const ARGUMENT: u8 = 5;
const PASSED_VARIABLE: u8 = 6;
const SET_VARIABLE: u8 = 7;
const READABLE: u8 = 8;
const WRITABLE: u8 = 9;
const PINNED: u8 = 10;
const PROTECTED: u8 = 11;
const MAX_THREADS: u8 = 12;
const MAX_MEMORY: u8 = 13;
const CONFINE: u8 = 14;
const VAULT: u8 = 15;
const STDIN: u8 = 16;
const DESCRIPTOR: u8 = 17;
const SHARED_MEMORY: u8 = 18;
const HAND_OUT: u8 = 19;
const MEMORY_MOUNT: u8 = 20;
const READABLE_MOUNT: u8 = 21;
const WRITABLE_MOUNT: u8 = 22;
const LINK: u8 = 23;
const TREE: u8 = 24;

impl<'a> Manifest<'a> {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        let mut record = |tag: u8, key: &str, value: &[u8]| {
            bytes.push(tag);
            for field in [key.as_bytes(), value] {
                bytes.extend((field.len() as u32).to_le_bytes());
                bytes.extend(field);
            }
        };
        record(PROFILE, "", &[self.profile as u8]);
        for (tag, is_set) in [
            (DEBUG, self.debug),
            (STDIN, self.stdin),
            (SHARED_MEMORY, self.shared_memory),
            (HAND_OUT, self.hands_out),
        ] {
            if is_set {
                record(tag, "", &[]);
            }
        }
        for descriptor in &self.descriptors {
            record(DESCRIPTOR, "", &descriptor.to_le_bytes());
        }
        for (tag, keys) in [
            (PROGRAM, self.program.as_slice()),
            (DIRECTORY, self.directory.as_slice()),
            (ARGUMENT, &self.arguments),
            (PASSED_VARIABLE, &self.passed_variables),
            (READABLE, &self.readable),
            (WRITABLE, &self.writable),
        ] {
            keys.iter().for_each(|key| record(tag, key, &[]));
        }
        for (name, value) in &self.set_variables {
            record(SET_VARIABLE, name, value.as_bytes());
        }
        for (path, hash) in &self.pinned {
            record(PINNED, path, *hash);
        }
        for (path, real) in &self.links {
            record(LINK, path, real.as_bytes());
        }
        for (hash, tree) in &self.trees {
            let numbers = [tree.size, tree.position].map(u64::to_le_bytes);
            record(
                TREE,
                "",
                &[hash, &tree.root, numbers.as_flattened()].concat(),
            );
        }
        for it in &self.mounts {
            match it.source {
                MountSource::Memory { size } => record(MEMORY_MOUNT, it.path, &size.to_le_bytes()),
                MountSource::Linux { path, writable } => {
                    let tag = if writable {
                        WRITABLE_MOUNT
                    } else {
                        READABLE_MOUNT
                    };
                    record(tag, it.path, path.as_bytes());
                }
            }
        }
        for it in &self.protected {
            let value = [&[it.key as u8, it.needs_state.into()], it.name.as_bytes()];
            record(PROTECTED, it.path, &value.concat());
        }
        for (tag, limit) in [
            (MAX_THREADS, self.max_threads),
            (MAX_MEMORY, self.max_memory),
        ] {
            if let Some(limit) = limit {
                record(tag, "", &limit.to_le_bytes());
            }
        }
        for (tag, section) in [(CONFINE, self.confine), (VAULT, self.vault)] {
            if !section.is_empty() {
                record(tag, "", section);
            }
        }
        bytes
    }

    pub fn from_bytes(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = bytes.strip_prefix(MAGIC)?;
        let mut manifest = Self::default();
        while let Some(&tag) = rest.split_off_first() {
            let key = str::from_utf8(take_field(&mut rest)?).ok()?;
            manifest.add(tag, key, take_field(&mut rest)?)?;
        }
        let is_sorted = manifest.pinned.is_sorted()
            && manifest.links.is_sorted()
            && manifest.trees.is_sorted_by_key(|it| &it.0)
            && manifest.mounts.is_sorted_by_key(|it| it.path);
        is_sorted.then_some(manifest)
    }

    fn add(&mut self, tag: u8, key: &'a str, value: &'a [u8]) -> Option<()> {
        let number = || value.try_into().ok().map(u64::from_le_bytes);
        match tag {
            PROFILE => self.profile = *Profile::ALL.get(usize::from(*value.first()?))?,
            DEBUG => self.debug = true,
            STDIN => self.stdin = true,
            SHARED_MEMORY => self.shared_memory = true,
            HAND_OUT => self.hands_out = true,
            DESCRIPTOR => (self.descriptors).push(u32::from_le_bytes(value.try_into().ok()?)),
            PROGRAM => self.program = Some(key),
            DIRECTORY => self.directory = Some(key),
            ARGUMENT => self.arguments.push(key),
            PASSED_VARIABLE => self.passed_variables.push(key),
            SET_VARIABLE => self.set_variables.push((key, str::from_utf8(value).ok()?)),
            READABLE => self.readable.push(key),
            WRITABLE => self.writable.push(key),
            PINNED => self.pinned.push((key, value.try_into().ok()?)),
            LINK => self.links.push((key, str::from_utf8(value).ok()?)),
            TREE => self.trees.push(parse_tree(value)?),
            MEMORY_MOUNT => self.mounts.push(Mount {
                path: key,
                source: MountSource::Memory { size: number()? },
            }),
            READABLE_MOUNT | WRITABLE_MOUNT => self.mounts.push(Mount {
                path: key,
                source: MountSource::Linux {
                    path: str::from_utf8(value).ok()?,
                    writable: tag == WRITABLE_MOUNT,
                },
            }),
            PROTECTED => {
                let (&[source, needs_state], name) = value.split_first_chunk()?;
                (name.len() <= size_of::<Name>()).then_some(())?;
                self.protected.push(Protected {
                    path: key,
                    name: str::from_utf8(name).ok()?,
                    key: *KeySource::ALL.get(usize::from(source))?,
                    needs_state: needs_state != 0,
                });
            }
            MAX_THREADS => self.max_threads = Some(number()?),
            MAX_MEMORY => self.max_memory = Some(number()?),
            CONFINE => self.confine = value,
            VAULT => self.vault = value,
            _ => return None,
        }
        Some(())
    }
}

fn parse_tree(value: &[u8]) -> Option<(Hash, Tree)> {
    let (&[hash, root], numbers) = value.as_chunks() else {
        return None;
    };
    let (&[size, position], []) = numbers.as_chunks() else {
        return None;
    };
    let [size, position] = [size, position].map(u64::from_le_bytes);
    let tree = Tree {
        size,
        root,
        position,
    };
    (size.max(position) <= MAX_SIZE).then_some((hash, tree))
}

fn take_field<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?);
    rest.split_off(..size as usize)
}
