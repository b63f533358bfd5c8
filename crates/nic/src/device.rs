//! What the service needs of anything that carries frames.

use std::os::fd::BorrowedFd;

use tasio_wire::{FrameSink, Ip, Mac};

use crate::{Error, Steering, XdpAttachment};

/// The most frames that one [`Queue::receive`] delivers.
pub const BURST: usize = 64;

/// What a device has carried and lost since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceCounters {
    /// Frames delivered by [`Queue::receive`].
    pub received: u64,
    /// Frames given to [`FrameSink::commit`].
    pub sent: u64,
    /// Frames lost on the way in, for want of room or because their ring was corrupt.
    pub receive_dropped: u64,
    /// Frames lost on the way in because they were longer than the MTU allows. A Linux peer on a veth pair
    /// sends such frames until its segmentation offloads are turned off.
    pub receive_oversized: u64,
    /// Committed frames that never left, as when there is no peer or no carrier.
    pub send_dropped: u64,
    /// Times that [`FrameSink::next_frame`] found no room.
    pub send_full: u64,
    /// System calls made to wake the kernel or the peer.
    pub kicks: u64,
}

impl DeviceCounters {
    /// Each counter with its stable name.
    pub fn named(&self) -> [(&'static str, u64); 7] {
        [
            ("received", self.received),
            ("sent", self.sent),
            ("receive_dropped", self.receive_dropped),
            ("receive_oversized", self.receive_oversized),
            ("send_dropped", self.send_dropped),
            ("send_full", self.send_full),
            ("kicks", self.kicks),
        ]
    }
}

/// A way in and out for frames, driven by one thread at a time with no allocation or system call per frame.
///
/// The thread loops over [`receive`](Self::receive), any number of [`next_frame`](FrameSink::next_frame) and
/// [`commit`](FrameSink::commit) pairs, and [`flush`](Self::flush). When it runs out of work it calls
/// [`prepare_to_sleep`](Self::prepare_to_sleep), waits on the [`descriptors`](Self::descriptors) if that
/// allows it, and then calls [`woke`](Self::woke).
pub trait Queue: FrameSink + Send {
    /// A number that changes whenever the link comes up, or `None` while it is down. It is for a device with no
    /// [`interface`](Device::interface), and is updated by [`handle_readable`](Self::handle_readable).
    fn carrier(&self) -> Option<u64> {
        Some(0)
    }

    /// Passes up to [`BURST`] waiting frames to `handle`, in one call, and returns their number.
    /// With none waiting it does not call `handle`.
    fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize;

    /// Sends the committed frames. With none it costs next to nothing, so call it on every turn.
    fn flush(&mut self);

    /// What to wait on, for reading, level-triggered. The set is fixed for the device's life.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// Flushes, and arranges for a descriptor to become readable when there is work.
    /// Returns false, with nothing arranged, if there is work already.
    fn prepare_to_sleep(&mut self) -> bool;

    /// Undoes whatever [`prepare_to_sleep`](Self::prepare_to_sleep) may have arranged.
    fn woke(&mut self) {}

    /// Deals with a readable descriptor, without blocking. A thread that is too busy to sleep must still
    /// poll the descriptors now and then, as this is also how a device learns of a peer's arrival or death.
    fn handle_readable(&mut self);

    /// What it has carried. This may make system calls.
    fn counters(&self) -> DeviceCounters;
}

/// A device that has been [split](Device::split).
pub struct Split {
    /// Its queues, for any threads to drive. A connection's frames mostly keep to one.
    pub queues: Vec<Box<dyn Queue>>,
    /// What is left of a device that shares an interface with the kernel. It carries no frames.
    pub rest: Option<Box<dyn Device>>,
}

/// An Ethernet port. Until it is [split](Self::split), it is also the one queue for all its frames.
pub trait Device: Queue {
    /// The port's hardware address.
    fn mac(&self) -> Mac;

    /// The longest IP packet that the port carries.
    fn mtu(&self) -> usize;

    /// The index of the kernel's interface, if the device shares one.
    fn interface(&self) -> Option<u32> {
        None
    }

    /// How the device is attached to that interface.
    fn attachment(&self) -> Option<&XdpAttachment> {
        None
    }

    /// Fails if the device must be closed, after a change to the host's addresses or interfaces.
    fn check_still_safe(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Takes everything that is sent to an address which the kernel does not have, ARP, neighbour discovery and ICMP
    /// included.
    fn own(&mut self, _ip: Ip) -> Result<(), Error> {
        Ok(())
    }

    /// The means of taking single connections from the kernel, if the device shares an interface with it.
    fn steering(&mut self) -> Option<&mut Steering> {
        None
    }

    /// How many queues it would be split into.
    fn queues(&self) -> usize {
        1
    }

    /// Takes it apart, before any frame is sent.
    fn split(self: Box<Self>) -> Split;
}
