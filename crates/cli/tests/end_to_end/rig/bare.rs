//! A client with no library, which speaks to the service and writes shared memory by itself.

use std::fs::File;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::event::epoll;
use rustix::net::sockopt;
use tasio_control::{self as control, ReceivedFds, ReplyTimeout, discovery, doorbell};
use tasio_queues::control::{Reply, Request, SocketName};
use tasio_queues::{ABI_VERSION, AcceptQueue, ArenaId, Change, Handle, ReadySet, Shared, Side, SpliceMemory};

pub(crate) struct Bare(pub(crate) OwnedFd);

impl Bare {
    pub(crate) fn attach(path: &Path) -> Self {
        let socket = discovery::connect(path).unwrap();
        let _ = control::send(socket.as_fd(), &Request::Hello(ABI_VERSION), &[]);
        Self(socket)
    }

    /// Gives nothing if the service has hung up.
    pub(crate) fn call(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Option<(Reply, ReceivedFds)> {
        control::send(self.0.as_fd(), &request, fds).ok()?;
        control::await_reply(self.0.as_fd(), ReplyTimeout::Long).ok()
    }

    pub(crate) fn is_granted(&self, request: Request, fds: &[BorrowedFd<'_>]) -> bool {
        self.call(request, fds).is_some_and(|(reply, _)| !matches!(reply, Reply::Refused(_)))
    }

    #[track_caller]
    pub(crate) fn is_refused(&self, request: Request, fds: &[BorrowedFd<'_>]) -> bool {
        matches!(self.call(request, fds).unwrap(), (Reply::Refused(_), [None, ..]))
    }

    #[track_caller]
    pub(crate) fn memory(&self, request: Request, fds: &[BorrowedFd<'_>]) -> File {
        let (reply, [memory, ..]) = self.call(request, fds).unwrap();
        memory.unwrap_or_else(|| panic!("{request:?}: {reply:?}")).into()
    }

    pub(crate) fn listen(&self, handle: u32, socket: &TcpListener) -> (File, Shared<AcceptQueue>) {
        let memory = self.memory(Request::Listen(Handle(handle)), &[socket.as_fd()]);
        let accept_queue = Shared::<AcceptQueue>::open(memory.as_fd()).unwrap();
        accept_queue.set_unattended(false);
        (memory, accept_queue)
    }

    #[track_caller]
    pub(crate) fn connect(&self, handle: u32, to: SocketAddr) -> ArenaId {
        match self.call(Request::Connect(Handle(handle), to), &[]).unwrap().0 {
            Reply::Placed(place) => place.arena,
            other => panic!("{other:?}"),
        }
    }

    /// Sends a request that has no answer.
    pub(crate) fn tell(&self, request: Request) {
        control::send(self.0.as_fd(), &request, &[]).unwrap();
    }

    /// Offers one end of a connection, and gives its side of the splice.
    pub(crate) fn offer(&self, own: &TcpStream) -> (Side, File, SpliceMemory) {
        let answer = self.call(offer(name_of(own)), &[proof_of(own).as_fd()]).unwrap();
        let (Reply::Splice(pairing), [Some(file), ..]) = answer else { panic!("its own socket was refused") };
        let memory = SpliceMemory::open(file.as_fd()).unwrap();
        (pairing.side, file.into(), memory)
    }

    /// Tells the epoll sets that follow the other end of a splice that it has bytes to read.
    pub(crate) fn wake_peer(&self, own: &TcpStream, memory: &SpliceMemory, side: Side) {
        memory.end(side.other()).signal(Change::READABLE, |watch| {
            let answer = self.call(Request::MapWaiter(name_of(own).cookie, watch.waiter), &[]).unwrap();
            let (_, [Some(set), Some(ringer), ..]) = answer else { panic!("a peer was refused its waiter") };
            let set = Shared::<ReadySet>::open(set.as_fd()).unwrap();
            Change::READABLE.tokens(watch.handle).for_each(|token| set.mark(token));
            doorbell::ring(ringer.as_fd());
            true
        });
    }
}

pub(crate) fn name_of(socket: &TcpStream) -> SocketName {
    let cookie = sockopt::socket_cookie(socket).unwrap();
    SocketName { cookie, local: socket.local_addr().unwrap(), remote: socket.peer_addr().ok() }
}

/// What shows the service that a process holds this socket.
pub(crate) fn proof_of(socket: impl AsFd) -> OwnedFd {
    let proof = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    epoll::add(&proof, socket, epoll::EventData::new_u64(0), epoll::EventFlags::empty()).unwrap();
    proof
}

pub(crate) fn offer(name: SocketName) -> Request {
    Request::Offer(name, tasio_queues::control::Traffic::Any)
}
