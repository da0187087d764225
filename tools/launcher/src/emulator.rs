//! QEMU's process, be it the emulator or a client of KVM, and the threads that listen to it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::SyncSender;
use std::thread;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::accel::Platform;
use crate::command_line::{self, Line, Wiring};
use crate::console::Transcript;
use crate::hiding::{ADVICE, Guard};
use crate::process::{die_with_this_thread, inherit};
use crate::supervisor::Event;
use crate::{Boot, HostAccess, RunOptions, outputs, say};

pub struct Emulator {
    child: Child,
    control: UnixStream,
    pub console: Transcript,
    /// What QEMU itself has printed.
    pub messages: Transcript,
    pub agent_port: Option<UnixStream>,
    pub rescue_line: Option<UnixStream>,
}

/// The emulator's ends of the connections to it.
#[derive(Default)]
struct Inherited(Vec<OwnedFd>);

impl Inherited {
    fn add(&mut self, end: impl Into<OwnedFd>) -> RawFd {
        let end = end.into();
        let number = end.as_raw_fd();
        self.0.push(end);
        number
    }

    fn socket(&mut self) -> io::Result<(UnixStream, Line)> {
        UnixStream::pair().map(|(ours, theirs)| (ours, Line::Inherited(self.add(theirs))))
    }

    fn socket_if(&mut self, wanted: bool) -> io::Result<(Option<UnixStream>, Option<Line>)> {
        Ok(wanted.then(|| self.socket()).transpose()?.unzip())
    }
}

impl Emulator {
    /// [`Event::EmulatorGone`] comes after everything that the emulator said.
    pub fn start(
        options: &RunOptions,
        boot: &Boot,
        platform: Platform,
        relay: Option<SocketAddrV4>,
        holds: bool,
        events: &SyncSender<Event>,
    ) -> Result<Self> {
        let guard = Guard::new(options, &boot.private)?;
        let console_file = options.console.as_ref().map(|path| {
            outputs::open_console(path, options.force, options.earlier_boots.is_some())
                .with_context(|| format!("--console: cannot write {}", path.display()))
        });
        let console_file = console_file.transpose()?;

        let mut inherited = Inherited::default();
        let (reports, reports_end) = io::pipe()?;
        let (printed, printed_end) = io::pipe()?;
        let (control, control_end) = inherited.socket()?;
        let (console_line, console_end) = inherited.socket()?;
        let (agent_port, agent) = inherited.socket_if(boot.host_access != HostAccess::Off)?;
        let (rescue_line, rescue) = inherited.socket_if(holds)?;
        let wiring = Wiring {
            events: Some(inherited.add(reports_end)),
            control: control_end,
            console: console_end,
            agent,
            rescue,
            relay,
        };

        let mut command = Command::new(&boot.emulator);
        command
            .args(command_line::build(options, boot, platform, &wiring))
            .stdin(Stdio::null())
            .stdout(printed_end.try_clone()?)
            .stderr(printed_end)
            // Ctrl-C is for us: the guest gets time to flush its disk.
            .process_group(0);
        let is_guarded = guard.is_some();
        if let Some(guard) = guard {
            guard.watch(&mut command)?;
        }
        inherit(&mut command, inherited.0);
        die_with_this_thread(&mut command);
        let failure = || {
            let (name, file) = (platform.program(), boot.emulator.display());
            match is_guarded {
                false => format!("cannot start {name} {file}"),
                true => format!(
                    "cannot start {name} {file} under the seccomp filter that hides the project's \
                     keys (that takes Linux 5.5 or later; {ADVICE})"
                ),
            }
        };
        let emulator = Self {
            child: command.spawn().with_context(failure)?,
            control,
            console: Transcript::default(),
            messages: Transcript::default(),
            agent_port,
            rescue_line,
        };
        emulator.execute(json!({"execute": "qmp_capabilities"}));

        let (console, messages) = (emulator.console.clone(), emulator.messages.clone());
        let (replies, events) = (emulator.control.try_clone()?, events.clone());
        thread::spawn(move || {
            thread::scope(|scope| {
                scope.spawn(|| messages.record(printed, None, || ()));
                scope.spawn(|| {
                    let halted = || drop(events.send(Event::LinuxHalted));
                    if let Err(error) = console.record(console_line, console_file.as_ref(), halted)
                    {
                        say(format_args!("--console: the file is incomplete: {error}"));
                    }
                });
                scope.spawn(|| {
                    // Of our commands, only a rescue can fail.
                    for _ in json_lines::<Value>(replies).filter(|it| it.get("error").is_some()) {
                        let _ = events.send(Event::CannotHold);
                    }
                });
                for report in json_lines(reports) {
                    let _ = events.send(Event::Emulator(report));
                }
            });
            events.send(Event::EmulatorGone)
        });
        Ok(emulator)
    }

    /// Parks Linux for good, and gives VMPL1 the processor.
    pub fn rescue(&self) {
        let arguments = json!({"path": "/objects/snp", "property": "rescue", "value": true});
        self.execute(json!({"execute": "qom-set", "arguments": arguments}));
    }

    /// Lets the emulator write its last counts before it ends.
    pub fn quit(&self) {
        self.execute(json!({"execute": "quit"}));
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait()
    }

    /// The result comes as an event, and so does the emulator's death.
    fn execute(&self, command: Value) {
        let _ = (&self.control).write_all(format!("{command}\n").as_bytes());
    }
}

fn json_lines<T: DeserializeOwned>(source: impl Read) -> impl Iterator<Item = T> {
    let lines = BufReader::new(source).lines().map_while(Result::ok);
    lines.filter_map(|line| serde_json::from_str(&line).ok())
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.kill();
        let _ = self.wait();
    }
}
