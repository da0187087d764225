//! The table `[image]`: the Debian root that `veilctl image` makes.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Image {
    pub suite: Name,
    pub packages: Vec<Name>,
    /// A folder that is laid on top.
    pub files: Option<PathBuf>,
    /// A shell script that then runs in the root.
    pub setup: String,
    /// URLs, or lines of a sources.list. Without any, Debian's own are used.
    pub mirrors: Vec<String>,
}

impl Default for Image {
    fn default() -> Self {
        Self {
            suite: Name("bookworm".into()),
            packages: Vec::new(),
            files: None,
            setup: String::new(),
            mirrors: Vec::new(),
        }
    }
}

/// One word for apt, which mmdebstrap takes for no option, path, pattern or list.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let is_plain = |it: char| it.is_ascii_alphanumeric();
        let is_allowed = |it| is_plain(it) || "+-.:=~/".contains(it);
        match text.starts_with(is_plain) && text.chars().all(is_allowed) {
            true => Ok(Self(text)),
            false => Err("expected one of Debian's names, such as bookworm or nginx"),
        }
    }
}
