//! The AF_XDP device, which shares a network interface with the kernel.

mod region;
mod ring;
mod socket;
mod steering;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{fmt, io};

use rustix::io::Errno;
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use tasio_wire::{ETHERNET_HEADER_LEN, FrameSink, Ip, Mac};

use self::socket::{TxBacklog, UmemLayout, XskSocket};
use self::steering::SteeringProgram;
use crate::interface::Interface;
use crate::{Claim, Device, DeviceCounters, Error};

/// The kernel keeps this much of each receive buffer for itself (`XDP_PACKET_HEADROOM`).
const HEADROOM: usize = 256;
/// The kernel allows no other sizes with 4 KiB pages.
const BUFFER_SIZES: [u32; 2] = [2048, 4096];
/// Enough for several megabytes of windows to arrive while the service is off its CPU.
const MAX_RECEIVE_BUFFERS: u32 = 4096;
const MIN_RECEIVE_BUFFERS: u32 = 128;
/// What all the queues' buffers may take together, where nothing sets a lower limit.
const MEMORY_BUDGET: u64 = 256 << 20;

/// How frames get from the interface to the service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    /// The hardware reads and writes the service's buffers.
    ZeroCopy,
    /// The driver runs the XDP program, and the kernel copies each frame.
    Driver,
    /// The kernel builds its usual packet first, and then copies it.
    Generic,
}

/// A kernel interface, from which the service takes the traffic that it [claims](Device::claim).
///
/// The XDP program is detached when the device is dropped or its process dies.
pub struct Xdp {
    steering: SteeringProgram,
    /// One for each receive queue. The first also transmits.
    sockets: Vec<XskSocket>,
    next_queue: usize,
    interface: Interface,
    mode: Mode,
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
    /// Attaches to the named interface, in the fastest mode that it has.
    pub fn open(name: &str) -> Result<Self, Error> {
        let interface = Interface::find(name)?;
        Self::attach(interface).map_err(|error| attach_error(name, &error))
    }

    /// The mode in use.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The number of receive queues covered.
    pub fn queues(&self) -> usize {
        self.sockets.len()
    }

    fn attach(interface: Interface) -> io::Result<Self> {
        let longest_frame = |size: u32| size as usize - HEADROOM;
        let [small, large] = BUFFER_SIZES;
        let size = if interface.mtu + ETHERNET_HEADER_LEN <= longest_frame(small) { small } else { large };
        let (mut steering, mode) = SteeringProgram::attach(interface.index, longest_frame(size))?;
        let sockets = open_sockets(&interface, mode, size)?;
        for (queue, socket) in (0..).zip(&sockets) {
            steering.set_socket(queue, socket.descriptor())?;
        }
        // With jumbo frames, peers keep to the smaller MSS that follows from this.
        let mtu = interface.mtu.min(longest_frame(size) - ETHERNET_HEADER_LEN);
        let timer_flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self {
            steering,
            mode: if sockets[0].is_zero_copy() { Mode::ZeroCopy } else { mode },
            sockets,
            next_queue: 0,
            mtu,
            discard: vec![0; mtu + ETHERNET_HEADER_LEN].into(),
            interface,
            wants_room: false,
            retry_timer: timerfd_create(TimerfdClockId::Monotonic, timer_flags)?,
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

    fn steering_error(&self, what: impl fmt::Display, error: &io::Error) -> Error {
        let action = format!("steer {what} on {}", self.interface.name);
        match Errno::from_io_error(error) {
            Some(Errno::TOOBIG) => Error::new(action, "the steering table is full", "close some connections"),
            _ => Error::new(action, error, "the kernel may be short of memory"),
        }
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
        self.sockets.iter().map(XskSocket::descriptor).chain([self.retry_timer.as_fd()]).collect()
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

    fn claim(&mut self, claim: Claim) -> Result<(), Error> {
        self.interface.admit_solicitations(claim)?;
        self.steering.claim(claim).map_err(|error| self.steering_error(claim, &error))
    }

    fn release(&mut self, claim: Claim) {
        self.steering.release(claim);
    }

    fn set_host_addresses(&mut self, addresses: &[Ip]) -> Result<(), Error> {
        let result = self.steering.set_host_addresses(addresses);
        result.map_err(|error| self.steering_error("the host's addresses", &error))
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
fn open_sockets(interface: &Interface, mode: Mode, size: u32) -> io::Result<Vec<XskSocket>> {
    let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
    // With neither copy flag, the kernel tries zero-copy and falls back.
    flags.set(SocketAddrXdpFlags::XDP_COPY, mode == Mode::Generic);
    let queues = interface.receive_queues();
    // A driver that does not tell has one queue or, if it is a bond or a team, sixteen.
    let buffers = fit_buffers(size, queues.unwrap_or(16), memory_budget());
    let mut sockets = Vec::new();
    for queue in 0..queues.unwrap_or(u32::MAX) {
        let buffers = if queue == 0 { buffers } else { UmemLayout { transmit: 0, ..buffers } };
        let may_be_absent = queues.is_none() && queue > 0;
        match XskSocket::open(SocketAddrXdp::new(flags, interface.index, queue), buffers) {
            Ok(socket) => sockets.push(socket),
            Err(error) if may_be_absent && error.kind() == io::ErrorKind::InvalidInput => break,
            Err(error) => return Err(error),
        }
    }
    Ok(sockets)
}

/// The buffers are locked in memory, which without `CAP_IPC_LOCK` counts against `RLIMIT_MEMLOCK`.
fn memory_budget() -> u64 {
    if capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK)) {
        return MEMORY_BUDGET;
    }
    let Rlimit { current, maximum } = getrlimit(Resource::Memlock);
    let raised = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum }).is_ok();
    (if raised { maximum } else { current }).map_or(MEMORY_BUDGET, |limit| limit.min(MEMORY_BUDGET))
}

fn fit_buffers(size: u32, queues: u32, budget: u64) -> UmemLayout {
    let bytes =
        |receive: u32| (u64::from(receive) * u64::from(queues) + u64::from(receive / 4)) * u64::from(size);
    let mut receive = MAX_RECEIVE_BUFFERS;
    while receive > MIN_RECEIVE_BUFFERS && bytes(receive) > budget {
        receive /= 2;
    }
    UmemLayout { size, receive, transmit: receive / 4 }
}

fn attach_error(name: &str, error: &io::Error) -> Error {
    let action = format!("attach to {name}");
    match Errno::from_io_error(error) {
        Some(Errno::PERM) => {
            Error::new(action, "permission denied", "AF_XDP needs CAP_NET_ADMIN, CAP_NET_RAW and CAP_BPF")
        }
        Some(Errno::BUSY | Errno::EXIST) => {
            let remedy = format!(
                "stop its owner, perhaps another tasio service; `ip -d link show {name}` names the program"
            );
            Error::new(action, "another XDP program or socket is attached", remedy)
        }
        Some(Errno::NOBUFS) => {
            let remedy = "raise `ulimit -l`, or grant CAP_IPC_LOCK";
            Error::new(action, "its buffers exceed the limit on locked memory", remedy)
        }
        _ => Error::new(action, error, "the xdp device needs Linux 5.18 or later, with CONFIG_XDP_SOCKETS"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_shrink_to_fit_the_locked_memory_limit() {
        assert_eq!(fit_buffers(2048, 1, MEMORY_BUDGET).receive, MAX_RECEIVE_BUFFERS);
        assert_eq!(fit_buffers(2048, 1, 8 << 20), UmemLayout { size: 2048, receive: 2048, transmit: 512 });
        assert_eq!(fit_buffers(4096, 8, 8 << 20).receive, 128);
        assert_eq!(fit_buffers(2048, 1, 0).receive, MIN_RECEIVE_BUFFERS);
    }
}
