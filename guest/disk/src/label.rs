//! The label, which tells a VM's own disk from all else, and authenticates its LUKS2 header.
//!
//! It is one sector, between the header's key slots and the data: a MAC, and then a line of text.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail, ensure};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::Grant;

pub const DATA_OFFSET: u64 = 1 << 20;
/// All that lies before the label.
pub const HEADER_SIZE: usize = DATA_OFFSET as usize - 4096;

const MAGIC: &str = "veil-disk-1";
const MAC_SIZE: usize = 32;
const LEAST_SIZE: u64 = 32 << 20;

type Label = [u8; 512];

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// With the authentic header. The disk's own may have changed since.
    Open(Vec<u8>),
    Format,
}

/// A device, and the disk that it is meant to be.
pub struct Claim<'a> {
    pub device: &'a File,
    pub name: &'a str,
    pub grant: &'a Grant,
}

impl Claim<'_> {
    /// An empty header stands for a disk whose formatting has begun.
    fn mac(&self, header: &[u8], geometry: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(self.grant.passphrase.as_bytes());
        let mac = mac.expect("HMAC takes a key of any size");
        mac.chain_update(MAGIC)
            .chain_update(header)
            .chain_update(geometry)
    }

    /// The fields of dm-integrity's superblock that say where its journal and tags lie. With wrong
    /// ones, just opening the disk would overwrite data.
    fn geometry(&self) -> io::Result<Vec<u8>> {
        let mut superblock = [0; 29];
        self.device.read_exact_at(&mut superblock, DATA_OFFSET)?;
        Ok([&superblock[9..16], &superblock[24..]].concat())
    }

    /// The text only helps to explain a refusal. The passphrase already depends on both names.
    fn text(&self) -> String {
        format!("{MAGIC} {} {}\n", self.grant.vm, self.name)
    }

    /// Writes nothing, and fails unless the disk is the VM's own, or is new and blank.
    pub fn judge(&self) -> Result<Verdict> {
        let size = (&mut &*self.device).seek(SeekFrom::End(0))?;
        ensure!(size >= LEAST_SIZE, "it has only {size} bytes");
        let (mut header, mut label): (_, Label) = (vec![0; HEADER_SIZE], [0; _]);
        self.device.read_exact_at(&mut header, 0)?;
        self.device.read_exact_at(&mut label, HEADER_SIZE as u64)?;
        let (mac, text) = label.split_at(MAC_SIZE);
        if self
            .mac(&header, &self.geometry()?)
            .verify_slice(mac)
            .is_ok()
        {
            return Ok(Verdict::Open(header));
        }
        if self.mac(&[], &[]).verify_slice(mac).is_ok() || is_blank(self.device)? {
            ensure!(
                self.grant.is_new,
                "it is blank, but the owner's records say that it is in use. Attach the right disk; \
                 if that is lost, the owner can run `veilctl disk renew {}`",
                self.name
            );
            return Ok(Verdict::Format);
        }
        let line = text.split(|&it| it == b'\n').next().unwrap_or_default();
        match Vec::from_iter(line.split(|&it| it == b' '))[..] {
            _ if text.starts_with(self.text().as_bytes()) => {
                bail!(
                    "its header has been changed, or it was made with another key, such as an emulator's"
                )
            }
            [magic, vm, name] if magic == MAGIC.as_bytes() => bail!(
                "it says that it is the disk {} of the VM {}, and this VM is {}",
                name.escape_ascii(),
                vm.escape_ascii(),
                self.grant.vm
            ),
            _ => bail!("it holds something else, so it is left as it is"),
        }
    }

    /// Comes before anything else is written, so that an interrupted formatting can start again.
    pub fn begin(&self) -> io::Result<()> {
        self.write_label(self.mac(&[], &[]))
    }

    /// Comes after everything else is written.
    pub fn finish(&self, header: &[u8]) -> io::Result<()> {
        self.device.write_all_at(header, 0)?;
        self.device.sync_all()?;
        self.write_label(self.mac(header, &self.geometry()?))
    }

    fn write_label(&self, mac: Hmac<Sha256>) -> io::Result<()> {
        let mut label = mac.finalize().into_bytes().to_vec();
        label.extend(self.text().bytes());
        label.resize(size_of::<Label>(), 0);
        self.device.write_all_at(&label, HEADER_SIZE as u64)?;
        self.device.sync_all()
    }
}

fn is_blank(mut device: &File) -> io::Result<bool> {
    let (zeros, mut buffer) = (vec![0; 1 << 20], vec![0; 1 << 20]);
    device.rewind()?;
    while let size @ 1.. = device.read(&mut buffer)? {
        if buffer[..size] != zeros[..size] {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blank() -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(LEAST_SIZE).unwrap();
        file
    }

    fn with<T>(device: &File, grant: &str, act: impl FnOnce(Claim) -> T) -> T {
        let grant = &Grant::parse(grant.as_bytes()).unwrap();
        let name = "data";
        act(Claim {
            device,
            name,
            grant,
        })
    }

    fn judge(device: &File, grant: &str) -> Result<Verdict, String> {
        with(device, grant, |it| it.judge().map_err(|it| it.to_string()))
    }

    #[test]
    fn only_a_disk_that_is_new_and_wholly_blank_is_formatted() {
        assert_eq!(judge(&blank(), "new web key"), Ok(Verdict::Format));
        assert!(
            judge(&blank(), "used web key")
                .unwrap_err()
                .contains("disk renew data")
        );
        for place in [0, DATA_OFFSET - 1, LEAST_SIZE - 1] {
            let disk = blank();
            disk.write_all_at(&[1], place).unwrap();
            assert!(
                judge(&disk, "new web key")
                    .unwrap_err()
                    .contains("something else")
            );
        }
    }

    #[test]
    fn an_interrupted_formatting_starts_again_but_only_for_its_own_key() {
        let disk = blank();
        with(&disk, "new web key", |it| it.begin()).unwrap();
        disk.write_all_at(b"half", 0).unwrap();
        assert_eq!(judge(&disk, "new web key"), Ok(Verdict::Format));
        assert!(judge(&disk, "used web key").is_err());
        assert!(judge(&disk, "new web other").is_err());
    }

    #[test]
    fn a_finished_disk_opens_only_with_its_key_and_its_whole_header() {
        let (disk, header) = (blank(), vec![7; HEADER_SIZE]);
        with(&disk, "new web key", |it| it.finish(&header)).unwrap();
        // Stored disks depend on this value, which Python's hmac module also gives.
        let mut mac = [0; MAC_SIZE];
        disk.read_exact_at(&mut mac, HEADER_SIZE as u64).unwrap();
        assert_eq!(
            hex::encode(mac),
            "920c425674f34b50002a035ce1addaea342318f2a10f4c49eb43911683ae17e1"
        );
        for grant in ["new web key", "used web key"] {
            assert_eq!(judge(&disk, grant), Ok(Verdict::Open(header.clone())));
        }
        assert!(
            judge(&disk, "new web other")
                .unwrap_err()
                .contains("another key")
        );
        assert!(
            judge(&disk, "new db other")
                .unwrap_err()
                .contains("of the VM web")
        );
        for (place, byte) in [(0, 7), (HEADER_SIZE as u64 - 1, 7), (DATA_OFFSET + 12, 0)] {
            disk.write_all_at(&[8], place).unwrap();
            assert!(
                judge(&disk, "new web key")
                    .unwrap_err()
                    .contains("has been changed")
            );
            disk.write_all_at(&[byte], place).unwrap();
        }
    }
}
