//! Keeps private keys out of git.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path};

use anyhow::{Context, Result, ensure};

use crate::files::Limit;
use crate::project::CONFIG_FILE;

pub const IGNORE_FILE: &str = ".gitignore";
/// For a folder of keys.
pub const ALL_KEYS: &[u8] = b"*.key";

/// Makes git leave out a key, if that is in a repository, or in a project, which may become one.
/// The rule goes beside the key, where it outranks those of all folders above.
pub fn ignore_key(key: &Path) -> Result<()> {
    let folder = fs::canonicalize(path::absolute(key)?.with_file_name(""));
    let (Ok(folder), Some(name)) = (folder, key.file_name()) else {
        return Ok(());
    };
    let is_top = |it: &Path| it.join(".git").exists() || it.join(CONFIG_FILE).exists();
    if !folder.ancestors().any(is_top) {
        return Ok(());
    }
    let mut rule = vec![b'/'];
    for &byte in name.as_bytes() {
        match byte {
            b'\n' | b'\r' => rule.push(b'?'),
            b'\\' | b'*' | b'?' | b'[' | b' ' => rule.extend([b'\\', byte]),
            _ => rule.push(byte),
        }
    }
    ignore(&folder, &[&rule]).map(drop)
}

/// Appends to the folder's .gitignore each rule that is not in force there. Tells if there was any.
pub fn ignore(folder: &Path, rules: &[&[u8]]) -> Result<bool> {
    let path = folder.join(IGNORE_FILE);
    let append = || {
        ensure!(!path.is_symlink(), "it is a link, which git does not read");
        let old = path.exists().then(|| Limit::TEXT.read(&path)).transpose()?;
        let old = old.unwrap_or_default();
        // An exception may undo any rule before it.
        let lines = old
            .rsplit(|&byte| byte == b'\n')
            .map(<[u8]>::trim_ascii_end);
        let in_force = Vec::from_iter(lines.take_while(|line| !line.starts_with(b"!")));
        let is_covered = |rule: &[u8]| {
            in_force.contains(&rule) || (rule.ends_with(b".key") && in_force.contains(&ALL_KEYS))
        };
        let missing = Vec::from_iter(rules.iter().copied().filter(|it| !is_covered(it)));
        if missing.is_empty() {
            return Ok(false);
        }
        let is_open = old.last().is_some_and(|&byte| byte != b'\n');
        let start: &[u8] = if is_open { b"\n" } else { b"" };
        let mut file = File::options().append(true).create(true).open(&path)?;
        file.write_all(&[start, &missing.join(&b'\n'), b"\n"].concat())?;
        Ok(true)
    };
    append().with_context(|| format!("cannot add to {}", path.display()))
}
