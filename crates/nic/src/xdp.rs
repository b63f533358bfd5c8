//! The AF_XDP device, which shares a network interface with the kernel.

mod buffers;
mod fault;
mod host_use;
mod mode;
mod queue;
mod region;
mod ring;
mod socket;
mod steering;

use std::io;
use std::os::fd::BorrowedFd;

use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tasio_wire::{ETHERNET_HEADER_LEN, FrameSink, Ip, Mac};

use self::buffers::{SocketCounts, UmemLayout, memory_budget};
use self::fault::Fault;
pub use self::mode::{Attachment, Mode};
use self::queue::XdpQueue;
use self::socket::XskSocket;
pub use self::steering::{Sighting, Steering, Syns};
use crate::interface::Interface;
use crate::{Device, DeviceCounters, Error, Queue, Split};

/// A kernel interface, from which the service takes the traffic that it [claims](Steering::claim).
///
/// The XDP program is detached when the device is dropped or its process dies.
pub struct Xdp {
    steering: Steering,
    /// Until it is split, it has one.
    queues: Vec<XdpQueue>,
    interface: Interface,
    attachment: Attachment,
    mtu: usize,
}

impl Xdp {
    /// Attaches to the named interface. With no `mode`, it takes the driver's, or else the generic one.
    pub fn open(name: &str, mode: Option<Mode>) -> Result<Self, Error> {
        Self::open_to_split(name, mode, 1)
    }

    /// Like [`Self::open`], for a device that will be [split](Device::split) into at most this many queues. If that makes `n`,
    /// each has every `n`th of the interface's receive queues.
    pub fn open_to_split(name: &str, mode: Option<Mode>, most: u32) -> Result<Self, Error> {
        let interface = Interface::find(name)?;
        Self::attach(interface, mode, most).map_err(|fault| fault.into_error(format!("attach to {name}")))
    }

    /// Tries each step of [`Self::open`] that touches no interface, with no capability that a service might lack.
    pub fn rehearse() -> Result<(), Error> {
        let rehearse = || {
            let mut sets = capabilities(None).map_err(io::Error::from)?;
            if sets.effective.contains(fault::NEEDED) {
                sets.effective &= fault::NEEDED | CapabilitySet::IPC_LOCK;
                set_capabilities(None, sets).map_err(io::Error::from)?;
            }
            XskSocket::unbound(UmemLayout::SMALLEST)?;
            steering::load().map(drop)
        };
        // Capabilities are a thread's own.
        let outcome = std::thread::spawn(rehearse).join().expect("the rehearsal has panicked");
        outcome.map_err(|fault| fault.into_error("use AF_XDP"))
    }

    fn attach(interface: Interface, mode: Option<Mode>, most: u32) -> Result<Self, Fault> {
        let program = steering::load()?;
        if mode == Some(Mode::ZeroCopy)
            && let Some(fault) = host_use::objection(interface.index)?
        {
            return Err(fault);
        }
        let (mut steering, attachment) = Steering::attach(program, interface.index, mode)?;
        // Attaching can change the number of queues. A socket sends nothing unless its number is also a transmit queue's.
        let channels = interface.queues();
        let senders = channels.map_or(1, |(receive, transmit)| receive.min(transmit).clamp(1, most));
        let (sockets, buffers) =
            open_sockets(&interface, attachment.mode, channels.map(|(receive, _)| receive), senders)?;
        steering.configure(interface.index, buffers.longest_frame())?;
        for (queue, socket) in (0..).zip(&sockets) {
            steering.set_socket(queue, socket.descriptor())?;
        }
        // With jumbo frames, peers keep to the smaller MSS that follows from this.
        let mtu = interface.mtu.min(buffers.longest_frame() - ETHERNET_HEADER_LEN);
        let mut shares = Vec::from_iter((0..senders).map(|_| Vec::new()));
        for (socket, share) in sockets.into_iter().zip((0..shares.len()).cycle()) {
            shares[share].push(socket);
        }
        let queues =
            shares.into_iter().map(|sockets| XdpQueue::new(sockets, mtu)).collect::<io::Result<_>>()?;
        Ok(Self { steering, queues, interface, attachment, mtu })
    }
}

impl FrameSink for Xdp {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        self.queues.first_mut()?.next_frame()
    }

    fn commit(&mut self, len: usize) {
        self.queues[0].commit(len);
    }
}

impl Queue for Xdp {
    fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize {
        self.queues.first_mut().map_or(0, |queue| queue.receive(handle))
    }

    fn flush(&mut self) {
        self.queues.iter_mut().for_each(Queue::flush);
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.queues.iter().flat_map(Queue::descriptors).chain([self.steering.descriptor()]).collect()
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.queues.iter_mut().all(Queue::prepare_to_sleep)
    }

    fn handle_readable(&mut self) {
        self.queues.iter_mut().for_each(Queue::handle_readable);
    }

    fn counters(&self) -> DeviceCounters {
        let own = self.queues.first().map(Queue::counters).unwrap_or_default();
        DeviceCounters { receive_oversized: self.steering.oversized_frames(), ..own }
    }
}

impl Device for Xdp {
    fn mac(&self) -> Mac {
        self.interface.mac
    }

    fn mtu(&self) -> usize {
        self.mtu
    }

    fn interface(&self) -> Option<u32> {
        Some(self.interface.index)
    }

    fn attachment(&self) -> Option<&Attachment> {
        Some(&self.attachment)
    }

    fn check_still_safe(&self) -> Result<(), Error> {
        // A question that fails is no reason to end every connection.
        let is_zero_copy = self.attachment.mode == Mode::ZeroCopy;
        match is_zero_copy.then(|| host_use::objection(self.interface.index)) {
            Some(Ok(Some(fault))) => Err(fault.into_error(format!("stay on {}", self.interface.name))),
            _ => Ok(()),
        }
    }

    fn own(&mut self, ip: Ip) -> Result<(), Error> {
        self.interface.admit_solicitations(ip)?;
        self.steering.claim_address(ip).map_err(|error| {
            Error::new(
                format!("steer {ip} on {}", self.interface.name),
                error,
                "the kernel may be short of memory",
            )
        })
    }

    fn steering(&mut self) -> Option<&mut Steering> {
        Some(&mut self.steering)
    }

    fn queues(&self) -> usize {
        self.queues.len()
    }

    fn split(mut self: Box<Self>) -> Split {
        Split { queues: self.queues.drain(..).map(|queue| Box::new(queue) as _).collect(), rest: Some(self) }
    }
}

/// Opens a socket on every receive queue. The first `senders` of them also transmit.
fn open_sockets(
    interface: &Interface,
    mode: Mode,
    queues: Option<u32>,
    senders: u32,
) -> Result<(Vec<XskSocket>, UmemLayout), Fault> {
    // A driver that does not tell has one queue or, if it is a bond or a team, sixteen.
    let (most, budget) = (SocketCounts { all: queues.unwrap_or(16), senders }, memory_budget());
    let (layout, flag) = if mode == Mode::ZeroCopy {
        let slots = interface.receive_slots().unwrap_or(0);
        (UmemLayout::for_zero_copy(interface.mtu, most, slots, budget)?, SocketAddrXdpFlags::XDP_ZEROCOPY)
    } else {
        (UmemLayout::for_copying(interface.mtu, most, budget), SocketAddrXdpFlags::XDP_COPY)
    };
    let flags = flag | SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
    let mut sockets = Vec::new();
    for queue in 0..queues.unwrap_or(u32::MAX) {
        let mut socket =
            XskSocket::unbound(if queue < senders { layout } else { UmemLayout { transmit: 0, ..layout } })?;
        let may_be_absent = queues.is_none() && queue > 0;
        match socket.bind(SocketAddrXdp::new(flags, interface.index, queue)) {
            Ok(()) => sockets.push(socket),
            Err(error) if may_be_absent && error.kind() == io::ErrorKind::InvalidInput => break,
            Err(error) if mode == Mode::ZeroCopy && error.kind() != io::ErrorKind::ResourceBusy => {
                return Err(Fault::new(
                    format!("the driver refuses the zero-copy mode: {error}"),
                    "leave `xdp-mode` out",
                ));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok((sockets, layout))
}
