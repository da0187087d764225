//! Writes a manifest for `veil run`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use sha2::{Digest, Sha256};
use veil_manifest::source::{MAX_TEXT, compile};
use veil_manifest::{MORE_ARGUMENTS, Profile};

use crate::commands::{print, say};
use crate::files::{self, Limit, Output};
use crate::pinning::{Pins, Root};

const MAX_MANIFEST: Limit = Limit::new("a manifest", MAX_TEXT);
const PROGRAM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(clap::Args)]
pub struct Options {
    /// A path in the guest, a name in its PATH, or a relative path on this machine
    program: String,

    /// Where this machine has what the guest has at /
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,

    /// Where this machine has what the guest has at /mnt/share
    #[arg(long, value_name = "DIR")]
    share: Option<PathBuf>,

    /// enclave, two-way or vault
    #[arg(long, value_name = "NAME")]
    profile: Option<Profile>,

    /// The directory that it starts in; by default /
    #[arg(long, value_name = "DIR")]
    start_in: Option<String>,

    /// Also pin a program that it runs, with that one's libraries; may be repeated, as may the next
    #[arg(long, value_name = "PROGRAM")]
    runs: Vec<String>,

    /// Also pin a file, or all files in a directory
    #[arg(long, value_name = "PATH")]
    pin: Vec<String>,

    /// Let it read a file or directory, whose contents Linux chooses
    #[arg(long, value_name = "PATH")]
    read: Vec<String>,

    /// Let it write there too, in the clear
    #[arg(long, value_name = "PATH")]
    write: Vec<String>,

    /// Encrypt a directory, under a KEY that is sealed (the default), portable, signer or provisioned
    #[arg(long, value_name = "DIR[=KEY]")]
    protect: Vec<String>,

    /// Set a variable, or without a value let Linux choose it
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,

    /// Write to FILE, not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Replace FILE even if it was edited, or is no manifest
    #[arg(long, requires = "output")]
    force: bool,

    /// The only arguments to allow, with * for any text; by default all are allowed
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let text = options.compose()?;
    compile(&text, None).map_err(|error| anyhow!(error.describe("the new manifest", &text)))?;
    if options.arguments.is_empty() {
        say("the manifest lets Linux choose the arguments: give them after -- to fix them");
    }
    let text = stamp(&text) + &text;
    let Some(file) = &options.output else {
        return print(text.trim_end());
    };
    let kind = "a manifest as veilctl wrote it";
    let output = Output::claim(file, options.force, MAX_MANIFEST, kind, |old| {
        let old = files::to_text(file, old).unwrap_or_default();
        let body = old.split_once('\n').map(|it| it.1);
        body.is_some_and(|body| old.starts_with(&stamp(body)))
    });
    output?.write(text.as_bytes())
}

/// The first line, which shows whether anyone has edited those below it.
fn stamp(text: &str) -> String {
    let hash = hex::encode(&Sha256::digest(text.trim_end())[..8]);
    format!("# From `veilctl enclave manifest`, which replaces it only while unedited ({hash}).\n")
}

impl Options {
    fn compose(&self) -> Result<String> {
        let root = Root {
            top: self.root.clone(),
            share: self.share.clone(),
        };
        let guest_path = |path: &str| {
            let found = root.guest_path(path);
            found.with_context(|| format!("{path} is outside --root and --share"))
        };
        let guest_paths = |paths: &[String]| -> Result<String> {
            let paths = Result::<Vec<_>>::from_iter(paths.iter().map(|it| guest_path(it)))?;
            Ok(list(&paths))
        };
        let passed = Vec::from_iter(self.env.iter().filter(|it| !it.contains('=')));
        let mut set = BTreeMap::from([("PATH", PROGRAM_PATH)]);
        set.retain(|name, _| passed.iter().all(|it| it != name));
        set.extend(self.env.iter().filter_map(|it| it.split_once('=')));

        let variable = |name, default| set.get(name).copied().unwrap_or(default);
        let library_path = variable("LD_LIBRARY_PATH", "");
        let mut pins = Pins::new(&root, variable("PATH", PROGRAM_PATH), library_path);
        let program = pins.find_program(&self.program)?;
        pins.add_program(&program)?;
        for other in &self.runs {
            pins.add_program(&pins.find_program(other)?)?;
        }
        for path in &self.pin {
            pins.add_tree(&guest_path(path)?)?;
        }

        let mut text = String::from("version = 1\n");
        if let Some(profile) = self.profile {
            writeln!(text, "profile = \"{profile}\"")?;
        }
        writeln!(text, "program = {}", quoted(&program))?;
        if let Some(directory) = &self.start_in {
            writeln!(text, "directory = {}", quoted(&guest_path(directory)?))?;
        }
        text += "# * stands for any text, and a last \"...\" for any further arguments.\n";
        match self.arguments.as_slice() {
            [] => writeln!(text, "arguments = {}", list(&[MORE_ARGUMENTS])),
            given => writeln!(text, "arguments = {}", list(given)),
        }?;
        text += "\n[environment]\n# Linux chooses the values of these.\n";
        writeln!(text, "pass = {}", list(&passed))?;
        for (name, value) in &set {
            writeln!(text, "set.{} = {}", quoted(name), quoted(value))?;
        }
        text += "\n# Linux can read and change these files and directories.\n[paths]\n";
        writeln!(text, "read = {}", guest_paths(&self.read)?)?;
        writeln!(text, "write = {}", guest_paths(&self.write)?)?;
        for directory in &self.protect {
            let (path, key) = directory.rsplit_once('=').unwrap_or((directory, "sealed"));
            let path = guest_path(path)?;
            let name = path.rsplit('/').next().unwrap_or_default();
            writeln!(text, "\n[[protected]]\npath = {}", quoted(&path))?;
            writeln!(text, "name = {}\nkey = {}", quoted(name), quoted(key))?;
        }
        text += "\n[pinned]\n";
        for (path, hash) in &pins.hashes {
            writeln!(text, "{} = \"{}\"", quoted(path), hex::encode(hash))?;
        }
        Ok(text)
    }
}

/// TOML reads JSON's strings, but for a bare DEL.
fn quoted(text: &str) -> String {
    let json = serde_json::Value::from(text).to_string();
    json.replace('\x7f', "\\u007f")
}

fn list(texts: &[impl AsRef<str>]) -> String {
    let items = Vec::from_iter(texts.iter().map(|it| quoted(it.as_ref())));
    format!("[{}]", items.join(", "))
}
