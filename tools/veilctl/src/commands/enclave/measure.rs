use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use veil_abi::enc::FLAG_UNPINNED;
use veil_manifest::Profile;

use super::list::flag_names;
use super::subject::Prediction;
use crate::commands::{print, say};

#[derive(clap::Args)]
pub struct Options {
    /// A program that veil-cc has linked; with --manifest or --profile, one that `veil run` starts
    #[arg(required_unless_present_any = ["manifest", "profile"])]
    program: Option<PathBuf>,

    /// As for `veil run`
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,

    /// As for `veil run`
    #[arg(long, value_name = "NAME")]
    profile: Option<Profile>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let Prediction { measurement, flags } = match &options.program {
        Some(path) if options.manifest.is_none() && options.profile.is_none() => {
            Prediction::of_program(path)?
        }
        _ => Prediction::of_manifest(options.manifest.as_deref(), options.profile)?,
    };
    if flags & FLAG_UNPINNED != 0 {
        say("warning: nothing is pinned, so this measurement does not cover the program");
    }
    let measurement = hex::encode(measurement);
    match options.json {
        true => print(json!({ "measurement": measurement, "flags": flag_names(flags) })),
        false => print(measurement),
    }
}
