//! Waits for the end of systemd's boot, which one unit can put off for ever.

use std::io::Write;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Longer than systemd lets a unit take by default.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Returns when the boot is over or is stuck, and says in that case which units hold it up.
pub fn await_boot(mut messages: impl Write) {
    let message = match unfinished_units() {
        Ok(units) if units.is_empty() => return,
        Ok(units) => format!("going on without {}: not started yet", units.join(", ")),
        Err(error) => format!("going on without waiting for the boot: {error:#}"),
    };
    let _ = messages.write_all(format!("veil: {message}\n").as_bytes());
}

fn unfinished_units() -> Result<Vec<String>> {
    let mut waiter = Command::new("systemctl");
    let waiter = waiter.args(["is-system-running", "--wait"]);
    let mut waiter = waiter.stdout(Stdio::null()).spawn().context("systemctl")?;
    let (started, mut looked) = (Instant::now(), Instant::now());
    while waiter.try_wait()?.is_none() {
        thread::sleep(POLL_INTERVAL);
        if looked.elapsed() < LOOK_INTERVAL {
            continue;
        }
        let units = running_jobs(&systemctl(&["list-jobs", "--no-legend"])?);
        let is_stuck = || !units.is_empty() && units.iter().all(|it| keeps_restarting(it));
        if started.elapsed() >= LONGEST_WAIT || is_stuck() {
            waiter.kill().and_then(|()| waiter.wait())?;
            return Ok(units);
        }
        looked = Instant::now();
    }
    Ok(Vec::new())
}

/// Takes lines of `JOB UNIT TYPE STATE`. All other jobs wait for these.
fn running_jobs(list: &str) -> Vec<String> {
    let unit = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, unit, _, "running"] => Some(unit.into()),
        _ => None,
    };
    list.lines().filter_map(unit).collect()
}

fn keeps_restarting(unit: &str) -> bool {
    let count = systemctl(&["show", "--property=NRestarts", "--value", "--", unit]);
    count.is_ok_and(|it| it.trim().parse().is_ok_and(|count: u32| count >= 2))
}

fn systemctl(arguments: &[&str]) -> Result<String> {
    let output = Command::new("systemctl").args(arguments).output()?;
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
