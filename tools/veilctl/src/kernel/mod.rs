//! A kernel with Veil's patches, and the files that go with it.

mod build;
mod headers;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use veil_kbuild::ORIGIN;

pub use self::build::{Wish, build};
use crate::files::Limit;
use crate::project::installed;

const IMAGE: &str = "bzImage";
const HEADERS: &str = "linux";

pub enum Kernel {
    Installed,
    /// A folder that `veilctl kernel` wrote.
    Own(PathBuf),
}

/// Returns the folder that `veilctl kernel` wrote, if this is its bzImage.
pub fn folder_of(image: &Path) -> Option<&Path> {
    let folder = image.parent().filter(|_| image.ends_with(IMAGE));
    folder.filter(|it| it.join(HEADERS).join(ORIGIN).exists())
}

impl Kernel {
    /// The unsigned modules, as they would lie in /lib/modules. `all` chooses among the installed.
    pub fn modules(&self, all: bool) -> Result<PathBuf> {
        match self {
            Self::Own(folder) => Ok(folder.join("modules")),
            Self::Installed if !all => installed("share/veil/guest/modules"),
            Self::Installed => installed("share/veil/guest/all-modules").ok().context(
                "a root disk or guest.all_modules needs all of the kernel's modules, which are not \
                 built yet: run `cargo xtask build modules`",
            ),
        }
    }

    /// The tree for building modules.
    pub fn headers(&self) -> Result<PathBuf> {
        match self {
            Self::Own(folder) => Ok(folder.join(HEADERS)),
            Self::Installed => installed("share/veil/linux"),
        }
    }

    /// Says what the kernel was built from.
    pub fn origin(&self) -> Result<String> {
        Limit::TEXT.read_text(&self.headers()?.join(ORIGIN))
    }

    pub fn release(&self) -> Result<String> {
        let file = self.headers()?.join("include/config/kernel.release");
        Ok(Limit::TEXT.read_text(&file)?.trim().into())
    }
}
