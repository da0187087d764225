//! What `status` and `verify` print.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::{Value, json};
use veil_abi::log::{LogLoss, LogStatus};
use veil_log::settings::{FULL_POLICIES, MODES};

use crate::archive::BootSummary;

pub fn status(epoch: &[u8; 16], status: &LogStatus, as_json: bool) -> Result<()> {
    let mut out = io::stdout().lock();
    let epoch = hex::encode(epoch);
    let mode = name(&MODES, status.mode);
    let when_full = name(&FULL_POLICIES, status.when_full);
    let &LogStatus {
        first,
        next,
        used,
        capacity,
        ..
    } = status;
    if as_json {
        let report = json!({
            "epoch": epoch,
            "mode": mode,
            "when_full": when_full,
            "first": first,
            "next": next,
            "records": next - first,
            "used": used,
            "capacity": capacity,
            "full": status.pressure != 0,
            "lost": losses_json(status),
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    let percent = used * 100 / capacity;
    let full = if status.pressure != 0 { ", full" } else { "" };
    writeln!(out, "epoch      {epoch}")?;
    writeln!(out, "mode       {mode}")?;
    writeln!(out, "when full  {when_full}")?;
    writeln!(out, "records    {}", describe_range(first, next))?;
    writeln!(
        out,
        "used       {used} of {capacity} bytes ({percent}%{full})"
    )?;
    writeln!(out, "lost       {}", describe_losses(status))?;
    Ok(())
}

pub fn archive(boots: &[BootSummary], as_json: bool) -> Result<()> {
    let mut out = io::stdout().lock();
    if as_json {
        let boots: Vec<_> = boots.iter().map(boot_json).collect();
        return Ok(writeln!(out, "{:#}", json!({ "boots": boots }))?);
    }
    for boot in boots {
        let checkpoint = &boot.last_checkpoint;
        let (status, next) = (&checkpoint.status, checkpoint.position.sequence);
        writeln!(out, "epoch      {}", hex::encode(checkpoint.epoch))?;
        writeln!(out, "digest     {}", hex::encode(boot.digest))?;
        writeln!(out, "records    {}", describe_range(boot.first, next))?;
        writeln!(out, "lost       {}", describe_losses(status))?;
        if boot.first > 0 {
            let trimmed = describe_range(0, boot.first);
            writeln!(
                out,
                "earlier    {trimmed}, trimmed before this archive began"
            )?;
        }
        if status.next > next {
            let later = describe_range(next, status.next);
            writeln!(
                out,
                "later      {later}, already stored at the last checkpoint"
            )?;
        }
        writeln!(out)?;
    }
    Ok(writeln!(
        out,
        "The archive is whole, and signed by the attested VM."
    )?)
}

fn boot_json(boot: &BootSummary) -> Value {
    let checkpoint = &boot.last_checkpoint;
    let position = &checkpoint.position;
    json!({
        "epoch": hex::encode(checkpoint.epoch),
        "digest": hex::encode(boot.digest),
        "first": boot.first,
        "next": position.sequence,
        "records": position.sequence - boot.first,
        "link": hex::encode(position.link),
        "later": checkpoint.status.next.saturating_sub(position.sequence),
        "lost": losses_json(&checkpoint.status),
    })
}

fn name(names: &[&'static str], number: u32) -> &'static str {
    names.get(number as usize).unwrap_or(&"unknown")
}

fn describe_range(first: u64, next: u64) -> String {
    match next - first {
        0 => "none".into(),
        count => format!("{count} (numbers {first} to {})", next - 1),
    }
}

fn describe_losses(status: &LogStatus) -> String {
    let causes = [
        (status.dropped, "to a full store"),
        (status.lost_in_linux, "inside Linux"),
    ];
    let lines: Vec<_> = causes
        .iter()
        .filter(|(loss, _)| loss.records > 0)
        .map(|(loss, cause)| format!("{} records of {} events {cause}", loss.records, loss.events))
        .collect();
    match lines.is_empty() {
        true => "nothing".into(),
        false => lines.join("; "),
    }
}

fn losses_json(status: &LogStatus) -> Value {
    let counts = |loss: LogLoss| json!({ "records": loss.records, "events": loss.events });
    let mut losses = counts(veil_log::total_loss(status));
    losses["full"] = counts(status.dropped);
    losses["linux"] = counts(status.lost_in_linux);
    losses["without_gap_record"] = counts(status.unwritten);
    losses
}
