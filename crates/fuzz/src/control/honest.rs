//! A client whose connection, memory and waiter the intruder must never reach.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use tasio_queues::control::{Audience, Reply, Request, SocketName};
use tasio_queues::{Handle, Side, WaiterId};

use super::{Client, descriptors, start_accepting};

/// Linux's number for the state.
const ESTABLISHED: u8 = 1;

pub(super) struct Honest {
    pub(super) client: Client,
    pub(super) listener: TcpListener,
    /// A kernel connection. If the service splices, the first end has been offered.
    ends: [TcpStream; 2],
    memory: Option<File>,
    pub(super) waiter: WaiterId,
    ready_set: OwnedFd,
}

fn is_same_file(first: BorrowedFd<'_>, second: BorrowedFd<'_>) -> bool {
    let name = |fd| rustix::fs::fstat(fd).map(|file| (file.st_dev, file.st_ino)).expect("it is open");
    name(first) == name(second)
}

impl Honest {
    /// If the service does not splice, the client has it carry a connection to its own listener.
    pub(super) fn new(path: &Path, splices: bool) -> Self {
        let client = Client::attach(path);
        let listener = TcpListener::bind("127.0.0.1:0").expect("a loopback");
        let ends = descriptors::connection().expect("a loopback");
        let (Reply::Waiter(waiter), [Some(ready_set), ..]) =
            client.ask(Request::NewWaiter(Audience::Trusted), &[])
        else {
            panic!("an honest client got no waiter");
        };
        let memory = splices.then(|| client.offer(ends[0].as_fd()).1);
        if splices {
            let (name, proof) = descriptors::show(listener.as_fd()).expect("a descriptor");
            assert_eq!(client.ask(Request::Declare(name), &[proof.as_fd()]).0, Reply::Done);
        } else {
            let (_, [accept_queue, ..]) = client.ask(Request::Listen(Handle(0)), &[listener.as_fd()]);
            start_accepting(&accept_queue.expect("an honest listener is taken"));
            let (reply, _) =
                client.ask(Request::Connect(Handle(1), listener.local_addr().expect("it is bound")), &[]);
            assert!(matches!(reply, Reply::Placed(_)), "an honest connection got {reply:?}");
        }
        Self { client, listener, ends, memory, waiter, ready_set }
    }

    /// What any process can find out about its kernel sockets.
    pub(super) fn names(&self) -> [SocketName; 3] {
        [self.ends[0].as_fd(), self.ends[1].as_fd(), self.listener.as_fd()]
            .map(|socket| descriptors::show(socket).expect("a descriptor").0)
    }

    /// Whether this is its splice's memory or its ready set.
    pub(super) fn owns(&self, file: BorrowedFd<'_>) -> bool {
        self.memory.iter().map(AsFd::as_fd).chain([self.ready_set.as_fd()]).any(|own| is_same_file(own, file))
    }

    /// Offers the other end too, which must be given the same memory and the waiter. A carried connection must be open.
    pub(super) fn assert_undisturbed(&self) {
        if self.memory.is_none() {
            let (info, _) = self.client.ask(Request::Info(Handle(1)), &[]);
            let is_established = matches!(info, Reply::Info(_, Some(info)) if info.state == ESTABLISHED);
            return assert!(is_established, "the honest client has {info:?}");
        }
        // The intruder is of the same user, and so may have switched splicing off.
        assert_eq!(self.client.ask(Request::Switch(true), &[]).0, Reply::Done);
        let (pairing, memory) = self.client.offer(self.ends[1].as_fd());
        assert!(pairing.side == Side::Second && self.owns(memory.as_fd()), "an honest offer was lost");
        let (_, [set, ..]) = self.client.ask(Request::MapWaiter(pairing.peer_cookie, self.waiter), &[]);
        assert!(set.is_some_and(|set| self.owns(set.as_fd())), "an honest waiter was lost");
    }
}
