//! The link device: an Ethernet cable between two services, made of shared memory.

mod cable;
mod end;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use tasio_control::{self as control, doorbell};
use tasio_queues::Mapping;
use tasio_wire::{ETHERNET_HEADER_LEN, FrameSink, Mac};

use self::cable::{CABLE_SIZE, RingReceiver, RingSender};
use self::end::LinkEnd;
use crate::{Device, DeviceCounters, Error, Queue, Split};

const MTU: usize = 1500;
const MAX_FRAME: usize = ETHERNET_HEADER_LEN + MTU;

/// One end of a cable whose other end is the service that opens the same path.
///
/// Either may start first, die, and come back. While the other is away, frames are dropped; while it is
/// there but slow, [`FrameSink::next_frame`] finds no room.
pub struct Link {
    local: LinkEnd,
    /// The connection to the peer. It carries the shared memory's descriptor, then serves as both doorbells, and closes
    /// when the peer dies.
    peer: Option<OwnedFd>,
    sender: Option<RingSender>,
    /// Outlives the peer, whose last frames may still be in it.
    receiver: Option<RingReceiver>,
    /// Holds the listener and the connection, so that the service has one descriptor that never changes.
    events: OwnedFd,
    /// Where frames go while there is no peer.
    discard: Box<[u8; MAX_FRAME]>,
    wants_room: bool,
    /// How many times a peer has connected.
    connections: u64,
    counters: DeviceCounters,
}

impl Link {
    /// Takes an end of the link at `path`, which is a directory and is made if it is missing.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::try_open(path).map_err(|error| {
            let action = format!("open the link {}", path.display());
            match error.kind() {
                ErrorKind::WouldBlock => {
                    Error::new(action, "two services hold its ends already", "stop one, or name another path")
                }
                ErrorKind::InvalidFilename => {
                    Error::new(action, "the path is too long for a socket", "keep it under 99 bytes")
                }
                _ => Error::new(action, error, "name a directory that both services can write, or create"),
            }
        })
    }

    /// Whether the other end was there when the descriptors were last handled.
    pub fn has_peer(&self) -> bool {
        self.sender.is_some()
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let (local, peer) = LinkEnd::take(path)?;
        let mut link = Self {
            local,
            peer: None,
            sender: None,
            receiver: None,
            events: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            discard: Box::new([0; MAX_FRAME]),
            wants_room: false,
            connections: 0,
            counters: DeviceCounters::default(),
        };
        link.watch(link.local.listener.as_fd())?;
        if let Some(peer) = peer {
            link.offer_cable(peer)?;
        }
        Ok(link)
    }

    fn watch(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.events, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }

    /// Each connection gets new memory, so nothing of a dead peer's state can survive.
    fn offer_cable(&mut self, peer: OwnedFd) -> io::Result<()> {
        let (memory, file) = Mapping::create("tasio-link", CABLE_SIZE)?;
        match control::send(peer.as_fd(), &cable::VERSION, &[file.as_fd()]) {
            Ok(()) => {}
            // The peer has just died. Its successor will connect to us.
            Err(Errno::PIPE | Errno::CONNRESET) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        self.watch(peer.as_fd())?;
        self.peer = Some(peer);
        self.use_cable(memory);
        Ok(())
    }

    fn use_cable(&mut self, memory: Mapping) {
        let (sender, receiver) = cable::halves(memory, self.local.side);
        self.counters.receive_dropped += self.receiver.as_ref().map_or(0, |receiver| receiver.corrupt);
        (self.sender, self.receiver) = (Some(sender), Some(receiver));
        self.connections += 1;
    }

    /// Takes one message from the peer: the cable first, and after that doorbells.
    fn read_peer(&mut self) -> io::Result<()> {
        let peer = self.peer.as_ref().ok_or(ErrorKind::WouldBlock)?.as_fd();
        if self.has_peer() {
            let (_, len) = rustix::net::recv(peer, &mut [0], RecvFlags::empty())?;
            return if len == 0 { Err(ErrorKind::BrokenPipe.into()) } else { Ok(()) };
        }
        let (Some(cable::VERSION), [Some(file), ..]) = control::receive::<u32>(peer)? else {
            return Err(ErrorKind::InvalidData.into());
        };
        self.use_cable(Mapping::open(file.as_fd(), CABLE_SIZE)?);
        Ok(())
    }

    fn hang_up(&mut self) {
        self.sender = None;
        if let Some(peer) = self.peer.take() {
            // Closing is not enough while a child between fork and exec has a copy.
            let _ = epoll::delete(&self.events, peer);
        }
    }

    fn ring_peer(&mut self) {
        if let Some(peer) = &self.peer {
            self.counters.kicks += 1;
            doorbell::ring(peer.as_fd());
        }
    }
}

impl FrameSink for Link {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        let Some(sender) = &mut self.sender else { return Some(&mut *self.discard) };
        self.wants_room = !sender.has_room();
        if self.wants_room {
            self.counters.send_full += 1;
            return None;
        }
        Some(sender.buffer())
    }

    fn commit(&mut self, len: usize) {
        let len = u16::try_from(len).ok().filter(|_| len <= MAX_FRAME).expect("a frame fits its buffer");
        self.counters.sent += 1;
        match &mut self.sender {
            Some(sender) => sender.commit(len),
            None => self.counters.send_dropped += 1,
        }
    }
}

impl Device for Link {
    /// A locally administered address that follows from the end, so a restarted service has its old one.
    fn mac(&self) -> Mac {
        Mac([0x02, b't', b'a', b's', 0, 1 + self.local.side as u8])
    }

    fn mtu(&self) -> usize {
        MTU
    }

    fn split(self: Box<Self>) -> Split {
        Split { queues: vec![self], rest: None }
    }
}

impl Queue for Link {
    fn carrier(&self) -> Option<u64> {
        self.has_peer().then_some(self.connections)
    }

    fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize {
        let Some(receiver) = &mut self.receiver else { return 0 };
        let count = receiver.receive(handle);
        self.counters.received += count as u64;
        if receiver.return_room() {
            self.ring_peer();
        }
        count
    }

    fn flush(&mut self) {
        if self.sender.as_mut().is_some_and(RingSender::publish) {
            self.ring_peer();
        }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.events.as_fd()]
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.flush();
        let got_room = self.wants_room
            && self.sender.as_mut().is_none_or(|sender| {
                sender.sleeper().announce();
                sender.has_room()
            });
        let got_frames = self.receiver.as_ref().is_some_and(|receiver| {
            receiver.sleeper().announce();
            receiver.has_frames()
        });
        if got_room || got_frames {
            self.woke();
            self.wants_room &= !got_room;
        }
        !(got_room || got_frames)
    }

    fn woke(&mut self) {
        if let Some(receiver) = &self.receiver {
            receiver.sleeper().cancel();
        }
        if let Some(sender) = self.sender.as_ref().filter(|_| self.wants_room) {
            sender.sleeper().cancel();
        }
    }

    fn handle_readable(&mut self) {
        // One system call serves a doorbell. Whatever else is waiting keeps the descriptor readable.
        match self.read_peer() {
            Ok(()) => return,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.hang_up(),
        }
        // The other end has one holder at a time, so a new connection means that the last holder has gone.
        if let Some(accepted) = self.local.accept() {
            self.hang_up();
            self.peer = self.watch(accepted.as_fd()).is_ok().then_some(accepted);
            if self.read_peer().is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                self.hang_up();
            }
        }
    }

    fn counters(&self) -> DeviceCounters {
        let corrupt = self.receiver.as_ref().map_or(0, |receiver| receiver.corrupt);
        DeviceCounters { receive_dropped: self.counters.receive_dropped + corrupt, ..self.counters }
    }
}
