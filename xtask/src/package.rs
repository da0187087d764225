//! Packages of the install tree, and its installation.

mod deb;
pub mod guest_tools;
mod licences;

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::process::CommandExt;

pub const PACKAGES: &[&str] = &["dpkg-dev", "help2man"];

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The time of every packaged file: 1 January 2026. Some tools take 0 for a mistake.
const EPOCH: &str = "1767225600";

fn gzip(file: &Path) -> Result<()> {
    let mut gzip = Command::new("gzip");
    gzip.args(["--no-name", "--best"]).arg(file).read().map(drop)
}
