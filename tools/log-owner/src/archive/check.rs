//! Verifies an archive in one pass, and names the first place that is wrong.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use veil_abi::log::{LogCheckpoint, LogPosition};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{FRAME_BOOT, FRAME_CHECKPOINT, FRAME_RECORD, FrameHeader, HEADER_SIZE, Header};
use crate::record::Record;
use crate::vm::{Boot, SignedCheckpoint};

const MAX_FRAME_SIZE: u32 = 1 << 20;

/// What an archive holds of one boot.
pub struct BootSummary {
    pub digest: [u8; 48],
    /// The sequence number of its first record.
    pub first: u64,
    pub last_checkpoint: LogCheckpoint,
}

struct Section<B> {
    boot: B,
    summary: BootSummary,
    position: LogPosition,
    /// The last frame was a checkpoint.
    is_closed: bool,
}

struct Checker<B> {
    header: Header,
    section: Option<Section<B>>,
    finished: Vec<BootSummary>,
}

/// `attest` verifies each boot's evidence. `visit` gets each record, with its epoch, before the
/// checkpoint that proves it has been seen.
pub fn check<B: Boot>(
    path: &Path,
    attest: impl Fn(&[u8]) -> Result<B>,
    visit: impl FnMut(([u8; 16], Record)) -> Result<()>,
) -> Result<Vec<BootSummary>> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    check_file(&file, attest, visit).with_context(|| format!("{} fails its check", path.display()))
}

fn check_file<B: Boot>(
    file: &File,
    attest: impl Fn(&[u8]) -> Result<B>,
    mut visit: impl FnMut(([u8; 16], Record)) -> Result<()>,
) -> Result<Vec<BootSummary>> {
    let header = Header::read(file)?;
    let size = file.metadata()?.len();
    let mut input = BufReader::with_capacity(1 << 16, file);
    let mut offset = input.seek(SeekFrom::Start(HEADER_SIZE))?;
    let mut checker = Checker {
        header,
        section: None,
        finished: Vec::new(),
    };
    let mut body = Vec::new();
    while offset < header.length {
        let left = header.length.min(size) - offset;
        let record = read_frame(&mut input, left, &mut body)
            .and_then(|kind| checker.take(kind, &body, &attest))
            .with_context(|| checker.place(offset))?;
        record.map_or(Ok(()), &mut visit)?;
        offset += (size_of::<FrameHeader>() + body.len()) as u64;
    }

    let place = checker.place(offset);
    checker.end_section().context(place.clone())?;
    // A writer that was killed leaves frames that it had not committed yet.
    ensure!(
        size == header.length || header.writing == 1,
        "{place}: {} bytes follow the archive's end",
        size - header.length
    );
    ensure!(!checker.finished.is_empty(), "it holds nothing");
    Ok(checker.finished)
}

/// Returns the frame's kind.
fn read_frame(input: &mut impl Read, left: u64, body: &mut Vec<u8>) -> Result<u32> {
    const CUT_OFF: &str = "the archive is cut off here";
    let mut frame = FrameHeader::new_zeroed();
    let left = left.checked_sub(size_of::<FrameHeader>() as u64);
    let left = left.context(CUT_OFF)?;
    input.read_exact(frame.as_mut_bytes())?;
    ensure!(frame.size <= MAX_FRAME_SIZE, "the frame's size was changed");
    ensure!(u64::from(frame.size) <= left, CUT_OFF);
    body.resize(frame.size as usize, 0);
    input.read_exact(body)?;
    Ok(frame.kind)
}

impl<B: Boot> Checker<B> {
    fn place(&self, offset: u64) -> String {
        match &self.section {
            Some(section) => format!(
                "at byte {offset}, where record {} of epoch {} is due",
                section.position.sequence,
                hex::encode(section.boot.epoch())
            ),
            None => format!("at byte {offset}"),
        }
    }

    fn take(
        &mut self,
        kind: u32,
        mut body: &[u8],
        attest: impl Fn(&[u8]) -> Result<B>,
    ) -> Result<Option<([u8; 16], Record)>> {
        match (kind, &mut self.section) {
            (FRAME_BOOT, _) => {
                let (start, evidence) = SignedCheckpoint::read_from_prefix(body)
                    .ok()
                    .context("the start of a boot is malformed")?;
                self.begin_section(attest(evidence)?, &start)?;
            }
            (FRAME_RECORD, Some(section)) => {
                let record = Record::take(&mut body).filter(|_| body.is_empty());
                let record = record.context("the record was changed: its size is wrong")?;
                record.check_follows(&section.position)?;
                (section.position, section.is_closed) = (record.end(), false);
                return Ok(Some((section.summary.last_checkpoint.epoch, record)));
            }
            (FRAME_CHECKPOINT, Some(section)) => {
                let signed = SignedCheckpoint::read_from_bytes(body).ok();
                section.take_checkpoint(&signed.context("the checkpoint is malformed")?)?;
            }
            _ => bail!("a frame of kind {kind} does not belong here"),
        }
        Ok(None)
    }

    fn begin_section(&mut self, boot: B, start: &SignedCheckpoint) -> Result<()> {
        self.end_section()?;
        let start = *start.check(&boot)?;
        ensure!(
            boot.digest() == self.header.digest,
            "the archive's header names another image than this boot's"
        );
        ensure!(
            (self.finished.iter()).all(|earlier| earlier.last_checkpoint.epoch != start.epoch),
            "this boot is in the archive already: records were repeated or removed"
        );
        // Otherwise any later checkpoint could pass for the start.
        ensure!(
            start.position.sequence == start.status.first,
            "records {} to {} were removed: the store still held them",
            start.status.first,
            start.position.sequence.saturating_sub(1)
        );
        self.section = Some(Section {
            summary: BootSummary {
                digest: boot.digest(),
                first: start.position.sequence,
                last_checkpoint: start,
            },
            boot,
            position: start.position,
            is_closed: false,
        });
        Ok(())
    }

    fn end_section(&mut self) -> Result<()> {
        if let Some(section) = self.section.take() {
            ensure!(
                section.is_closed,
                "the records from {} on have no checkpoint: their end was cut off",
                section.summary.last_checkpoint.position.sequence
            );
            self.finished.push(section.summary);
        }
        Ok(())
    }
}

impl<B: Boot> Section<B> {
    fn take_checkpoint(&mut self, signed: &SignedCheckpoint) -> Result<()> {
        let checkpoint = signed.check(&self.boot)?;
        let (due, found) = (self.position.sequence, checkpoint.position.sequence);
        ensure!(
            due == found,
            "the checkpoint here belongs before record {found}: \
             records were removed, added or reordered"
        );
        ensure!(
            checkpoint.position == self.position,
            "records {} to {} are not the ones that the VM signed: \
             they were changed, and their links with them",
            self.summary.last_checkpoint.position.sequence,
            due.saturating_sub(1)
        );
        (self.summary.last_checkpoint, self.is_closed) = (*checkpoint, true);
        Ok(())
    }
}
