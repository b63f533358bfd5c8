//! The AF_XDP device, which shares a network interface with the kernel.

mod buffers;
mod fault;
mod host_use;
mod mode;
mod region;
mod ring;
mod socket;
mod steering;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use tasio_wire::{ETHERNET_HEADER_LEN, FrameSink, Ip, Mac};

use self::buffers::{UmemLayout, memory_budget};
use self::fault::Fault;
pub use self::mode::{Attachment, Mode};
use self::socket::{TxBacklog, XskSocket};
pub use self::steering::{Sighting, Steering, Syns};
use crate::interface::Interface;
use crate::{Device, DeviceCounters, Error};

/// A kernel interface, from which the service takes the traffic that it [claims](Steering::claim).
///
/// The XDP program is detached when the device is dropped or its process dies.
pub struct Xdp {
    steering: Steering,
    /// One for each receive queue. The first also transmits.
    sockets: Vec<XskSocket>,
    next_queue: usize,
    interface: Interface,
    attachment: Attachment,
    mtu: usize,
    /// The buffer for frames that are dropped because the interface is down. If they waited for room instead, their
    /// flows would never time out.
    discard: Box<[u8]>,
    wants_room: bool,
    /// The kernel gives no readable event for room to transmit, so a sleeper that needs some sets this.
    retry_timer: OwnedFd,
    timer_is_set: bool,
    counters: DeviceCounters,
}

impl Xdp {
    /// Attaches to the named interface. With no `mode`, it takes the driver's, or else the generic one.
    pub fn open(name: &str, mode: Option<Mode>) -> Result<Self, Error> {
        let interface = Interface::find(name)?;
        Self::attach(interface, mode).map_err(|fault| fault.into_error(format!("attach to {name}")))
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

    /// The number of receive queues covered.
    pub fn queues(&self) -> usize {
        self.sockets.len()
    }

    fn attach(interface: Interface, mode: Option<Mode>) -> Result<Self, Fault> {
        let program = steering::load()?;
        if mode == Some(Mode::ZeroCopy)
            && let Some(fault) = host_use::objection(interface.index)?
        {
            return Err(fault);
        }
        let (mut steering, attachment) = Steering::attach(program, interface.index, mode)?;
        let (sockets, buffers) = open_sockets(&interface, attachment.mode)?;
        steering.configure(interface.index, buffers.longest_frame())?;
        for (queue, socket) in (0..).zip(&sockets) {
            steering.set_socket(queue, socket.descriptor())?;
        }
        // With jumbo frames, peers keep to the smaller MSS that follows from this.
        let mtu = interface.mtu.min(buffers.longest_frame() - ETHERNET_HEADER_LEN);
        let timer_flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self {
            steering,
            attachment,
            sockets,
            next_queue: 0,
            mtu,
            discard: vec![0; mtu + ETHERNET_HEADER_LEN].into(),
            interface,
            wants_room: false,
            retry_timer: timerfd_create(TimerfdClockId::Monotonic, timer_flags).map_err(io::Error::from)?,
            timer_is_set: false,
            counters: DeviceCounters::default(),
        })
    }

    fn set_retry_timer(&mut self, nanoseconds: i64) -> bool {
        let it_value = Timespec { tv_sec: 0, tv_nsec: nanoseconds };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        self.timer_is_set = timerfd_settime(&self.retry_timer, TimerfdTimerFlags::empty(), &once).is_ok();
        self.timer_is_set
    }
}

impl FrameSink for Xdp {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        if self.sockets[0].is_down() {
            self.wants_room = false;
            return Some(&mut self.discard);
        }
        self.wants_room = !self.sockets[0].has_room();
        self.counters.send_full += u64::from(self.wants_room);
        self.sockets[0].next_frame(self.mtu + ETHERNET_HEADER_LEN)
    }

    fn commit(&mut self, len: usize) {
        let len = u32::try_from(len).ok().filter(|_| len <= self.mtu + ETHERNET_HEADER_LEN);
        self.counters.sent += 1;
        if self.sockets[0].is_down() {
            self.counters.send_dropped += 1;
        } else {
            self.sockets[0].commit(len.expect("a frame fits its buffer"));
        }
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

    fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize {
        for _ in 0..self.sockets.len() {
            let queue = self.next_queue;
            self.next_queue = if queue + 1 == self.sockets.len() { 0 } else { queue + 1 };
            let count = self.sockets[queue].receive(handle);
            if count > 0 {
                self.counters.received += count as u64;
                return count;
            }
        }
        0
    }

    fn flush(&mut self) {
        self.sockets[0].flush(&mut self.counters);
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.sockets
            .iter()
            .map(XskSocket::descriptor)
            .chain([self.retry_timer.as_fd(), self.steering.descriptor()])
            .collect()
    }

    fn prepare_to_sleep(&mut self) -> bool {
        let backlog = self.sockets[0].flush(&mut self.counters);
        if self.wants_room && self.sockets[0].has_room() {
            self.wants_room = false;
            return false;
        }
        match backlog {
            _ if self.sockets.iter().any(XskSocket::has_frames) => false,
            TxBacklog::None if !self.wants_room => true,
            TxBacklog::InterfaceDown => self.set_retry_timer(100_000_000),
            // A ring of full-sized frames lasts about this long at 100 Gbit/s.
            _ => self.set_retry_timer(100_000),
        }
    }

    fn handle_readable(&mut self) {
        if self.timer_is_set {
            self.timer_is_set = rustix::io::read(&self.retry_timer, &mut [0; 8]).is_err();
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

    fn counters(&self) -> DeviceCounters {
        DeviceCounters {
            receive_dropped: self.sockets.iter().map(XskSocket::dropped).sum(),
            receive_oversized: self.steering.oversized_frames(),
            ..self.counters
        }
    }
}

/// Opens a socket on every receive queue. Attaching can change their number, so that comes first.
fn open_sockets(interface: &Interface, mode: Mode) -> Result<(Vec<XskSocket>, UmemLayout), Fault> {
    let queues = interface.receive_queues();
    // A driver that does not tell has one queue or, if it is a bond or a team, sixteen.
    let (most, budget) = (queues.unwrap_or(16), memory_budget());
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
            XskSocket::unbound(if queue == 0 { layout } else { UmemLayout { transmit: 0, ..layout } })?;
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
