//! The program: two spliced connections in one epoll set, driven as an adapter drives them.

use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventFlags};
use rustix::net::{SendFlags, Shutdown};
use tasio_client::epoll::{DOORBELL, Interest, Member, Role, Wakers};
use tasio_client::{
    Client, Direction, Errno, Fallback, Feed, Listener, Opener, ReadFlags, Readiness, Review, Room, Splice,
    Uninterrupted, Unsent,
};
use tasio_queues::Bytes;

use super::stranger::Stranger;
use crate::control::descriptors;
use crate::input::{Input, trace};

/// The keys and the data of the set's two items.
const HONEST: usize = 0;
const HOSTILE: usize = 1;

/// More rounds than it takes to drain a full doorbell.
const MAX_FALSE_ALARMS: usize = 2000;

struct Socket(Arc<Splice>);

impl Member for Socket {
    fn role(&self) -> Role<'_> {
        Role::Splice(&self.0)
    }

    fn start_accepting(&self, _: RawFd) -> Option<Arc<Listener>> {
        None
    }
}

/// The buffer of a call, with what the peer does whenever the call copies to or from it.
struct Raced<F>(Vec<u8>, F);

impl<F: FnMut()> Room for Raced<F> {
    fn size(&self) -> usize {
        self.0.len()
    }

    unsafe fn parts_mut(&mut self, skip: usize) -> impl Iterator<Item = &mut [MaybeUninit<u8>]> {
        (self.1)();
        // SAFETY: the caller's promise.
        unsafe { self.0[..].parts_mut(skip) }
    }
}

impl<F: FnMut()> Feed for Raced<F> {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn copy(&mut self, skip: usize, run: Bytes<'_>) -> usize {
        (self.1)();
        run.fill_from(&self.0[skip..])
    }

    fn send(
        &mut self,
        skip: usize,
        most: usize,
        socket: BorrowedFd<'_>,
        flags: SendFlags,
    ) -> Result<usize, Errno> {
        Unsent::new(&self.0, &[]).send(skip, most, socket, flags)
    }
}

pub(super) struct Victim<'a> {
    client: &'a Client,
    interest: Interest<Socket>,
    kernel: OwnedFd,
    members: [Arc<Socket>; 2],
    honest_peer: Arc<Splice>,
}

fn take_over(client: &Client, socket: TcpStream, opener: Opener) -> Arc<Splice> {
    let timeout = Some(Duration::from_millis(1));
    socket
        .set_read_timeout(timeout)
        .and_then(|()| socket.set_write_timeout(timeout))
        .expect("it is a socket");
    let candidate = client.follow(opener, Fallback::ShortLived).expect("the client is enabled");
    while candidate.review(client, socket.as_fd()) != Review::Ready {
        assert!(!candidate.is_forbidden(), "{:?}", Vec::from_iter(client.counts.fallbacks()));
    }
    let splice = candidate.take_over(Box::new(socket)).expect("the review was ready");
    splice.begin(client);
    splice
}

impl<'a> Victim<'a> {
    pub(super) fn new(client: &'a Client, hostile: TcpStream, input: &mut Input<'_>) -> Self {
        let [near, far] = descriptors::connection().expect("a loopback");
        let members =
            [near, hostile].map(|socket| Arc::new(Socket(take_over(client, socket, Opener::Active))));
        let honest_peer = take_over(client, far, Opener::Passive);
        let kernel = epoll::create(CreateFlags::CLOEXEC).expect("a descriptor");
        let mut victim = Self { client, interest: Interest::default(), kernel, members, honest_peer };
        for (fd, member) in (0..).zip(&victim.members) {
            victim.interest.insert(fd, member);
        }
        victim.register(HONEST, EventFlags::IN);
        victim.watch_hostile(input);
        victim
    }

    fn register(&mut self, key: usize, events: EventFlags) {
        self.interest.register(key, self.kernel.as_fd(), events.bits(), key as u64);
    }

    fn watch_hostile(&mut self, input: &mut Input<'_>) {
        let wanted = input.pick(&[EventFlags::IN, EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP]);
        self.register(
            HOSTILE,
            wanted | input.pick(&[EventFlags::empty(), EventFlags::ET, EventFlags::ONESHOT]),
        );
    }

    /// One round of an `epoll_wait` that does not sleep. Gives what would have ended a sleep, and the items' data.
    fn poll(&mut self) -> (Wakers, Vec<u64>) {
        let mut room = [MaybeUninit::uninit(); 8];
        let (events, _) =
            epoll::wait(&self.kernel, &mut room, Some(&Timespec::default())).expect("it is a set");
        let waker = |data| if data == DOORBELL { Wakers::DOORBELL } else { Wakers::KERNEL_SOCKETS };
        let wakers = events.iter().map(|event| waker(event.data.u64())).collect();
        self.interest.note_kernel_events(&[], wakers, Instant::now());
        self.interest.upkeep(self.kernel.as_fd(), Instant::now());
        self.interest.take_marks();
        let mut reported = Vec::new();
        self.interest.harvest(|item, _| {
            reported.push(item.data);
            true
        });
        self.interest.settle();
        (wakers, reported)
    }

    /// Makes one call on the hostile connection. It may give any bytes or any error.
    pub(super) fn step(&mut self, input: &mut Input<'_>, stranger: &Stranger) {
        let splice = self.members[HOSTILE].0.clone();
        let len = input.pick(&[1, 0, 100, 5000, 200_000]);
        let mut buffer = Raced(vec![0; len], stranger.racer(input));
        let flags =
            input.pick(&[ReadFlags::empty(), ReadFlags::empty(), ReadFlags::PEEK, ReadFlags::DISCARD]);
        let choice = input.below(256);
        trace!("the victim makes call {choice}, with {len} bytes");
        let moved = match choice {
            0..80 => splice.try_receive(&mut buffer, 0, flags),
            80..160 => splice.try_send(&mut buffer, 0, SendFlags::empty()),
            160..164 => splice.receive::<Uninterrupted, _>(&mut buffer, flags | ReadFlags::WAIT_FOR_ALL),
            164..168 => splice.send::<Uninterrupted>(&mut buffer, SendFlags::empty()),
            _ => return self.make_other_call(choice, input),
        };
        assert!(moved.unwrap_or(0) <= len, "a call has moved {moved:?} of {len} bytes");
    }

    fn make_other_call(&mut self, choice: u32, input: &mut Input<'_>) {
        let splice = &self.members[HOSTILE].0;
        match choice {
            168..220 => _ = self.poll(),
            220..230 => self.watch_hostile(input),
            230..234 => self.interest.deregister(HOSTILE),
            234..244 => _ = splice.readiness(Readiness::all()),
            244..248 => _ = (splice.readable(), splice.unsent(), splice.take_error()),
            248..254 => _ = splice.review(self.client),
            254 => splice.give_back(),
            _ => _ = splice.shut_down(self.client, Shutdown::Write),
        }
    }

    /// Has checked bytes wake the set, and sends them back. They must still go through the rings.
    pub(super) fn converse(&mut self, input: &mut Input<'_>) {
        let message = [b"honest", input.bytes(8)].concat();
        let (honest, peer) = (self.members[HONEST].0.clone(), self.honest_peer.clone());
        let carried = honest.carried(Direction::In);
        let send = |splice: &Splice| splice.try_send(&mut Unsent::new(&message, &[]), 0, SendFlags::empty());
        let receive = |splice: &Splice| {
            let mut room = [0_u8; 32];
            splice.try_receive(&mut room[..], 0, ReadFlags::empty()).map(|count| room[..count].to_vec())
        };
        self.poll();
        let (waiters, _) = self.interest.begin_wait();
        let sleeps = waiters.announce_sleep();
        assert_eq!(send(&peer), Ok(message.len()));
        waiters.cancel_sleep();
        self.interest.end_wait();
        let (wakers, reported) = self.poll();
        assert!(!sleeps || wakers.contains(Wakers::DOORBELL), "the honest peer's bytes woke nobody");
        assert!(reported.contains(&(HONEST as u64)), "the honest peer's bytes were not reported");
        assert_eq!(receive(&honest).as_ref(), Ok(&message));
        assert_eq!(send(&honest), Ok(message.len()));
        assert_eq!(receive(&peer).as_ref(), Ok(&message));
        assert_eq!(honest.carried(Direction::In), carried + message.len() as u64);
    }

    /// Once the peer has stopped, nothing that it has left behind may keep the set awake.
    pub(super) fn assert_can_sleep(&mut self) {
        self.interest.deregister(HOSTILE);
        let can_sleep = (0..MAX_FALSE_ALARMS).any(|_| {
            let (wakers, reported) = self.poll();
            let (waiters, _) = self.interest.begin_wait();
            let is_unmarked = waiters.announce_sleep();
            self.interest.end_wait();
            wakers.is_empty() && reported.is_empty() && is_unmarked
        });
        assert!(can_sleep, "the set would spin");
    }

    pub(super) fn close(mut self) {
        for member in &self.members {
            self.interest.remove_all(member);
            member.0.leave(self.client, true);
        }
    }
}
