use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;

use super::{print, say};
use crate::files::Limit;
use crate::project::{IMAGE_FILE, Project, ProjectOptions};

#[derive(clap::Args)]
pub struct Options {
    /// By default the project's veil.igvm
    file: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    let file = match &options.file {
        Some(file) => file.clone(),
        None => Project::open(project)?.path(IMAGE_FILE),
    };
    let measured = veil_igvm::measure(&Limit::IMAGE.read(&file)?)
        .with_context(|| file.display().to_string())?;
    if !measured.order_suits_qemu {
        say(
            "warning: QEMU may measure this file in another order, and so get another digest: \
             it takes parameter areas before the pages that precede them, and VMSAs last",
        );
    }
    if options.json {
        return print(json!({ "digest": measured.digest.to_string() }));
    }
    print(measured.digest)
}
