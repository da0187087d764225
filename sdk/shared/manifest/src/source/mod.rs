//! The TOML form, and the way from it to an enclave's image.

mod confine;
mod launch;
mod mounts;
mod pins;
pub mod values;
mod vault;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroU16;
use std::ops::Range;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use crate::path::beneath;
use crate::{KeySource, MORE_ARGUMENTS, Manifest, Profile, Protected};
pub use launch::{Launch, MAX_TEXT, signature_path, trees_path};
use values::{Absolute, ProfileName, Sha256, ShortName, Size, Text, Variable, Version};

/// What is wrong with a manifest, or another TOML file.
#[derive(Debug)]
pub struct Error {
    /// Where in the text, if anywhere.
    span: Option<Range<usize>>,
    cause: String,
}

impl Error {
    pub fn new(cause: impl fmt::Display) -> Self {
        Self {
            span: None,
            cause: cause.to_string(),
        }
    }

    pub fn at<T>(value: &Spanned<T>, cause: impl fmt::Display) -> Self {
        Self {
            span: Some(value.span()),
            cause: cause.to_string(),
        }
    }

    /// Returns its line and column in `text`, which count from 1.
    pub fn place(&self, text: &str) -> (usize, usize) {
        let start = self.span.as_ref().map_or(0, |span| span.start);
        let before = &text[..text.floor_char_boundary(start)];
        let column = before.chars().rev().take_while(|&it| it != '\n').count();
        (before.split('\n').count(), column + 1)
    }

    /// Formats it as `FILE:LINE: CAUSE`.
    pub fn describe(&self, file: impl fmt::Display, text: &str) -> String {
        format!("{file}:{}: {self}", self.place(text).0)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&excerpt(&self.cause))
    }
}

/// Parses one of Veil's TOML files. Another version may have other keys, so it is checked first.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<Version>,
    }
    match toml::from_str::<Versioned>(text)?.version {
        Some(Version) => Ok(toml::from_str(text)?),
        None => Err(Error::new(
            "the file must start with `version = 1`, above any table",
        )),
    }
}

/// A user's text as a message may quote it: one line, with no control code, and only the start
/// and the end of a long one.
pub fn excerpt(text: &str) -> String {
    const KEPT: usize = 500;
    let head = text.floor_char_boundary(KEPT);
    let tail = text.floor_char_boundary(text.len().saturating_sub(KEPT));
    let text = match tail.checked_sub(head) {
        Some(gap @ 100..) => format!("{}[{gap} more bytes]{}", &text[..head], &text[tail..]),
        _ => text.into(),
    };
    let shown = text.chars().map(|it| match it.is_control() {
        true => it.escape_default().to_string(),
        false => it.into(),
    });
    shown.collect()
}

impl From<toml::de::Error> for Error {
    fn from(error: toml::de::Error) -> Self {
        Self {
            span: error.span(),
            cause: error.message().to_owned(),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Source {
    #[serde(rename = "version")]
    _version: Version,
    profile: Option<Spanned<ProfileName>>,
    #[serde(default)]
    debug: bool,
    program: Option<Spanned<Absolute>>,
    directory: Option<Absolute>,
    arguments: Option<Spanned<Vec<Text>>>,
    stdin: Option<Spanned<bool>>,
    descriptors: Option<Spanned<BTreeSet<u16>>>,
    #[serde(default)]
    shared_memory: bool,
    #[serde(default)]
    hand_out: bool,
    #[serde(default)]
    environment: Environment,
    paths: Option<Spanned<Paths>>,
    #[serde(default)]
    pinned: BTreeMap<Spanned<String>, Sha256>,
    #[serde(default)]
    links: pins::Links,
    #[serde(default)]
    trees: pins::Trees,
    #[serde(default)]
    mounts: mounts::Mounts,
    #[serde(default)]
    protected: Vec<Directory>,
    #[serde(default)]
    limits: Limits,
    confine: Option<Spanned<confine::Confine>>,
    vault: Option<Spanned<vault::Vault>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Environment {
    pass: Option<Spanned<BTreeSet<Variable>>>,
    set: BTreeMap<Variable, Text>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Paths {
    read: BTreeSet<Absolute>,
    write: BTreeSet<Absolute>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Directory {
    path: Spanned<Absolute>,
    name: Spanned<ShortName>,
    #[serde(default)]
    key: KeySource,
    needs_state: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Limits {
    threads: Option<NonZeroU16>,
    memory: Option<Size>,
}

/// Returns the measured form of `text`. `profile` is the command line's, which the text must not
/// contradict.
pub fn compile(text: &str, profile: Option<Profile>) -> Result<Vec<u8>, Error> {
    parse::<Source>(text)?.compile(profile)
}

impl Source {
    fn compile(&self, asked: Option<Profile>) -> Result<Vec<u8>, Error> {
        let profile = self.profile(asked)?;
        let pinned = self.pinned()?;
        let mounts = mounts::Table::new(&self.mounts)?;
        let paths = self.paths.as_ref().map(Spanned::get_ref);
        let passed = self.environment.pass.iter().flat_map(Spanned::get_ref);
        let set = self.environment.set.iter();
        let confine = match &self.confine {
            Some(section) => confine::compile(section, profile, self.debug)?,
            None => Vec::new(),
        };
        let manifest = Manifest {
            profile,
            debug: self.debug,
            program: self.program.as_ref().map(|it| &*it.get_ref().0),
            directory: self.directory.as_ref().map(|it| &*it.0),
            arguments: self.arguments()?,
            stdin: self.stdin.as_ref().is_some_and(|it| *it.get_ref()),
            descriptors: self.descriptors()?,
            shared_memory: self.shared_memory,
            hands_out: self.hand_out,
            passed_variables: passed.map(|it| &*it.0).collect(),
            set_variables: set.map(|(name, value)| (&*name.0, &*value.0)).collect(),
            readable: Vec::from_iter(paths.iter().flat_map(|it| &it.read).map(|it| &*it.0)),
            writable: Vec::from_iter(paths.iter().flat_map(|it| &it.write).map(|it| &*it.0)),
            pinned: pinned.iter().map(|(path, it)| (&*path.0, &it.0)).collect(),
            links: pins::links(&self.links, &pinned)?,
            trees: pins::trees(&self.trees, &pinned)?,
            protected: self.protected()?,
            mounts: mounts.mounts(),
            // A vault's threads spin while they are idle, so it has only those that it asks for.
            max_threads: (self.limits.threads.map(|it| it.get().into()))
                .or((profile == Profile::Vault).then_some(1)),
            max_memory: self.limits.memory.map(|it| it.0),
            confine: &confine,
            vault: &vault::compile(self.vault.as_ref(), profile)?,
        };
        vault::check(&manifest)?;
        mounts.check(&manifest)?;
        match &self.program {
            _ if !manifest.pins() => self.check_that_nothing_is_pinned(profile)?,
            Some(program) if !pinned.contains_key(program.get_ref()) => {
                return Err(Error::at(program, "the program is not in [pinned]"));
            }
            _ => {}
        }
        Ok(manifest.to_bytes())
    }

    fn profile(&self, asked: Option<Profile>) -> Result<Profile, Error> {
        let Some(written) = &self.profile else {
            return Ok(asked.unwrap_or_default());
        };
        match (written.get_ref().0, asked) {
            (profile, Some(asked)) if asked != profile => Err(Error::at(
                written,
                format!("the profile is {profile}, but --profile says {asked}"),
            )),
            (profile, _) => Ok(profile),
        }
    }

    fn arguments(&self) -> Result<Vec<&str>, Error> {
        let Some(written) = &self.arguments else {
            return Ok(Vec::new());
        };
        let patterns = Vec::from_iter(written.get_ref().iter().map(|it| &*it.0));
        match patterns.split_last() {
            Some((_, others)) if others.contains(&MORE_ARGUMENTS) => {
                Err(Error::at(written, "\"...\" can only come last"))
            }
            _ => Ok(patterns),
        }
    }

    fn descriptors(&self) -> Result<Vec<u32>, Error> {
        match &self.descriptors {
            Some(written) if written.get_ref().contains(&0) => {
                Err(Error::at(written, "for descriptor 0, write `stdin = true`"))
            }
            Some(written) => Ok(written.get_ref().iter().map(|&it| it.into()).collect()),
            None => Ok(Vec::new()),
        }
    }

    fn pinned(&self) -> Result<pins::Pinned<'_>, Error> {
        let mut pinned = BTreeMap::new();
        for (key, hash) in &self.pinned {
            let path = Absolute::of_key(key)?;
            let mut protected = self.protected.iter();
            if protected.any(|it| it.holds(&path)) {
                return Err(Error::at(key, "this file is in a protected directory"));
            }
            if pinned.insert(path, hash).is_some() {
                return Err(Error::at(key, "this file is pinned twice"));
            }
        }
        Ok(pinned)
    }

    fn protected(&self) -> Result<Vec<Protected<'_>>, Error> {
        let mut protected = Vec::new();
        for (index, it) in self.protected.iter().enumerate() {
            for earlier in &self.protected[..index] {
                if earlier.holds(it.path.get_ref()) || it.holds(earlier.path.get_ref()) {
                    return Err(Error::at(&it.path, "two protected directories overlap"));
                }
                if earlier.name.get_ref() == it.name.get_ref() {
                    return Err(Error::at(&it.name, "two directories have this name"));
                }
            }
            protected.push(Protected {
                path: &it.path.get_ref().0,
                name: &it.name.get_ref().0,
                key: it.key,
                needs_state: it.needs_state.unwrap_or(true),
            });
        }
        protected.sort_by_key(|it| it.path);
        Ok(protected)
    }

    /// A rule that would have no effect is a mistake.
    fn check_that_nothing_is_pinned(&self, profile: Profile) -> Result<(), Error> {
        let spans = [
            self.arguments.as_ref().map(Spanned::span),
            self.stdin.as_ref().map(Spanned::span),
            self.descriptors.as_ref().map(Spanned::span),
            self.environment.pass.as_ref().map(Spanned::span),
            self.paths.as_ref().map(Spanned::span),
            self.pinned.keys().next().map(Spanned::span),
            self.trees.keys().next().map(Spanned::span),
            self.protected.first().map(|it| it.path.span()),
        ];
        let Some(span) = spans.into_iter().flatten().min_by_key(|span| span.start) else {
            return Ok(());
        };
        let cause = match profile {
            Profile::Confined => "the confined profile trusts Linux; two-way pins and protects",
            _ => "this has no effect without `program`",
        };
        Err(Error::at(&Spanned::new(span, ()), cause))
    }
}

impl Directory {
    fn holds(&self, path: &Absolute) -> bool {
        beneath(path.0.as_bytes(), self.path.get_ref().0.as_bytes()).is_some()
    }
}
