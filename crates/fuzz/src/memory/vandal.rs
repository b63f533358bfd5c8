//! The hostile user's processes. They do what a library does, and write over it as they go.

use std::fs::File;
use std::net::{Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use tasio_queues::{
    AcceptQueue, ArenaId, Change, ClientId, Command, Consumer, ContextMemory, Corrupt, Handle, Offer, Place,
    Producer, Shared, SocketOption, State, WaiterId, Watch,
};
use tasio_sim::{ALICE, Socket};
use tasio_slowpath::ListenRequest;
use tasio_wire::{Flags, Headers};

use super::{HONEST_PORT, VANDAL_PORT};
use crate::addresses::HERE;
use crate::input::{Input, trace};
use crate::rig::Rig;
use crate::scribble::{accept_queue_parts, arena_parts, context_parts, scribble};

const USER: u32 = 2000;
const MAX_PROCESSES: usize = 8;
const MAX_SOCKETS: usize = 12;

/// The honest user's listener has the first arena.
const HONEST_ARENA: ArenaId = ArenaId(1);

/// The name of every process's listener, and its kernel socket's cookie.
const LISTENER: Handle = Handle(0);
const COOKIE: u64 = 1 << 40;

const SETTINGS: [SocketOption; 10] = [
    SocketOption::ReceiveBuffer,
    SocketOption::SendBuffer,
    SocketOption::Linger,
    SocketOption::KeepAlive,
    SocketOption::KeepIdle,
    SocketOption::KeepInterval,
    SocketOption::KeepCount,
    SocketOption::UserTimeout,
    SocketOption::DeferAccept,
    SocketOption::Congestion,
];

/// Memory that was once granted. Neither a close nor an eviction takes it back.
struct Grant {
    memory: File,
    parts: Vec<Range<usize>>,
}

impl Grant {
    fn new(memory: &OwnedFd, parts: Vec<Range<usize>>) -> Self {
        Self { memory: memory.try_clone().expect("a spare descriptor").into(), parts }
    }
}

struct Process {
    id: ClientId,
    context: ContextMemory,
    memory: Grant,
    producer: Producer,
    /// The service's side of the queue.
    consumer: Consumer,
}

pub(super) struct Vandal {
    /// The last is the one that acts.
    processes: Vec<Process>,
    born: usize,
    accept_queue: Option<(Shared<AcceptQueue>, Grant)>,
    sockets: Vec<(Socket, Grant)>,
}

impl Vandal {
    pub(super) fn new(rig: &mut Rig) -> Self {
        let mut vandal = Self { processes: Vec::new(), born: 0, accept_queue: None, sockets: Vec::new() };
        vandal.spawn(rig);
        vandal
    }

    pub(super) fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.processes.iter().map(|process| process.id)
    }

    /// Forks the acting process, or starts anew if none is left.
    fn spawn(&mut self, rig: &mut Rig) {
        self.born += 1;
        let id = ALICE.saturating_add(1 + u32::try_from(self.born).expect("few processes"));
        trace!("process {id} starts");
        match self.processes.last() {
            Some(parent) => assert!(rig.node.paths.fork_client(parent.id, id)),
            None => {
                rig.node.paths.add_client(id, USER);
                self.sockets.drain(..self.sockets.len().saturating_sub(2));
                self.listen(rig, id);
            }
        }
        let (context, memory) = ContextMemory::create(1).expect("memory for a context");
        let memory = Grant::new(&memory, context_parts());
        let producer = Producer::default();
        self.processes.push(Process { id, context, memory, producer, consumer: Consumer::default() });
    }

    fn listen(&mut self, rig: &mut Rig, client: ClientId) {
        let address = (Ipv6Addr::UNSPECIFIED, VANDAL_PORT).into();
        let request = ListenRequest { cookie: COOKIE, address, ipv6_only: false, backlog: 3 };
        let Ok(id) = rig.node.paths.listen(client, LISTENER, request) else { return };
        let memory = &rig.node.paths.env.host.accept_queues[&id];
        let accept_queue =
            Shared::<AcceptQueue>::open(memory.as_fd()).expect("an accept queue can be mapped");
        accept_queue.set_unattended(false);
        self.accept_queue = Some((accept_queue, Grant::new(memory, accept_queue_parts())));
    }

    pub(super) fn step(&mut self, input: &mut Input<'_>, rig: &mut Rig) {
        let Some(client) = self.clients().last() else { return self.spawn(rig) };
        match input.below(64) {
            _ if self.sockets.is_empty() && self.open(input, rig, client) => {}
            0..18 => self.use_socket(input),
            18..30 => self.play_peer(input, rig),
            30..42 => {
                let Some((socket, grant)) = input.among(&self.sockets) else { return };
                trace!("scribbles on {:?}", socket.handle);
                scribble(input, &grant.memory, &grant.parts);
                // A kick can name any flow, the honest client's too.
                self.kick(input.below(8), Change::from_bits_truncate(input.any()));
            }
            42..45 => {
                let context = &self.acting().memory;
                let accept_queue =
                    self.accept_queue.as_ref().map(|(_, grant)| grant).filter(|_| !input.percent(30));
                let name = if accept_queue.is_some() { "accept queue" } else { "context" };
                trace!("scribbles on its {name}");
                let grant = accept_queue.unwrap_or(context);
                scribble(input, &grant.memory, &grant.parts);
            }
            45..51 if self.sockets.len() < MAX_SOCKETS => drop(self.open(input, rig, client)),
            45..54 => drop(self.accept(rig, client)),
            54..57 => self.any_command(input),
            57..61 => self.any_request(input, rig, client),
            61 if self.born < MAX_PROCESSES => self.spawn(rig),
            61 | 62 => self.processes.rotate_left(1),
            _ => rig.node.paths.env.host.evicted.push(client),
        }
    }

    fn acting(&self) -> &Process {
        self.processes.last().expect("a process is acting")
    }

    fn kick(&self, flow: u32, change: Change) {
        self.acting().context.kicks(0).expect("there is a first set").mark(0, flow, change);
    }

    fn command(&mut self, command: Command) {
        trace!("{command:?}");
        if let Some(Process { producer, context, .. }) = self.processes.last_mut() {
            let _ = producer.push(&context.commands, &command);
        }
    }

    /// Has the service take each process's kicks and commands, in the order that its loop does.
    pub(super) fn be_served(&mut self, rig: &mut Rig) {
        let paths = &mut rig.node.paths;
        for Process { id, context, consumer, .. } in &mut self.processes {
            let served = consumer.waiting(&context.commands).and_then(|count| {
                paths.env.core.handle_kicks(context.kicks(0).expect("there is a first set"));
                (0..count).try_for_each(|_| match consumer.pop(&context.commands)? {
                    Some(command) => paths.handle_command(*id, command),
                    None => Ok::<_, Corrupt>(()),
                })
            });
            paths.env.host.evicted.extend(served.err().map(|_| *id));
        }
    }

    pub(super) fn be_evicted(&mut self, rig: &mut Rig) {
        while let Some(id) = rig.node.paths.env.host.evicted.pop() {
            trace!("process {id} ends");
            self.processes.retain(|process| process.id != id);
            rig.node.paths.remove_client(id);
        }
    }

    /// Makes a connection: to or from the wire, to itself, or to the honest user.
    fn open(&mut self, input: &mut Input<'_>, rig: &mut Rig, client: ClientId) -> bool {
        let (to, on_wire) = match input.below(8) {
            0..3 => {
                let peer = rig.add_caller(0, VANDAL_PORT);
                rig.shake_hands(peer);
                return !input.percent(20) && self.accept(rig, client);
            }
            3 | 4 => (rig.vacant_address(0), true),
            5 | 6 => (SocketAddr::new(HERE[0], VANDAL_PORT), false),
            _ => (SocketAddr::new(HERE[0], HONEST_PORT), false),
        };
        let handle = rig.node.new_handle();
        trace!("connects {handle:?} to {to}");
        let Ok(place) = rig.node.paths.connect(client, handle, None, to) else { return false };
        let socket = rig.node.socket_at(client, handle, place);
        if on_wire {
            let peer = rig.add_callee(&socket);
            if !input.percent(20) {
                rig.shake_hands(peer);
            }
        }
        self.map(rig, socket, place)
    }

    fn accept(&mut self, rig: &mut Rig, client: ClientId) -> bool {
        let Some((accept_queue, _)) = &self.accept_queue else { return false };
        let claimed = accept_queue.peek().filter(|it| accept_queue.claim(it.ticket, client));
        let Some(Offer { ticket, place }) = claimed else { return false };
        let handle = rig.node.new_handle();
        self.command(Command::Accepted { handle, listener: LISTENER, ticket });
        rig.node.paths.may_map(client, LISTENER, place.arena)
            && self.map(rig, rig.node.socket_at(client, handle, place), place)
    }

    fn map(&mut self, rig: &Rig, socket: Socket, place: Place) -> bool {
        assert_ne!(place.arena, HONEST_ARENA, "the vandal was given the honest user's memory");
        let host = &rig.node.paths.env.host;
        let parts = arena_parts(&host.arenas[&place.arena], place.slot);
        self.sockets.push((socket, Grant::new(&host.arena_files[&place.arena], parts)));
        true
    }

    /// Does as a library would, but carries on through whatever it finds in the memory.
    fn use_socket(&mut self, input: &mut Input<'_>) {
        let Some((Socket { handle, end, .. }, _)) = input.among(&self.sockets) else { return };
        let (handle, outgoing, incoming) = (*handle, end.outgoing(), end.incoming());
        let (size, action) = (input.pick(&[1, 1500, 5000, 40_000]), input.below(32));
        trace!("uses {handle:?}: action {action}, of size {size}");
        match action {
            0..14 => {
                let mut cursor = outgoing.staged();
                let _ =
                    outgoing.reserve(cursor, size).and_then(|count| outgoing.walk(&mut cursor, count, drop));
                if action == 13 {
                    outgoing.stage(cursor);
                    return self.command(Command::Corked(handle));
                }
                outgoing.publish(cursor);
                outgoing.is_writable();
            }
            14..20 => drop(incoming.release(&mut incoming.released(), incoming.readable().min(size))),
            20 => outgoing.finish(),
            21..24 => {
                let waiter = WaiterId(input.pick(&[self.acting().id, ALICE]));
                let watch = Watch { waiter, handle: Handle(input.error()), exclusive: input.any() };
                let _ = end.endpoint().watchers().insert(watch);
                let _ =
                    self.accept_queue.as_ref().map(|(accept_queue, _)| accept_queue.watchers().insert(watch));
            }
            24..30 => {
                let (setting, value) = (input.pick(&SETTINGS), any_value(input));
                trace!("  {setting:?} becomes {value}");
                let options = match &self.accept_queue {
                    Some((accept_queue, _)) if input.percent(30) => &accept_queue.options,
                    _ => &end.endpoint().options,
                };
                options.set(setting, Some(value));
                return self.command(Command::OptionsChanged(handle));
            }
            30 => drop(end.endpoint().set(State::from_bits_retain(1 << input.below(10)), input.any())),
            _ => return self.command(Command::Release(handle)),
        }
        end.endpoint().flow.follow(|place| self.kick(place.index, Change::all()));
    }

    /// The far end of one of its connections acknowledges, sends, leaves a gap, or ends.
    fn play_peer(&self, input: &mut Input<'_>, rig: &mut Rig) {
        let Some(others) = rig.peers.get_mut(1..).filter(|others| !others.is_empty()) else { return };
        let peer = &mut others[others.len() - 1 - input.index(others.len().min(4))];
        let mut headers = Headers { window: input.pick(&[u16::MAX, u16::MAX, 500, 0]), ..peer.ack() };
        headers.seq += input.pick(&[0, 0, 0, 1400, 20_000]);
        headers.ack = headers.ack - input.pick(&[0, 0, 1448]);
        if input.percent(5) {
            headers.flags |= input.pick(&[Flags::FIN, Flags::RST]);
        }
        let (count, len) = input.pick(&[(1, 0), (1, 100), (1, 1400), (4, 1400)]);
        let burst =
            (0..count).map(|index| peer.frame(Headers { seq: headers.seq + index * len, ..headers }, len));
        rig.node.deliver(&Vec::from_iter(burst));
    }

    fn any_handle(&self, input: &mut Input<'_>) -> Handle {
        let held = input.among(&self.sockets).filter(|_| !input.percent(25));
        Handle(held.map_or(LISTENER, |(socket, _)| socket.handle).0.wrapping_add(input.error()))
    }

    fn any_command(&mut self, input: &mut Input<'_>) {
        let handle = self.any_handle(input);
        self.command(match input.below(6) {
            0 => Command::OptionsChanged(handle),
            1 => Command::Corked(handle),
            2 => Command::WakeHolders(handle),
            3 => Command::Release(handle),
            4 => Command::Dial(handle),
            _ => {
                let handle = Handle((500 + input.below(4)).wrapping_add(input.error()));
                Command::Accepted { handle, listener: LISTENER, ticket: input.below(8) }
            }
        });
    }

    /// What the control socket's requests come to.
    fn any_request(&mut self, input: &mut Input<'_>, rig: &mut Rig, client: ClientId) {
        let (paths, handle, cookie) = (&mut rig.node.paths, self.any_handle(input), input.below(3).into());
        let request = input.below(8);
        trace!("request {request} about {handle:?}");
        assert!(!paths.may_map(client, handle, HONEST_ARENA), "the vandal may map the honest user's memory");
        match request {
            0 | 1 => drop(paths.info(client, handle)),
            2 | 3 => {
                paths.env.host.open_cookies.insert(cookie);
                let _ = paths.export(client, handle, Some(cookie));
            }
            4 => drop(paths.adopt(client, handle, cookie)),
            5 => paths.env.host.open_cookies.clear(),
            6 => drop(paths.unlisten(client, handle)),
            _ => self.listen(rig, client),
        }
    }
}

fn any_value(input: &mut Input<'_>) -> u64 {
    match input.below(4) {
        0 | 1 => input.below(6).into(),
        2 => u64::MAX >> input.below(64),
        _ => input.any::<u16>().into(),
    }
}
