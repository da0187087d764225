//! Opens and mounts the encrypted data disks that the measured command line names.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use veil_abi::handover::MAX_PUBLISHED_SIZE;
use veil_disk::label::{Claim, DATA_OFFSET, HEADER_SIZE, Verdict};
use veil_disk::{Disk, Grant, grant_name, receipt_name};
use zeroize::Zeroizing;

use crate::handover;

/// In RAM, where the host cannot change a header after it was checked.
const WORK: &str = "/run/veil/disks";

/// The passphrase is random, so it needs no slow hash.
const FORMAT: [&str; 11] = [
    "luksFormat",
    "--batch-mode",
    "--type=luks2",
    "--cipher=aes-xts-plain64",
    "--key-size=512",
    "--integrity=hmac-sha256",
    "--sector-size=4096",
    "--pbkdf=pbkdf2",
    "--pbkdf-force-iterations=1000",
    "--luks2-metadata-size=16k",
    "--luks2-keyslots-size=512k",
];

pub fn open_all() -> Result<()> {
    let command_line = fs::read_to_string("/proc/cmdline")?;
    DirBuilder::new().recursive(true).mode(0o700).create(WORK)?;
    for disk in Disk::all_in(&command_line).map_err(anyhow::Error::msg)? {
        let name = &disk.name;
        open(&disk).with_context(|| format!("cannot open the disk {name:?}"))?;
        let _ = writeln!(io::stderr(), "veil: the disk {name:?} is on {}", disk.mount);
    }
    Ok(())
}

fn open(disk: &Disk) -> Result<()> {
    let secret = Zeroizing::new(handover::await_secret(&grant_name(&disk.name))?);
    let grant = &Grant::parse(&secret).context("the owner's key for it is malformed")?;
    let unlocked = unlock(disk, grant);
    // The console is the host's, so the owner hears of a failure this way.
    let mut fault = (unlocked.as_ref().err()).map_or(Vec::new(), |it| format!("{it:#}").into());
    fault.truncate(MAX_PUBLISHED_SIZE);
    let published = handover::publish_value(&grant_name(&disk.name), &fault);
    unlocked.and(published)?;
    if grant.is_new {
        handover::await_secret(&receipt_name(&disk.name))?;
    }
    mount(&disk.name, disk.mount.as_ref())
}

fn unlock(disk: &Disk, grant: &Grant) -> Result<()> {
    let (name, path) = (&*disk.name, find(&disk.name)?);
    let device = &File::options().read(true).write(true).open(&path)?;
    let claim = Claim {
        device,
        name,
        grant,
    };
    let volume = Volume {
        header: Path::new(WORK).join(format!("{name}.header")),
        path,
        claim,
    };
    fs::create_dir_all(&disk.mount)?;
    match volume.claim.judge()? {
        Verdict::Open(header) => {
            fs::write(&volume.header, header)?;
            volume.unlock()
        }
        Verdict::Format => volume.format(&disk.mount),
    }
}

fn mapped(name: &str) -> PathBuf {
    Path::new("/dev/mapper").join(name)
}

fn mount(name: &str, place: &Path) -> Result<()> {
    let mut mount = Command::new("mount");
    mount.args(["-t", "ext4", "-o", "nodev,nosuid,errors=remount-ro"]);
    run(mount.arg(mapped(name)).arg(place), "")
}

/// The host could lie about a serial number, but the label would then not match.
fn find(name: &str) -> Result<PathBuf> {
    let has_name = |it: &fs::DirEntry| {
        fs::read_to_string(it.path().join("serial")).is_ok_and(|serial| serial == name)
    };
    let found = fs::read_dir("/sys/block")?.flatten().find(has_name);
    let found = found.context("the host has attached no virtio disk with that serial number")?;
    Ok(Path::new("/dev").join(found.file_name()))
}

fn run(command: &mut Command, input: &str) -> Result<()> {
    let name = command.get_program().display().to_string();
    let child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = child.with_context(|| format!("cannot start {name}"))?;
    // If it has not read this, its status says so.
    let _ = child
        .stdin
        .take()
        .map(|mut it| it.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    let cause = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} failed: {}", cause.trim());
    Ok(())
}

struct Volume<'a> {
    claim: Claim<'a>,
    path: PathBuf,
    header: PathBuf,
}

impl Volume<'_> {
    fn cryptsetup(&self, words: &[&str], last: &str) -> Result<()> {
        let mut command = Command::new("cryptsetup");
        command.args(words).args(["--key-file=-", "--header"]);
        command.args([&self.header, &self.path]).arg(last);
        run(&mut command, &self.claim.grant.passphrase)
    }

    fn unlock(&self) -> Result<()> {
        self.cryptsetup(&["open", "--type=luks2"], self.claim.name)
    }

    /// The new disk starts with what the image has in `seed`, which it is about to hide.
    fn format(&self, seed: &str) -> Result<()> {
        let name = self.claim.name;
        let _ = writeln!(io::stderr(), "veil: formatting the new disk {name:?}");
        self.claim.begin()?;
        fs::write(&self.header, vec![0; HEADER_SIZE])?;
        self.cryptsetup(&FORMAT, &format!("--offset={}", DATA_OFFSET / 512))?;
        let mut header = fs::read(&self.header)?;
        header.resize(HEADER_SIZE, 0);
        self.unlock()?;
        run(Command::new("mkfs.ext4").arg("-q").arg(mapped(name)), "")?;
        let place = Path::new(WORK).join(name);
        fs::create_dir(&place)?;
        mount(name, &place)?;
        // Many programs take only an empty folder for their data.
        fs::remove_dir(place.join("lost+found"))?;
        run(
            Command::new("cp")
                .args(["-aT", &format!("{seed}/")])
                .arg(&place),
            "",
        )?;
        run(Command::new("umount").arg(&place), "")?;
        File::open(mapped(name))?.sync_all()?;
        Ok(self.claim.finish(&header)?)
    }
}
