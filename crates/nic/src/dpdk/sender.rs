//! One send queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tasio_dpdk_sys as sys;
use tasio_wire::ETHERNET_HEADER_LEN;

use super::buffers::{OpenMbuf, OwnedMbuf};
use super::port::Port;
use super::spec::DriverKind;
use crate::{BURST, DeviceCounters};

/// A driver refuses an invalid frame just as it does when it is full. So frames that have been refused for this long
/// are dropped.
const SEND_TIMEOUT: Duration = Duration::from_millis(500);

/// A frame's overhead on the wire is this many bytes, plus its length divided by the second number, which covers the
/// headers that TSO adds.
const FRAMING_BYTES: usize = 24;
const TSO_OVERHEAD_DIVISOR: usize = 12;

/// The time that a NIC takes to fetch a frame from memory.
const FETCH: Duration = Duration::from_micros(10);

/// A full queue of long frames takes less than this at 10 Gbit/s.
const MAX_BACKLOG: Duration = Duration::from_millis(10);

/// How long a draining queue refuses frames. A thread that waits for it to drain asks again sooner than this.
const DRAINING_PAUSE: Duration = Duration::from_millis(2);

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
    /// The bytes on the wire of the frames committed since `drained_at` was last updated.
    wire_bytes: usize,
    /// When a NIC with several queues should have sent all that it has been given.
    drained_at: Option<Instant>,
    /// While the queue is draining, the time until which it refuses frames.
    closed_until: Option<Instant>,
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
            wire_bytes: 0,
            // A virtual device has passed a frame on by the time that it has taken it.
            drained_at: (port.driver == DriverKind::Pci && port.queues > 1).then(Instant::now),
            closed_until: None,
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
            self.wire_bytes += FRAMING_BYTES + len + len / TSO_OVERHEAD_DIVISOR;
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
            self.estimate_drain_time();
        } else if self.port.carrier.get().is_none()
            || self.refused_since.get_or_insert_with(Instant::now).elapsed() >= SEND_TIMEOUT
        {
            counters.send_dropped += self.waiting.len() as u64;
            self.refused_since = None;
            self.wire_bytes = 0;
            OwnedMbuf::free_all(&mut self.waiting);
        }
    }

    /// Estimates from the link's speed when the NIC will have sent everything. DPDK cannot tell, since drivers ask for
    /// a completion of only one frame in dozens.
    #[inline]
    fn estimate_drain_time(&mut self) {
        let bits = std::mem::take(&mut self.wire_bytes) as u64 * 8;
        if let Some(drained_at) = &mut self.drained_at {
            let sending = Duration::from_nanos(bits * 1000 / u64::from(self.port.carrier.megabits().max(10)));
            let start = Instant::now() + FETCH;
            *drained_at = ((*drained_at).max(start) + sending).min(start + MAX_BACKLOG);
        }
    }

    /// Whether every frame has left. If not, the queue refuses frames for a moment, or a busy one would never drain.
    pub(super) fn has_drained(&mut self) -> bool {
        let now = Instant::now();
        let has_drained =
            self.waiting.is_empty() && self.drained_at.is_none_or(|drained_at| now >= drained_at);
        self.closed_until = (!has_drained).then_some(now + DRAINING_PAUSE);
        has_drained
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        self.closed_until.take_if(|until| Instant::now() >= *until);
        self.waiting.len() < BURST && self.closed_until.is_none()
    }

    /// Whether there is room again after `next_frame` found none. It returns true once for each such time.
    pub(super) fn has_new_room(&mut self) -> bool {
        self.has_room() && std::mem::take(&mut self.was_full)
    }

    /// Whether frames wait for the port to take them, for which there is no interrupt.
    pub(super) fn is_blocked(&self) -> bool {
        !self.waiting.is_empty() || self.closed_until.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::super::spec::DeviceSpec;
    use super::*;

    #[test]
    fn a_nic_has_drained_once_its_link_has_had_the_time_and_takes_no_frame_until_then() {
        let port = Arc::new(Port::open(&DeviceSpec::new("net_null1,no-rx=1", 2)).unwrap());
        port.carrier.set(10);
        let (began, counters) = (Instant::now(), &mut DeviceCounters::default());
        let mut sender = TxQueue { drained_at: Some(began), ..TxQueue::new(port, 0) };
        for _ in 0..8 {
            sender.next_frame(BufferSize::Standard, counters).unwrap();
            sender.commit(1250, None, counters);
        }
        assert!(!sender.has_drained());
        sender.closed_until.as_mut().map(|until| *until += Duration::from_secs(60)).unwrap();
        assert!(sender.next_frame(BufferSize::Standard, counters).is_none());

        sender.flush(counters);
        while !sender.has_drained() {}
        assert!(began.elapsed() >= Duration::from_millis(8));
        assert!(sender.has_new_room() && sender.next_frame(BufferSize::Standard, counters).is_some());
    }
}
