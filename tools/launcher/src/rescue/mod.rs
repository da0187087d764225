//! The owner's channel to a VM that is held when Linux ends.
//!
//! Once Linux has stopped, VMPL1 serves the channel on the second serial port. Clients take turns
//! on it, a frame and its answer at a time. `--port` moves there by itself, even in the middle of
//! a connection, since the relay keeps no state; `--rescue-port` stops Linux to get there.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::{self, RecvFlags};
use veil_abi::channel::{EndNote, Header, KIND_REPLY, MAX_FRAME};
use veil_abi::log::LOG_MAX_TEXT;
use zerocopy::{FromBytes, IntoBytes};

use crate::doorkeeper::Doorkeeper;
use crate::supervisor::Event;

/// How long VMPL1 may be silent before the next client gets its turn.
const PATIENCE: Duration = Duration::from_secs(60);
/// A VMPL1 that has not taken the line by then is hung.
const SHORT_PATIENCE: Duration = Duration::from_secs(15);
/// How long a fetch may pause and still count as under way.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long a client gets for its next request, when the owner has acknowledged the end.
const LINGER: Duration = Duration::from_secs(2);
/// A sealed reply of this size holds records. Asking for the status, for ever, holds no VM.
const BULK: usize = 1024;
/// A reply that the longest record would not fit in, so that more may follow.
const FULL: usize = MAX_FRAME - LOG_MAX_TEXT - BULK;
/// Enough to fill the UART's queue, which VMPL1 may clear when it takes the port.
const LEAD_IN: [u8; 17] = [0; 17];

pub struct Switchboard {
    line: Mutex<Line>,
    state: Mutex<State>,
    changed: Condvar,
    events: SyncSender<Event>,
}

struct Line {
    stream: UnixStream,
    /// The cause of Linux's end, which must be the first thing that VMPL1 hears.
    cause: u8,
    has_told_cause: bool,
}

#[derive(Default)]
struct State {
    linux_stopped: bool,
    relay_connections: Vec<Weak<TcpStream>>,
    /// Requests for the line whose answers have not gone out yet, and those whose answers have.
    pending: usize,
    answered: u64,
    acknowledged: bool,
    /// Until when clients other than our own watcher may be at work.
    busy_until: Option<Instant>,
    /// When anyone last got records from the line.
    last_fetch: Option<Instant>,
    /// No other client can come, and our own watcher says itself when it is done.
    is_watchers_alone: bool,
    /// When our own watcher last got any answer from it.
    last_own_answer: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clients {
    Anyone,
    /// It says itself when it is done.
    OwnWatcher,
}

impl Switchboard {
    pub fn new(stream: UnixStream, events: SyncSender<Event>) -> io::Result<Arc<Self>> {
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Arc::new(Self {
            line: Mutex::new(Line {
                stream,
                cause: 0,
                has_told_cause: false,
            }),
            state: Mutex::default(),
            changed: Condvar::new(),
            events,
        }))
    }

    /// Moves all clients to the line. [`Event::Acknowledged`] comes when the owner has acknowledged
    /// the end, and the others have had time to read it too.
    pub fn linux_stopped(self: &Arc<Self>, cause: u32) {
        self.line.lock().unwrap().cause = cause as u8;
        let mut state = self.state();
        state.linux_stopped = true;
        for connection in state.relay_connections.iter().filter_map(Weak::upgrade) {
            let _ = connection.shutdown(Shutdown::Both);
        }
        self.changed.notify_all();
        let board = self.clone();
        thread::spawn(move || {
            board.events.send(match board.await_acknowledgement() {
                Ok(()) => Event::Acknowledged,
                Err(_) => Event::CannotHold,
            })
        });
    }

    /// Spares the slow line the question for the acknowledgement after each answer.
    pub fn expect_only_our_watcher(&self) {
        self.state().is_watchers_alone = true;
    }

    pub fn is_sending_records(&self) -> bool {
        self.state()
            .last_fetch
            .is_some_and(|it| it.elapsed() < LONGEST_PAUSE)
    }

    pub fn has_answered_watcher(&self, within: Duration) -> bool {
        let last = self.state().last_own_answer;
        last.is_some_and(|it| it.elapsed() < within)
    }

    fn await_acknowledgement(&self) -> io::Result<()> {
        loop {
            let answered = self.state().answered;
            if self.line.lock().unwrap().send_note()? {
                break;
            }
            let has_no_news = |it: &mut State| it.answered == answered || it.is_watchers_alone;
            drop((self.changed).wait_while(self.state(), has_no_news));
        }
        self.state().acknowledged = true;
        loop {
            let state = (self.changed).wait_while(self.state(), |it| it.pending > 0);
            let left = |until: Instant| until.checked_duration_since(Instant::now());
            let Some(time) = state.unwrap().busy_until.and_then(left) else {
                return Ok(());
            };
            thread::sleep(time);
        }
    }

    /// Serves `--port`, through the relay at `relay_port` for as long as Linux runs.
    pub fn serve_port(self: &Arc<Self>, listener: TcpListener, relay_port: u16, clients: Clients) {
        self.serve(listener, move |board, client| {
            let relay = board.connect_to_relay(relay_port)?;
            let send = |answer: &[u8]| write_counted(&mut &client, answer);
            loop {
                let request = read_counted(&mut &client)?;
                board.note_work(clients, &[]);
                let relayed = relay.as_deref().map(|mut relay| {
                    write_counted(&mut relay, &request)?;
                    read_counted(&mut relay)
                });
                match relayed {
                    Some(Ok(answer)) => send(&answer)?,
                    Some(Err(error)) if !board.state().linux_stopped => return Err(error),
                    _ => board.answer((clients, &client), &request, send)?,
                }
            }
        });
    }

    /// Serves `--rescue-port`. A client stops Linux with its first frame after the doorkeeper's.
    pub fn serve_rescue_port(self: &Arc<Self>, listener: TcpListener, keeper: Option<Doorkeeper>) {
        self.serve(listener, move |board, client| {
            let mut requests = BufReader::new(&client);
            let send = |answer: &[u8]| write_delimited(&mut &client, answer);
            if let Some(keeper) = keeper.as_ref().filter(|_| !board.state().linux_stopped) {
                keeper.admit(|| read_delimited(&mut requests), send)?;
            }
            loop {
                let request = read_delimited(&mut requests)?;
                let _ = board.events.send(Event::RescueWanted);
                drop((board.changed).wait_while(board.state(), |it| !it.linux_stopped));
                board.answer((Clients::Anyone, &client), &request, send)?;
            }
        });
    }

    fn serve<F>(self: &Arc<Self>, listener: TcpListener, converse: F)
    where
        F: Fn(&Self, TcpStream) -> io::Result<()> + Clone + Send + 'static,
    {
        let board = self.clone();
        thread::spawn(move || {
            for client in listener.incoming() {
                let (board, converse) = (board.clone(), converse.clone());
                let served = client.and_then(|client| {
                    thread::Builder::new().spawn(move || {
                        client.set_nodelay(true)?;
                        client.set_write_timeout(Some(PATIENCE))?;
                        converse(&board, client)
                    })
                });
                // Strangers may have used up our threads or file descriptors, until they leave.
                if served.is_err() {
                    thread::sleep(Duration::from_millis(100));
                }
            }
        });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn connect_to_relay(&self, port: u16) -> io::Result<Option<Arc<TcpStream>>> {
        if self.state().linux_stopped {
            return Ok(None);
        }
        let relay = Arc::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?);
        relay.set_nodelay(true)?;
        let mut state = self.state();
        state.relay_connections.retain(|it| it.strong_count() > 0);
        state.relay_connections.push(Arc::downgrade(&relay));
        Ok((!state.linux_stopped).then_some(relay))
    }

    /// Until the end is acknowledged any answer shows a client at work, and then only records do.
    fn note_work(&self, clients: Clients, answer: &[u8]) {
        let is_reply = Header::ref_from_prefix(answer).is_ok_and(|it| it.0.kind == KIND_REPLY);
        let has_records = is_reply && answer.len() >= BULK;
        let (mut state, now) = (self.state(), Instant::now());
        if has_records {
            state.last_fetch = Some(now);
        }
        if clients == Clients::OwnWatcher && !answer.is_empty() {
            state.last_own_answer = Some(now);
        }
        if clients == Clients::Anyone && (has_records || !state.acknowledged) {
            let has_more = has_records && answer.len() >= FULL;
            let until = now + if has_more { LONGEST_PAUSE } else { LINGER };
            state.busy_until = state.busy_until.max(Some(until));
        }
    }

    fn answer(
        &self,
        (clients, client): (Clients, &TcpStream),
        request: &[u8],
        send: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.state().pending += 1;
        let mut line = self.line.lock().unwrap();
        // Clients that give up and try again could otherwise fill a slow line for good.
        let peeked = net::recv(client, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        let answer = match peeked {
            Ok((0, _)) => Err(io::ErrorKind::ConnectionAborted.into()),
            _ => line.ask(request),
        };
        drop(line);
        let sent = answer.and_then(|answer| {
            self.note_work(clients, &answer);
            send(&answer)
        });
        let mut state = self.state();
        (state.pending, state.answered) = (state.pending - 1, state.answered + 1);
        self.changed.notify_all();
        sent
    }
}

impl Line {
    fn ask(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        if !self.has_told_cause {
            self.send_note()?;
        }
        self.exchange(request)
    }

    /// Says whether the owner has acknowledged the end.
    fn send_note(&mut self) -> io::Result<bool> {
        let mut note = EndNote {
            nonce: RandomState::new().hash_one(()).to_le_bytes(),
            cause: self.cause,
            acknowledged: 0,
        };
        let answer = self.exchange(note.as_bytes())?;
        self.has_told_cause = true;
        note.acknowledged = 1;
        Ok(answer == note.as_bytes())
    }

    fn exchange(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        let mut stream = &self.stream;
        // Linux may have written to the port, or an answer may have come too late.
        stream.set_nonblocking(true)?;
        let _ = io::copy(&mut stream, &mut io::sink());
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(match self.has_told_cause {
            true => PATIENCE,
            false => SHORT_PATIENCE,
        }))?;
        stream.write_all(&LEAD_IN)?;
        write_delimited(&mut stream, request)?;
        read_delimited(&mut BufReader::new(stream))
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
mod tests;
