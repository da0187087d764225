//! The Debian root of a project that has an `[image]`.

mod disk;
mod ids;
mod recipe;
mod signing;
mod tool;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::disk::{MARK, Tree};
use self::recipe::Recipe;
use crate::config::Image;
use crate::git;
use crate::project::{Project, ROOT_FILE, ROOT_RECORD_FILE};
use crate::records::{read_json, write_json};

/// All that the launch digest needs of the disk, so that a verifier can do without that.
#[derive(Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub tree: Tree,
    /// A hash of what the disk was made from.
    recipe: String,
}

impl Record {
    pub fn of(project: &Project) -> Result<Self> {
        let record = read_json(&project.path(ROOT_RECORD_FILE))?;
        record.context("veil.toml has an [image], which is not made yet: run `veilctl image`")
    }
}

/// Makes the disk and its record. A failure leaves the old ones as they were.
pub fn make(project: &Project, image: &Image, force: bool) -> Result<PathBuf> {
    let path = project.path(ROOT_FILE);
    let output = Tree::claim(&path, force)?;
    git::ignore(&project.path(""), &[format!("/{ROOT_FILE}").as_bytes()])?;
    let recipe = Recipe::new(project, image)?;
    let disk = output.open_beside()?;
    recipe.write_file_system(disk.path())?;
    recipe.save_ids()?;
    let record = Record {
        tree: Tree::append(disk.path())?,
        recipe: recipe.hash()?,
    };
    output.replace_with(disk)?;
    write_json(&project.path(ROOT_RECORD_FILE), &record)?;
    Ok(path)
}

/// Returns the project's disk, if it has an `[image]`. Fails if the disk is out of date.
pub fn current_disk(project: &Project) -> Result<Option<PathBuf>> {
    let Some(image) = &project.config.image else {
        return Ok(None);
    };
    let (record, path) = (Record::of(project)?, project.path(ROOT_FILE));
    ensure!(
        record.recipe == Recipe::new(project, image)?.hash()?,
        "[image] or its files have changed since {ROOT_FILE} was made: run `veilctl image`"
    );
    let advice = || format!("{ROOT_RECORD_FILE} describes another disk: run `veilctl image`");
    let tree = Tree::of(&path).with_context(advice)?;
    ensure!(tree == record.tree, advice());
    Ok(Some(path))
}
