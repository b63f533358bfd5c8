//! A service, and what its clients do to it.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use tasio_dataplane::CoreDriver;
use tasio_fastpath::{BURST, FrameQueue, Instant, Medium};
use tasio_queues::control::Refusal;
use tasio_queues::{
    AcceptQueue, Change, ClientId, Command, ContextMemory, End, FlowAddress, Handle, Offer, Place, Shared,
    Side, SocketOption, State,
};
use tasio_slowpath::{Config, Inventory, IpNet, LOOPBACK_MTU, ListenRequest, SlowPath};
use tasio_wire::{ETHERNET_HEADER_LEN, Mac};

use crate::threads::{Ring, Threads};
use crate::{FakeHost, Hardware, Queues, watch};

/// A process that every node starts with.
pub const ALICE: ClientId = ClientId::new(1).unwrap();
/// Another, of the same user.
pub const BOB: ClientId = ClientId::new(2).unwrap();
/// Whose processes those are.
pub const USER: u32 = 1000;

/// A client's connection.
#[derive(Clone, Debug)]
pub struct Socket {
    /// Who holds it.
    pub client: ClientId,
    /// Under what name.
    pub handle: Handle,
    /// Its shared memory.
    pub end: End,
}

impl Socket {
    /// Whether its handshake is under way.
    pub fn is_connecting(&self) -> bool {
        self.end.endpoint().state().contains(State::CONNECTING)
    }

    /// Takes its pending error.
    pub fn error(&self) -> Option<Errno> {
        self.end.endpoint().take_error()
    }

    /// Whether all that the peer will send has been read.
    pub fn is_at_end(&self) -> bool {
        self.end.incoming().is_finished() && self.end.incoming().readable() == 0
    }

    /// Asks to be told of its changes.
    pub fn watch(&self) {
        assert!(self.end.endpoint().watchers().insert(watch(self.client, self.handle)));
    }
}

/// A client's listening socket.
pub struct Listener {
    /// Who holds it.
    pub client: ClientId,
    /// Under what name.
    pub handle: Handle,
    /// Its shared memory.
    pub accept_queue: Shared<AcceptQueue>,
}

/// One service.
pub struct Node {
    /// The code under test.
    pub paths: SlowPath<FakeHost>,
    /// Its clock.
    pub now: Instant,
    /// The frames that have gone to the wire.
    pub sent: VecDeque<Vec<u8>>,
    threads: Option<Threads>,
    /// All its clients leave their kicks here.
    context: ContextMemory,
    frame: Vec<u8>,
    loopback: FrameQueue,
    handles: u32,
}

impl Node {
    /// A service that owns its address.
    pub fn owning(address: SocketAddr, mac: Mac) -> Self {
        Self::new(Self::config(address.ip(), mac), FakeHost::default())
    }

    /// A service that shares the kernel's.
    pub fn sharing(address: SocketAddr, mac: Mac) -> Self {
        let ip = address.ip();
        let host = FakeHost { address: Some(ip.into()), ..FakeHost::default() };
        Self::new(Config { addresses: Vec::new(), ..Self::config(ip, mac) }, host)
    }

    /// The usual settings of a service that owns `ip`.
    pub fn config(ip: IpAddr, mac: Mac) -> Config {
        let addresses = vec![IpNet::new_assert(ip, if ip.is_ipv4() { 24 } else { 64 })];
        Config { mac, addresses, secret: [mac.0[5]; 16], ..Config::default() }
    }

    /// A service with these settings.
    pub fn new(config: Config, host: FakeHost) -> Self {
        let frame = vec![0; ETHERNET_HEADER_LEN + usize::from(config.mtu)];
        let shards = 1 + config.scaling.as_ref().map_or(0, |scaling| usize::from(scaling.queues));
        let mut paths = SlowPath::new(config, host);
        paths.add_client(ALICE, USER);
        paths.add_client(BOB, USER);
        Self {
            paths,
            now: Instant::default(),
            sent: VecDeque::new(),
            threads: None,
            context: ContextMemory::create(shards).unwrap().0,
            frame,
            loopback: FrameQueue::new(8, ETHERNET_HEADER_LEN + usize::from(LOOPBACK_MTU)),
            handles: 0,
        }
    }

    /// Gives each core of its [`Scaling`](tasio_slowpath::Scaling) a thread. From then on work takes time.
    pub fn run_on(&mut self, hardware: Hardware) {
        self.threads = Some(Threads::new(&self.paths, hardware));
    }

    /// Changes how its device spreads frames, as `ethtool -X` would.
    pub fn spread_frames(&mut self, queues: Queues) {
        self.threads.as_mut().expect("it has threads").hardware.queues = queues;
    }

    /// When something next happens, if no frame arrives.
    pub fn deadline(&self) -> Option<Instant> {
        match &self.threads {
            Some(threads) => threads.deadline(&self.paths, &self.context),
            None => self.paths.poll_deadline(),
        }
    }

    /// How many frames wait in its fullest receive queue.
    pub fn backlog(&self) -> usize {
        self.threads.as_ref().map_or(0, Threads::longest_queue)
    }

    /// Moves the clock.
    pub(crate) fn set_time(&mut self, now: Instant) {
        self.now = now;
        if self.threads.is_none() {
            self.paths.handle_time(now);
        }
    }

    /// Sends all that can be sent now.
    pub fn flush(&mut self) {
        self.fill(usize::MAX);
    }

    /// Sends what can be sent now, until `most` frames wait for the wire.
    pub(crate) fn fill(&mut self, most: usize) {
        while self.paths.env.core.wants_to_transmit(Medium::Wire) && self.sent.len() < most
            || self.paths.env.core.wants_to_transmit(Medium::Loopback)
        {
            self.paths.poll_transmit(Medium::Loopback, &mut self.loopback);
            self.paths.handle_frames(&self.loopback.iter().collect::<Vec<_>>(), Medium::Loopback);
            self.loopback.clear();
            let mut ring = Ring { frames: &mut self.sent, most, next: &mut self.frame };
            self.paths.poll_transmit(Medium::Wire, &mut ring);
        }
        if let Some(threads) = &mut self.threads {
            threads.run(&mut self.paths, &self.context, self.now, &mut self.sent);
        }
    }

    /// Takes frames from the wire.
    pub fn deliver(&mut self, frames: &[Vec<u8>]) {
        if let Some(threads) = &mut self.threads {
            frames.iter().for_each(|frame| threads.receive(frame.clone()));
            return self.flush();
        }
        for burst in frames.chunks(BURST) {
            self.paths.handle_frames(&burst.iter().map(Vec::as_slice).collect::<Vec<_>>(), Medium::Wire);
        }
    }

    /// Moves the clock to the next deadline, or to `limit` if that is sooner.
    pub fn step(&mut self, limit: Instant) {
        self.flush();
        self.set_time(self.deadline().map_or(limit, |deadline| deadline.clamp(self.now, limit)));
        self.flush();
    }

    /// Lets time pass.
    pub fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        self.step(until);
        while self.now < until {
            self.step(until);
        }
    }

    /// A handle that no client has used.
    pub fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        Handle(self.handles)
    }

    /// Sends a command that must be valid.
    pub fn command(&mut self, client: ClientId, command: Command) {
        self.paths.handle_command(client, command).unwrap();
    }

    /// Maps a connection that the service has placed.
    pub fn socket_at(&self, client: ClientId, handle: Handle, place: Place) -> Socket {
        let arena = self.paths.env.host.arenas[&place.arena].clone();
        Socket { client, handle, end: End::new(arena, place.slot, Side::First) }
    }

    /// Listens on port 80, on every address.
    pub fn listen(&mut self, backlog: u32) -> Listener {
        self.listen_at(ALICE, (Ipv4Addr::UNSPECIFIED, 80).into(), backlog)
    }

    /// Listens, and starts accepting at once.
    pub fn listen_at(&mut self, client: ClientId, address: SocketAddr, backlog: u32) -> Listener {
        let handle = self.new_handle();
        let request = ListenRequest { cookie: handle.0.into(), address, ipv6_only: false, backlog };
        let id = self.paths.listen(client, handle, request).unwrap();
        let accept_queue =
            Shared::<AcceptQueue>::open(self.paths.env.host.accept_queues[&id].as_fd()).unwrap();
        accept_queue.set_unattended(false);
        self.command(client, Command::OptionsChanged(handle));
        Listener { client, handle, accept_queue }
    }

    /// Takes the oldest connection on offer.
    pub fn accept(&mut self, listener: &Listener) -> Option<Socket> {
        let (socket, command) = self.claim(listener)?;
        self.command(listener.client, command);
        Some(socket)
    }

    /// The half of an accept that the service does not see, and the command that would tell it.
    pub fn claim(&mut self, listener: &Listener) -> Option<(Socket, Command)> {
        let (Offer { ticket, place }, handle) = (listener.accept_queue.peek()?, self.new_handle());
        assert!(listener.accept_queue.claim(ticket, listener.client));
        let command = Command::Accepted { handle, listener: listener.handle, ticket };
        Some((self.socket_at(listener.client, handle, place), command))
    }

    /// Starts a connection.
    pub fn connect(&mut self, client: ClientId, to: SocketAddr) -> Result<Socket, Refusal> {
        self.connect_from(client, None, to)
    }

    /// Starts a connection from a socket that may be bound.
    pub fn connect_from(
        &mut self,
        client: ClientId,
        from: Option<SocketAddr>,
        to: SocketAddr,
    ) -> Result<Socket, Refusal> {
        let handle = self.new_handle();
        let place = self.paths.connect(client, handle, from, to)?;
        Ok(self.socket_at(client, handle, place))
    }

    /// Sets an option.
    pub fn set(&mut self, socket: &Socket, setting: SocketOption, value: u64) {
        socket.end.endpoint().options.set(setting, Some(value));
        socket.end.apply_buffer_sizes();
        self.command(socket.client, Command::OptionsChanged(socket.handle));
    }

    /// Tells a flow that its client has written, or made room.
    pub fn kick(&mut self, flow: &FlowAddress, change: Change) {
        flow.follow(|place| {
            if let Some(kicks) = self.context.kicks(place.shard) {
                kicks.mark(0, place.index, change);
            }
        });
        self.paths.env.core.handle_kicks(self.context.kicks(0).unwrap());
    }

    /// Writes as much as there is room for, and says how much that was.
    pub fn write(&mut self, socket: &Socket, data: &[u8]) -> usize {
        let count = self.write_unannounced(socket, data);
        if count != 0 {
            self.kick(&socket.end.endpoint().flow, Change::READABLE);
        }
        count
    }

    /// The same, for a writer that dies before it can kick the flow.
    pub fn write_unannounced(&self, socket: &Socket, data: &[u8]) -> usize {
        let (pipe, mut end) = (socket.end.outgoing(), socket.end.outgoing().staged());
        let count = pipe.reserve(end, pipe.allowance(end, data.len().try_into().unwrap())).unwrap() as usize;
        if count != 0 {
            pipe.write(&mut end, &data[..count]).unwrap();
            pipe.publish(end);
        }
        count
    }

    /// Reads up to `most` bytes.
    pub fn read_some(&mut self, socket: &Socket, most: usize) -> Vec<u8> {
        let (pipe, mut start) = (socket.end.incoming(), socket.end.incoming().released());
        let mut data = vec![0; most.min(pipe.readable() as usize)];
        pipe.read(&mut start.clone(), &mut data).unwrap();
        pipe.release(&mut start, data.len().try_into().unwrap()).unwrap();
        if pipe.should_wake_writer(start) {
            self.kick(&socket.end.endpoint().flow, Change::WRITABLE);
        }
        data
    }

    /// Reads all that has arrived.
    pub fn read(&mut self, socket: &Socket) -> Vec<u8> {
        self.read_some(socket, usize::MAX)
    }

    /// Ends a socket's output.
    pub fn shut_down(&mut self, socket: &Socket) {
        socket.end.outgoing().finish();
        self.kick(&socket.end.endpoint().flow, Change::READABLE);
    }

    /// Lets go of a socket.
    pub fn close(&mut self, socket: &Socket) {
        self.command(socket.client, Command::Release(socket.handle));
    }

    /// The changes that waiters have been told of since this was last asked.
    pub fn take_marks(&mut self) -> Vec<Change> {
        self.paths.env.host.marks.drain(..).map(|(_, change)| change).collect()
    }

    /// How many frames either path has dropped for this reason.
    pub fn dropped(&self, reason: &str) -> u64 {
        let fast = self.paths.fast_counters();
        let fast = fast.drops().filter(|(name, _)| *name == reason).map(|(_, count)| count);
        fast.chain(self.paths.counters().dropped.get(reason).copied()).sum()
    }

    /// How many TCP connections there are, in any state.
    pub fn control_blocks(&self) -> usize {
        self.paths.inventory().control_blocks
    }

    /// Ends every client, and checks that all state goes even if no peer ever answers again.
    pub fn assert_leaves_nothing(&mut self) {
        (1..10).filter_map(ClientId::new).for_each(|client| self.paths.remove_client(client));
        self.wait(Duration::from_secs(3600));
        assert_eq!(self.paths.inventory(), Inventory::default());
        assert_eq!(self.deadline(), None);
        let host = &self.paths.env.host;
        assert_eq!([host.arenas.len(), host.accept_queues.len()], [0; 2]);
    }
}

/// Every test ends with this check.
impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_leaves_nothing();
        }
    }
}
