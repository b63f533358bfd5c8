//! What the service needs of anything that carries frames.

use std::os::fd::BorrowedFd;

use tasio_wire::{FlowGroup, FrameSink, Ip, Mac};

use crate::{Error, Steering, XdpAttachment};

/// The most frames that one [`Device::receive`] delivers.
pub const BURST: usize = 64;

/// What a device has carried and lost since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceCounters {
    /// Frames delivered by [`Device::receive`].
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

/// An Ethernet port, driven by one thread with no allocation or system call per frame.
///
/// The thread loops over [`receive`](Self::receive), any number of [`next_frame`](FrameSink::next_frame) and
/// [`commit`](FrameSink::commit) pairs, and [`flush`](Self::flush). When it runs out of work it calls
/// [`prepare_to_sleep`](Self::prepare_to_sleep), waits on the [`descriptors`](Self::descriptors) if that
/// allows it, and then calls [`woke`](Self::woke).
pub trait Device: FrameSink + Send {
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

    /// A number that changes whenever the link comes up, or `None` while it is down. It is for a device with no
    /// [`interface`](Self::interface), and is updated by [`handle_readable`](Self::handle_readable).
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

    /// Ends a sleep that [`prepare_to_sleep`](Self::prepare_to_sleep) allowed, whatever interrupted it.
    fn woke(&mut self) {}

    /// Deals with a readable descriptor, without blocking. A thread that is too busy to sleep must still
    /// poll the descriptors now and then, as this is also how a device learns of a peer's arrival or death.
    fn handle_readable(&mut self);

    /// Takes everything that is sent to an address which the kernel does not have, ARP, neighbour discovery and ICMP
    /// included.
    fn own(&mut self, _ip: Ip) -> Result<(), Error> {
        Ok(())
    }

    /// The means of taking single connections from the kernel, if the device shares an interface with it.
    fn steering(&mut self) -> Option<&mut Steering> {
        None
    }

    /// Hands over every queue but the first, each for a thread of its own. It is called at most once, before any frame
    /// is sent. A connection's frames keep to one queue unless it is [steered](Self::steer).
    ///
    /// A queue only carries frames and sleeps. Addresses, steering and the carrier stay with this device, and
    /// each counts its own frames.
    fn take_queues(&mut self) -> Vec<Box<dyn Device>> {
        Vec::new()
    }

    /// Sets the queue on which each [`FlowGroup`] arrives, and returns false if the device cannot steer. Queue 0 is
    /// this one, and 1 the first from [`take_queues`](Self::take_queues). Frames that have arrived already stay where
    /// they are.
    fn steer(&mut self, _queues: &[u8; FlowGroup::COUNT]) -> bool {
        false
    }

    /// The most frames that can wait to be received.
    fn receive_capacity(&self) -> usize {
        4096
    }

    /// Whether all the flushed frames have left, so that none sent on another queue can overtake them.
    fn has_drained(&mut self) -> bool {
        true
    }

    /// The device's counters. This may make system calls.
    fn counters(&self) -> DeviceCounters;
}
