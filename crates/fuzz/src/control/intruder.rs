//! Processes that send requests which are nearly right, with any descriptors, and misuse what they get.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown};
use tasio_control::{self as control, discovery};
use tasio_queues::control::{Audience, Party, Reply, Request, SocketName, Traffic};
use tasio_queues::{
    ABI_VERSION, AcceptQueue, Arena, ArenaId, BlobId, Change, ClientId, Command, ContextMemory, End, Handle,
    Place, Producer, ReadySet, Shared, Side, SpliceMemory, Stage, WaiterId, Watch,
};

use super::honest::Honest;
use super::{descriptors, start_accepting};
use crate::addresses::THERE;
use crate::input::{Input, trace};
use crate::scribble::{
    accept_queue_parts, arena_parts, context_parts, ready_set_parts, scribble, splice_parts,
};

/// More than any request has, or the service has room for.
const MAX_PASSED: usize = 6;

struct Process {
    socket: OwnedFd,
    queues: Option<Queues>,
}

struct Queues {
    id: ClientId,
    context: ContextMemory,
    wake: OwnedFd,
    producer: Producer,
}

pub(super) struct Intruder<'a> {
    path: &'a Path,
    honest: &'a Honest,
    /// The honest client's kernel sockets, and those that it has shown itself.
    names: Vec<SocketName>,
    /// The last is the one that acts.
    processes: Vec<Process>,
    /// The honest client's listener, and its own.
    addresses: Vec<SocketAddr>,
    listeners: Vec<OwnedFd>,
    /// Its other descriptors: those that it made, and the bells that it was given.
    others: Vec<OwnedFd>,
    /// Handles are given out in order, so those in use are below this.
    handles: u32,
    /// Its latest connection, and its latest waiter.
    place: Option<Place>,
    waiter: WaiterId,
    /// The memory that it has been granted, and the parts of each that are worth a scribble.
    granted: Vec<(File, Vec<Range<usize>>)>,
    accept_queues: Vec<Shared<AcceptQueue>>,
}

impl<'a> Intruder<'a> {
    pub(super) fn new(path: &'a Path, honest: &'a Honest) -> Self {
        Self {
            path,
            honest,
            names: honest.names().into(),
            processes: Vec::new(),
            addresses: vec![honest.listener.local_addr().expect("it is bound")],
            listeners: Vec::new(),
            others: Vec::new(),
            handles: 0,
            place: None,
            waiter: WaiterId(NonZeroU32::MIN),
            granted: Vec::new(),
            accept_queues: Vec::new(),
        }
    }

    pub(super) fn listeners(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.listeners.iter().map(AsFd::as_fd)
    }

    pub(super) fn step(&mut self, input: &mut Input<'_>) {
        match input.below(64) {
            _ if self.processes.is_empty() => self.attach(input),
            0..18 => self.make_progress(input),
            18..40 => self.send_anything(input),
            40..46 => self.command(input),
            46..52 => self.scribble(input),
            52..55 => self.others.extend(descriptors::any(input).unwrap_or_default()),
            55 if !self.others.is_empty() => drop(self.others.swap_remove(input.index(self.others.len()))),
            55..58 => self.fork(input),
            58 => self.attach(input),
            59 | 60 => self.processes.rotate_left(1),
            61 => {
                trace!("a process shuts its socket down");
                let _ = net::shutdown(self.socket(), input.pick(&[Shutdown::Read, Shutdown::Write]));
            }
            _ => {
                trace!("a process dies, with requests unread");
                (0..input.below(4)).for_each(|_| self.send_anything(input));
                self.processes.pop();
            }
        }
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.processes.last().expect("a process is acting").socket.as_fd()
    }

    fn ask(&self, request: Request, fds: &[BorrowedFd<'_>]) {
        trace!("{request:?} with {fds:?}");
        let _ = control::send(self.socket(), &request, fds);
    }

    fn attach(&mut self, input: &mut Input<'_>) {
        let socket = discovery::connect(self.path).expect("the service takes clients");
        trace!("a process attaches on {socket:?}");
        self.processes.push(Process { socket, queues: None });
        if !input.percent(10) {
            self.ask(Request::Hello(ABI_VERSION), &[]);
            self.ask(Request::Open, &[]);
            self.ask(Request::NewWaiter(Audience::Trusted), &[]);
        }
    }

    fn fork(&mut self, input: &mut Input<'_>) {
        let (socket, services) = descriptors::control_pair();
        self.ask(Request::Fork { wait: input.any() }, &[services.as_fd()]);
        self.processes.push(Process { socket, queues: None });
    }

    fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        Handle(self.handles - 1)
    }

    fn any_handle(&self, input: &mut Input<'_>) -> Handle {
        Handle(self.handles.saturating_sub(input.below(6)).wrapping_add(input.error()))
    }

    /// Asks for something as a library would, so that the service has state to get wrong.
    fn make_progress(&mut self, input: &mut Input<'_>) {
        let latest = Handle(self.handles.saturating_sub(1));
        match input.below(16) {
            0 | 1 => {
                let handle = self.new_handle();
                let Ok(listener) = descriptors::listener(input) else { return };
                self.ask(Request::Listen(handle), &[listener.as_fd()]);
                self.addresses
                    .extend(net::getsockname(&listener).ok().and_then(|it| SocketAddr::try_from(it).ok()));
                self.listeners.push(listener);
            }
            2..6 => {
                let handle = self.new_handle();
                self.ask(Request::Connect(handle, input.pick(&self.addresses)), &[]);
            }
            6 | 7 => {
                let waiter = input.pick(&[self.waiter, self.honest.waiter]);
                self.ask(Request::MapWaiter(input.pick(&self.names).cookie, waiter), &[]);
            }
            8 => self.ask(Request::NewWaiter(any_audience(input)), &[]),
            9 => self.ask(Request::Open, &[]),
            10..13 => {
                for end in descriptors::connection().into_iter().flatten() {
                    let traffic = any_traffic(input);
                    self.show(input, |name| Request::Offer(name, traffic), end.into());
                }
            }
            13 => {
                let Ok(listener) = descriptors::listener(input) else { return };
                self.show(input, Request::Declare, listener);
            }
            _ => {
                let Ok(socket) = descriptors::placeholder() else { return };
                self.ask(Request::Export(latest), &[socket.as_fd()]);
                if input.any() {
                    let handle = self.new_handle();
                    self.ask(Request::Adopt(handle), &[socket.as_fd()]);
                }
                self.others.push(socket);
            }
        }
    }

    /// Sends the proof of holding a socket, mostly under that socket's own name.
    fn show(&mut self, input: &mut Input<'_>, request: impl FnOnce(SocketName) -> Request, socket: OwnedFd) {
        let Ok((name, proof)) = descriptors::show(socket.as_fd()) else { return };
        self.names.push(name);
        self.ask(request(if input.percent(30) { self.any_name(input) } else { name }), &[proof.as_fd()]);
        self.others.extend([socket, proof]);
    }

    /// The name of a socket, which may have another's cookie or be reversed.
    fn any_name(&self, input: &mut Input<'_>) -> SocketName {
        let name = if input.any() { input.pick(&self.names) } else { input.pick(&self.names[..2]) };
        match (input.below(8), name.remote) {
            (0, _) => SocketName { cookie: input.pick(&self.names).cookie, ..name },
            (1, Some(remote)) => SocketName { local: remote, remote: Some(name.local), ..name },
            _ => name,
        }
    }

    fn any_request(&self, input: &mut Input<'_>) -> Request {
        let handle = self.any_handle(input);
        let waiter =
            NonZeroU32::new(self.waiter.0.get().wrapping_add(input.error())).map_or(self.waiter, WaiterId);
        let ips: [IpAddr; 4] =
            [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into(), THERE[0], THERE[1]];
        match input.below(29) {
            0 => Request::Hello(ABI_VERSION.wrapping_add(input.error())),
            1 => Request::Stat,
            2 => Request::Namespace,
            3 => Request::Open,
            4 => Request::Fork { wait: input.any() },
            5 => Request::Listen(handle),
            6 => Request::Connect(handle, input.pick(&self.addresses)),
            7 => Request::Connect(
                handle,
                SocketAddr::new(input.pick(&ips), input.pick(&self.addresses).port()),
            ),
            8 => Request::Export(handle),
            9 => Request::Adopt(handle),
            10 => Request::Unlisten(handle),
            11 => Request::MapArena(handle, ArenaId(input.below(8))),
            12 => Request::DropWaiter(waiter),
            13 => Request::MapWaiter(self.any_name(input).cookie, waiter),
            14 => Request::Owns(input.pick(&ips)),
            15 => Request::Info(handle),
            16 => Request::Prepare([handle; _], SocketAddr::new(input.pick(&ips), 80)),
            17 => Request::Sync,
            18 => Request::Connections(handle.0 ^ input.pick(&[0, 1 << 31])),
            19 => Request::Offer(self.any_name(input), any_traffic(input)),
            20 => Request::Freeze(self.any_name(input).cookie),
            21 => Request::Declare(self.any_name(input)),
            22 => Request::Withdraw(self.any_name(input).cookie),
            23 => Request::Switch(!input.percent(30)),
            24 => Request::Resend(self.any_name(input).cookie),
            25 => Request::NewWaiter(any_audience(input)),
            26 => Request::Publish(BlobId(input.below(4).into())),
            27 => Request::MapBlob(self.any_name(input).cookie, BlobId(input.below(4).into())),
            _ => Request::Capture(Default::default()),
        }
    }

    /// Sends a request that may be damaged, with any of its descriptors, and perhaps many times over.
    fn send_anything(&self, input: &mut Input<'_>) {
        let request = self.any_request(input);
        let mut message = postcard::to_slice(&request, &mut [0; 256]).expect("a request is short").to_vec();
        let at = input.index(message.len());
        match input.below(32) {
            0..28 => {}
            28 => message[at] = input.any(),
            29 => message.truncate(at),
            30 => message.resize(input.pick(&[183, 184, 185, 5000]), 0),
            _ => message = input.bytes(40).to_vec(),
        }
        let sockets = self.processes.iter().map(|process| process.socket.as_fd());
        let all = Vec::from_iter(self.others.iter().map(AsFd::as_fd).chain(self.listeners()).chain(sockets));
        let fds = Vec::from_iter((0..input.pick(&[0, 1, 1, 1, 1, 2, MAX_PASSED])).map(|_| input.pick(&all)));
        let times = if input.percent(3) { 400 } else { 1 };
        trace!("{request:?} as {:02x?} with {fds:?}, {times} times", &message[..message.len().min(40)]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        assert!(fds.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(&fds)));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        (0..times)
            .all(|_| net::sendmsg(self.socket(), &[IoSlice::new(&message)], &mut ancillary, flags).is_ok());
    }

    /// Queues a command or a kick, and wakes the service.
    fn command(&mut self, input: &mut Input<'_>) {
        let (handle, fresh) = (self.any_handle(input), Handle(self.handles));
        let Some(Process { queues: Some(queues), .. }) = self.processes.last_mut() else { return };
        let command = match input.below(8) {
            0 => Command::Release(handle),
            1 => Command::OptionsChanged(handle),
            2 => input.pick(&[Command::Corked(handle), Command::WakeHolders(handle)]),
            3 | 4 => {
                let Some(accept_queue) = self.accept_queues.last() else { return };
                let Some(offer) = accept_queue.peek() else { return };
                self.handles += u32::from(accept_queue.claim(offer.ticket, queues.id));
                Command::Accepted { handle: fresh, listener: handle, ticket: offer.ticket }
            }
            _ => Command::RequestPending,
        };
        trace!("{command:?}, and a kick");
        queues.context.kicks(0).expect("there is a first set").mark(0, handle.0, Change::all());
        let _ = queues.producer.push(&queues.context.commands, &command);
        let _ = rustix::io::write(&queues.wake, &1_u64.to_ne_bytes());
    }

    fn scribble(&self, input: &mut Input<'_>) {
        if let Some((memory, parts)) = input.among(&self.granted) {
            trace!("scribbles on {memory:?}");
            scribble(input, memory, parts);
        }
    }

    /// Keeps what the service has given the acting process. The others never read their answers.
    pub(super) fn take_replies(&mut self) {
        while !self.processes.is_empty() {
            match control::receive::<Reply>(self.socket()) {
                Ok((reply, fds)) => self.keep(reply, fds.into_iter().flatten()),
                Err(rustix::io::Errno::AGAIN) => return,
                Err(_) => drop(self.processes.pop()),
            }
        }
    }

    fn keep(&mut self, reply: Option<Reply>, mut fds: impl Iterator<Item = OwnedFd>) {
        trace!("  {reply:?}");
        match reply {
            Some(Reply::Placed(place)) => {
                self.place = Some(place);
                self.ask(Request::MapArena(Handle(self.handles.saturating_sub(1)), place.arena), &[]);
            }
            Some(Reply::Waiter(waiter)) => self.waiter = waiter,
            _ => {}
        }
        let Some(memory) = fds.next() else { return };
        assert!(!self.honest.owns(memory.as_fd()), "the intruder was given what the honest client has");
        let watch = Watch { waiter: self.waiter, handle: Handle(self.handles), exclusive: false };
        let parts = if let (Some(Reply::Opened(id, ..)), Ok(context)) =
            (reply, ContextMemory::open(memory.as_fd()))
        {
            let queues = fds.next().map(|wake| Queues { id, context, wake, producer: Producer::default() });
            self.processes.last_mut().expect("a process is acting").queues = queues;
            context_parts()
        } else if let Some(Reply::Splice(pairing)) = reply {
            let splice = SpliceMemory::open(memory.as_fd()).expect("the memory is a splice's");
            splice.end(pairing.side).reach(Stage::READY);
            splice_parts()
        } else if let Ok(accept_queue) = Shared::<AcceptQueue>::open(memory.as_fd()) {
            start_accepting(&memory);
            let _ = accept_queue.watchers().insert(watch);
            self.accept_queues.push(accept_queue);
            accept_queue_parts()
        } else if let Ok(set) = Shared::<ReadySet>::open(memory.as_fd()) {
            set.sleeper.announce();
            self.others.extend(fds);
            ready_set_parts()
        } else if let (Ok(arena), Some(place)) = (Arena::open(memory.as_fd()).map(Arc::new), self.place) {
            let end = End::new(arena.clone(), place.slot, Side::First);
            let _ = [end.endpoint(), end.peer()].map(|endpoint| endpoint.watchers().insert(watch));
            arena_parts(&arena, place.slot)
        } else {
            return;
        };
        self.granted.push((memory.into(), parts));
    }
}

fn any_audience(input: &mut Input<'_>) -> Audience {
    let stranger = Party { user: input.pick(&[0, u32::MAX]), container: input.pick(&[0, 1]) };
    input.pick(&[Audience::Trusted, Audience::Stranger(stranger)])
}

fn any_traffic(input: &mut Input<'_>) -> Traffic {
    input.pick(&[Traffic::Messages, Traffic::Bulk, Traffic::Any])
}
