//! The real service, and clients that send it anything over its control socket.
//!
//! The service has no device, so no request can make it send a packet. Every descriptor that it is
//! shown was made here, and every socket among them is on the loopback.

pub(crate) mod descriptors;
mod honest;
mod intruder;
pub(crate) mod sandbox;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Seek;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tasio_control::{self as control, ReceivedFds, ReplyTimeout, discovery};
use tasio_queues::control::{Pairing, Reply, Request, Traffic};
use tasio_queues::{ABI_VERSION, AcceptQueue, Handle, Shared};
use tasio_service::Config;

use crate::input::{Input, trace};
use honest::Honest;
use intruder::Intruder;

/// Long enough that reaching it means a leak, not a slow machine.
const PATIENCE: Duration = Duration::from_secs(10);

/// No message may end the service, stop it answering an honest client, end that client's connection,
/// give away its memory or its waiter, or leave a descriptor or any state behind. Nothing else in the process
/// may open files meanwhile.
pub(crate) fn control(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let mut config = Config::default();
    let splices = !input.percent(40);
    config.no_splice = !splices;
    sandbox::with_service(config, |path| {
        let observer = Client::attach(path);
        observer.ask(Request::Sync, &[]);
        let before = open_descriptors();
        let honest = Honest::new(path, splices);
        let mut intruder = Intruder::new(path, &honest);
        while !input.is_empty() {
            intruder.step(&mut input);
            // The service reads its sockets in turn, so by this answer it has read the intruder's.
            assert_eq!(honest.client.ask(Request::Sync, &[]).0, Reply::Done);
            intruder.take_replies();
        }
        honest.assert_undisturbed();
        trace!("the clients end");
        intruder.listeners().for_each(|listener| observer.cut_short(listener));
        drop(intruder);
        drop(honest);
        observer.assert_alone(&before);
    });
}

/// A client that keeps to the protocol.
pub(crate) struct Client(OwnedFd);

impl Client {
    pub(crate) fn attach(path: &Path) -> Self {
        let socket = discovery::connect(path).expect("the service takes clients");
        control::send(socket.as_fd(), &Request::Hello(ABI_VERSION), &[]).expect("the service listens");
        Self(socket)
    }

    /// Offers one end of a kernel connection, and gives its part in the splice, and the memory.
    pub(crate) fn offer(&self, socket: BorrowedFd<'_>) -> (Pairing, File) {
        let (name, proof) = descriptors::show(socket).expect("a descriptor");
        match self.ask(Request::Offer(name, Traffic::Messages), &[proof.as_fd()]) {
            (Reply::Splice(pairing), [Some(memory), ..]) => (pairing, memory.into()),
            (reply, _) => panic!("an honest offer got {reply:?}"),
        }
    }

    pub(crate) fn ask(&self, request: Request, fds: &[BorrowedFd<'_>]) -> (Reply, ReceivedFds) {
        let sent = control::send(self.0.as_fd(), &request, fds);
        let answer = sent.and_then(|()| control::await_reply(self.0.as_fd(), ReplyTimeout::Long));
        answer.unwrap_or_else(|error| panic!("an honest client's {request:?} got no answer: {error}"))
    }

    /// Shuts a listener down. If it was handed on, it would rightly wait seconds for its next holder.
    fn cut_short(&self, listener: BorrowedFd<'_>) {
        let (own, services) = descriptors::control_pair();
        assert_eq!(self.ask(Request::Fork { wait: true }, &[services.as_fd()]).0, Reply::Done);
        drop(services);
        let closing = Self(own);
        closing.ask(Request::Listen(Handle(0)), &[listener]);
        closing.ask(Request::Unlisten(Handle(0)), &[]);
    }

    /// What the service holds: clients, listeners, sockets, flows and arenas.
    fn inventory(&self) -> [Option<u64>; 5] {
        let (_, [file, ..]) = self.ask(Request::Stat, &[]);
        let mut file = File::from(file.expect("the counters come in a file"));
        file.rewind().expect("a memfd can seek");
        let text = std::io::read_to_string(file).expect("the counters are text");
        let stat: serde_json::Value = serde_json::from_str(&text).expect("the counters are JSON");
        ["clients", "listeners", "sockets", "flows", "arenas"].map(|key| stat[key].as_u64())
    }

    /// Waits until the service has nothing but this client, and the process only what it had `before`.
    fn assert_alone(&self, before: &BTreeMap<PathBuf, usize>) {
        let (began, mut pause) = (Instant::now(), Duration::from_micros(50));
        loop {
            let held = self.inventory();
            self.ask(Request::Sync, &[]);
            let mut leaked = open_descriptors();
            leaked.retain(|file, count| before.get(file).is_none_or(|known| *count > *known));
            if held == [1, 0, 0, 0, 0].map(Some) && leaked.is_empty() {
                return;
            }
            assert!(began.elapsed() < PATIENCE, "the service keeps {held:?} and {leaked:?}");
            std::thread::sleep(pause);
            pause = (pause * 2).min(PATIENCE / 100);
        }
    }
}

/// Says that a listener's program is waiting for connections.
fn start_accepting(accept_queue: &OwnedFd) {
    Shared::<AcceptQueue>::open(accept_queue.as_fd())
        .iter()
        .for_each(|accept_queue| accept_queue.set_unattended(false));
}

/// How many descriptors this process has for each file. Epoll sets are left out: the service makes a
/// fixed number of them for exported sockets, each when it is first needed.
fn open_descriptors() -> BTreeMap<PathBuf, usize> {
    let mut counts = BTreeMap::<PathBuf, usize>::new();
    let entries = fs::read_dir("/proc/self/fd").expect("/proc is mounted").flatten();
    entries
        .filter_map(|entry| entry.path().read_link().ok())
        .for_each(|file| *counts.entry(file).or_default() += 1);
    counts.remove(Path::new("anon_inode:[eventpoll]"));
    counts
}
