//! Gathers the files that a manifest must pin, as Linux and glibc's loader would find them, without
//! running anything.

mod digest;
mod needs;
mod root;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use veil_manifest::Hash;

use crate::commands::say;
use crate::files::Limit;
use digest::Digest;
use needs::{Needs, script_line};
pub use root::Root;
use root::normal;

/// Built into Debian's loader, and then into those of other distributions.
const DEFAULT_FOLDERS: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib",
    "/usr/lib",
    "/lib64",
    "/usr/lib64",
];
/// A library in a folder that is listed there is found only through the loader's cache.
const LOADER_CONFIGURATION: &str = "/etc/ld.so.conf.d";
const LOADER_CACHE: &str = "/etc/ld.so.cache";
const CURE: &str = "name its folder with --env LD_LIBRARY_PATH=DIR";

pub struct Pins<'a> {
    root: &'a Root,
    /// The program's `PATH` and `LD_LIBRARY_PATH`.
    program_path: &'a str,
    library_path: &'a str,
    pub hashes: BTreeMap<String, Hash>,
    /// The real path of each pinned one that leads through a link. Both are pinned.
    pub links: BTreeMap<String, String>,
    /// The files that get a hash tree.
    pub large: BTreeMap<Hash, Digest>,
    /// The names of the libraries in pinned trees.
    offered: BTreeSet<String>,
    /// Each library that a file in a tree needs and the loader would not find, with one such file.
    missing: BTreeMap<String, String>,
}

impl<'a> Pins<'a> {
    pub fn new(root: &'a Root, program_path: &'a str, library_path: &'a str) -> Self {
        Self {
            root,
            program_path,
            library_path,
            hashes: BTreeMap::new(),
            links: BTreeMap::new(),
            large: BTreeMap::new(),
            offered: BTreeSet::new(),
            missing: BTreeMap::new(),
        }
    }

    /// The guest's path of a program that is named as in a shell.
    pub fn find_program(&self, name: &str) -> Result<String> {
        let folders = self.program_path.split(':').filter(|_| !name.contains('/'));
        let candidates = folders.map(|folder| normal(&format!("{folder}/{name}")));
        let mut candidates = candidates.chain(self.root.guest_path(name));
        let found = candidates.find(|path| self.root.locate(path).is_file());
        found.with_context(|| format!("cannot find {name} among the guest's files"))
    }

    /// Pins a program, and all that it needs in order to start.
    pub fn add_program(&mut self, path: &str) -> Result<()> {
        if self.hashes.contains_key(path) {
            return Ok(());
        }
        let cause = || format!("{path} is neither an x86-64 ELF file nor a script");
        let bytes = read_code(&self.root.locate(path))?;
        ensure!(!bytes.is_empty(), cause());
        self.pin(path, &bytes)?;
        match script_line(&bytes).as_deref() {
            Some([interpreter, arguments @ ..]) => {
                if let (true, [command]) = (interpreter.ends_with("/env"), arguments) {
                    self.add_program(&self.find_program(command)?)?;
                }
                self.add_program(&normal(interpreter))
            }
            _ => {
                let needs = Needs::of_elf(&bytes);
                match self
                    .add_libraries(path, needs.with_context(cause)?)?
                    .first()
                {
                    Some((name, user)) => bail!("cannot pin {name}, which {user} needs: {CURE}"),
                    None => Ok(()),
                }
            }
        }
    }

    /// Pins a file or all in a directory, with the libraries of those that are ELF files.
    pub fn add_tree(&mut self, path: &str) -> Result<()> {
        self.add_beneath(path, &mut Vec::new())
    }

    /// Names the libraries that files in trees lack. A program may never load those files. It may also
    /// load a pinned library by its path first, as Java does, and that then serves.
    pub fn report_missing(&self) {
        for (name, user) in &self.missing {
            if !self.offered.contains(name) {
                say(format_args!(
                    "left out {name}, which {user} needs: if that is used, {CURE}"
                ));
            }
        }
    }

    fn add_beneath(&mut self, path: &str, parents: &mut Vec<PathBuf>) -> Result<()> {
        let place = self.root.locate(path);
        if !place.is_dir() {
            if let Some(needs) = Needs::of_elf(&self.add_file(path)?) {
                self.offered.extend(needs.name.clone());
                let missing = self.add_libraries(path, needs)?;
                self.missing.extend(missing);
            }
            return Ok(());
        }
        if parents.contains(&place) {
            return Ok(());
        }
        let entries = fs::read_dir(&place);
        let entries = entries.with_context(|| cannot_read(&place))?;
        parents.push(place);
        for entry in entries {
            let name = entry?.file_name();
            let child = name.to_str().map(|name| normal(&format!("{path}/{name}")));
            let is_usable = |child: &String| {
                let place = self.root.locate(child);
                place.is_file() || place.is_dir()
            };
            match child.filter(is_usable) {
                Some(child) => self.add_beneath(&child, parents)?,
                None => say(format_args!("left out {name:?} in {path}")),
            }
        }
        parents.pop();
        Ok(())
    }

    /// Returns the contents of a program or library. Data is only hashed, and may have any size.
    fn add_file(&mut self, path: &str) -> Result<Vec<u8>> {
        let code = read_code(&self.root.locate(path))?;
        self.pin(path, &code)?;
        Ok(code)
    }

    /// `code` is the file's contents, or empty if it has yet to be read.
    fn pin(&mut self, path: &str, code: &[u8]) -> Result<()> {
        let real = self.root.resolve(path).into_os_string().into_string().ok();
        let real = real.with_context(|| format!("{path} leads to a path that is not UTF-8"))?;
        if !self.hashes.contains_key(&real) {
            let place = self.root.locate(path);
            let digest = match code.is_empty() {
                true => File::open(&place).and_then(Digest::of),
                false => Digest::of(code),
            };
            let digest = digest.with_context(|| cannot_read(&place))?;
            self.hashes.insert(real.clone(), digest.hash);
            if digest.needs_tree() {
                self.large.insert(digest.hash, digest);
            }
        }
        if real != path {
            self.hashes.insert(path.into(), self.hashes[&real]);
            self.links.insert(path.into(), real);
        }
        Ok(())
    }

    /// Breadth first, and each name once, as the loader does. Returns the names that it did not find,
    /// each with the file that needs it.
    fn add_libraries(&mut self, path: &str, needs: Needs) -> Result<Vec<(String, String)>> {
        let (mut loaded, mut missing) = (BTreeSet::new(), Vec::new());
        if let Some(interpreter) = &needs.interpreter {
            let own = Needs::of_elf(&self.add_file(&normal(interpreter))?);
            loaded.extend(own.and_then(|it| it.name));
            // musl's loader is its C library.
            loaded.extend(interpreter.contains("ld-musl").then(|| "libc.so".into()));
        }
        // A program's $ORIGIN is where it really is. A library's is where the loader found it.
        let real = self.links.get(path).filter(|_| needs.interpreter.is_some());
        let path = &real.map_or(path, |it| it).to_owned();
        let mut pending = VecDeque::from([(path.to_owned(), needs, Vec::new())]);
        while let Some((user, needs, inherited)) = pending.pop_front() {
            let rpath = [folders(needs.rpath.as_deref(), &user), inherited].concat();
            let mut search = match &needs.runpath {
                Some(_) => Vec::new(),
                None => rpath.clone(),
            };
            search.extend(folders(Some(self.library_path), path));
            search.extend(folders(needs.runpath.as_deref(), &user));
            search.extend(DEFAULT_FOLDERS.map(String::from));
            for name in needs.libraries {
                if loaded.insert(name.clone()) {
                    let found = self.add_library(&name, &search);
                    match found.with_context(|| format!("cannot pin {name}, which {user} needs"))? {
                        Some((library, needs)) => {
                            pending.push_back((library, needs, rpath.clone()))
                        }
                        None => missing.push((name, user.clone())),
                    }
                }
            }
        }
        Ok(missing)
    }

    fn add_library(&mut self, name: &str, search: &[String]) -> Result<Option<(String, Needs)>> {
        let find_in = |folders: &[String]| {
            folders.iter().find_map(|folder| {
                let path = normal(Path::new(folder).join(name).to_str()?);
                let needs = Needs::of_elf(&read_code(&self.root.locate(&path)).ok()?)?;
                Some((path, needs))
            })
        };
        let found = match find_in(search) {
            Some(found) => found,
            None => {
                let Some(found) = find_in(&self.configured_folders()) else {
                    return Ok(None);
                };
                self.add_file(LOADER_CACHE)?;
                found
            }
        };
        self.add_file(&found.0)?;
        Ok(Some(found))
    }

    fn configured_folders(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root.locate(LOADER_CONFIGURATION));
        let lists = entries.into_iter().flatten().flatten().map(|it| it.path());
        let lists = BTreeSet::from_iter(lists).into_iter();
        let text =
            Vec::from_iter(lists.filter_map(|it| Limit::TEXT.read_text(&it).ok())).join("\n");
        let lines = text.lines().filter(|line| line.starts_with('/'));
        lines.map(String::from).collect()
    }
}

/// The contents of an ELF file or a script. Of any other file it returns `None`.
fn read_code(place: &Path) -> Result<Vec<u8>> {
    let is_special = place.exists() && !place.is_file();
    ensure!(!is_special, "{} is not a regular file", place.display());
    let mut start = Vec::new();
    let read = File::open(place).and_then(|file| file.take(4).read_to_end(&mut start));
    read.with_context(|| cannot_read(place))?;
    match start == b"\x7fELF" || start.starts_with(b"#!") {
        true => Limit::LARGE.read(place),
        false => Ok(Vec::new()),
    }
}

fn cannot_read(place: &Path) -> String {
    format!("cannot read {}", place.display())
}

/// The folders of a search path, as the file at `user` means them.
fn folders(list: Option<&str>, user: &str) -> Vec<String> {
    let origin = normal(&format!("{user}/.."));
    let list = list.unwrap_or_default().replace("${ORIGIN}", "$ORIGIN");
    let folders = list.split(':').map(|it| it.replace("$ORIGIN", &origin));
    folders.filter(|it| it.starts_with('/')).collect()
}
