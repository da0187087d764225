//! What `veil run` starts. The owner's prediction of its measurement comes from here too.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use veil_image::Image;
use veil_image::layout::{DEFAULT_MAX_THREADS, Settings};

use super::compile;
use crate::{Manifest, Profile};

const MAX_TEXT: u64 = 64 << 20;

/// A compiled manifest.
pub struct Launch(Vec<u8>);

impl Launch {
    /// From the options `--manifest` and `--profile`. An error names the file, line and cause.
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

fn read_text(file: &Path) -> io::Result<String> {
    let name = file.display();
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|file| file.take(MAX_TEXT + 1).read_to_end(&mut bytes))
        .map_err(|error| io::Error::other(format!("cannot read {name}: {error}")))?;
    if bytes.len() as u64 > MAX_TEXT {
        return Err(io::Error::other(format!("{name} is too large")));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        io::Error::other(format!("{name}:{line}: not UTF-8 text"))
    })
}
