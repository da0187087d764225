//! The owner's channel under `--hold`.
//!
//! Once Linux has stopped, VMPL1 serves the channel on the second serial port. Clients take turns
//! on it, a frame and its answer at a time. `--port` moves there by itself, even in the middle of
//! a connection, since the relay keeps no state; `--rescue-port` stops Linux to get there.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread;
use std::time::Duration;

use veil_abi::channel::MAX_FRAME;

use crate::supervisor::Event;

/// How long VMPL1 may be silent before the next client gets its turn.
const PATIENCE: Duration = Duration::from_secs(60);
/// Enough to fill the UART's queue, which VMPL1 may clear when it takes the port.
const LEAD_IN: [u8; 17] = [0; 17];

pub struct Switchboard {
    line: Mutex<UnixStream>,
    linux: Mutex<Linux>,
    linux_changed: Condvar,
}

#[derive(Default)]
struct Linux {
    stopped: bool,
    relay_connections: Vec<Weak<TcpStream>>,
}

impl Switchboard {
    pub fn new(line: UnixStream) -> io::Result<Arc<Self>> {
        line.set_read_timeout(Some(PATIENCE))?;
        line.set_write_timeout(Some(PATIENCE))?;
        Ok(Arc::new(Self {
            line: Mutex::new(line),
            linux: Mutex::default(),
            linux_changed: Condvar::new(),
        }))
    }

    pub fn linux_stopped(&self) {
        let mut linux = self.linux.lock().unwrap();
        linux.stopped = true;
        for connection in linux.relay_connections.iter().filter_map(Weak::upgrade) {
            let _ = connection.shutdown(Shutdown::Both);
        }
        self.linux_changed.notify_all();
    }

    /// Serves `--port`, through the relay at `relay_port` for as long as Linux runs.
    pub fn serve_port(self: &Arc<Self>, listener: TcpListener, relay_port: u16) {
        self.serve(listener, move |board, mut client| {
            let relay = board.connect_to_relay(relay_port)?;
            loop {
                let request = read_counted(&mut client)?;
                let relayed = relay.as_deref().map(|mut relay| {
                    write_counted(&mut relay, &request)?;
                    read_counted(&mut relay)
                });
                let answer = match relayed {
                    Some(Ok(answer)) => answer,
                    Some(Err(error)) if !board.linux.lock().unwrap().stopped => return Err(error),
                    _ => board.exchange(&request)?,
                };
                write_counted(&mut client, &answer)?;
            }
        });
    }

    /// Serves `--rescue-port`. A connection alone stops nothing: it takes a whole frame.
    pub fn serve_rescue_port(self: &Arc<Self>, listener: TcpListener, events: SyncSender<Event>) {
        self.serve(listener, move |board, client| {
            let mut requests = BufReader::new(&client);
            loop {
                let request = read_delimited(&mut requests)?;
                let _ = events.send(Event::RescueWanted);
                let linux = board.linux.lock().unwrap();
                drop(board.linux_changed.wait_while(linux, |it| !it.stopped));
                write_delimited(&mut &client, &board.exchange(&request)?)?;
            }
        });
    }

    fn serve<F>(self: &Arc<Self>, listener: TcpListener, converse: F)
    where
        F: Fn(&Self, TcpStream) -> io::Result<()> + Clone + Send + 'static,
    {
        let board = self.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (board, converse) = (board.clone(), converse.clone());
                thread::spawn(move || client.set_nodelay(true).and(converse(&board, client)));
            }
        });
    }

    fn connect_to_relay(&self, port: u16) -> io::Result<Option<Arc<TcpStream>>> {
        if self.linux.lock().unwrap().stopped {
            return Ok(None);
        }
        let relay = Arc::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?);
        relay.set_nodelay(true)?;
        let mut linux = self.linux.lock().unwrap();
        linux.relay_connections.retain(|it| it.strong_count() > 0);
        linux.relay_connections.push(Arc::downgrade(&relay));
        Ok((!linux.stopped).then_some(relay))
    }

    fn exchange(&self, request: &[u8]) -> io::Result<Vec<u8>> {
        let mut line = self.line.lock().unwrap();
        // Linux may have written to the port, or an answer may have come too late.
        line.set_nonblocking(true)?;
        let _ = io::copy(&mut *line, &mut io::sink());
        line.set_nonblocking(false)?;
        line.write_all(&LEAD_IN)?;
        write_delimited(&mut *line, request)?;
        read_delimited(&mut BufReader::new(&*line))
    }
}

fn read_counted(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut size = [0; 4];
    reader.read_exact(&mut size)?;
    let size = u32::from_le_bytes(size) as usize;
    if size > MAX_FRAME {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut frame = vec![0; size];
    reader.read_exact(&mut frame)?;
    Ok(frame)
}

fn write_counted(writer: &mut impl Write, frame: &[u8]) -> io::Result<()> {
    writer.write_all(&[&(frame.len() as u32).to_le_bytes(), frame].concat())
}

/// Skips what is not a frame.
fn read_delimited(reader: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let limit = cobs::max_encoding_length(MAX_FRAME) + 1;
    loop {
        let mut bytes = Vec::new();
        reader.take(limit as u64).read_until(0, &mut bytes)?;
        if bytes.pop() != Some(0) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if !bytes.is_empty()
            && let Ok(size) = cobs::decode_in_place(&mut bytes)
        {
            bytes.truncate(size);
            return Ok(bytes);
        }
    }
}

fn write_delimited(writer: &mut impl Write, frame: &[u8]) -> io::Result<()> {
    writer.write_all(&[&[0], &cobs::encode_vec(frame)[..], &[0]].concat())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    /// A switchboard whose VMPL1 answers each frame with its reverse, after some noise from Linux.
    fn switchboard() -> Arc<Switchboard> {
        let (line, mut far_end) = UnixStream::pair().unwrap();
        far_end.write_all(b"\x02x\0noise").unwrap();
        thread::spawn(move || {
            let mut requests = BufReader::new(&far_end);
            while let Ok(mut frame) = read_delimited(&mut requests) {
                frame.reverse();
                write_delimited(&mut &far_end, &frame).unwrap();
            }
        });
        Switchboard::new(line).unwrap()
    }

    fn listener_and_client() -> (TcpListener, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (listener, client)
    }

    #[test]
    fn a_connection_outlives_linux() {
        let board = switchboard();
        let (listener, mut client) = listener_and_client();
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        board.serve_port(listener, relay.local_addr().unwrap().port());
        let (mut relay, _) = relay.accept().unwrap();

        write_counted(&mut client, b"one").unwrap();
        assert_eq!(read_counted(&mut relay).unwrap(), b"one");
        write_counted(&mut relay, b"relayed").unwrap();
        assert_eq!(read_counted(&mut client).unwrap(), b"relayed");

        write_counted(&mut client, b"two\0").unwrap();
        assert_eq!(read_counted(&mut relay).unwrap(), b"two\0");
        board.linux_stopped();
        assert_eq!(read_counted(&mut client).unwrap(), b"\0owt");
    }

    #[test]
    fn only_a_whole_frame_asks_for_rescue() {
        let board = switchboard();
        let (listener, mut probe) = listener_and_client();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (sender, events) = mpsc::sync_channel(8);
        board.serve_rescue_port(listener, sender);

        probe.write_all(b"\0\x09cut\0GET / HTTP/1.0\r\n").unwrap();
        probe.shutdown(Shutdown::Write).unwrap();
        assert_eq!(probe.read(&mut [0]).unwrap(), 0);
        assert!(events.try_recv().is_err());

        let mut frame: Vec<u8> = (0..=255).cycle().take(MAX_FRAME).collect();
        write_delimited(&mut client, &frame).unwrap();
        assert!(matches!(events.recv(), Ok(Event::RescueWanted)));
        board.linux_stopped();
        frame.reverse();
        assert!(read_delimited(&mut BufReader::new(client)).unwrap() == frame);
    }
}
