//! A connection over loopback to the VM's end of the channel, run in a thread.

mod support;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use support::{ASK, ASK_GUID, IDENTITY, VCEK, VCEK_GUID, expectations, report, table};
use veil_abi::call::{self, Role};
use veil_channel::{MAX_FRAME, Server};
use veil_channel_client::Failure;
use veil_verifier::{
    Connection, Endpoint, Error, Evidence, Expectations, Framing, PeerKey, read_certificates,
};

const PATIENT: Duration = Duration::from_secs(60);

fn owner() -> PeerKey {
    PeerKey::new(&p384::SecretKey::from_slice(&[1; 48]).unwrap())
}

fn listen(framing: Framing, serve: impl FnOnce(TcpStream) + Send + 'static) -> Endpoint {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || serve(listener.accept().unwrap().0));
    Endpoint { address, framing }
}

fn read_frame(stream: &mut BufReader<TcpStream>, framing: Framing) -> Option<Vec<u8>> {
    if framing == Framing::Rescue {
        let encoded = stream
            .split(0)
            .map_while(Result::ok)
            .find(|it| !it.is_empty())?;
        return cobs::decode_vec(&encoded).ok();
    }
    let mut size = [0; 4];
    stream.read_exact(&mut size).ok()?;
    let mut frame = vec![0; u32::from_le_bytes(size) as usize];
    stream.read_exact(&mut frame).ok().map(|()| frame)
}

/// Sends `leftovers`, and then serves a service whose call 0 echoes.
fn vm(framing: Framing, certificates: Vec<u8>, leftovers: Vec<u8>) -> Endpoint {
    listen(framing, move |mut stream| {
        stream.write_all(&leftovers).unwrap();
        let (report, owner) = (report(&[]), owner().public_key());
        let server = Server::new(&IDENTITY, &report, &certificates, &owner, &[]);
        let mut input = BufReader::new(stream.try_clone().unwrap());
        let mut out = vec![0; MAX_FRAME];
        while let Some(mut frame) = read_frame(&mut input, framing) {
            let random = |bytes: &mut [u8]| getrandom::fill(bytes).unwrap();
            let size = server.handle(
                &mut frame,
                &mut out,
                random,
                |_, _, call, request, reply| match call {
                    0 => reply.push(request),
                    _ => Err(call::Error::NO_CALL),
                },
            );
            let bytes = match framing {
                Framing::Relay => [&(size as u32).to_le_bytes(), &out[..size]].concat(),
                Framing::Rescue => cobs::encode_vec_including_sentinels(&out[..size]),
            };
            stream.write_all(&bytes).unwrap();
        }
    })
}

fn chain() -> Vec<u8> {
    table(&[(VCEK_GUID, VCEK), (ASK_GUID, ASK)])
}

fn open(endpoint: &Endpoint, timeout: Duration) -> Result<Connection, Error> {
    Connection::open(endpoint, &expectations(), &owner(), timeout)
}

#[test]
fn calls_of_every_size_pass_in_both_framings() {
    for framing in [Framing::Relay, Framing::Rescue] {
        let mut connection = open(&vm(framing, chain(), Vec::new()), PATIENT).unwrap();
        assert_eq!(connection.role(), Role::Owner);
        assert!(matches!(
            connection.call(0, 1, b""),
            Err(Error::Refused(call::Error::NO_CALL))
        ));
        for size in [0, 1, veil_verifier::MAX_REQUEST] {
            assert!(connection.call(0, 0, &vec![0; size]).unwrap() == vec![0; size]);
        }
    }
}

#[test]
fn clones_take_turns_and_a_failure_ends_them_all() {
    let mut first = open(&vm(Framing::Relay, chain(), Vec::new()), PATIENT).unwrap();
    thread::scope(|scope| {
        for byte in 0..3 {
            let mut clone = first.clone();
            scope.spawn(move || {
                (0..50)
                    .for_each(|it| assert_eq!(clone.call(0, 0, &[byte, it]).unwrap(), [byte, it]))
            });
        }
    });
    let mut hasty = first.clone();
    hasty.set_timeout(Duration::ZERO);
    assert_eq!(first.call(0, 0, b"alive").unwrap(), b"alive");
    assert!(hasty.call(0, 0, b"late").unwrap_err().may_pass());
    assert!(first.call(0, 0, b"over").unwrap_err().may_pass());
}

#[test]
fn the_rescue_port_may_hold_answers_for_an_earlier_client() {
    let leftovers = [
        &b"\x09cut\0"[..],
        &cobs::encode_vec_including_sentinels(&[1; 40]),
    ]
    .concat();
    let mut connection = open(&vm(Framing::Rescue, chain(), leftovers), PATIENT).unwrap();
    assert_eq!(connection.call(0, 0, b"alive").unwrap(), b"alive");
}

#[test]
fn supplied_certificates_replace_a_damaged_table_and_stay_in_the_evidence() {
    let damaged = || {
        vm(
            Framing::Relay,
            table(&[(VCEK_GUID, b"damaged")]),
            Vec::new(),
        )
    };
    assert!(matches!(
        open(&damaged(), PATIENT),
        Err(Error::BadCertificateTable(_))
    ));

    let certificates = [VCEK, ASK]
        .map(|der| read_certificates(der).unwrap())
        .concat();
    let expected = Expectations {
        certificates,
        ..expectations()
    };
    let connection = Connection::open(&damaged(), &expected, &owner(), PATIENT).unwrap();
    let stored = Evidence::from_bytes(&connection.evidence().to_bytes()).unwrap();
    assert_eq!(
        stored.verify(&expectations()).unwrap().epoch(),
        IDENTITY.epoch()
    );
}

#[test]
fn a_relay_that_closes_or_speaks_another_protocol_is_named() {
    let closed = open(&listen(Framing::Relay, drop), PATIENT).err().unwrap();
    assert!(
        closed.is_link_failure() && closed.to_string().contains("closed"),
        "{closed}"
    );
    let foreign = vm(Framing::Relay, chain(), b"SSH-2.0-OpenSSH\r\n".to_vec());
    assert!(matches!(
        open(&foreign, PATIENT),
        Err(Error::Channel(Failure::Malformed))
    ));
}

#[test]
fn a_relay_cannot_stall_its_client_by_sending_slowly() {
    let endpoint = listen(Framing::Relay, |mut stream| {
        stream.write_all(&60_000_u32.to_le_bytes()).unwrap();
        while stream.write_all(&[1]).is_ok() {
            thread::sleep(Duration::from_millis(20));
        }
    });
    let message = open(&endpoint, Duration::from_millis(300))
        .err()
        .unwrap()
        .to_string();
    assert_eq!(message, "no answer from the VM within 300ms");
}
