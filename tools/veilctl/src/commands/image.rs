use anyhow::{Context, Result, ensure};

use super::{build, say};
use crate::debian;
use crate::project::{Project, ProjectOptions};

pub fn run(project_options: &ProjectOptions, options: &build::Options) -> Result<()> {
    let project = Project::open(project_options)?;
    let image = project.config.image.as_ref().context(
        "veil.toml has no [image]; add that table, such as with packages = [\"openssh-server\"]",
    )?;
    ensure!(
        !project.config.guest.host_access,
        "guest.host_access is on, so the host would be root in this image; turn it off in \
         veil.toml. To look inside, use `veilctl run --set guest.host_access=true`"
    );
    build::check_project(&project, options.image.monitor())?;
    let disk = debian::make(&project, image, options.force)?;
    say(format_args!("wrote {}", disk.display()));
    build::run(project_options, options)
}
