//! auditd's raw format.

use std::fmt::Write;

use super::types;
use crate::record::Record;

/// auditd cuts its lines here too. ausearch would read the rest of a longer line as a new record.
const MAX_LINE: usize = 8937;

/// The record's line, without its end.
pub fn line(record: &Record) -> String {
    let (stamp, body) = record.split();
    let kind = types::auditd_name(record.header.kind);
    let mut line = format!("type={kind} msg=audit({}): ", stamp.unwrap_or_default());
    for chunk in body.utf8_chunks() {
        push_text(&mut line, chunk.valid());
        push_escaped(&mut line, chunk.invalid());
    }
    line.truncate(line.floor_char_boundary(MAX_LINE));
    if line.ends_with(' ') {
        line.pop();
    }
    line
}

fn push_text(line: &mut String, mut text: &str) {
    while let Some((place, control)) = text.char_indices().find(|&(_, c)| is_control(c)) {
        line.push_str(&text[..place]);
        match control {
            '\n' => line.push(' '),
            _ => push_escaped(line, control.encode_utf8(&mut [0; 4]).as_bytes()),
        }
        text = &text[place + control.len_utf8()..];
    }
    line.push_str(text);
}

/// Includes Unicode's line separators, and the marks that reorder text on a screen.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn push_escaped(line: &mut String, bytes: &[u8]) {
    for byte in bytes {
        write!(line, "\\x{byte:02x}").expect("a string can always grow");
    }
}
