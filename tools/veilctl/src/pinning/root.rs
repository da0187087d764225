//! Finds on this machine the files that the guest will see.

use std::fs;
use std::path::{Component, Path, PathBuf};

use veil_manifest::path::normalize;

const SHARE: &str = "/mnt/share";
/// Linux's limit on the symbolic links in one path.
const MAX_LINKS: usize = 40;

pub struct Root {
    /// What the guest has at `/`.
    pub top: PathBuf,
    /// What it has at /mnt/share.
    pub share: Option<PathBuf>,
}

impl Root {
    /// The guest's path for one that the user gave. A relative one is a path on this machine.
    pub fn guest_path(&self, given: &str) -> Option<String> {
        if given.starts_with('/') {
            return Some(normal(given));
        }
        let here = std::env::current_dir().ok()?;
        let here = PathBuf::from(normal(here.join(given).to_str()?));
        let share = self.share.iter().map(|folder| (folder, SHARE));
        share.chain([(&self.top, "/")]).find_map(|(folder, place)| {
            let rest = here.strip_prefix(folder.canonicalize().ok()?).ok()?;
            Some(normal(Path::new(place).join(rest).to_str()?))
        })
    }

    /// Where this machine has it, with links followed as in the guest.
    pub fn locate(&self, path: &str) -> PathBuf {
        self.unresolved(&self.resolve(path))
    }

    /// The guest's path for it that leads through no link.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let (mut done, mut rest) = (PathBuf::from("/"), PathBuf::from(path));
        let mut links = 0;
        loop {
            let mut components = rest.components();
            let Some(next) = components.next() else {
                return done;
            };
            let mut after = components.as_path().to_owned();
            match next {
                Component::ParentDir => _ = done.pop(),
                Component::CurDir => {}
                name => done.push(name),
            }
            let is_mount = done == Path::new("/") || done == Path::new(SHARE);
            if let Ok(target) = fs::read_link(self.unresolved(&done))
                && links < MAX_LINKS
                && !is_mount
            {
                links += 1;
                done.pop();
                after = target.join(after);
            }
            rest = after;
        }
    }

    fn unresolved(&self, path: &Path) -> PathBuf {
        let (folder, rest) = match (&self.share, path.strip_prefix(SHARE)) {
            (Some(share), Ok(rest)) => (share, rest),
            _ => (&self.top, path.strip_prefix("/").unwrap_or(path)),
        };
        folder.join(rest)
    }
}

pub fn normal(path: &str) -> String {
    String::from_utf8_lossy(&normalize(b"/", path.as_bytes())).into()
}
