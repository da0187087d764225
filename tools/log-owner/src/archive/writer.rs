//! Adds to an archive so that a kill or a power cut at any point leaves a whole one.

use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use veil_abi::log::LogCheckpoint;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{
    FRAME_BOOT, FRAME_CHECKPOINT, FRAME_RECORD, FrameHeader, HEADER_SIZE, Header, MAGIC, VERSION,
};
use crate::record::Record;
use crate::vm::{SignedCheckpoint, Vm};

const CHECKPOINT_FRAME_SIZE: usize = size_of::<FrameHeader>() + size_of::<SignedCheckpoint>();

pub struct Writer {
    path: PathBuf,
    file: File,
    header: Header,
    last: Option<LogCheckpoint>,
}

impl Writer {
    pub fn open(path: &Path) -> Result<Self> {
        Self::try_open(path).with_context(|| format!("cannot add to {}", path.display()))
    }

    fn try_open(path: &Path) -> Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600);
        let file = file.open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another program is writing to it"),
            locked => locked?,
        }

        let size = file.metadata()?.len();
        let header = match size {
            0 => Header {
                magic: MAGIC,
                version: VERSION,
                writing: 1,
                length: HEADER_SIZE,
                digest: [0; 48],
            },
            _ => Header::read(&file)?,
        };
        ensure!(
            size == 0 || size == header.length || (size > header.length && header.writing == 1),
            "it has {size} bytes, but should have {}; `veilctl log verify` names the place",
            header.length
        );
        let mut writer = Self {
            last: last_checkpoint(&file, header.length)?,
            path: path.into(),
            file,
            header,
        };
        writer.header.writing = 1;
        writer.sync_header()?;
        // What lies beyond was never committed, so it was never trimmed, and will come again.
        writer.file.set_len(header.length)?;
        File::open(path::absolute(path)?.with_file_name(""))?.sync_all()?;
        Ok(writer)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn last_checkpoint(&self) -> Option<&LogCheckpoint> {
        self.last.as_ref()
    }

    /// Starts another boot's records, at the oldest that its store keeps.
    pub fn begin_boot(&mut self, vm: &dyn Vm, start: &SignedCheckpoint) -> Result<()> {
        let digest = vm.boot().digest();
        ensure!(
            self.last.is_none() || self.header.digest == digest,
            "{} holds the log of another image; give each image an archive of its own",
            self.path.display()
        );
        ensure!(
            !self.has_boot(start.checkpoint.epoch)?,
            "{} already has this boot, and a later one after it; give each VM an archive of its own",
            self.path.display()
        );
        self.header.digest = digest;
        let mut frames = Vec::new();
        push_frame(&mut frames, FRAME_BOOT, &[start.as_bytes(), &vm.evidence()]);
        self.commit(frames, start)
    }

    pub fn add<'a>(
        &mut self,
        records: impl Iterator<Item = &'a Record>,
        end: &SignedCheckpoint,
    ) -> Result<()> {
        let mut frames = Vec::new();
        for record in records {
            push_frame(&mut frames, FRAME_RECORD, &record.parts());
        }
        self.commit(frames, end)
    }

    pub fn close(mut self) -> Result<()> {
        self.header.writing = 0;
        self.sync_header().with_context(|| self.cannot_write())
    }

    fn has_boot(&self, epoch: [u8; 16]) -> Result<bool> {
        let mut input = BufReader::new(&self.file);
        input.seek(SeekFrom::Start(HEADER_SIZE))?;
        while !input.fill_buf()?.is_empty() {
            // Every frame is at least this long, and a boot's starts with its epoch.
            let (mut frame, mut start) = (FrameHeader::new_zeroed(), [0; 16]);
            input.read_exact(frame.as_mut_bytes())?;
            input.read_exact(&mut start)?;
            if (frame.kind, start) == (FRAME_BOOT, epoch) {
                return Ok(true);
            }
            input.seek_relative(i64::from(frame.size.saturating_sub(16)))?;
        }
        Ok(false)
    }

    fn commit(&mut self, mut frames: Vec<u8>, end: &SignedCheckpoint) -> Result<()> {
        push_frame(&mut frames, FRAME_CHECKPOINT, &[end.as_bytes()]);
        self.append(&frames).with_context(|| self.cannot_write())?;
        self.last = Some(end.checkpoint);
        Ok(())
    }

    fn append(&mut self, frames: &[u8]) -> Result<()> {
        self.file.write_all_at(frames, self.header.length)?;
        self.file.sync_data()?;
        self.header.length += frames.len() as u64;
        self.sync_header()
    }

    fn sync_header(&self) -> Result<()> {
        self.file.write_all_at(self.header.as_bytes(), 0)?;
        Ok(self.file.sync_data()?)
    }

    fn cannot_write(&self) -> String {
        format!("cannot write to {}", self.path.display())
    }
}

fn push_frame(frames: &mut Vec<u8>, kind: u32, parts: &[&[u8]]) {
    let size = parts.iter().map(|part| part.len() as u32).sum();
    frames.extend_from_slice(FrameHeader { kind, size }.as_bytes());
    for part in parts {
        frames.extend_from_slice(part);
    }
}

fn last_checkpoint(file: &File, length: u64) -> Result<Option<LogCheckpoint>> {
    if length == HEADER_SIZE {
        return Ok(None);
    }
    let mut frame = <[u8; CHECKPOINT_FRAME_SIZE]>::new_zeroed();
    let start = length.saturating_sub(CHECKPOINT_FRAME_SIZE as u64);
    file.read_exact_at(&mut frame, start)?;
    let expected = FrameHeader {
        kind: FRAME_CHECKPOINT,
        size: size_of::<SignedCheckpoint>() as u32,
    };
    let signed = frame
        .strip_prefix(expected.as_bytes())
        .and_then(|body| SignedCheckpoint::read_from_bytes(body).ok())
        .context("it does not end with a checkpoint; `veilctl log verify` names the place")?;
    Ok(Some(signed.checkpoint))
}
