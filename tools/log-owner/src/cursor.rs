//! A file that remembers how far a reader has come.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use veil_abi::log::LogPosition;

use crate::vm::Place;

pub const VERSION: u32 = 1;
const MAX_SIZE: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    #[serde(with = "hex")]
    epoch: [u8; 16],
    sequence: u64,
    #[serde(with = "hex")]
    link: [u8; 48],
    #[serde(default)]
    end: u32,
}

pub struct Cursor {
    path: PathBuf,
    /// The place that the file held when it was opened.
    pub start: Option<Place>,
}

impl Cursor {
    pub fn open(path: PathBuf) -> Result<Self> {
        let start = load(&path)?.map(|it: Contents| Place {
            epoch: it.epoch,
            position: LogPosition {
                sequence: it.sequence,
                link: it.link,
            },
            end: it.end,
        });
        // A rescue must not learn of this only after it has stopped Linux.
        file_beside(&path).with_context(|| cannot_write(&path))?;
        Ok(Self { path, start })
    }

    pub fn save(&self, place: &Place) -> Result<()> {
        let contents = Contents {
            version: VERSION,
            epoch: place.epoch,
            sequence: place.position.sequence,
            link: place.position.link,
            end: place.end,
        };
        store(&self.path, &contents)
    }
}

/// Reads a cursor of any kind, if there is one.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let mut text = Vec::new();
    let contents = match File::open(path).and_then(|it| it.take(MAX_SIZE).read_to_end(&mut text)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map_err(Into::into).and_then(|_| parse(&text)),
    };
    contents.with_context(|| format!("cannot read the cursor {}", path.display()))
}

/// Replaces a cursor of any kind, wholly or not at all.
pub fn store(path: &Path, contents: &impl Serialize) -> Result<()> {
    let replace = || -> io::Result<()> {
        let mut file = file_beside(path)?;
        writeln!(file, "{}", serde_json::to_string(contents)?)?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    };
    replace().with_context(|| cannot_write(path))
}

fn file_beside(path: &Path) -> io::Result<NamedTempFile> {
    NamedTempFile::new_in(path::absolute(path)?.with_file_name(""))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the cursor {}", path.display())
}

fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    // As mktemp leaves it.
    if text.is_empty() {
        return Ok(None);
    }
    let Versioned { version } = serde_json::from_slice(text)?;
    ensure!(
        version == VERSION,
        "it has version {version}, but only version {VERSION} is known"
    );
    Ok(Some(serde_json::from_slice(text)?))
}
