//! Runs the host's command. Nothing here runs unless the measured command line allows it.

#![allow(unsafe_code, reason = "a session is set up between fork and exec")]

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::Sender;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, ioctl_tiocsctty, kill_process_group, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use veil_agent_protocol::{Control, Link, PORT_NAME, Request, Stream, VERSION, WindowSize};

use crate::folders;
use crate::init::Event;

/// The exit statuses that a shell uses for these failures.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Greets the host, starts its session, and passes on what it asks until the port fails. The
/// host connects to the relay when it is greeted, so `await_network` comes first.
pub fn listen(events: &Sender<Event>, await_network: impl FnOnce()) -> Result<()> {
    let path = find_port()?;
    let mut port = File::options().read(true).write(true).open(path)?;
    await_network();
    // This waits until the host has connected. A read before that would see the end of the file.
    Control::Hello { version: VERSION }.write_to(&mut port)?;
    let link = Link::new(port.try_clone()?);
    let mut port = BufReader::with_capacity(0x1_0000, port);
    let Control::Start(request) = link.receive(&mut port)? else {
        bail!("the host did not begin with a command");
    };
    let (session, streams) = Session::open(link.clone(), &request)?;
    let _ = events.send(Event::Start(session, request, streams));
    loop {
        let _ = events.send(Event::Host(link.receive(&mut port)?));
    }
}

/// Waits for the agent's port, which the host names some time after the driver has started.
fn find_port() -> Result<PathBuf> {
    let is_ours = |port: &fs::DirEntry| {
        fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == PORT_NAME)
    };
    for pause in (0..12).map(|round| Duration::from_millis(5 << round)) {
        let ports = fs::read_dir("/sys/class/virtio-ports");
        let mut ports = ports
            .context("the kernel has no virtio-serial driver")?
            .flatten();
        if let Some(port) = ports.find(is_ours) {
            return Ok(Path::new("/dev").join(port.file_name()));
        }
        thread::sleep(pause);
    }
    bail!("the host offers no virtio-serial port {PORT_NAME}")
}

/// The command's standard input, output and error.
pub type Streams = [OwnedFd; 3];

pub struct Session {
    link: Link,
    pty: Option<OwnedFd>,
    outputs: Vec<JoinHandle<()>>,
    pub command: Option<Pid>,
}

impl Session {
    fn open(link: Link, request: &Request) -> io::Result<(Self, Streams)> {
        let mut session = Self {
            link,
            pty: None,
            outputs: Vec::new(),
            command: None,
        };
        let streams = match &request.terminal {
            Some(terminal) => session.open_pty(terminal.size)?,
            None => session.open_pipes()?,
        };
        Ok((session, streams))
    }

    fn open_pipes(&mut self) -> io::Result<Streams> {
        let (stdin, sink) = io::pipe()?;
        self.link.receive_stream(Stream::Stdin, sink);
        let mut output = |stream| {
            let (source, end) = io::pipe()?;
            self.outputs.push(self.link.send_stream(stream, source));
            io::Result::Ok(end.into())
        };
        Ok([
            stdin.into(),
            output(Stream::Stdout)?,
            output(Stream::Stderr)?,
        ])
    }

    fn open_pty(&mut self, size: WindowSize) -> io::Result<Streams> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let pty = openpt(flags)?;
        unlockpt(&pty)?;
        let terminal = ioctl_tiocgptpeer(&pty, flags)?;
        self.link.receive_stream(Stream::Stdin, pty.try_clone()?);
        let output = self.link.send_stream(Stream::Stdout, pty.try_clone()?);
        self.outputs.push(output);
        self.pty = Some(pty);
        self.resize(size);
        Ok([terminal.try_clone()?, terminal.try_clone()?, terminal])
    }

    /// Starts the command. If that fails, it tells the host's user why and returns the exit status.
    pub fn start(&mut self, request: &Request, streams: Streams) -> Result<(), u8> {
        let complaints = streams[2].try_clone().map_err(|_| CANNOT_RUN)?;
        let complain = |error: anyhow::Error, status| {
            let _ = File::from(complaints).write_all(format!("veil: {error:#}\n").as_bytes());
            Err(status)
        };
        if let Err(error) = mount_folders(request) {
            return complain(error, CANNOT_RUN);
        }
        let mut command = command(request, streams);
        match command.spawn() {
            Ok(child) => {
                self.command = Some(Pid::from_child(&child));
                Ok(())
            }
            Err(error) => {
                let missing = error.kind() == io::ErrorKind::NotFound;
                let context = format!("cannot run {}", command.get_program().display());
                let error = anyhow::Error::new(error).context(context);
                complain(error, if missing { NOT_FOUND } else { CANNOT_RUN })
            }
        }
    }

    pub fn resize(&self, size: WindowSize) {
        let size = Winsize {
            ws_row: size.rows,
            ws_col: size.columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        if let Some(pty) = &self.pty {
            let _ = tcsetwinsize(pty, size);
        }
    }

    pub fn signal(&self, signal: u8) {
        if let (Some(command), Some(signal)) = (self.command, Signal::from_named_raw(signal.into()))
        {
            let _ = kill_process_group(command, signal);
        }
    }

    /// Sends the exit status once the output has ended. Every process that could write it must be
    /// dead.
    pub fn finish(self, status: u8) {
        for output in self.outputs {
            let _ = output.join();
        }
        self.link.send(Control::Exit { status });
    }
}

fn mount_folders(request: &Request) -> Result<()> {
    if request.share {
        folders::mount_share()?;
    }
    if request.host_root {
        folders::mount_host_root()?;
    }
    Ok(())
}

fn command(request: &Request, [stdin, stdout, stderr]: Streams) -> Command {
    let mut words = request.command.iter();
    let mut command = Command::new(words.next().unwrap_or(&"sh".into()));
    command
        .args(words)
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr);
    let has_terminal = request.terminal.is_some();
    if let Some(terminal) = &request.terminal {
        command.env("TERM", &terminal.name);
        if request.command.is_empty() {
            command.arg("-l");
        }
    }
    let start_session = move || {
        setsid()?;
        if has_terminal {
            ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls; it takes no lock and allocates nothing.
    unsafe { command.pre_exec(start_session) };
    command
}
