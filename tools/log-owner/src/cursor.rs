//! A file that remembers how far a reader has come.

use std::fs;
use std::io::{self, Write};
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use veil_abi::log::LogPosition;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    #[serde(with = "hex")]
    epoch: [u8; 16],
    sequence: u64,
    #[serde(with = "hex")]
    link: [u8; 48],
}

pub struct Cursor {
    path: PathBuf,
    /// The epoch and the position that the file held when it was opened.
    pub start: Option<([u8; 16], LogPosition)>,
}

impl Cursor {
    pub fn open(path: PathBuf) -> Result<Self> {
        let start = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.map_err(Into::into).and_then(|text| parse(&text)),
        };
        let start = start.with_context(|| format!("cannot read the cursor {}", path.display()))?;
        Ok(Self { path, start })
    }

    pub fn save(&self, epoch: [u8; 16], position: &LogPosition) -> Result<()> {
        let contents = Contents {
            version: VERSION,
            epoch,
            sequence: position.sequence,
            link: position.link,
        };
        self.replace(&serde_json::to_string(&contents)?)
            .with_context(|| format!("cannot write the cursor {}", self.path.display()))
    }

    fn replace(&self, line: &str) -> io::Result<()> {
        let mut file = NamedTempFile::new_in(path::absolute(&self.path)?.with_file_name(""))?;
        writeln!(file, "{line}")?;
        file.as_file().sync_data()?;
        file.persist(&self.path)?;
        Ok(())
    }
}

fn parse(text: &[u8]) -> Result<Option<([u8; 16], LogPosition)>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    // As mktemp leaves it.
    if text.is_empty() {
        return Ok(None);
    }
    let Versioned { version } = serde_json::from_slice(text)?;
    ensure!(
        version == VERSION,
        "it has version {version}, but only version {VERSION} is known"
    );
    let Contents {
        epoch,
        sequence,
        link,
        ..
    } = serde_json::from_slice(text)?;
    Ok(Some((epoch, LogPosition { sequence, link })))
}
