use std::path::PathBuf;

use anyhow::Result;

use super::say;
use crate::kernel::{self, Wish};
use crate::project::{Project, ProjectOptions};

#[derive(clap::Args)]
pub struct Options {
    /// Fragments to lay over Veil's configuration. The first file may be a whole one instead
    #[arg(value_name = "CONFIG", required = true)]
    files: Vec<PathBuf>,

    /// A tarball of Linux 6.12
    #[arg(long, value_name = "FILE")]
    #[arg(default_value = "/usr/src/linux-source-6.12.tar.xz")]
    source: PathBuf,

    /// The folder to write; by default the project's kernel/. The work is kept in DIR.work
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    let project = Project::open_or_default(project)?;
    let wish = Wish::read(&options.files)?;
    let named = options.output.clone();
    let folder = named.unwrap_or_else(|| project.path("kernel"));
    kernel::build(&wish, &options.source, &folder)?;
    let image = folder.join("bzImage");
    let chosen = project.config.guest.kernel.as_ref();
    say(format_args!("wrote {}", folder.display()));
    if chosen.is_none_or(|it| project.path(it) != image) {
        let name = image.strip_prefix(project.path("")).unwrap_or(&image);
        say(format_args!(
            "to use it, set kernel = {name:?} under [guest] in veil.toml"
        ));
    }
    Ok(())
}
