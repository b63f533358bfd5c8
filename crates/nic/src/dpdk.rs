//! The DPDK device: a NIC or a virtual device that is the service's alone.

mod buffers;
mod carrier;
mod eal;
mod log;
mod memif;
mod offloads;
mod pci;
mod port;
mod receiver;
mod sender;
mod spec;
mod waker;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use tasio_wire::{FrameSink, Ip, Mac, Offloads};

use self::port::Port;
use self::receiver::RxQueue;
use self::sender::{BufferSize, TxQueue};
use self::spec::DeviceSpec;
use self::waker::{QueueWaker, TICK};
use crate::{Device, DeviceCounters, Error, Queue, Split};

/// A pair of queues of a DPDK port. The first holds the others until [`Device::split`].
///
/// Any thread may drive one.
pub struct Dpdk {
    receiver: RxQueue,
    sender: TxQueue,
    waker: QueueWaker,
    counters: DeviceCounters,
    /// When the link's state was last polled. Only the first queue polls it, and the others have `None`.
    link_polled_at: Option<Instant>,
    others: Vec<Self>,
    port: Arc<Port>,
}

/// DPDK's calls fail with an `errno` negated.
fn check(result: c_int) -> Result<(), c_int> {
    if result < 0 { Err(result) } else { Ok(()) }
}

impl Dpdk {
    /// Opens a PCI address or a virtual device, with its driver's arguments, as in `net_tap0,iface=tap0`.
    ///
    /// It gets the pairs of queues that suit this many threads, or as many as it has. Frames arrive on all of them, so each
    /// must be read. The first call starts DPDK, and leaves the thread's CPUs as they were.
    pub fn open(device: &str, threads: usize) -> Result<Self, Error> {
        let spec = DeviceSpec::new(device, threads);
        let port = Arc::new(Port::open(&spec)?);
        let queue = |number| {
            Self::queue(&port, number).map_err(|error| spec.refuse(error, "check the limit on descriptors"))
        };
        let others = (1..port.queues).map(queue).collect::<Result<_, _>>()?;
        Ok(Self { others, link_polled_at: Some(Instant::now()), ..queue(0)? })
    }

    fn queue(port: &Arc<Port>, number: u16) -> io::Result<Self> {
        Ok(Self {
            receiver: RxQueue::new(port.clone(), number),
            sender: TxQueue::new(port.clone(), number),
            waker: QueueWaker::new(port.clone(), number)?,
            counters: DeviceCounters::default(),
            link_polled_at: None,
            others: Vec::new(),
            port: port.clone(),
        })
    }

    fn is_first(&self) -> bool {
        self.link_polled_at.is_some()
    }
}

impl FrameSink for Dpdk {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        self.sender.next_frame(BufferSize::Standard, &mut self.counters)
    }

    fn commit(&mut self, len: usize) {
        self.sender.commit(len, None, &mut self.counters);
    }

    fn offloads(&self) -> Offloads {
        self.port.offloads
    }

    fn next_long_frame(&mut self) -> Option<&mut [u8]> {
        self.sender.next_frame(BufferSize::Long, &mut self.counters)
    }

    fn commit_unfinished(&mut self, len: usize, mss: u16) {
        self.sender.commit(len, Some(mss), &mut self.counters);
    }
}

impl Device for Dpdk {
    fn mac(&self) -> Mac {
        self.port.mac
    }

    fn mtu(&self) -> usize {
        self.port.mtu
    }

    fn own(&mut self, ip: Ip) -> Result<(), Error> {
        self.port.interface.as_ref().map_or(Ok(()), |interface| interface.admit_solicitations(ip))
    }

    fn queues(&self) -> usize {
        1 + self.others.len()
    }

    fn split(mut self: Box<Self>) -> Split {
        let others = std::mem::take(&mut self.others).into_iter().map(|queue| Box::new(queue) as _);
        Split { queues: std::iter::once(self as Box<dyn Queue>).chain(others).collect(), rest: None }
    }
}

impl Queue for Dpdk {
    fn carrier(&self) -> Option<u64> {
        self.port.carrier.get()
    }

    fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize {
        self.receiver.receive(handle, &mut self.counters)
    }

    fn flush(&mut self) {
        self.sender.flush(&mut self.counters);
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.waker.descriptors()
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.flush();
        self.waker.enable_interrupt(true);
        if self.sender.has_new_room() || self.receiver.has_frames() {
            self.woke();
            return false;
        }
        self.waker.set(self.counters.received + self.counters.sent, self.sender.is_blocked());
        true
    }

    fn woke(&mut self) {
        self.waker.enable_interrupt(false);
    }

    fn handle_readable(&mut self) {
        self.waker.clear();
        if self.link_polled_at.is_some_and(|then| then.elapsed() >= TICK / 2) {
            self.link_polled_at = Some(Instant::now());
            self.port.poll_link();
        }
    }

    fn counters(&self) -> DeviceCounters {
        let receive_dropped = if self.is_first() { self.port.missed() } else { 0 };
        DeviceCounters { receive_dropped, ..self.counters }
    }
}
