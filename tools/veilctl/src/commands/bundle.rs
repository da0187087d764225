use std::path::PathBuf;

use anyhow::{Context, Result};

use super::build::check_project;
use super::{print, say};
use crate::bundle::Bundle;
use crate::image::{self, Monitor};
use crate::linux::{Linux, LinuxOptions};
use crate::modules::guest::Signatures;
use crate::private;
use crate::project::{Project, ProjectOptions};

#[derive(clap::Args)]
pub struct Options {
    /// The folder to write, for `veilctl run --bundle` on the host
    #[arg(value_name = "DIR")]
    folder: PathBuf,

    /// Replace files that `veilctl bundle` did not write
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    linux: LinuxOptions,
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    let project = Project::open(project)?;
    check_project(&project, Monitor::Present)?;
    let linux = Linux::load(&project, &options.linux)?;
    for given in [&options.folder, &linux.initrd.source] {
        private::check_absent(&project, given).context("the host must get no key")?;
    }
    for warning in &linux.rules.warnings {
        say(format_args!("warning: {warning}"));
    }
    let built = image::build(&project, &linux, Monitor::Present)?;
    let digest = built.digest()?;
    // The owner's `watch` works the digest out from these, and may have no signing key.
    if let Some(signatures) = &linux.signatures {
        signatures.save(Signatures::claim(&project, options.force)?)?;
    }
    let bundle = Bundle::of_project(&project, built.igvm, linux)?;
    bundle.write(&options.folder, options.force)?;
    say(format_args!("wrote {}", options.folder.display()));
    if bundle.has_host_access {
        say("warning: guest.host_access is on, so the host is root in this VM");
    }
    print(digest)
}
