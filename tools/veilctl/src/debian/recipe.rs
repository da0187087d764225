//! From `[image]` to a file system, by Debian's own tools.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use sha2::{Digest, Sha256};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tempfile::TempDir;

use crate::config::Image;
use crate::private;
use crate::project::Project;

const MMDEBSTRAP: Tool = Tool("mmdebstrap", "mmdebstrap");
const TAR2SQFS: Tool = Tool("tar2sqfs", "squashfs-tools-ng");
const TAR: Tool = Tool("tar", "tar");

const BASE_PACKAGES: [&str; 4] = ["dbus", "kmod", "systemd-sysv", "udev"];
/// No file is newer than this: 1 January 2026. A password that was set at 0 would have expired.
const EPOCH: &str = "1767225600";
/// What goes into the root's /tmp, where the first of them runs.
const INPUTS: [&str; 3] = ["finish.sh", "setup.sh", "files.tar"];

/// An outside program, and the Debian package that has it.
pub struct Tool(pub &'static str, pub &'static str);

impl Tool {
    /// Its output does not depend on the time or on the user's settings.
    pub fn command(&self) -> Command {
        let mut command = Command::new(self.0);
        let mut path = env::var_os("PATH").unwrap_or_default();
        path.push(":/usr/sbin:/sbin");
        command.env("PATH", path).env("LC_ALL", "C.UTF-8");
        command.env("SOURCE_DATE_EPOCH", EPOCH);
        command.env_remove("TAR_OPTIONS");
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command
    }

    pub fn start(&self, command: &mut Command) -> Result<(&'static str, Child)> {
        let Self(name, package) = *self;
        match command.spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(anyhow!("there is no {name}: install the package {package}"))
            }
            child => Ok((name, child.with_context(|| format!("cannot start {name}"))?)),
        }
    }
}

pub fn finish((name, mut child): (&str, Child)) -> Result<()> {
    let status = child.wait()?;
    ensure!(
        status.success(),
        "{name} failed ({status}), as it says above"
    );
    Ok(())
}

/// Passes a signal on to the program's whole group, and waits while it removes its files.
fn finish_or_stop(program: (&str, Child)) -> Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let (group, handle) = (Pid::from_child(&program.1), signals.handle());
    let stop = move || {
        signals
            .forever()
            .map(|_| kill_process_group(group, Signal::TERM))
            .count()
    };
    let stopper = thread::spawn(stop);
    let finished = finish(program);
    handle.close();
    ensure!(
        stopper.join().is_ok_and(|it| it == 0),
        "stopped by a signal"
    );
    finished
}

pub struct Recipe<'a> {
    image: &'a Image,
    /// Holds the [`INPUTS`].
    folder: TempDir,
}

impl<'a> Recipe<'a> {
    pub fn new(project: &Project, image: &'a Image) -> Result<Self> {
        let folder = (tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o700))
            .tempdir())
        .context("cannot make a temporary folder")?;
        let [script, setup, archive] = INPUTS.map(|it| folder.path().join(it));
        fs::write(script, include_str!("finish.sh"))?;
        fs::write(setup, &image.setup)?;
        let archive = File::create(archive)?;
        if let Some(files) = &image.files {
            pack(project, &project.path(files), archive).context("image.files")?;
        }
        Ok(Self { image, folder })
    }

    fn packages(&self) -> impl Iterator<Item = &str> {
        let chosen = self.image.packages.iter().map(|it| &*it.0);
        BASE_PACKAGES.into_iter().chain(chosen)
    }

    /// Covers all that decides the file system, but for the packages' contents.
    pub fn hash(&self) -> Result<String> {
        let names = [&*self.image.suite.0].into_iter().chain(self.packages());
        let names = names.chain(self.image.mirrors.iter().map(String::as_str));
        let mut hash = Sha256::new_with_prefix(Vec::from_iter(names).join(" "));
        let mut buffer = vec![0; 1 << 16];
        for name in INPUTS {
            let mut file = File::open(self.folder.path().join(name))?;
            hash.update(file.metadata()?.len().to_le_bytes());
            while let size @ 1.. = file.read(&mut buffer)? {
                hash.update(&buffer[..size]);
            }
        }
        Ok(hex::encode(hash.finalize()))
    }

    pub fn write_file_system(&self, disk: &Path) -> Result<()> {
        let (archive, archive_end) = io::pipe()?;
        let mut pack = TAR2SQFS.command();
        pack.args([
            "--quiet",
            "--force",
            "--exportable",
            "--dev-block-size=4096",
        ]);
        pack.args(["--compressor=zstd", "--comp-extra=level=3"]);
        let packer = TAR2SQFS.start(pack.arg(path::absolute(disk)?).stdin(archive));
        drop(pack);
        let packer = packer?;
        let installer = MMDEBSTRAP.start(self.mmdebstrap().stdout(archive_end));
        let (installed, packed) = (installer.and_then(finish_or_stop), finish(packer));
        installed.and(packed)
    }

    /// Without root it works in a user namespace, which can read none of our files. So they are
    /// uploaded.
    fn mmdebstrap(&self) -> Command {
        let mode = match rustix::process::geteuid().is_root() {
            true => "--mode=root",
            false => "--mode=unshare",
        };
        let mut command = MMDEBSTRAP.command();
        command.current_dir(&self.folder).process_group(0).arg(mode);
        command.args(["--variant=minbase", "--architectures=amd64", "--format=tar"]);
        command.args(self.packages().map(|it| format!("--include={it}")));
        command.args(INPUTS.map(|it| format!("--customize-hook=upload {it} /tmp/{it}")));
        command.arg("--customize-hook=chroot \"$1\" sh /tmp/finish.sh");
        command.args(["--", &self.image.suite.0, "-"]);
        command.args(&self.image.mirrors);
        command
    }
}

/// The archive depends only on names, contents and modes. Git keeps no mode for the group, so that
/// loses its right to write.
fn pack(project: &Project, files: &Path, archive: File) -> Result<()> {
    fs::read_dir(files).with_context(|| format!("cannot read {}", files.display()))?;
    private::check_absent(project, files)?;
    let mut tar = TAR.command();
    tar.args(["--create", "--format=gnu", "--sort=name", "--mode=go-w"]);
    tar.args([
        "--owner=0",
        "--group=0",
        "--numeric-owner",
        "--hard-dereference",
    ]);
    tar.arg(format!("--mtime=@{EPOCH}"));
    finish(TAR.start(tar.arg(".").current_dir(files).stdout(archive))?)
}
