//! One send queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tasio_dpdk_sys as sys;
use tasio_wire::ETHERNET_HEADER_LEN;

use super::buffers::{OpenMbuf, OwnedMbuf};
use super::port::Port;
use crate::{BURST, DeviceCounters};

/// A driver refuses an invalid frame just as it does when it is full. So frames that have been refused for this long
/// are dropped.
const SEND_TIMEOUT: Duration = Duration::from_millis(500);

/// Which of the port's pools a buffer is from.
#[derive(Clone, Copy)]
pub(super) enum BufferSize {
    Standard,
    Long,
}

pub(super) struct TxQueue {
    /// For each size, a buffer that `next_frame` has handed out and that has not been committed.
    open: [Option<OpenMbuf>; 2],
    open_size: BufferSize,
    /// Committed frames that the port has yet to take.
    waiting: Vec<OwnedMbuf>,
    refused_since: Option<Instant>,
    /// Whether the last call for a buffer found none.
    was_full: bool,
    queue: u16,
    /// Last, as it must outlive the buffers.
    port: Arc<Port>,
}

impl TxQueue {
    /// A queue must have only one.
    pub(super) fn new(port: Arc<Port>, queue: u16) -> Self {
        Self {
            open: [None, None],
            open_size: BufferSize::Standard,
            waiting: Vec::with_capacity(BURST),
            refused_since: None,
            was_full: false,
            queue,
            port,
        }
    }

    #[inline]
    pub(super) fn next_frame(
        &mut self,
        size: BufferSize,
        counters: &mut DeviceCounters,
    ) -> Option<&mut [u8]> {
        if self.waiting.len() == BURST {
            self.flush(counters);
        }
        let has_room = self.has_room();
        let (pool, len) = match size {
            BufferSize::Standard => (&self.port.pool, ETHERNET_HEADER_LEN + self.port.mtu),
            BufferSize::Long => (self.port.long_pool.as_ref()?, usize::MAX),
        };
        let open = &mut self.open[size as usize];
        if open.is_none() {
            // SAFETY: the buffer stays in `self` until it is sent, and `self` holds the pool's port.
            *open = unsafe { pool.take() };
        }
        self.open_size = size;
        self.was_full = open.is_none() || !has_room;
        counters.send_full += u64::from(self.was_full);
        let bytes = open.as_mut().filter(|_| !self.was_full)?.bytes();
        let len = len.min(bytes.len());
        Some(&mut bytes[..len])
    }

    /// With an `mss`, the frame is a segment for the port to finish.
    #[inline]
    pub(super) fn commit(&mut self, len: usize, mss: Option<u16>, counters: &mut DeviceCounters) {
        let buffer =
            self.open[self.open_size as usize].take().expect("a frame follows its buffer").finish(len);
        counters.sent += 1;
        let is_taken = mss.is_none_or(|mss| {
            let Port { id, capabilities: sys::Capabilities { tcp_checksum, ip_checksum, .. }, .. } =
                *self.port;
            // SAFETY: the buffer and the queue are ours, and any headers that the frame claims fit in its room.
            // A memif, which may be stopped, has no offloads.
            tcp_checksum
                && unsafe { sys::tasio_buffer_offload(buffer.as_ptr(), id, self.queue, mss, ip_checksum) }
        });
        if is_taken {
            self.waiting.push(buffer);
        } else {
            counters.send_dropped += 1;
        }
    }

    #[inline]
    pub(super) fn flush(&mut self, counters: &mut DeviceCounters) {
        if self.waiting.is_empty() {
            return;
        }
        let count = self.waiting.len().try_into().unwrap_or(0);
        let taken = self.port.begin_burst().map_or(0, |_guard| {
            // SAFETY: the queue is ours alone, and a `OwnedMbuf` is its pointer.
            unsafe { sys::tasio_send(self.port.id, self.queue, self.waiting.as_mut_ptr().cast(), count) }
        });
        self.waiting.drain(..usize::from(taken)).for_each(std::mem::forget);
        if taken != 0 {
            self.refused_since = None;
        } else if self.port.carrier.get().is_none()
            || self.refused_since.get_or_insert_with(Instant::now).elapsed() >= SEND_TIMEOUT
        {
            counters.send_dropped += self.waiting.len() as u64;
            self.refused_since = None;
            OwnedMbuf::free_all(&mut self.waiting);
        }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.waiting.len() < BURST
    }

    /// Whether there is room again after `next_frame` found none. It returns true once for each such time.
    pub(super) fn has_new_room(&mut self) -> bool {
        self.has_room() && std::mem::take(&mut self.was_full)
    }

    /// Whether frames wait for the port to take them, for which there is no interrupt.
    pub(super) fn is_blocked(&self) -> bool {
        !self.waiting.is_empty()
    }
}
