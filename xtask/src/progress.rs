//! Shows a long step: as a bar on a terminal, and elsewhere as a line each minute.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use crate::process::{CommandExt, cannot_start};

const SPINNER: &str = "{spinner} {elapsed_precise} {wide_msg}";
const BAR: &str = "{spinner} {elapsed_precise} [{bar:30}] {percent:>3}% {wide_msg}";
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
const LINES_QUOTED_ON_FAILURE: usize = 60;

/// Runs `command` under `title`, showing only its latest line unless it fails.
pub fn step(title: &str, command: &mut Command) -> Result<()> {
    counted_step(title, None, command)
}

/// Like [`step`], with a bar if the number of lines that `command` will print is roughly known.
pub fn counted_step(title: &str, lines: Option<u64>, command: &mut Command) -> Result<()> {
    eprintln!("{title}");
    let bar = ProgressBar::with_draw_target(lines, indicatif::ProgressDrawTarget::stderr());
    let template = if lines.is_some() { BAR } else { SPINNER };
    bar.set_style(ProgressStyle::with_template(template)?.progress_chars("=> "));
    bar.enable_steady_tick(Duration::from_millis(200));

    let (reader, writer) = io::pipe()?;
    command.stdin(Stdio::null());
    command.stdout(writer.try_clone()?).stderr(writer);
    let mut child = command.spawn().with_context(|| cannot_start(command))?;
    // The command holds the pipe's writing end, which would keep the loop below from ending.
    command.stdout(Stdio::null()).stderr(Stdio::null());

    let mut tail = VecDeque::new();
    let mut reported = Instant::now();
    for line in BufReader::new(reader).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        bar.inc(1);
        bar.set_message(line.trim().to_owned());
        if bar.is_hidden() && reported.elapsed() >= REPORT_INTERVAL {
            reported = Instant::now();
            eprintln!("  {}: {}", HumanDuration(bar.elapsed()), line.trim());
        }
        if tail.len() == LINES_QUOTED_ON_FAILURE {
            tail.pop_front();
        }
        tail.push_back(line);
    }
    let status = child.wait()?;
    bar.finish_and_clear();
    if !status.success() {
        let tail = Vec::from(tail).join("\n");
        bail!("`{}` failed ({status}):\n{tail}", command.describe());
    }
    Ok(())
}
