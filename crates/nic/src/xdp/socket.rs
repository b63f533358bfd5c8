//! An AF_XDP socket: the buffers and rings of one of the interface's queues.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{Ordering, fence};

use rustix::io::Errno;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags, XDP_PGOFF_RX_RING, XDP_PGOFF_TX_RING, XDP_UMEM_PGOFF_COMPLETION_RING,
    XDP_UMEM_PGOFF_FILL_RING, XdpDesc, XdpDescOptions, XdpUmemReg, XdpUmemRegFlags,
};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use tasio_queues::prefetch;

use super::buffers::UmemLayout;
use super::region::Region;
use super::ring::XskRing;
use crate::restart::retry_while;
use crate::{BURST, DeviceCounters};

/// In copy mode, the most frames that the kernel sends in one system call.
const FRAMES_PER_KICK: u32 = 32;

/// In copy mode, the most frames that the kernel holds at once. A veth pair has a ring of 256, and drops what does not fit.
const MAX_COPIES_IN_FLIGHT: u32 = 224;

/// Why frames are still in the transmit ring after a flush.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TxBacklog {
    None,
    Busy,
    InterfaceDown,
}

pub(super) struct XskSocket {
    receive: XskRing<XdpDesc>,
    fill: XskRing<u64>,
    transmit: XskRing<XdpDesc>,
    completion: XskRing<u64>,
    /// Transmit buffers that the kernel does not hold. The last one returned is the first reused, while warm.
    free: Vec<u64>,
    backlog: TxBacklog,
    max_in_flight: u32,
    memory: Region,
    descriptor: OwnedFd,
}

impl XskSocket {
    pub(super) fn unbound(buffers: UmemLayout) -> io::Result<Self> {
        let descriptor =
            rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        let socket = descriptor.as_fd();
        let memory = register_memory(socket, buffers)?;
        // The kernel wants a completion ring even on a socket that never sends.
        let transmit_slots = buffers.transmit.max(1);
        sockopt::set_xdp_rx_ring_size(socket, buffers.receive)?;
        sockopt::set_xdp_umem_fill_ring_size(socket, buffers.receive)?;
        sockopt::set_xdp_tx_ring_size(socket, transmit_slots)?;
        sockopt::set_xdp_umem_completion_ring_size(socket, transmit_slots)?;
        let offsets = sockopt::xdp_mmap_offsets(socket)?;
        let mut fill = XskRing::map(socket, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, buffers.receive)?;
        for address in buffers.addresses(0..buffers.receive) {
            fill.push(address);
        }
        fill.publish_pushed();
        Ok(Self {
            receive: XskRing::map(socket, XDP_PGOFF_RX_RING, offsets.rx, buffers.receive)?,
            fill,
            transmit: XskRing::map(socket, XDP_PGOFF_TX_RING, offsets.tx, transmit_slots)?,
            completion: XskRing::map(socket, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, transmit_slots)?,
            free: buffers.addresses(buffers.receive..buffers.receive + buffers.transmit).rev().collect(),
            backlog: TxBacklog::None,
            max_in_flight: u32::MAX,
            memory,
            descriptor,
        })
    }

    pub(super) fn bind(&mut self, address: SocketAddrXdp) -> io::Result<()> {
        if address.flags().contains(SocketAddrXdpFlags::XDP_COPY) {
            self.max_in_flight = MAX_COPIES_IN_FLIGHT;
        }
        let is_bound = |error: &io::Error| Errno::from_io_error(error) == Some(Errno::BUSY);
        retry_while(is_bound, || Ok(rustix::net::bind(&self.descriptor, &address)?))
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    /// Frames that the kernel could not deliver, for want of a buffer or a slot.
    pub(super) fn dropped(&self) -> u64 {
        sockopt::xdp_statistics(&self.descriptor)
            .map_or(0, |all| all.rx_dropped + all.rx_ring_full.unwrap_or(0))
    }

    /// Whether the last flush found the interface down.
    pub(super) fn is_down(&self) -> bool {
        self.backlog == TxBacklog::InterfaceDown
    }

    pub(super) fn has_frames(&self) -> bool {
        self.receive.waiting() > 0
    }

    pub(super) fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize {
        if !self.has_frames() {
            // A zero-copy driver that ran out of buffers waits to be told that there are more.
            if self.fill.needs_wakeup() {
                let _ = rustix::net::recv(&self.descriptor, &mut [0; 0], RecvFlags::DONTWAIT);
            }
            return 0;
        }
        let mut frames: [&[u8]; BURST] = [&[]; BURST];
        let mut slots = frames.iter_mut();
        let count = self.receive.pop(BURST, |entry| {
            let len = entry.len as usize;
            let start = self.memory.pointer::<u8>(entry.addr, len).as_ptr();
            prefetch::lines(start, 2);
            if let Some(slot) = slots.next() {
                // SAFETY: the bytes are in the region, and ours until the fill ring is published below.
                *slot = unsafe { std::slice::from_raw_parts(start, len) };
            }
            // The kernel rounds the address down to its buffer's start.
            self.fill.push(entry.addr);
        });
        handle(&frames[..count]);
        self.fill.publish_pushed();
        count
    }

    /// Whether there is a transmit buffer, counting those that the kernel has finished with.
    pub(super) fn has_room(&mut self) -> bool {
        if self.free.is_empty() {
            self.reclaim();
        }
        !self.free.is_empty()
    }

    fn reclaim(&mut self) {
        self.completion.pop(usize::MAX, |address| self.free.push(address));
    }

    pub(super) fn next_frame(&mut self, len: usize) -> Option<&mut [u8]> {
        let start = self.memory.pointer(*self.free.last()?, len).as_ptr();
        // SAFETY: the bytes are in the region, and the kernel does not touch a buffer on the free list.
        Some(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    pub(super) fn commit(&mut self, len: u32) {
        let addr = self.free.pop().expect("commit follows a next_frame that gave a buffer");
        self.transmit.push(XdpDesc { addr, len, options: XdpDescOptions::empty() });
        self.backlog = TxBacklog::Busy;
    }

    pub(super) fn flush(&mut self, counters: &mut DeviceCounters) -> TxBacklog {
        if self.backlog != TxBacklog::None {
            self.reclaim();
            let frames = self.transmit.publish_at_most(self.max_in_flight, &self.completion);
            // The driver sets its need-wakeup flag and then reads the index. We write the index and then read the flag.
            fence(Ordering::SeqCst);
            let is_up = !self.transmit.needs_wakeup() || self.kick(frames.max(1), counters);
            self.reclaim();
            self.backlog = match self.transmit.untaken() {
                0 => TxBacklog::None,
                _ if is_up => TxBacklog::Busy,
                _ => TxBacklog::InterfaceDown,
            };
        }
        self.backlog
    }

    /// Has the kernel send this many frames from the ring. Returns false if the interface is down or gone.
    fn kick(&mut self, mut frames: u32, counters: &mut DeviceCounters) -> bool {
        while frames > 0 {
            counters.kicks += 1;
            match rustix::net::send(&self.descriptor, &[], SendFlags::DONTWAIT) {
                Ok(_) => break,
                // The end of a batch, or a full queue: either way the loop is bounded.
                Err(Errno::AGAIN | Errno::NOBUFS | Errno::INTR) => {
                    frames = frames.saturating_sub(FRAMES_PER_KICK)
                }
                // The driver dropped one frame, and the kernel stopped there.
                Err(Errno::BUSY) => {
                    counters.send_dropped += 1;
                    frames -= 1;
                }
                Err(_) => return false,
            }
        }
        true
    }
}

fn register_memory(socket: BorrowedFd<'_>, buffers: UmemLayout) -> io::Result<Region> {
    let len = (buffers.receive + buffers.transmit) as usize * buffers.size as usize;
    let memory = Region::anonymous(len)?;
    let registration = XdpUmemReg {
        addr: memory.pointer::<u8>(0, len).as_ptr().expose_provenance() as u64,
        len: len as u64,
        chunk_size: buffers.size,
        headroom: 0,
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    let is_over_limit = |error: &io::Error| Errno::from_io_error(error) == Some(Errno::NOBUFS);
    retry_while(is_over_limit, || Ok(sockopt::set_xdp_umem_reg(socket, registration)?))?;
    Ok(memory)
}
