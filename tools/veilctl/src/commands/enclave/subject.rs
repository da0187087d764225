//! The ways in which a command names an enclave.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use veil_abi::enc::identity::Measurement;
use veil_image::{Image, Program};
use veil_manifest::Profile;
use veil_manifest::source::Launch;

use crate::files;
use crate::project::installed;

pub struct Prediction {
    pub measurement: Measurement,
    pub flags: u64,
}

impl Prediction {
    fn of(image: &Image) -> Self {
        Self {
            measurement: image.measurement(),
            flags: image.settings().flags,
        }
    }

    /// Of a program that veil-cc has linked.
    pub fn of_program(program: &Program) -> Result<Self> {
        Ok(Self::of(
            &Image::of_program(program).map_err(|error| anyhow!("{error}"))?,
        ))
    }

    /// Of `veil run`, with this install tree's runtime.
    pub fn of_manifest(manifest: Option<&Path>, profile: Option<Profile>) -> Result<Self> {
        let launch = Launch::new(manifest, profile)?;
        let path = installed("share/veil/sdk/runtime.elf")?;
        let runtime = files::read(&path)?;
        let image = launch.image(&runtime);
        Ok(Self::of(
            &image.map_err(|error| anyhow!("{}: {error}", path.display()))?,
        ))
    }
}

pub fn parse_program<'a>(path: &Path, bytes: &'a [u8]) -> Result<Program<'a>> {
    Program::of_file(bytes).map_err(|error| {
        anyhow!(
            "{}: {error}; for a program that `veil run` starts, give its --manifest",
            path.display()
        )
    })
}

#[derive(clap::Args)]
#[group(multiple = false)]
#[command(next_help_heading = "The enclave")]
pub struct Expected {
    /// A program that veil-cc has linked
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,

    /// The manifest with which `veil run` starts it
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,

    /// Its measurement, as `veilctl enclave measure` prints it
    #[arg(long, value_name = "HEX", value_parser = parse_measurement)]
    measurement: Option<Measurement>,
}

fn parse_measurement(text: &str) -> Result<Measurement, &'static str> {
    hex::FromHex::from_hex(text.trim()).map_err(|_| "expected 64 hex digits")
}

impl Expected {
    pub fn is_given(&self) -> bool {
        self.program.is_some() || self.manifest.is_some() || self.measurement.is_some()
    }

    /// A bare measurement says nothing of the flags.
    pub fn predict(&self) -> Result<Prediction> {
        match (&self.program, &self.manifest, self.measurement) {
            (Some(path), ..) => {
                let bytes = files::read(path)?;
                Prediction::of_program(&parse_program(path, &bytes)?)
                    .with_context(|| path.display().to_string())
            }
            (_, Some(manifest), _) => Prediction::of_manifest(Some(manifest), None),
            (.., Some(measurement)) => Ok(Prediction {
                measurement,
                flags: 0,
            }),
            _ => bail!("say which enclave is meant, with --program, --manifest or --measurement"),
        }
    }
}
