//! The options of `veilctl run`, and the checks that need no VM.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use veil_abi::layout::MAX_CPUS;
use veil_manifest::source::values::parse_size;

use crate::network::{self, Forward, Mac, listen, parse_forward, parse_mac, parse_port};
use crate::{Accel, Boot, HostAccess, outputs};

/// The VM's one PCI bus has room for these beside all other devices.
const MAX_DISKS: usize = 16;

#[derive(Clone, Debug, clap::Args)]
pub struct RunOptions {
    /// What runs the VM; the last one counts
    #[arg(long, value_enum, default_value_t = Accel::Auto, overrides_with = "accel")]
    pub accel: Accel,

    /// Start nothing: print QEMU's command line, and put the files that it names in veil.boot/
    #[arg(long)]
    pub print_command: bool,

    /// How many vCPUs the VM has
    #[arg(long, value_name = "N", default_value_t = 2)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_CPUS as i64))]
    pub cpus: u32,

    /// The VM's memory, such as 512M or 6G
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = parse_memory)]
    pub memory: u64,

    /// Show DIR at /mnt/share, writable
    #[arg(long, value_name = "DIR")]
    pub share: Option<PathBuf>,

    /// Show the host's files at /mnt/host, read-only and ready for chroot
    #[arg(long)]
    pub host_root: bool,

    /// Let the guest read the project's private keys, and change its settings, in those folders
    #[arg(long)]
    pub allow_key_access: bool,

    /// The host's IPv4 address for --port, --forward and --rescue-port; 0.0.0.0 means all
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST)]
    pub listen: Ipv4Addr,

    /// Serve the owner's channel on port P
    #[arg(long, value_name = "P", value_parser = parse_port)]
    pub port: Option<u16>,

    /// Let the host's port P reach the guest's TCP port Q; may be repeated
    #[arg(long, value_name = "P:Q", value_parser = parse_forward)]
    pub forward: Vec<Forward>,

    /// Let the guest open connections
    #[arg(long)]
    pub network: bool,

    /// Give the guest a second network card, on this tap device
    #[arg(long, value_name = "NAME")]
    pub tap: Option<String>,

    /// That card's address; by default one made from the names of the host and the device
    #[arg(long, value_name = "ADDRESS", requires = "tap", value_parser = parse_mac)]
    pub mac: Option<Mac>,

    /// Attach FILE, a raw image, as the next of /dev/vda, /dev/vdb and so on; may be repeated
    #[arg(long, value_name = "FILE")]
    pub disk: Vec<PathBuf>,

    /// The serial numbers of those disks that the guest finds by name.
    #[arg(skip)]
    pub disk_names: HashMap<PathBuf, String>,

    /// Start the VM again when the guest reboots
    #[arg(long, conflicts_with = "command")]
    pub restart: bool,

    /// How long the boots before a restart have taken.
    #[arg(skip)]
    pub earlier_boots: Option<Duration>,

    /// When Linux ends, in whatever way, keep the VM for the owner's channel until Ctrl-C
    #[arg(long)]
    pub hold: bool,

    /// When Linux ends, wait this long at most for the owner to come for the end of the log
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    #[arg(conflicts_with_all = ["hold", "no_hold"])]
    pub hold_limit: Duration,

    /// End the VM with Linux, and lose the records that nobody has fetched
    #[arg(long, conflicts_with = "hold")]
    pub no_hold: bool,

    /// Serve the rescue channel on port P; an accepted key there stops Linux for good
    #[arg(long, value_name = "P", requires = "hold", value_parser = parse_port)]
    pub rescue_port: Option<u16>,

    /// Write firmware and kernel messages to FILE; otherwise they are shown only on failure
    #[arg(long, value_name = "FILE")]
    pub console: Option<PathBuf>,

    /// Stop the VM after this long, with exit status 124
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub timeout: Option<Duration>,

    /// Keep counts of level switches, RMPADJUST and PVALIDATE in FILE, as JSON
    #[arg(long, value_name = "FILE")]
    pub stats: Option<PathBuf>,

    /// Replace files that veilctl did not write
    #[arg(long)]
    pub force: bool,

    /// Serve a gdb stub on 127.0.0.1:P
    #[arg(long, value_name = "P", value_parser = parse_port)]
    pub gdb: Option<u16>,

    /// Run no instruction until gdb says so
    #[arg(long, requires = "gdb")]
    pub gdb_wait: bool,

    /// Set a property of the emulator; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_property)]
    pub emulator_option: Vec<(String, String)>,

    /// The command to run as root in the guest; by default a shell
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

fn parse_memory(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        size if size > 0 && size.is_multiple_of(1 << 20) => Ok(size),
        _ => Err("expected one or more whole mebibytes, with a unit, such as 512M or 6G".into()),
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok();
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a number of seconds greater than 0")
}

fn parse_property(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some(("id" | "qom-type" | "events" | "stats" | "hold", _)) => {
            Err("veilctl sets this property itself")
        }
        Some((key, value)) if !key.is_empty() && !key.contains(',') => {
            Ok((key.into(), value.into()))
        }
        _ => Err("expected KEY=VALUE"),
    }
}

impl RunOptions {
    /// The first option that only the guest's agent can carry out.
    pub(crate) fn needs_agent(&self) -> Option<&'static str> {
        let uses = [
            (!self.command.is_empty(), "a command"),
            (self.share.is_some(), "--share"),
            (self.host_root, "--host-root"),
        ];
        uses.into_iter()
            .find_map(|(used, name)| used.then_some(name))
    }

    /// The first option that hardware cannot serve.
    pub(crate) fn needs_emulator(&self) -> Option<&'static str> {
        let uses = [
            (self.stats.is_some(), "--stats"),
            (self.gdb.is_some(), "--gdb"),
            (!self.emulator_option.is_empty(), "--emulator-option"),
        ];
        uses.into_iter()
            .find_map(|(used, name)| used.then_some(name))
    }

    pub(crate) fn check(&self, boot: &Boot) -> Result<()> {
        if let (HostAccess::Off, Some(what)) = (boot.host_access, self.needs_agent()) {
            bail!(
                "{what} needs guest.host_access, which is off: this guest runs only its measured \
                 init and guest.run"
            );
        }
        for path in [&boot.igvm]
            .into_iter()
            .chain(&boot.kernel)
            .chain(&boot.initrd)
        {
            File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        check_path("--share", &self.share, |path| {
            Ok(fs::read_dir(path).map(drop)?)
        })?;
        self.check_disks()?;
        self.tap.as_deref().map(network::check_tap).transpose()?;
        check_path("--stats", &self.stats, |path| {
            outputs::check_stats(path, self.force)
        })?;
        match self.print_command {
            true => Ok(()),
            false => self.check_ports(),
        }
    }

    fn check_disks(&self) -> Result<()> {
        ensure!(
            self.disk.len() <= MAX_DISKS,
            "--disk: a VM has at most {MAX_DISKS}"
        );
        let mut seen = HashSet::new();
        check_path("--disk", &self.disk, |path| {
            ensure!(seen.insert(check_disk(path)?), "it is given twice");
            Ok(())
        })
    }

    /// Holds every port until all are checked, so that one given twice shows too.
    fn check_ports(&self) -> Result<()> {
        let named = [
            ("--port", self.listen, self.port),
            ("--rescue-port", self.listen, self.rescue_port),
            ("--gdb", Ipv4Addr::LOCALHOST, self.gdb),
        ];
        let forwarded = (self.forward.iter()).map(|it| ("--forward", self.listen, Some(it.host)));
        let ports = named.into_iter().chain(forwarded);
        let listeners = ports.filter_map(|(option, at, port)| Some(listen(option, at, port?)));
        listeners.collect::<Result<Vec<_>>>().map(drop)
    }
}

fn check_path<'a>(
    option: &str,
    paths: impl IntoIterator<Item = &'a PathBuf>,
    mut check: impl FnMut(&Path) -> Result<()>,
) -> Result<()> {
    paths.into_iter().try_for_each(|path| {
        check(path).with_context(|| format!("{option}: cannot use {}", path.display()))
    })
}

/// Returns what tells the file from all others.
fn check_disk(path: &Path) -> Result<[u64; 2]> {
    const ADVICE: &str = "`truncate -s 1G FILE` makes a blank disk";
    ensure!(path.try_exists()?, "there is no such file; {ADVICE}");
    let metadata = File::options()
        .read(true)
        .write(true)
        .open(path)?
        .metadata()?;
    ensure!(
        !metadata.is_file() || metadata.len() > 0,
        "it is empty; {ADVICE}"
    );
    Ok([metadata.dev(), metadata.ino()])
}

#[cfg(test)]
pub(crate) mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    pub(crate) fn parse(words: &[&str]) -> Result<RunOptions, clap::Error> {
        let command = RunOptions::augment_args(Command::new("run").no_binary_name(true));
        RunOptions::from_arg_matches(&command.try_get_matches_from(words)?)
    }

    #[test]
    fn bad_values_are_explained() {
        for (words, cause) in [
            (["--cpus", "0"], "1..=64"),
            (["--cpus", "65"], "1..=64"),
            (["--memory", "512"], "with a unit"),
            (["--port", "0"], "1 to 65535"),
            (["--forward", "80"], "8080:80"),
            (["--forward", "0.0.0.0:80:80"], "1 to 65535"),
            (["--listen", "::1"], "IPv4"),
            (["--mac", "52:54:00:12:34"], "unicast"),
            (["--mac", "ff:ff:ff:ff:ff:ff"], "unicast"),
            (["--mac", "52:54:00:12:34:56"], "--tap"),
            (["--timeout", "0"], "greater than 0"),
            (["--timeout", "nan"], "greater than 0"),
            (["--rescue-port", "7000"], "--hold"),
            (["--hold", "--no-hold"], "cannot be used with"),
            (["--hold-limit", "0"], "greater than 0"),
            (["--emulator-option", "chip"], "expected KEY=VALUE"),
            (["--emulator-option", "events=x"], "itself"),
        ] {
            let message = parse(&words).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
