//! The peer, which mixes the protocol's own steps with writes of any word, and misuses the doorbell.

use std::fs::File;
use std::net::{Shutdown, TcpStream};
use std::num::NonZeroU32;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, fchown};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::net::{self, RecvFlags, SendFlags};
use tasio_control::doorbell;
use tasio_queues::control::{Reply, Request};
use tasio_queues::{
    Blob, BlobFile, BlobId, Change, Handle, OfferId, ReadySet, Reference, Ring, Shared, Side, Source,
    SpliceMemory, Stage, WaiterId, Watch,
};

use crate::control::{Client, descriptors};
use crate::input::{Input, trace};
use crate::scribble::{ready_set_parts, scribble, splice_parts, splice_ring_lines};

const NOBODY: u32 = 65_534;

/// A client never closes a doorbell that has been broken, so one process can afford only so many.
const MAX_BREAKAGES: u32 = 200;
static BREAKAGES: AtomicU32 = AtomicU32::new(0);

/// It offers first.
const OWN: Side = Side::First;
const BLOB: BlobId = BlobId(1 << 63);

/// What it takes to wake the victim.
struct Waiter {
    file: File,
    set: Shared<ReadySet>,
    ringer: OwnedFd,
}

pub(super) struct Stranger {
    client: Client,
    socket: TcpStream,
    is_another_user: bool,
    file: File,
    memory: SpliceMemory,
    parts: Vec<Range<usize>>,
    waiter: Option<Waiter>,
}

impl Stranger {
    pub(super) fn new(path: &Path, socket: TcpStream) -> Self {
        let is_another_user =
            rustix::process::geteuid().is_root() && fchown(&socket, Some(NOBODY), None).is_ok();
        let client = Client::attach(path);
        let (pairing, file) = client.offer(socket.as_fd());
        assert_eq!(pairing.side, OWN);
        let memory = SpliceMemory::open(file.as_fd()).expect("the memory is a splice's");
        memory.end(OWN).reach(Stage::JOINED | Stage::READY);
        let blob = BlobFile::create(&[0; 4 * Blob::MIN_LEN]).expect("memory for a blob");
        assert_eq!(client.ask(Request::Publish(BLOB), &[blob.as_fd()]).0, Reply::Done);
        Self { client, socket, is_another_user, file, memory, parts: splice_parts(), waiter: None }
    }

    /// Gets the waiter with which the victim watches its end, and mostly opens both rings.
    pub(super) fn meet(&mut self, input: &mut Input<'_>) {
        let mut watch = None;
        self.memory.end(OWN.other()).watchers().for_each(|found| watch = Some(found));
        let cookie = net::sockopt::socket_cookie(&self.socket).expect("it is a socket");
        let request = Request::MapWaiter(cookie, watch.expect("the victim watches its end").waiter);
        let (_, [Some(file), Some(ringer), ..]) = self.client.ask(request, &[]) else {
            panic!("a peer was refused its waiter");
        };
        let set = Shared::open(file.as_fd()).expect("the memory is a ready set");
        self.waiter = Some(Waiter { file: file.into(), set, ringer });
        if !input.percent(20) {
            self.open(0, 0, Ring::CAPACITY);
            self.memory.ring(OWN.other()).set_drained();
        }
    }

    fn open(&self, kernel_bytes: u64, queued: u32, limit: u32) {
        let _ = self.memory.ring(OWN).try_lock().is_some_and(|lock| lock.open(kernel_bytes, queued, limit));
    }

    pub(super) fn step(&self, input: &mut Input<'_>) {
        match input.below(32) {
            0..13 => self.follow_protocol(input),
            13..16 => self.refer(input),
            16..24 => {
                trace!("the peer scribbles on the splice");
                scribble(input, &self.file, &self.parts);
                // The victim would borrow the descriptor that a trusted peer names, from any process.
                assert_eq!(self.memory.end(OWN).holder(), (0, 0));
            }
            24 => {
                let waiter = WaiterId(NonZeroU32::MIN.saturating_add(input.below(4)));
                let watch =
                    Watch { waiter, handle: Handle(input.below(4) ^ input.error()), exclusive: input.any() };
                trace!("the peer forges {watch:?}");
                let _ = self.memory.end(input.pick(&[OWN, OWN.other()])).watchers().insert(watch);
            }
            _ => self.misuse_waiter(input),
        }
    }

    /// Takes one of the steps that an honest peer takes, whether or not it is due.
    fn follow_protocol(&self, input: &mut Input<'_>) {
        let (outgoing, incoming) = (self.memory.ring(OWN), self.memory.ring(OWN.other()));
        let len = input.pick(&[1, 100, Ring::SMALL, 100_000, Ring::CAPACITY]);
        let choice = input.below(64);
        trace!("the peer takes step {choice}, with {len} bytes");
        match choice {
            0..30 => {
                if let Some(lock) = outgoing.try_lock() {
                    lock.commit(outgoing.tail(), lock.reserve(outgoing.tail(), len));
                }
            }
            30..52 => {
                if let Source::Ring(unread) = incoming.source() {
                    let _ = incoming.consume(unread, unread.extent.take(len as usize).len());
                }
            }
            52..55 => self.open(input.error().into(), input.error(), len),
            55 => _ = incoming.set_drained(),
            56 => _ = input.pick(&[outgoing, incoming]).seal(),
            57 => _ = input.pick(&[outgoing, incoming]).reclaim(),
            58 => _ = incoming.announce_reader_in_kernel(),
            59 => _ = net::send(&self.socket, b"stray", SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
            60 => _ = self.socket.shutdown(Shutdown::Write),
            _ => _ = net::recv(&self.socket, &mut [0; 65_536], RecvFlags::DONTWAIT),
        }
        let Some(Waiter { set, ringer, .. }) = &self.waiter else { return };
        self.memory.end(OWN.other()).signal(Change::all(), |watch| {
            Change::all().tokens(watch.handle).for_each(|token| set.mark(token));
            doorbell::ring(ringer.as_fd());
            true
        });
    }

    /// Offers a blob, withdraws it or leaves a hole, in either direction, with numbers that may be wrong.
    fn refer(&self, input: &mut Input<'_>) {
        let side = if input.percent(10) { OWN.other() } else { OWN };
        let (ring, references) = (self.memory.ring(side), self.memory.references(side));
        let offer = OfferId { slot: input.pick(&[0, 0, 0, 1, u8::MAX]), serial: 1 ^ input.error() };
        let Some(lock) = ring.try_lock().filter(|lock| lock.allow_holes()) else { return };
        let choice = input.below(8);
        trace!("the peer uses {offer:?} in way {choice}");
        match choice {
            0..3 => references.offer(offer, BlobId(BLOB.0 ^ u64::from(input.error()))),
            3 => references.withdraw(offer.slot),
            _ if references.is_accepted(offer) || input.percent(10) => {
                let hole = lock.reserve(ring.tail(), input.pick(&[1, 50_000, Ring::CAPACITY]));
                let position = ring.unread().end() ^ u64::from(input.error());
                references.record(position, hole, Reference { offer, offset: input.error() });
                lock.commit(ring.tail(), hole);
            }
            _ => {}
        }
    }

    fn misuse_waiter(&self, input: &mut Input<'_>) {
        let Some(Waiter { file, set, ringer }) = self.waiter.as_ref().filter(|_| self.is_another_user) else {
            return;
        };
        let choice = input.below(64);
        trace!("the peer misuses the waiter in way {choice}");
        match choice {
            0..40 => scribble(input, file, &ready_set_parts()),
            40..52 => (0..input.pick(&[1, 5000])).for_each(|token| set.mark(token ^ input.below(4))),
            52..62 => _ = net::send(ringer, &[0; 5000], SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
            _ if BREAKAGES.fetch_add(1, Ordering::Relaxed) >= MAX_BREAKAGES => {}
            62 => _ = net::shutdown(ringer, net::Shutdown::Both),
            _ => {
                let (passed, _) = descriptors::control_pair();
                let _ = tasio_control::send(ringer.as_fd(), &0_u8, &[passed.as_fd()]);
            }
        }
    }

    /// What a peer on another CPU could do during each of the victim's copies: change one word of a ring.
    pub(super) fn racer(&self, input: &mut Input<'_>) -> impl FnMut() + use<'_> {
        let at = (input.pick(&splice_ring_lines()).start + input.pick(&[0, 0, 0, 4, 16])) as u64;
        let is_racing = input.percent(25) && self.is_another_user;
        let mut races = 0;
        move || {
            if is_racing {
                races += 1;
                assert!(races < 100_000, "a call goes on for as long as the peer changes the word at {at}");
                let mut byte = [0];
                self.file.read_exact_at(&mut byte, at).expect("the word is in the header");
                self.file.write_all_at(&[byte[0] ^ 1], at).expect("the header has its page");
            }
        }
    }
}
