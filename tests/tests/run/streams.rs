use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};
use veil_tests::Project;

use crate::noise;

#[test]
fn arguments_streams_and_status_pass_through_unchanged() {
    let project = Project::new();
    let input = noise(3 << 20);
    fs::write(project.file("input"), &input).unwrap();
    let script = br#"cat; printf '[%s]' "$@"; sleep 1000 & echo "uid $(id -u)" >&2; exit 42"#;
    let words = [
        &b"--"[..],
        b"sh",
        b"-c",
        script,
        b"sh",
        b"",
        b"a b\n",
        b"\xff",
        b"--help",
    ];
    let outcome = project
        .start_with(words.map(OsStr::from_bytes), |command| {
            command.stdin(File::open(project.file("input")).unwrap());
        })
        .wait();

    outcome.ends_with(42, "emulator");
    assert!(outcome.stdout == [&input, &b"[][a b\n][\xff][--help]"[..]].concat());
    assert_eq!(outcome.stderr.split_once('\n').unwrap().1, "uid 0\n");
}

#[test]
fn an_unread_stream_waits_alone_and_a_closed_one_ends_its_writer() {
    let project = Project::new();
    let (mut reader, writer) = io::pipe().unwrap();
    let script = "(dd if=/dev/zero bs=1M count=4; touch /tmp/done) &
        sleep 2; [ -e /tmp/done ] || echo waiting >&2
        wait; exec yes";
    let veilctl = project.start_with(["--", "sh", "-c", script], |command| {
        command.stdout(writer);
    });
    veilctl.wait_until("the writer waited", || veilctl.stderr().contains("waiting"));

    let mut bytes = vec![1; (4 << 20) + 2];
    reader.read_exact(&mut bytes).unwrap();
    assert_eq!(bytes.iter().position(|&it| it != 0), Some(4 << 20));
    drop(reader);
    assert_eq!(veilctl.wait().status, 128 + Signal::PIPE.as_raw());
}

#[test]
fn a_terminal_gets_a_shell_on_a_pty_and_is_restored() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let terminal = File::from(ioctl_tiocgptpeer(&keyboard, flags).unwrap());
    let resize = |ws_row, ws_col| {
        let size = Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        tcsetwinsize(&terminal, size).unwrap();
    };
    resize(31, 101);
    let modes = tcgetattr(&terminal).unwrap().local_modes;

    let screen = Arc::new(Mutex::new(Vec::new()));
    let (mut display, shown) = (keyboard.try_clone().unwrap(), screen.clone());
    thread::spawn(move || {
        let mut byte = [0];
        while display.read_exact(&mut byte).is_ok() {
            shown.lock().unwrap().push(byte[0]);
        }
    });
    let project = Project::new();
    let veilctl = project.start_with([""; 0], |command| {
        let [stdin, stdout, stderr] = [(); 3].map(|()| terminal.try_clone().unwrap());
        command.stdin(stdin).stdout(stdout).stderr(stderr);
    });
    let type_and_see = |keys: &str, words: &str| {
        screen.lock().unwrap().clear();
        (&keyboard).write_all(keys.as_bytes()).unwrap();
        let seen = || String::from_utf8_lossy(&screen.lock().unwrap()).contains(words);
        veilctl.wait_until(&format!("the screen showed {words:?}"), seen);
    };

    type_and_see("", "veil:~# ");
    type_and_see("stty size\r", "31 101");
    resize(40, 120);
    veilctl.signal(Signal::WINCH);
    type_and_see("until stty size | grep 40; do :; done\r", "40 120");
    type_and_see("sh -c 'echo $((6 * 7)); exec sleep 1000'\r", "42");
    type_and_see("\x03", "veil:~# ");
    (&keyboard).write_all(b"exit\r").unwrap();
    assert_eq!(veilctl.wait().status, 128 + Signal::INT.as_raw());
    assert_eq!(tcgetattr(&terminal).unwrap().local_modes, modes);
}

#[test]
fn a_command_that_is_not_there_gives_127() {
    let outcome = Project::new().run(["--", "no-such-program"]);
    outcome.ends_with(127, "cannot run no-such-program");
}
