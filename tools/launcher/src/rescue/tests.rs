use std::sync::mpsc::{self, Receiver};

use veil_abi::log::LOG_END_VIOLATION;

use super::*;

/// A switchboard whose VMPL1 answers each frame with its reverse, after some noise from Linux. It
/// expects the cause first, and takes the frame `ack` for the owner's acknowledgement.
fn switchboard() -> (Arc<Switchboard>, Receiver<Event>) {
    let (line, mut far_end) = UnixStream::pair().unwrap();
    far_end.write_all(b"\x02x\0noise").unwrap();
    thread::spawn(move || {
        let (mut requests, mut acknowledged) = (BufReader::new(&far_end), None);
        while let Ok(mut frame) = read_delimited(&mut requests) {
            if let Ok(note) = EndNote::mut_from_bytes(&mut frame) {
                assert_eq!(u32::from(note.cause), LOG_END_VIOLATION);
                note.acknowledged = (*acknowledged.get_or_insert(false)).into();
            } else {
                *acknowledged.as_mut().expect("the cause comes first") |= frame == b"ack";
                frame.reverse();
            }
            write_delimited(&mut &far_end, &frame).unwrap();
        }
    });
    let (sender, events) = mpsc::sync_channel(8);
    (Switchboard::new(line, sender).unwrap(), events)
}

fn listener_and_client() -> (TcpListener, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (listener, client)
}

/// For a switchboard whose Linux has stopped.
fn client_of(board: &Arc<Switchboard>, clients: Clients) -> impl FnMut(&[u8]) -> Vec<u8> + use<> {
    let (listener, mut client) = listener_and_client();
    board.serve_port(listener, 0, clients);
    move |request| {
        write_counted(&mut client, request).unwrap();
        read_counted(&mut client).unwrap()
    }
}

#[test]
fn a_connection_outlives_linux() {
    let (board, _events) = switchboard();
    let (listener, mut client) = listener_and_client();
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    board.serve_port(
        listener,
        relay.local_addr().unwrap().port(),
        Clients::Anyone,
    );
    let (mut relay, _) = relay.accept().unwrap();

    write_counted(&mut client, b"one").unwrap();
    assert_eq!(read_counted(&mut relay).unwrap(), b"one");
    write_counted(&mut relay, b"relayed").unwrap();
    assert_eq!(read_counted(&mut client).unwrap(), b"relayed");

    write_counted(&mut client, b"two\0").unwrap();
    assert_eq!(read_counted(&mut relay).unwrap(), b"two\0");
    board.linux_stopped(LOG_END_VIOLATION);
    assert_eq!(read_counted(&mut client).unwrap(), b"\0owt");
}

#[test]
fn the_vm_goes_after_the_acknowledgement_and_a_readers_last_records() {
    let (board, events) = switchboard();
    board.linux_stopped(LOG_END_VIOLATION);
    let mut owner = client_of(&board, Clients::OwnWatcher);
    let mut reader = client_of(&board, Clients::Anyone);
    assert_eq!(reader(b"status"), b"sutats");
    assert!(events.try_recv().is_err());

    let started = Instant::now();
    assert_eq!(reader(&[KIND_REPLY; BULK]).len(), BULK);
    assert_eq!(owner(b"ack"), b"kca");
    // Polling alone does not keep it.
    while events.try_recv().is_err() {
        assert!(started.elapsed() < 10 * PATIENCE);
        reader(b"status");
        thread::sleep(Duration::from_millis(50));
    }
    assert!(started.elapsed() >= LINGER && board.state().acknowledged);
}

#[test]
fn only_records_count_as_a_fetch_and_a_full_reply_promises_more() {
    let (board, _events) = switchboard();
    board.linux_stopped(LOG_END_VIOLATION);
    let mut reader = client_of(&board, Clients::Anyone);
    reader(&[KIND_REPLY; 200]);
    reader(&[0; FULL]);
    assert!(!board.is_sending_records());

    reader(&[KIND_REPLY; BULK]);
    assert!(board.state().last_fetch.is_some());
    let before = Instant::now();
    assert!(board.state().busy_until <= Some(before + LINGER));
    reader(&[KIND_REPLY; FULL]);
    assert!(board.state().busy_until >= Some(before + LONGEST_PAUSE));
}

#[test]
fn any_answer_shows_our_own_watcher_at_work() {
    let (board, _events) = switchboard();
    board.linux_stopped(LOG_END_VIOLATION);
    client_of(&board, Clients::Anyone)(b"hello");
    assert!(!board.has_answered_watcher(Duration::MAX));
    client_of(&board, Clients::OwnWatcher)(b"hello");
    assert!(board.has_answered_watcher(Duration::MAX));
    assert!(!board.has_answered_watcher(Duration::ZERO));
}

#[test]
fn without_a_doorkeeper_only_a_whole_frame_asks_for_rescue() {
    let (board, events) = switchboard();
    let (listener, mut probe) = listener_and_client();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    board.serve_rescue_port(listener, None);

    probe.write_all(b"\0\x09cut\0GET / HTTP/1.0\r\n").unwrap();
    probe.shutdown(Shutdown::Write).unwrap();
    assert_eq!(probe.read(&mut [0]).unwrap(), 0);
    assert!(events.try_recv().is_err());

    let mut frame: Vec<u8> = (0..=255).cycle().take(MAX_FRAME).collect();
    write_delimited(&mut client, &frame).unwrap();
    assert!(matches!(events.recv(), Ok(Event::RescueWanted)));
    board.linux_stopped(LOG_END_VIOLATION);
    frame.reverse();
    assert!(read_delimited(&mut BufReader::new(client)).unwrap() == frame);
}

#[test]
fn a_request_whose_client_has_given_up_does_not_take_the_line() {
    let (board, events) = switchboard();
    board.linux_stopped(LOG_END_VIOLATION);
    let (listener, mut client) = listener_and_client();
    write_counted(&mut client, b"ack").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    board.serve_port(listener, 0, Clients::OwnWatcher);
    assert!(read_counted(&mut client).is_err());
    assert!(events.try_recv().is_err());
    assert_eq!(client_of(&board, Clients::OwnWatcher)(b"ack"), b"kca");
    assert!(matches!(events.recv().unwrap(), Event::Acknowledged));
}
