//! Whether a VM outlives Linux, and whom it then waits for.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::accel::Platform;
use crate::doorkeeper::Doorkeeper;
use crate::network::listen;
use crate::rescue::{Clients, Switchboard};
use crate::supervisor::Event;
use crate::{Boot, RunOptions};

/// An owner in this process, which makes deliveries, trims the VM's log and acknowledges its end.
pub trait Watch: Send + Sync {
    /// Is called before the VM starts, and fails if the VM could not be watched.
    fn check(&self, is_emulated: bool) -> Result<()>;

    /// Runs on a thread of its own. `channel` serves both before and after Linux ends.
    fn run(&self, channel: SocketAddr, is_emulated: bool) -> Result<()>;

    /// Is called when the guest's agent has spoken. The command starts when this returns.
    fn before_command(&self);

    /// Asks it to fetch now, and says whether it has much left to fetch. The relay is far faster
    /// than the serial line, so Linux is kept meanwhile.
    fn hurry(&self) -> bool;

    /// Is called when Linux has ended in a VM that is held.
    fn linux_has_ended(&self);

    /// Makes [`Watch::run`] return, since the VM is gone.
    fn stop(&self);
}

pub type Watcher = Arc<dyn Watch>;

/// Whether the hypervisor is to keep VMPL1 running when Linux ends.
fn is_wanted(options: &RunOptions, boot: &Boot, has_watcher: bool) -> bool {
    let has_news = (boot.services.as_ref()).is_some_and(|it| it.keeps_log || it.has_enclaves);
    options.hold || (!options.no_hold && has_news && (has_watcher || options.port.is_some()))
}

/// The ways to the VM's channel, before the VM starts.
pub struct Ports {
    pub holds: bool,
    /// Where QEMU listens for the guest's relay.
    pub relay: Option<SocketAddrV4>,
    /// In a VM that is held, we keep `--port`, so that it outlives Linux, and QEMU gets another.
    public: Option<TcpListener>,
    rescue: Option<TcpListener>,
    spare: Option<SparePort>,
}

impl Ports {
    pub fn open(options: &RunOptions, boot: &Boot, has_watcher: bool) -> Result<Self> {
        let holds = is_wanted(options, boot, has_watcher);
        let public = options.port.filter(|_| holds);
        let public = public.map(|it| listen("--port", options.listen, it));
        let public = public.transpose()?;
        let rescue = (options.rescue_port).map(|it| listen("--rescue-port", options.listen, it));
        let needs_spare = public.is_some() || (has_watcher && options.port.is_none());
        let spare = needs_spare.then(SparePort::new).transpose()?;
        let direct = options.port.map(|it| SocketAddrV4::new(options.listen, it));
        Ok(Self {
            holds,
            relay: spare.as_ref().map(|it| it.address).or(direct),
            public,
            rescue: rescue.transpose()?,
            spare,
        })
    }

    /// Starts to serve them. `line` is the second serial port of a VM that is held.
    pub fn serve(
        self,
        line: Option<UnixStream>,
        watcher: Option<Watcher>,
        boot: &Boot,
        platform: Platform,
        events: &SyncSender<Event>,
    ) -> Result<Hold> {
        let board = line.map(|line| Switchboard::new(line, events.clone()));
        let board = board.transpose()?;
        let awaits_others = self.public.is_some() || self.rescue.is_some();
        let mut own_way = self.relay.map(SocketAddr::V4);
        if let (Some(board), Some(listener)) = (&board, self.rescue) {
            board.serve_rescue_port(listener, Doorkeeper::new(boot, platform));
        }
        if let (Some(board), Some(relay)) = (&board, self.relay.map(|it| it.port())) {
            if let Some(listener) = self.public {
                board.serve_port(listener, relay, Clients::Anyone);
            }
            if watcher.is_some() {
                let listener = listen("the VM's channel", Ipv4Addr::LOCALHOST, 0)?;
                own_way = Some(listener.local_addr()?);
                board.serve_port(listener, relay, Clients::OwnWatcher);
                if !awaits_others {
                    board.expect_only_our_watcher();
                }
            }
        }
        let is_emulated = platform == Platform::Emulator;
        let start = |(watcher, way)| Watching::start(watcher, way, is_emulated, events.clone());
        let watching = watcher.zip(own_way).map(start);
        Ok(Hold {
            board,
            awaits_watcher: watching.is_some(),
            awaits_others,
            was_fetched: false,
            deadline: None,
            last_deadline: None,
            is_explained: false,
            hurried: None,
            watching,
            _spare: self.spare,
        })
    }
}

/// What keeps a VM once Linux has ended.
pub struct Hold {
    /// There is one if the VM is to be held at all.
    pub board: Option<Arc<Switchboard>>,
    pub awaits_watcher: bool,
    /// Someone could come by a port, and no owner has acknowledged the end yet.
    pub awaits_others: bool,
    /// Our watcher has the whole log, so others get only a moment.
    pub was_fetched: bool,
    pub deadline: Option<Instant>,
    /// The same for a fetch that is under way.
    pub last_deadline: Option<Instant>,
    /// The user has been told why the VM is still there.
    pub is_explained: bool,
    hurried: Option<Instant>,
    watching: Option<Watching>,
    _spare: Option<SparePort>,
}

impl Hold {
    pub fn tell_watcher_of_end(&self) {
        self.watching
            .iter()
            .for_each(|it| it.watcher.linux_has_ended());
    }

    /// Asks our watcher to fetch while Linux still runs, and says whether to wait for that. A guest
    /// can make records for ever, so that ends `limit` after the first time.
    pub fn hurry_watcher(&mut self, limit: Duration) -> bool {
        let has_time = self.hurried.get_or_insert_with(Instant::now).elapsed() < limit;
        let is_behind = self.watching.as_ref().is_some_and(|it| it.watcher.hurry());
        has_time && self.awaits_watcher && is_behind
    }
}

/// The thread of a [`Watcher`].
struct Watching {
    thread: JoinHandle<()>,
    watcher: Watcher,
}

impl Watching {
    /// [`Event::WatcherEnded`] comes when it is done.
    fn start(
        watcher: Watcher,
        channel: SocketAddr,
        is_emulated: bool,
        events: SyncSender<Event>,
    ) -> Self {
        let own = watcher.clone();
        let run = move || drop(events.send(Event::WatcherEnded(own.run(channel, is_emulated))));
        let thread = thread::spawn(run);
        Self { thread, watcher }
    }
}

impl Drop for Watching {
    /// Gives it a moment to close its archive, which is whole even if it is cut short.
    fn drop(&mut self) {
        self.watcher.stop();
        let started = Instant::now();
        while !self.thread.is_finished() && started.elapsed() < Duration::from_millis(500) {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

/// A loopback port on which QEMU can listen, and which Linux meanwhile gives to nobody else.
struct SparePort {
    address: SocketAddrV4,
    _bound: OwnedFd,
}

impl SparePort {
    fn new() -> Result<Self> {
        let reserve = || -> rustix::io::Result<Self> {
            let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
            let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
            Ok(Self {
                address: net::getsockname(&socket)?.try_into()?,
                _bound: socket,
            })
        };
        reserve().context("cannot get a port on 127.0.0.1 for the VM's channel")
    }
}
