//! Runs other programs, and explains their failures.

use std::ffi::OsStr;
use std::iter;
use std::num::NonZero;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};

pub trait CommandExt {
    /// Runs with our own standard streams.
    fn run(&mut self) -> Result<()>;

    /// Runs quietly and returns standard output. A failure quotes all that the program printed.
    fn read(&mut self) -> Result<String>;

    /// The command line, for messages.
    fn describe(&self) -> String;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| cannot_start(self))?;
        ensure!(status.success(), "`{}` failed ({status})", self.describe());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output();
        let output = output.with_context(|| cannot_start(self))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        ensure!(
            output.status.success(),
            "`{}` failed ({}):\n{stdout}{}",
            self.describe(),
            output.status,
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        Ok(stdout.into_owned())
    }

    fn describe(&self) -> String {
        let words = iter::once(self.get_program()).chain(self.get_args());
        let words: Vec<_> = words.map(OsStr::to_string_lossy).collect();
        words.join(" ")
    }
}

pub fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}

/// The `-j` option that keeps every core busy.
pub fn jobs() -> String {
    format!("-j{}", cores())
}

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// Shares `items` among as many threads as there are cores.
pub fn for_each_in_parallel<T: Sync>(
    items: &[T],
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Result<()> {
    let share = |first| {
        items
            .iter()
            .skip(first)
            .step_by(cores())
            .try_for_each(&work)
    };
    thread::scope(|scope| {
        let threads = (0..cores()).map(|first| scope.spawn(move || share(first)));
        let mut threads = Vec::from_iter(threads).into_iter();
        threads.try_for_each(|thread| thread.join().expect("a worker panicked"))
    })
}
