//! The untrusted relay between the owner's TCP connections and VMPL1.
//!
//! The kernel exempts only a few system calls of one thread from auditing. Any other could block
//! on a full log, which is when the owner needs the relay most. So this is one poll loop, with
//! all its memory taken at the start, and it prints nothing once it runs.

use std::array;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use veil_abi::call::{HOST_CHANNEL, SERVICE_HOST};
use veil_abi::channel::{MAX_FRAME, PORT};

use crate::device::Device;

/// With more connections than this, the one that has been quiet longest is dropped.
const SLOTS: usize = 16;
const PREFIX: usize = size_of::<u32>();

pub fn run() -> Result<()> {
    let device = Device::open()?;
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))
        .with_context(|| format!("cannot listen on port {PORT}"))?;
    let mut relay = Relay::new(listener)?;
    // With the log off there is nothing to be exempt from.
    let _ = device.claim_relay();
    writeln!(io::stdout(), "listening on port {PORT}")?;
    loop {
        relay.step(|frame, answer| device.call(SERVICE_HOST, HOST_CHANNEL, frame, answer).ok())?;
    }
}

struct Relay {
    listener: TcpListener,
    slots: [Slot; SLOTS],
    answer: Vec<u8>,
    /// Counts steps, as a clock.
    now: u64,
}

struct Slot {
    connection: Option<TcpStream>,
    /// A frame with its length before it, on its way in or out.
    buffer: Vec<u8>,
    transferred: usize,
    sending: bool,
    last_active: u64,
}

impl Relay {
    fn new(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let slots = array::from_fn(|_| Slot {
            connection: None,
            buffer: vec![0; PREFIX + MAX_FRAME],
            transferred: 0,
            sending: false,
            last_active: 0,
        });
        Ok(Self {
            listener,
            slots,
            answer: vec![0; MAX_FRAME],
            now: 0,
        })
    }

    /// Waits for work and does it. `call` answers a frame, and gives the size of its answer.
    fn step(&mut self, call: impl Fn(&[u8], &mut [u8]) -> Option<usize>) -> io::Result<()> {
        let mut watched: [_; SLOTS + 1] = array::from_fn(|index| match self.slots.get(index) {
            Some(slot) => match &slot.connection {
                Some(connection) if slot.sending => PollFd::new(connection, PollFlags::OUT),
                Some(connection) => PollFd::new(connection, PollFlags::IN),
                None => PollFd::new(&self.listener, PollFlags::empty()),
            },
            None => PollFd::new(&self.listener, PollFlags::IN),
        });
        retry_on_intr(|| poll(&mut watched, None))?;
        let ready = watched.map(|it| !it.revents().is_empty());

        self.now += 1;
        for (slot, _) in self.slots.iter_mut().zip(ready).filter(|(_, ready)| *ready) {
            slot.last_active = self.now;
            match slot.advance(&mut self.answer, &call) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => slot.connection = None,
                _ => {}
            }
        }
        if ready[SLOTS] {
            // A client may have left again already.
            let _ = self.accept();
        }
        Ok(())
    }

    fn accept(&mut self) -> io::Result<()> {
        let (connection, _) = self.listener.accept()?;
        connection.set_nonblocking(true)?;
        connection.set_nodelay(true)?;
        let worth = |slot: &&mut Slot| (slot.connection.is_some(), slot.last_active);
        if let Some(slot) = self.slots.iter_mut().min_by_key(worth) {
            slot.connection = Some(connection);
            (slot.transferred, slot.sending, slot.last_active) = (0, false, self.now);
        }
        Ok(())
    }
}

impl Slot {
    /// Goes on until it would block, or one frame has been answered.
    fn advance(
        &mut self,
        answer: &mut [u8],
        call: impl Fn(&[u8], &mut [u8]) -> Option<usize>,
    ) -> io::Result<()> {
        if !self.sending {
            self.transfer(PREFIX)?;
            let end = self.frame_end()?;
            self.transfer(end)?;
            let size = call(&self.buffer[PREFIX..end], answer).ok_or(ErrorKind::Other)?;
            self.buffer[..PREFIX].copy_from_slice(&(size as u32).to_le_bytes());
            self.buffer[PREFIX..][..size].copy_from_slice(&answer[..size]);
            (self.transferred, self.sending) = (0, true);
        }
        self.transfer(self.frame_end()?)?;
        (self.transferred, self.sending) = (0, false);
        Ok(())
    }

    fn frame_end(&self) -> io::Result<usize> {
        match u32::from_le_bytes(array::from_fn(|index| self.buffer[index])) as usize {
            size @ ..=MAX_FRAME => Ok(PREFIX + size),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    fn transfer(&mut self, end: usize) -> io::Result<()> {
        let connection = self.connection.as_mut().ok_or(ErrorKind::NotConnected)?;
        while self.transferred < end {
            let rest = &mut self.buffer[self.transferred..end];
            let size = if self.sending {
                connection.write(rest)?
            } else {
                connection.read(rest)?
            };
            if size == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            self.transferred += size;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;
    use std::thread;

    use super::*;

    /// A relay to a VMPL1 that echoes each frame, and refuses empty ones.
    fn echoing_relay() -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut relay = Relay::new(listener).unwrap();
        let echo = |frame: &[u8], answer: &mut [u8]| {
            answer[..frame.len()].copy_from_slice(frame);
            Some(frame.len()).filter(|&size| size > 0)
        };
        thread::spawn(move || while relay.step(echo).is_ok() {});
        address
    }

    fn counted(frame: &[u8]) -> Vec<u8> {
        [&(frame.len() as u32).to_le_bytes(), frame].concat()
    }

    fn assert_receives(mut client: &TcpStream, frame: &[u8]) {
        let mut received = vec![0; PREFIX + frame.len()];
        client.read_exact(&mut received).unwrap();
        assert!(received == counted(frame));
    }

    fn assert_served(mut client: &TcpStream, frame: &[u8]) {
        client.write_all(&counted(frame)).unwrap();
        assert_receives(client, frame);
    }

    #[test]
    fn half_a_frame_holds_up_nobody() {
        let address = echoing_relay();
        let [mut slow, quick] = [(); 2].map(|()| TcpStream::connect(address).unwrap());
        slow.write_all(&counted(b"slow")[..2]).unwrap();
        assert_served(&quick, &[7; MAX_FRAME]);
        slow.write_all(&counted(b"slow")[2..]).unwrap();
        assert_receives(&slow, b"slow");
    }

    #[test]
    fn an_oversized_or_refused_frame_ends_its_connection() {
        let address = echoing_relay();
        for size in [MAX_FRAME as u32 + 1, u32::MAX, 0] {
            let mut client = TcpStream::connect(address).unwrap();
            client.write_all(&size.to_le_bytes()).unwrap();
            assert_eq!(client.read(&mut [0]).unwrap(), 0);
        }
        assert_served(&TcpStream::connect(address).unwrap(), b"still there");
    }

    #[test]
    fn the_quietest_connection_makes_room() {
        let address = echoing_relay();
        let connect = || {
            let client = TcpStream::connect(address).unwrap();
            assert_served(&client, b"hello");
            client
        };
        let mut clients = [(); SLOTS].map(|()| connect());
        assert_served(&clients[0], b"busy");
        let _newcomer = connect();
        assert_eq!(clients[1].read(&mut [0]).unwrap(), 0);
        assert_served(&clients[0], b"busy");
    }
}
