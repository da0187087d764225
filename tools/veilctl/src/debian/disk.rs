//! A root disk: a SquashFS file system, and then its dm-verity hash tree.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::tool::{Tool, finish};
use crate::files::Output;

/// The word of the kernel's command line by which the initrd, and a bundle, know such a disk.
pub const MARK: &str = "veil.root=image";

const BLOCK_SIZE: u64 = 4096;
const HASHES_IN_A_BLOCK: u64 = BLOCK_SIZE / 32;
const VERITYSETUP: Tool = Tool("veritysetup", "cryptsetup-bin");

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Tree {
    /// Those of the file system.
    blocks: u32,
    #[serde(with = "hex")]
    root_hash: [u8; 32],
}

/// Reads the size of the file system from its superblock.
fn count_blocks(disk: &File) -> Result<u32> {
    let (mut magic, mut size) = ([0; 4], [0; 8]);
    disk.read_exact_at(&mut magic, 0)?;
    disk.read_exact_at(&mut size, 40)?;
    ensure!(magic == *b"hsqs", "it is no SquashFS file system");
    Ok(u64::from_le_bytes(size).div_ceil(BLOCK_SIZE).try_into()?)
}

impl Tree {
    /// Has veritysetup add the hash tree.
    pub fn append(path: &Path) -> Result<Self> {
        let blocks = u64::from(count_blocks(&File::open(path)?)?);
        let mut format = VERITYSETUP.command();
        format.args(["format", "--no-superblock", "--salt=-", "--hash=sha256"]);
        format.arg(format!("--data-blocks={blocks}"));
        format.arg(format!("--hash-offset={}", blocks * BLOCK_SIZE));
        finish(VERITYSETUP.start(format.arg("--").args([path; 2]))?)?;
        Self::of(path)
    }

    /// Reads only the top of the tree, which comes first. The guest checks the rest.
    pub fn of(path: &Path) -> Result<Self> {
        let read = || {
            let (disk, mut top) = (File::open(path)?, [0; BLOCK_SIZE as usize]);
            let blocks = count_blocks(&disk)?;
            let above = |level: &u64| (*level > 1).then(|| level.div_ceil(HASHES_IN_A_BLOCK));
            let all: u64 = std::iter::successors(Some(blocks.into()), above).sum();
            let is_whole = disk.metadata()?.len() >= all * BLOCK_SIZE;
            ensure!(is_whole, "it is cut short, or has no hash tree");
            disk.read_exact_at(&mut top, u64::from(blocks) * BLOCK_SIZE)?;
            let root_hash = Sha256::digest(top).into();
            Ok(Self { blocks, root_hash })
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Takes a place for a disk, where only another may be already.
    pub fn claim(path: &Path, force: bool) -> Result<Output> {
        let kind = "a root disk that veilctl made";
        Output::claim_unread(path, force, kind, || Self::of(path).is_ok())
    }

    /// The words for the kernel that boot the disk.
    pub fn command_line(&self) -> String {
        let (blocks, hash) = (self.blocks, hex::encode(self.root_hash));
        let sectors = u64::from(blocks) * (BLOCK_SIZE / 512);
        // systemd would take root's password, and partitions to mount, from what the host offers.
        format!(
            "root=/dev/dm-0 rootfstype=squashfs {MARK} net.ifnames=0 systemd.import_credentials=no \
             systemd.gpt_auto=no \
             dm-mod.create=\"root,,,ro,0 {sectors} verity 1 /dev/vda /dev/vda {BLOCK_SIZE} \
             {BLOCK_SIZE} {blocks} {blocks} sha256 {hash} - 1 panic_on_corruption\""
        )
    }
}
