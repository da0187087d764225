//! Ends the guest's processes, and then the guest. The relay serves until Linux itself has ended.
//!
//! No program is started here, since a full log could hold its exec up.

#![allow(
    unsafe_code,
    reason = "rustix has no session 0, and none of systemd's signals"
)]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, wait};

/// The agent's systemd unit, of /etc/veil/units/.
pub const AGENT_UNIT: &str = "veil-agent.service";
/// How long to wait for killed processes. One that is stuck must not keep the disks from being
/// flushed.
const KILL_GRACE: Duration = Duration::from_secs(10);
/// To kill(2), the group of process 1 is every other process.
const EVERYONE: Pid = Pid::INIT;
/// The signal that makes systemd power off without stopping each unit first: SIGRTMIN+14, as glibc
/// counts.
const SYSTEMD_POWER_OFF: i32 = 48;

/// For the first process: kills all others but the relay, and leaves the disks clean.
pub fn wind_down(relay: impl Fn() -> Option<Pid>) {
    kill_until_gone(|| {
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        // A stopped process cannot fork, so the list stays complete.
        let _ = kill_process_group(EVERYONE, Signal::STOP);
        let relay = relay();
        if let Some(relay) = relay {
            let _ = kill_process_group(relay, Signal::CONT);
        }
        processes_outside(relay).unwrap_or_else(|| {
            let _ = kill_process_group(EVERYONE, Signal::KILL);
            Vec::new()
        })
    });
    unmount_disks();
    rustix::fs::sync();
}

/// For the agent under systemd: kills what its command has left.
pub fn wind_down_service() {
    kill_until_gone(|| fellows().unwrap_or_default());
    rustix::fs::sync();
}

/// Has systemd power off. The kernel reports an end as forced unless process 1 makes the call.
pub fn ask_systemd_to_power_off() -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    match unsafe { libc::kill(1, SYSTEMD_POWER_OFF) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The other processes of the agent's unit, if this one is in it.
pub fn fellows() -> Option<Vec<Pid>> {
    let path = format!("/sys/fs/cgroup/system.slice/{AGENT_UNIT}/cgroup.procs");
    let list = fs::read_to_string(path).ok()?;
    let all = list
        .lines()
        .filter_map(|it| Pid::from_raw(it.parse().ok()?));
    let (own, others): (Vec<_>, _) = all.partition(|&it| it == getpid());
    (!own.is_empty()).then_some(others)
}

fn kill_until_gone(list: impl Fn() -> Vec<Pid>) {
    let started = Instant::now();
    while let processes @ [_, ..] = &list()[..]
        && started.elapsed() < KILL_GRACE
    {
        for &process in processes {
            let _ = kill_process(process, Signal::KILL);
        }
        thread::sleep(Duration::from_millis(2));
    }
}

/// Every process but the first that is not in this session. There is no list without /proc.
fn processes_outside(session: Option<Pid>) -> Option<Vec<Pid>> {
    let names = fs::read_dir("/proc").ok()?.flatten();
    let all = names.filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?));
    let (first, mut others): (Vec<_>, Vec<_>) = all.partition(|it| it.is_init());
    // SAFETY: the call takes no pointer.
    others.retain(
        |process| match unsafe { libc::getsid(process.as_raw_pid()) } {
            // The kernel's own threads are in this session, and have no program.
            0 => fs::read_link(format!("/proc/{process}/exe")).is_ok(),
            id => id > 0 && Pid::from_raw(id) != session,
        },
    );
    (!first.is_empty()).then_some(others)
}

/// Unmounts each disk after all that is mounted within it, or else makes it read-only.
fn unmount_disks() {
    let table = fs::read("/proc/mounts").unwrap_or_default();
    let mounts = Vec::from_iter(table.split(|&it| it == b'\n').filter_map(|line| {
        let place = line.split(|&it| it == b' ').nth(1)?;
        Some((line.starts_with(b"/dev/"), unescape(place)))
    }));
    let is_on_disk = |place: &Path| mounts.iter().any(|it| it.0 && place.starts_with(&it.1));
    for (is_disk, place) in mounts.iter().rev().filter(|it| is_on_disk(&it.1)) {
        if unmount(place, UnmountFlags::empty()).is_err() && *is_disk {
            let _ = mount_remount(place, MountFlags::RDONLY, "");
        }
    }
}

/// Decodes a path of /proc/mounts, which writes some bytes as a backslash and three octal digits.
fn unescape(text: &[u8]) -> PathBuf {
    let mut pieces = text.split(|&it| it == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|it| it.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, it| byte << 3 | it & 7));
        path.extend(rest);
    }
    OsStr::from_bytes(&path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_may_hold_spaces_and_backslashes() {
        assert_eq!(unescape(br"/a\040b\134\011"), Path::new("/a b\\\t"));
    }
}
