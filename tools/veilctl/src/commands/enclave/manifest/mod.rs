//! Writes a manifest for `veil run`.

mod mounts;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use sha2::{Digest, Sha256};
use veil_manifest::source::{MAX_TEXT, compile, excerpt, trees_path};
use veil_manifest::tree::{self, Tree};
use veil_manifest::{Manifest, Profile};

use super::approve::approve_generated;
use crate::commands::{print, say};
use crate::files::{self, Limit, Output};
use crate::pinning::{Pins, Root};
use crate::project::{Project, ProjectOptions};
use mounts::MountOptions;

const MAX_MANIFEST: Limit = Limit::new("a manifest", MAX_TEXT);
const MAX_TREES: Limit = Limit::new("the hash trees of a manifest", 1 << 30);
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

    /// Encrypt a directory, under a KEY that is signer (the default), provisioned, portable or sealed
    #[arg(long, value_name = "DIR[=KEY]")]
    protect: Vec<String>,

    #[command(flatten)]
    mounts: MountOptions,

    /// Set a variable, or without a value let Linux choose it
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,

    /// Let it use an inherited file descriptor besides the standard streams
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u16).range(1..))]
    descriptor: Vec<u16>,

    /// Let it read standard input, which Linux chooses; otherwise that is empty
    #[arg(long)]
    stdin: bool,

    /// Give it Linux's /dev/shm and System V IPC, which Linux can read and change, in place of its own
    #[arg(long)]
    shared_memory: bool,

    /// Let it hand its own pipes, socket pairs and memfds to a program outside
    #[arg(long)]
    hand_out: bool,

    /// Protect a directory even though Linux can command the program through its arguments
    #[arg(long)]
    allow_open_arguments: bool,

    /// Write to FILE, not to standard output, and the hash trees of large files to FILE.trees
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Replace FILE even if it was edited, or is no manifest
    #[arg(long, requires = "output")]
    force: bool,

    /// Its arguments, by default none. Linux fills in a *, and a last ... allows any more
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(project: &ProjectOptions, options: &Options) -> Result<()> {
    let (text, trees) = options.compose()?;
    let compiled = compile(&text, None);
    let compiled = compiled.map_err(|error| anyhow!(error.describe("the new manifest", &text)))?;
    let manifest = Manifest::from_bytes(&compiled).expect("it was just compiled");
    if !manifest.protected.is_empty() && !options.allow_open_arguments {
        refuse_open_arguments(&manifest)?;
    }
    let text = stamp(&text) + &text;
    let project = (!manifest.protected.is_empty()).then(|| Project::open_or_default(project));
    let project = project.transpose()?;
    if project
        .as_ref()
        .is_some_and(|it| !it.exists() || options.output.is_none())
    {
        say(
            "its directories stay shut until a project runs `veilctl enclave approve --manifest FILE`",
        );
    }
    let Some(file) = &options.output else {
        if !manifest.trees.is_empty() {
            say("large files will be slow to open without FILE.trees, which only -o FILE writes");
        }
        return print(text.trim_end());
    };
    let kind = "a manifest as veilctl wrote it";
    let output = Output::claim(file, options.force, MAX_MANIFEST, kind, |old| {
        let old = files::to_text(file, old).unwrap_or_default();
        let body = old.split_once('\n').map(|it| it.1);
        body.is_some_and(|body| old.starts_with(&stamp(body)))
    });
    let output = output?;
    if !manifest.trees.is_empty() {
        let (path, kind) = (trees_path(file), "a manifest's hash trees");
        let is_ours = |old: &[u8]| old.starts_with(tree::MAGIC);
        Output::claim(&path, options.force, MAX_TREES, kind, is_ours)?.write(&trees)?;
    }
    output.write(text.as_bytes())?;
    let project = project.filter(Project::exists);
    project.map_or(Ok(()), |it| approve_generated(&it, file, &compiled))
}

/// Fails if Linux could command the program, and so could use its keys and secrets.
pub fn refuse_open_arguments(manifest: &Manifest) -> Result<()> {
    let (opening, cure) = match (manifest.open_argument(), manifest.open_variable()) {
        (Some(pattern), _) => (
            format!("the argument pattern `{}`", excerpt(pattern)),
            "fix the argument (\\* is a plain asterisk)",
        ),
        (_, Some(name)) => (format!("the variable {name}"), "set it or leave it out"),
        _ => return Ok(()),
    };
    bail!(
        "{opening} lets Linux command the program, and so reach its data; \
         {cure}, or pass --allow-open-arguments"
    )
}

/// The first line, which shows whether anyone has edited those below it.
fn stamp(text: &str) -> String {
    let hash = hex::encode(&Sha256::digest(text.trim_end())[..8]);
    format!("# From `veilctl enclave manifest`, which replaces it only while unedited ({hash}).\n")
}

impl Options {
    /// Returns the manifest, and the file of its hash trees.
    fn compose(&self) -> Result<(String, Vec<u8>)> {
        let root = Root {
            top: self.root.clone(),
            share: self.share.clone(),
        };
        let guest_path = |path: &str| {
            let found = root.guest_path(path);
            found.with_context(|| format!("{path} is outside --root and --share"))
        };
        let guest_paths =
            |paths: &[String]| Result::<Vec<_>>::from_iter(paths.iter().map(|it| guest_path(it)));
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
        pins.report_missing();

        let mut text = String::from("version = 1\n");
        if let Some(profile) = self.profile {
            writeln!(text, "profile = \"{profile}\"")?;
        }
        writeln!(text, "program = {}", quoted(&program))?;
        if let Some(directory) = &self.start_in {
            writeln!(text, "directory = {}", quoted(&guest_path(directory)?))?;
        }
        text += "# Linux fills in a *, and a last \"...\" allows any further arguments.\n";
        writeln!(text, "arguments = {}", list(&self.arguments))?;
        if self.stdin {
            text += "# Linux chooses what the program reads there.\nstdin = true\n";
        }
        if !self.descriptor.is_empty() {
            writeln!(text, "descriptors = {:?}", self.descriptor)?;
        }
        if self.shared_memory {
            text += "shared-memory = true\n";
        }
        if self.hand_out {
            text += "hand-out = true\n";
        }
        text += "\n[environment]\n# Linux chooses the values of these.\n";
        writeln!(text, "pass = {}", list(&passed))?;
        for (name, value) in &set {
            writeln!(text, "set.{} = {}", quoted(name), quoted(value))?;
        }
        text += "\n# Linux can read and change these files and directories.\n[paths]\n";
        let mut granted = Vec::new();
        for (key, paths) in [("read", &self.read), ("write", &self.write)] {
            let paths = guest_paths(paths)?;
            writeln!(text, "{key} = {}", list(&paths))?;
            granted.extend(paths);
        }
        for directory in &self.protect {
            let (path, key) = directory.rsplit_once('=').unwrap_or((directory, "signer"));
            let path = guest_path(path)?;
            let name = path.rsplit('/').next().unwrap_or_default();
            writeln!(text, "\n[[protected]]\npath = {}", quoted(&path))?;
            writeln!(text, "name = {}\nkey = {}", quoted(name), quoted(key))?;
            granted.push(path);
        }
        let defaults: &[&str] = match self.profile {
            Some(Profile::Vault) => &[],
            _ if self.shared_memory => &["/tmp"],
            _ => &["/tmp", "/dev/shm"],
        };
        let granted = Vec::from_iter(granted.iter().chain(pins.hashes.keys()).map(String::as_str));
        let mounts = self.mounts.lines(defaults, &granted)?;
        if !mounts.is_empty() {
            write!(
                text,
                "\n# Linux sees nothing of what is in memory.\n[mounts]\n{mounts}"
            )?;
        }
        let trees = describe_pins(&pins, &mut text)?;
        Ok((text, trees))
    }
}

/// Writes the tables on pinned files, and returns the file of their hash trees.
fn describe_pins(pins: &Pins, text: &mut String) -> Result<Vec<u8>> {
    if !pins.links.is_empty() {
        *text += "\n[links]\n";
    }
    for (path, real) in &pins.links {
        writeln!(text, "{} = {}", quoted(path), quoted(real))?;
    }
    if !pins.large.is_empty() {
        *text += "\n# The file with each of these hashes is checked against this root, block by block.\n[trees]\n";
    }
    let mut trees = tree::MAGIC.to_vec();
    for (hash, digest) in &pins.large {
        let Tree {
            size,
            root,
            position,
        } = Tree::build(digest.size, &digest.leaves, &mut trees);
        let [hash, root] = [hash, &root].map(hex::encode);
        writeln!(
            text,
            "{hash} = {{ size = {size}, root = \"{root}\", position = {position} }}"
        )?;
    }
    *text += "\n[pinned]\n";
    for (path, hash) in &pins.hashes {
        writeln!(text, "{} = \"{}\"", quoted(path), hex::encode(hash))?;
    }
    Ok(trees)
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
