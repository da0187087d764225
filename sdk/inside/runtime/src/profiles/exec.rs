//! Starts a program in this enclave.

use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use veil_family::Target;
use veil_manifest::path::names;

use crate::descriptors::handle::{self, Handle};
use crate::descriptors::{forward, report};
use crate::fs::node::{Node, Ref};
use crate::fs::nodes::pinned::Pinned;
use crate::fs::status::Stat;
use crate::fs::walk::{self, Found};
use crate::fs::{linux, mounts, paths};
use crate::memory::source::{Held, Label};
use crate::memory::user::Arg;
use crate::memory::{resize, user};
use crate::process::ending;
use crate::process::start::{self, Inputs, Loaded};
use crate::profiles::elf::{Contents, Elf};
use crate::profiles::watch;
use crate::sys::boot;
use crate::sys::errno::*;
use crate::sys::frame::Frame;

/// These four are Linux's.
const MAX_STRING: usize = 128 << 10;
const MAX_STRINGS: usize = 2 << 20;
const MAX_SCRIPT_LINE: usize = 256;
const MAX_SCRIPTS: usize = 5;
const PR_SET_NAME: u64 = 15;

pub struct Executable {
    source: Contents,
    /// Absolute, if that can be known.
    path: Vec<u8>,
}

impl Executable {
    pub fn open(path: &[u8]) -> Result<Self> {
        match walk::walk(AT_FDCWD, path, true)? {
            Found::Outer(outer) if boot::pins() => {
                Err(paths::deny_if_present(__NR_execve.into(), &outer.path))
            }
            Found::Outer(outer) if outer.is_as_given => Self::plain(path),
            Found::Outer(outer) => Self::plain(&mounts::in_linux(&outer.path).0),
            Found::Inside(inside) => Self::inside(&inside.node.ok_or(ENOENT)?),
        }
    }

    fn inside(node: &Ref) -> Result<Self> {
        match (node.as_a::<Pinned>(), node.target()) {
            (Some(pinned), _) => Self::pinned(pinned),
            (_, Target::Node(id)) if node.format() == S_IFREG && !boot::pins() => {
                node.check(X_OK)?;
                let path = node.path().unwrap_or_default();
                let label = Label {
                    path: path.clone(),
                    ..Label::default()
                };
                let (pages, size) = (Arc::new(Held::new(false, label, |_| Ok(id))?), node.size()?);
                Ok(Self {
                    source: Contents { pages, size },
                    path,
                })
            }
            _ => Err(EACCES),
        }
    }

    pub fn pinned(file: &Pinned) -> Result<Self> {
        let (handle, path) = (file.open(O_CLOEXEC)?, file.path()?);
        let (pages, size) = (file.pages(handle.descriptor())?, file.size()?);
        let path = boot::manifest().real_path(&path).map_or(path, Vec::from);
        Ok(Self {
            source: Contents { pages, size },
            path,
        })
    }

    pub fn plain(path: &[u8]) -> Result<Self> {
        handle::on_path(__NR_access, path, [X_OK.into(), 0])?;
        let file = Handle::open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC)?;
        let status = Stat::of_linuxs(file.descriptor())?;
        require(status.is(S_IFREG), EACCES)?;
        require((1..1 << 40).contains(&status.size), ENOEXEC)?;
        let pages = linux::pages(file.descriptor(), &status, 0..status.size)?;
        let path = Some(pages.label().path)
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| path.into());
        Ok(Self {
            source: Contents {
                pages,
                size: status.size,
            },
            path,
        })
    }

    /// The interpreter on its `#!` line, and that one's argument if there is one.
    fn script_words(&self) -> Result<Option<Vec<Vec<u8>>>> {
        let mut start = [0; MAX_SCRIPT_LINE];
        self.source.read_at(0, &mut start)?;
        let Some(rest) = start.strip_prefix(b"#!") else {
            return Ok(None);
        };
        let line = rest.split(|it| b"\n\0".contains(it)).next();
        let line = line.unwrap_or_default().trim_ascii();
        let words = line.splitn(2, |it| b" \t".contains(it));
        let words = Vec::from_iter(words.map(|it| it.trim_ascii().to_vec()));
        (!line.is_empty()).then_some(Some(words)).ok_or(ENOEXEC)
    }
}

/// All that could fail and leave the old program running has been done.
pub struct Ready {
    program: Elf,
    interpreter: Option<Elf>,
    path: Vec<u8>,
    /// The path as it was asked for.
    name: Vec<u8>,
    inputs: Inputs,
}

impl Ready {
    pub fn new(mut file: Executable, name: Vec<u8>, mut inputs: Inputs) -> Result<Self> {
        let mut script = name.clone();
        let mut scripts = 0;
        while let Some(mut words) = file.script_words()? {
            scripts += 1;
            if scripts > MAX_SCRIPTS {
                return Err(ELOOP);
            }
            file = Executable::open(&words[0])?;
            let interpreter = words[0].clone();
            words.push(core::mem::replace(&mut script, interpreter));
            inputs.arguments.splice(..1, words);
        }
        let program = Elf::new(file.source)?;
        let open = |path: Vec<u8>| Elf::new(Executable::open(&path)?.source).map_err(|_| ELIBBAD);
        Ok(Self {
            interpreter: program.interpreter()?.map(open).transpose()?,
            program,
            path: file.path,
            name,
            inputs,
        })
    }

    pub fn start(self, frame: &mut Frame) -> Result<()> {
        let program = self.program.load_as_program()?;
        resize::set_break(program.end);
        let interpreter = self.interpreter.map(Elf::load_as_interpreter).transpose()?;
        let short_name = handle::terminated(names(&self.name).next_back().unwrap_or_default());
        let mut args = [Arg::Value(PR_SET_NAME), Arg::In(&short_name)];
        let _ = forward::own(__NR_prctl, &mut args);
        watch::loaded(&self.path, program.bias);
        let loaded = Loaded {
            entry: interpreter.as_ref().unwrap_or(&program).entry,
            program_entry: program.entry,
            headers: program.headers,
            header_count: program.header_count,
            interpreter_base: interpreter.map_or(0, |it| it.bias),
            name: &self.name,
            path: &self.path,
            direct_call: 0,
        };
        start::enter(frame, &loaded, &self.inputs)
    }
}

/// `execveat`, with the addresses of its arguments and environment.
pub fn replace(frame: &mut Frame, base: i32, path: u64, lists: [u64; 2], flags: u32) -> Result {
    if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
        return Err(EINVAL);
    }
    let mut name = walk::read(path)?;
    if name.is_empty() && flags & AT_EMPTY_PATH == 0 {
        return Err(ENOENT);
    }
    if base != AT_FDCWD && !name.starts_with(b"/") {
        let slash = if name.is_empty() { "" } else { "/" };
        name.splice(..0, format!("/proc/self/fd/{base}{slash}").bytes());
    }
    let file = Executable::open(&name)?;
    let mut room = MAX_STRINGS;
    let mut inputs = Inputs {
        arguments: read_strings(lists[0], &mut room)?,
        environment: read_strings(lists[1], &mut room)?,
    };
    if inputs.arguments.is_empty() {
        inputs.arguments.push(Vec::new());
    }
    // A reader of the log has neither this process's folder nor its descriptors.
    let is_clear = name.starts_with(b"/") && !name.starts_with(b"/proc/") && !boot::pins();
    let logged = if is_clear { &name } else { &file.path }.clone();
    let ready = Ready::new(file, name, inputs)?;
    report::log_exec(&logged)?;
    start::clear_for_exec(frame);
    if ready.start(frame).is_err() {
        ending::kill(SIGSEGV);
    }
    Ok(0)
}

fn read_strings(mut list: u64, room: &mut usize) -> Result<Vec<Vec<u8>>> {
    let mut strings = Vec::new();
    while list != 0
        && let address @ 1.. = user::get(list)?
    {
        let string = match user::string(address, MAX_STRING) {
            Err(ENAMETOOLONG) => Err(E2BIG),
            other => other,
        }?;
        let size = string.len() + 1 + size_of::<u64>();
        *room = room.checked_sub(size).ok_or(E2BIG)?;
        strings.push(string);
        list += size_of::<u64>() as u64;
    }
    Ok(strings)
}
