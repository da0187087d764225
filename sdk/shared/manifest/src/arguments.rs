//! The patterns to which a manifest holds a program's arguments.
//!
//! `*` stands for any text, and `\*` for an asterisk. In a [path pattern](is_path_pattern), `*`
//! stands only for plain file names, so that it can neither leave its directory nor add a command.

use alloc::string::String;
use alloc::vec::Vec;

use crate::path::{beneath, names, normalize};
use crate::rules::is_served;
use crate::{Access, Manifest, MountSource, Place};

/// The pattern that, in the last place, allows any further arguments.
pub const MORE_ARGUMENTS: &str = "...";

/// Variables through which a loader, a shell or an interpreter takes code or options, or finds the
/// files that do.
const COMMANDING_VARIABLES: &str = "BASH_ENV BASH_FUNC_a%% CLASSPATH ENV GCONV_PATH GLIBC_TUNABLES \
    HOME JAVA_TOOL_OPTIONS JDK_JAVA_OPTIONS _JAVA_OPTIONS LD_AUDIT LD_DEBUG LD_LIBRARY_PATH \
    LD_PRELOAD LUA_INIT NODE_OPTIONS NODE_PATH OPENSSL_CONF PATH PERL5DB PERL5LIB PERL5OPT PS4 \
    PYTHONHOME PYTHONINSPECT PYTHONPATH PYTHONSTARTUP PYTHONWARNINGS RUBYLIB RUBYOPT SHELLOPTS \
    SSLKEYLOGFILE";

impl<'a> Manifest<'a> {
    /// Fails with the index of the first of `arguments` that is wrong, missing or one too many.
    pub fn check_arguments(&self, arguments: &[impl AsRef<[u8]>]) -> Result<(), usize> {
        let (patterns, allows_more) = match self.arguments.split_last() {
            Some((&MORE_ARGUMENTS, patterns)) => (patterns, true),
            _ => (&self.arguments[..], false),
        };
        let pairs = patterns.iter().zip(arguments);
        let good = pairs.take_while(|(pattern, it)| matches(pattern, it.as_ref()));
        let good = good.count();
        let is_whole = good == patterns.len() && (allows_more || good == arguments.len());
        is_whole.then_some(()).ok_or(good)
    }

    /// Whether Linux can choose an argument that could command the program, such as an option or
    /// a line of SQL, or a variable that is known to do the same.
    pub fn has_open_arguments(&self) -> bool {
        !self.pins() || self.open_argument().is_some() || self.open_variable().is_some()
    }

    /// A variable that Linux may supply, and that is known to command programs.
    pub fn open_variable(&self) -> Option<&'static str> {
        let mut known = COMMANDING_VARIABLES.split_whitespace();
        known.find(|name| self.passes(name.as_bytes()))
    }

    /// The first pattern that lets Linux choose more than a file in a directory that the manifest
    /// names.
    pub fn open_argument(&self) -> Option<&'a str> {
        let is_open = |pattern: &&str| match &pieces(pattern)[..] {
            [start, rest @ ..] if !rest.is_empty() => {
                let is_one_path = rest.iter().all(|it| is_plain(it.as_bytes()));
                !(is_one_path && self.confines(start))
            }
            _ => *pattern == MORE_ARGUMENTS,
        };
        self.arguments.iter().copied().find(is_open)
    }

    /// Whether `start` begins a path, perhaps after `--option=`, in a directory that is wholly
    /// protected, in memory or Linux's. In any other, Linux would choose whether it sees the data.
    fn confines(&self, start: &str) -> bool {
        let path = match start.split_once('=') {
            Some((option, value)) if is_plain(option.as_bytes()) && !option.contains('/') => value,
            _ => start,
        };
        // With a space in it, say, the text could be a command that ends in another directory.
        let Some((directory, _)) = path.rsplit_once('/').filter(|_| is_plain(path.as_bytes()))
        else {
            return false;
        };
        if !directory.starts_with('/') && !path.starts_with("./") {
            return false;
        }
        let base = self.directory.unwrap_or("/");
        let directory = normalize(base.as_bytes(), directory.as_bytes());
        let is_held = |tree: &str| beneath(tree.as_bytes(), &directory).is_some();
        let holds_mount = |in_memory: bool| {
            let mut held = self.mounts.iter().filter(|it| is_held(it.path));
            held.any(|it| matches!(it.source, MountSource::Memory { .. }) == in_memory)
        };
        let holds_protected = self.protected.iter().any(|it| is_held(it.path));
        let mut granted = self.readable.iter().chain(&self.writable);
        match self.place(&directory) {
            Place::Protected(..) => true,
            Place::Memory(..) => {
                !(holds_protected || holds_mount(false) || granted.any(|it| is_held(it)))
            }
            Place::Renamed(..) | Place::Plain(Access::Read | Access::Write) => {
                // The runtime's devices are writable too, but are no directories of Linux's.
                !(holds_protected || holds_mount(true) || is_served(&directory))
            }
            _ => false,
        }
    }
}

/// Whether the pattern's first `*` follows a slash in the same word.
pub fn is_path_pattern(pattern: &str) -> bool {
    matches!(&pieces(pattern)[..], [start, _, ..] if ends_in_path(start))
}

fn ends_in_path(text: &str) -> bool {
    let last_word = text.rsplit(char::is_whitespace).next();
    last_word.is_some_and(|word| word.contains('/'))
}

/// Whether `text` is made of slashes and of characters that mean nothing to a shell.
fn is_plain(text: &[u8]) -> bool {
    let is_plain = |it: &u8| it.is_ascii_alphanumeric() || !it.is_ascii() || b"._-/".contains(it);
    text.iter().all(is_plain)
}

/// The fixed texts before, between and after a pattern's wildcards.
fn pieces(pattern: &str) -> Vec<String> {
    let mut pieces: Vec<String> = Vec::new();
    for piece in pattern.split('*') {
        match pieces.last_mut() {
            Some(last) if last.ends_with('\\') => {
                last.pop();
                last.extend(["*", piece]);
            }
            _ => pieces.push(piece.into()),
        }
    }
    pieces
}

pub(crate) fn matches(pattern: &str, text: &[u8]) -> bool {
    let pieces = pieces(pattern);
    let [first, middle @ .., last] = &pieces[..] else {
        return text == pieces[0].as_bytes();
    };
    let rest = text.strip_prefix(first.as_bytes());
    let Some(mut rest) = rest.and_then(|it| it.strip_suffix(last.as_bytes())) else {
        return false;
    };
    let is_path = ends_in_path(first);
    let fits = |chosen: &[u8]| !is_path || is_plain(chosen);
    for piece in middle.iter().filter(|it| !it.is_empty()) {
        let mut places = rest.windows(piece.len());
        match places.position(|it| it == piece.as_bytes()) {
            Some(start) if fits(&rest[..start]) => rest = &rest[start + piece.len()..],
            _ => return false,
        }
    }
    let climbs = |slash: usize| names(&text[slash..]).any(|name| name == b"..");
    fits(rest) && !(is_path && first.rfind('/').is_some_and(climbs))
}
