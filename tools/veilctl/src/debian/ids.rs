//! The project's record of the numbers of its image's users and groups.

use anyhow::{Result, bail, ensure};

use crate::files::Limit;
use crate::project::{IDS_FILE, Project};
use crate::records::Records;

/// Returns the file's lines as accounts.sh takes them.
pub fn read(project: &Project) -> Result<String> {
    let (path, mut ids) = (project.path(IDS_FILE), String::new());
    ensure!(
        path.exists() || !Records::of(project).has_used_disks()?,
        "{} is missing, so the files on the project's disks could get other owners. Restore it; or, \
         to take that risk, make an empty one",
        path.display()
    );
    let text = path
        .exists()
        .then(|| Limit::TEXT.read_text(&path))
        .transpose()?;
    for (line, number) in text
        .iter()
        .flat_map(|it| it.lines())
        .map(str::trim)
        .zip(1..)
    {
        match Vec::from_iter(line.split(':'))[..] {
            [""] => {}
            ["user" | "group", _, id] if id.parse::<u32>().is_ok() => ids.extend([line, "\n"]),
            _ => bail!(
                "{}:{number}: expected user:NAME:ID or group:NAME:ID",
                path.display()
            ),
        }
    }
    Ok(ids)
}
