//! Splits a record's text into fields, and undoes the kernel's encodings.

use veil_abi::log::LOG_TYPE_ARGV;

use super::types::EXECVE;

/// Fields that the kernel writes in quotes, or in hex if they hold unusual bytes.
const ENCODED: [&str; 12] = [
    "comm",
    "cwd",
    "data",
    "dir",
    "exe",
    "key",
    "name",
    "ocomm",
    "path",
    "proctitle",
    "strings",
    "watch",
];

pub struct Field<'a> {
    pub name: &'a str,
    /// `None` for the kernel's `(null)`.
    pub value: Option<Vec<u8>>,
}

/// Also says whether the fields are all that the text holds.
pub fn parse(kind: u16, mut text: &[u8]) -> (Vec<Field<'_>>, bool) {
    let (mut fields, mut is_all) = (Vec::new(), true);
    while !text.is_empty() {
        // A program's message comes last, and may hold anything, further quotes included.
        if let Some(message) = text
            .strip_prefix(b"msg='")
            .and_then(|m| m.strip_suffix(b"'"))
        {
            let (name, value) = ("msg", Some(message.to_vec()));
            fields.push(Field { name, value });
            break;
        }
        let end = text.iter().position(|&byte| byte == b' ');
        let (word, rest) = text.split_at(end.unwrap_or(text.len()));
        match field(kind, word) {
            Some(field) => fields.push(field),
            None => is_all &= word.is_empty(),
        }
        text = rest.get(1..).unwrap_or_default();
    }
    (fields, is_all)
}

fn field(kind: u16, word: &[u8]) -> Option<Field<'_>> {
    let (name, value) = word.split_at(word.iter().position(|&byte| byte == b'=')?);
    let (name, value) = (str::from_utf8(name).ok()?, &value[1..]);
    let is_argument = [EXECVE, LOG_TYPE_ARGV].contains(&kind) && argument(name).is_some();
    let value = match value {
        [b'"', quoted @ .., b'"'] => Some(quoted.to_vec()),
        _ if !is_argument && !ENCODED.contains(&name) => Some(value.to_vec()),
        b"(null)" => None,
        _ => Some(hex::decode(value).unwrap_or_else(|_| value.to_vec())),
    };
    Some(Field { name, value })
}

/// The numbers in `a3`, or in `a3[1]` for a piece of a long argument. Veil's records have `arg3`,
/// since outside EXECVE records ausearch takes `a3` for a number.
fn argument(name: &str) -> Option<(usize, usize)> {
    let name = name.strip_prefix("arg").or(name.strip_prefix('a'))?;
    let (number, piece) = match name.strip_suffix(']') {
        Some(name) => name.split_once('[')?,
        None => (name, "0"),
    };
    Some((number.parse().ok()?, piece.parse().ok()?))
}

/// Joins the fields of an exec's argument records. Gives nothing unless they are all there.
pub fn argv<'a>(fields: impl Iterator<Item = &'a Field<'a>>) -> Option<Vec<Vec<u8>>> {
    let (mut argv, mut argc, mut pieces) = (Vec::<Vec<u8>>::new(), None, 0);
    for Field { name, value } in fields {
        let value = value.as_deref()?;
        match argument(name) {
            Some((number, 0)) if number == argv.len() => {
                argv.push(value.to_vec());
                pieces = 1;
            }
            Some((number, piece))
                if argv.len().checked_sub(1) == Some(number) && piece == pieces =>
            {
                argv[number].extend(value);
                pieces += 1;
            }
            Some(_) => return None,
            None if *name == "argc" => argc = str::from_utf8(value).ok()?.parse().ok(),
            None => {}
        }
    }
    (argc == Some(argv.len())).then_some(argv)
}
