//! The first serial port, where the firmware and the kernel write.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::mem;
use std::sync::{Arc, Mutex};

use veil_agent_protocol::BOOT_FAILED;

const KEPT_LINES: usize = 80;
const LONGEST_LINE: usize = 1000;

const PANIC: &str = "Kernel panic - not syncing: ";
/// After these, Linux spins or sleeps for ever and tells the hypervisor nothing.
const LAST_WORDS: [&str; 2] = ["---[ end Kernel panic", "reboot: System halted"];

/// The end of what a stream has said, made safe for a terminal.
#[derive(Clone, Default)]
pub struct Transcript(Arc<Mutex<Tail>>);

#[derive(Default)]
struct Tail {
    lines: VecDeque<String>,
    unfinished: Vec<u8>,
    panic: Option<String>,
    boot_failure: Option<String>,
}

impl Transcript {
    /// Reads `source` to its end, calling `halted` if Linux says that it has stopped. A `copy` that
    /// cannot be written is given up, and its error returned at the end.
    pub fn record(
        &self,
        mut source: impl Read,
        copy: Option<&File>,
        halted: impl Fn(),
    ) -> io::Result<()> {
        let mut copied = Ok(());
        let mut buffer = [0; 4096];
        while let Ok(size @ 1..) = source.read(&mut buffer) {
            if let (Some(mut file), Ok(())) = (copy, &copied) {
                copied = file.write_all(&buffer[..size]);
            }
            if self.0.lock().unwrap().add(&buffer[..size]) {
                halted();
            }
        }
        copied
    }

    pub fn text(&self) -> String {
        let tail = self.0.lock().unwrap();
        let unfinished = printable(&tail.unfinished);
        let lines = tail.lines.iter().chain([&unfinished]);
        let lines = lines.filter(|line| !line.is_empty());
        lines.map(|line| format!("\n  {line}")).collect()
    }

    /// The reason that the kernel gave, if it has panicked.
    pub fn panic(&self) -> Option<String> {
        self.0.lock().unwrap().panic.clone()
    }

    /// The first reason that the guest gave, if it has given up its boot.
    pub fn boot_failure(&self) -> Option<String> {
        self.0.lock().unwrap().boot_failure.clone()
    }
}

impl Tail {
    /// Says whether Linux's last words were among `bytes`.
    fn add(&mut self, bytes: &[u8]) -> bool {
        let mut halted = false;
        for &byte in bytes {
            if byte == b'\n' {
                halted |= self.finish_line();
            } else if self.unfinished.len() < LONGEST_LINE {
                self.unfinished.push(byte);
            }
        }
        halted
    }

    fn finish_line(&mut self) -> bool {
        let line = printable(&mem::take(&mut self.unfinished));
        let message = without_timestamp(&line);
        if let Some(reason) = message.strip_prefix(PANIC) {
            self.panic = Some(reason.into());
        }
        if let Some(reason) = line.strip_prefix(BOOT_FAILED) {
            self.boot_failure.get_or_insert_with(|| reason.into());
        }
        let halted = LAST_WORDS.iter().any(|words| message.starts_with(words));
        if self.lines.len() == KEPT_LINES {
            self.lines.pop_front();
        }
        self.lines.push_back(line);
        halted
    }
}

fn without_timestamp(line: &str) -> &str {
    let stamped = line.strip_prefix('[').and_then(|it| it.split_once("] "));
    stamped.map_or(line, |(_, message)| message)
}

/// The guest is trusted less than the terminal, so its control codes are spelt out.
fn printable(line: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(line.trim_ascii_end()).chars() {
        match character {
            '\t' | '\\' | '\'' | '"' => text.push(character),
            _ => text.extend(character.escape_debug()),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn record(bytes: &[u8]) -> (Transcript, bool) {
        let (transcript, halted) = (Transcript::default(), Cell::new(false));
        transcript.record(bytes, None, || halted.set(true)).unwrap();
        (transcript, halted.get())
    }

    #[test]
    fn control_codes_never_reach_the_terminal() {
        let (transcript, _) = record("\x1b]0;x\x07 é\rb\u{9b}\u{202e}\r\n\x1b[2J".as_bytes());
        let expected = "\n  \\u{1b}]0;x\\u{7} é\\rb\\u{9b}\\u{202e}\n  \\u{1b}[2J";
        assert_eq!(transcript.text(), expected);
    }

    #[test]
    fn a_flood_leaves_a_bounded_tail_and_the_panic() {
        let flood = format!("{}\n", "x".repeat(5000)).repeat(200);
        let text = format!("[    1.5] {PANIC}no init\r\n{flood}last\n");
        let (transcript, halted) = record(text.as_bytes());
        assert!(transcript.text().len() < KEPT_LINES * (LONGEST_LINE + 3));
        assert!(transcript.text().ends_with("last"));
        assert_eq!(
            (transcript.panic(), halted),
            (Some("no init".into()), false)
        );
    }

    #[test]
    fn a_failed_boot_has_its_first_cause_and_a_mention_is_none() {
        let text = format!("app: {BOOT_FAILED}no\n{BOOT_FAILED}disk\r\n{BOOT_FAILED}unit\n");
        assert_eq!(record(text.as_bytes()).0.boot_failure().unwrap(), "disk");
    }

    #[test]
    fn a_halt_is_noticed_but_not_a_mention_of_one() {
        assert!(record(b"[    2.0] reboot: System halted\r\n").1);
        assert!(!record(b"[    2.0] audit: msg='reboot: System halted'\r\n").1);
    }
}
