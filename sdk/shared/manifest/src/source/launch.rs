//! What `veil run` starts. The owner's prediction of its measurement comes from here too.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use veil_image::Image;
use veil_image::layout::{DEFAULT_MAX_THREADS, Settings};

use super::compile;
use crate::{Manifest, Profile};

/// The most bytes that a manifest's file may have.
pub const MAX_TEXT: u64 = 64 << 20;

/// A compiled manifest.
pub struct Launch(Vec<u8>);

impl Launch {
    /// Compiles what `--manifest` and `--profile` name. An error names the file, line and cause.
    pub fn new(file: Option<&Path>, profile: Option<Profile>) -> io::Result<Self> {
        let (name, text) = match file {
            Some(file) => (file, read_text(file)?),
            None => (Path::new("the default manifest"), "version = 1".into()),
        };
        let compiled = compile(&text, profile).map(Self);
        compiled.map_err(|error| io::Error::other(error.describe(name.display(), &text)))
    }

    pub fn manifest(&self) -> Manifest<'_> {
        Manifest::from_bytes(&self.0).expect("it was just compiled")
    }

    /// `runtime` is the runtime's ELF file.
    pub fn image<'a>(&'a self, runtime: &'a [u8]) -> Result<Image<'a>, veil_image::Error> {
        let manifest = self.manifest();
        let settings = Settings {
            flags: manifest.flags(),
            max_threads: manifest.max_threads.unwrap_or(DEFAULT_MAX_THREADS),
        };
        Image::of_manifest(runtime, &self.0, settings)
    }
}

/// Where a manifest's signature lies, if it has one.
pub fn signature_path(manifest: &Path) -> PathBuf {
    manifest.with_added_extension("sig")
}

/// Where the [hash trees](crate::tree) of a manifest's files lie, if it has them.
pub fn trees_path(manifest: &Path) -> PathBuf {
    manifest.with_added_extension("trees")
}

fn read_text(file: &Path) -> io::Result<String> {
    let name = file.display();
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|file| {
        let metadata = file.metadata()?;
        let expected = if metadata.is_file() {
            metadata.len()
        } else {
            MAX_TEXT
        };
        // A buffer that grew would take twice the limit.
        bytes.try_reserve_exact(expected.min(MAX_TEXT) as usize + 1)?;
        file.take(MAX_TEXT + 1).read_to_end(&mut bytes)
    });
    read.map_err(|error| io::Error::other(format!("cannot read {name}: {error}")))?;
    if bytes.len() as u64 > MAX_TEXT {
        return Err(io::Error::other(format!(
            "cannot read {name}: it is over {} MiB, the limit for a manifest",
            MAX_TEXT >> 20
        )));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        io::Error::other(format!("{name}:{line}: not UTF-8 text"))
    })
}
