//! A relay that meddles with the channel, and what `follow` makes of it. The real relay's own
//! troubles are in `stays`.

mod stays;

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use serde_json::Value;
use veil_tests::Running;

use crate::Turn;

#[derive(Clone, Copy, Debug)]
pub enum Meddling {
    ReplayRequest,
    ReplayReply,
    /// Sends an older request in place of the newest.
    ReorderRequest,
    CutRequest,
    CutReply,
    /// Changes a byte that, in the first reply, is part of the attestation report.
    AlterReport,
}

fn read_frame(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut size = [0; 4];
    stream.read_exact(&mut size).ok()?;
    let mut frame = vec![0; u32::from_le_bytes(size) as usize];
    stream.read_exact(&mut frame).ok().map(|()| frame)
}

fn write_frame(stream: &mut TcpStream, frame: &[u8]) -> Option<()> {
    let size = (frame.len() as u32).to_le_bytes();
    stream.write_all(&[&size, frame].concat()).ok()
}

/// Carries one connection to the VM, and meddles with one exchange. Says whether it came to that.
pub fn meddle(listener: &TcpListener, port: u16, how: Meddling, exchange: usize) -> bool {
    let mut owner = listener.accept().unwrap().0;
    let mut vm = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let (mut requests, mut replies) = (Vec::<Vec<u8>>::new(), Vec::<Vec<u8>>::new());
    let mut carry = || {
        let now = (requests.len() == exchange).then_some(how);
        requests.push(read_frame(&mut owner)?);
        let [.., newest] = &requests[..] else {
            return None;
        };
        let request = match now {
            Some(Meddling::ReplayRequest) => &requests[exchange - 1],
            Some(Meddling::ReorderRequest) => &requests[exchange - 2],
            Some(Meddling::CutRequest) => &newest[..newest.len() - 1],
            _ => newest,
        };
        write_frame(&mut vm, request)?;
        let mut reply = read_frame(&mut vm)?;
        replies.push(reply.clone());
        match now {
            Some(Meddling::ReplayReply) => reply.clone_from(&replies[exchange - 1]),
            Some(Meddling::CutReply) => _ = reply.pop(),
            Some(Meddling::AlterReport) => reply[800] ^= 1,
            _ => {}
        }
        write_frame(&mut owner, &reply)
    };
    while carry().is_some() {}
    requests.len() > exchange
}

/// Follows from a copy of `cursor`, through a relay that meddles in one way with the first
/// connection and in another with all the rest.
fn follow(vm: &Turn, cursor: &Value, [first, rest]: [(Meddling, usize); 2]) -> Running {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, port) = (listener.local_addr().unwrap(), vm.port());
    thread::spawn(move || {
        meddle(&listener, port, first.0, first.1);
        loop {
            meddle(&listener, port, rest.0, rest.1);
        }
    });
    let file = format!("{}.cursor", address.port());
    fs::write(vm.project().file(&file), cursor.to_string()).unwrap();
    let mut command = (vm.project()).veilctl_command(["log", "follow", "--cursor", &file]);
    command.args(["--silence", "20", "--trust-emulator", "--connect"]);
    command.arg(address.to_string());
    Running::start(command)
}

fn cursor_at_the_end(vm: &Turn) -> Value {
    serde_json::from_slice(&fs::read(vm.cursor("audit")).unwrap()).unwrap()
}

#[test]
fn follow_takes_a_lying_relay_for_silence() {
    use Meddling::*;
    let vm = Turn::take();
    let cursor = cursor_at_the_end(&vm);
    // The handshake is two exchanges, the facts are one, and so is each poll of an idle VM.
    let flaky = follow(&vm, &cursor, [(CutReply, 13); 2]);
    let impostor = follow(&vm, &cursor, [(CutReply, 4), (AlterReport, 0)]);
    let only_handshakes = follow(&vm, &cursor, [(CutReply, 4), (CutReply, 3)]);
    for liar in [impostor, only_handshakes] {
        liar.wait().ends_with(3, "ALARM: the VM has been silent");
    }

    // A relay that only breaks each connection after a while withholds nothing.
    vm.sh("auditctl -m still-followed").success();
    flaky.wait_for_output("still-followed");
    assert!(!flaky.has_ended() && !flaky.stderr().contains("ALARM"));
}

#[test]
fn a_relay_cannot_hide_a_new_epoch_by_breaking_the_connection() {
    let vm = Turn::take();
    let mut cursor = cursor_at_the_end(&vm);
    cursor["epoch"] = "07".repeat(16).into();
    // After the handshake and the facts come a status, a checkpoint, another status and the first read.
    let outcome = follow(&vm, &cursor, [(Meddling::CutReply, 6); 2]).wait();
    outcome.ends_with(3, "ALARM: the VM's epoch has changed");
    assert!(outcome.stderr.contains("were not all fetched"));
}
