//! One send queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tasio_dpdk_sys as sys;
use tasio_wire::ETHERNET_HEADER_LEN;

use super::buffers::{Blank, Buffer};
use super::port::Port;
use super::spec::Driver;
use crate::{BURST, DeviceCounters};

/// A driver refuses a frame that it cannot send just as it does one that it has no room for. So frames
/// that have been refused for this long are dropped.
const PATIENCE: Duration = Duration::from_millis(500);

/// What a frame takes on the wire besides itself, with some to spare for the headers of one that is cut.
const FRAMING_BYTES: usize = 24;
const CUTTING_SHARE: usize = 12;

/// For a NIC to fetch a frame from memory.
const FETCH: Duration = Duration::from_micros(10);

/// A full queue of long frames takes less than this at 10 Gbit/s.
const MAX_BACKLOG: Duration = Duration::from_millis(10);

/// A thread that waits for a queue to drain asks again sooner than this.
const DRAINING_PAUSE: Duration = Duration::from_millis(2);

/// Which of the port's pools a buffer is from.
#[derive(Clone, Copy)]
pub(super) enum Size {
    Usual,
    Long,
}

pub(super) struct Sender {
    /// A buffer of each size that has been lent and not committed.
    blanks: [Option<Blank>; 2],
    lent: Size,
    /// Committed frames that the port has yet to take.
    waiting: Vec<Buffer>,
    refused_since: Option<Instant>,
    /// Whether the last call for a buffer found none.
    was_full: bool,
    /// What has been committed since `gone_at` was last moved.
    wire_bytes: usize,
    /// When a NIC with several queues should have sent all that it has been given.
    gone_at: Option<Instant>,
    /// While it is being drained, when it takes frames again at the latest.
    closed_until: Option<Instant>,
    queue: u16,
    /// Last, as it must outlive the buffers.
    port: Arc<Port>,
}

impl Sender {
    /// A queue must have only one.
    pub(super) fn new(port: Arc<Port>, queue: u16) -> Self {
        Self {
            blanks: [None, None],
            lent: Size::Usual,
            waiting: Vec::with_capacity(BURST),
            refused_since: None,
            was_full: false,
            wire_bytes: 0,
            // A virtual device has passed a frame on by the time that it has taken it.
            gone_at: (port.driver == Driver::Pci && port.queues > 1).then(Instant::now),
            closed_until: None,
            queue,
            port,
        }
    }

    #[inline]
    pub(super) fn next_frame(&mut self, size: Size, counters: &mut DeviceCounters) -> Option<&mut [u8]> {
        if self.waiting.len() == BURST {
            self.flush(counters);
        }
        let has_room = self.has_room();
        let (pool, len) = match size {
            Size::Usual => (&self.port.pool, ETHERNET_HEADER_LEN + self.port.mtu),
            Size::Long => (self.port.long_pool.as_ref()?, usize::MAX),
        };
        let blank = &mut self.blanks[size as usize];
        if blank.is_none() {
            // SAFETY: the buffer stays in `self` until it is sent, and `self` holds the pool's port.
            *blank = unsafe { pool.take() };
        }
        (self.lent, self.was_full) = (size, blank.is_none() || !has_room);
        counters.send_full += u64::from(self.was_full);
        let bytes = blank.as_mut().filter(|_| !self.was_full)?.bytes();
        let len = len.min(bytes.len());
        Some(&mut bytes[..len])
    }

    /// With an `mss`, the frame is a segment for the port to finish.
    #[inline]
    pub(super) fn commit(&mut self, len: usize, mss: Option<u16>, counters: &mut DeviceCounters) {
        let buffer = self.blanks[self.lent as usize].take().expect("a frame follows its buffer").seal(len);
        counters.sent += 1;
        let is_taken = mss.is_none_or(|mss| {
            let (port, sums_ip) = (self.port.id, self.port.abilities.sums_ip);
            // SAFETY: the buffer and the queue are ours, and any headers that the frame claims fit in its room.
            // A memif, which may be stopped, has no offloads.
            self.port.abilities.sums_tcp
                && unsafe { sys::tasio_buffer_delegate(buffer.as_ptr(), port, self.queue, mss, sums_ip) }
        });
        if is_taken {
            self.wire_bytes += FRAMING_BYTES + len + len / CUTTING_SHARE;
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
        let taken = match self.port.enter() {
            Some(_entry) => {
                let (buffers, count) =
                    (self.waiting.as_mut_ptr(), self.waiting.len().try_into().unwrap_or(0));
                // SAFETY: the queue is ours alone, and a `Buffer` is its pointer.
                unsafe { sys::tasio_send(self.port.id, self.queue, buffers.cast(), count) }
            }
            None => 0,
        };
        self.waiting.drain(..usize::from(taken)).for_each(std::mem::forget);
        if taken != 0 {
            self.refused_since = None;
            self.reckon_wire_time();
        } else if self.port.carrier.get().is_none()
            || self.refused_since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE
        {
            counters.send_dropped += self.waiting.len() as u64;
            (self.refused_since, self.wire_bytes) = (None, 0);
            Buffer::free_all(&mut self.waiting);
        }
    }

    /// DPDK cannot tell when a NIC has sent a given frame, as drivers ask to hear of only one in dozens. So
    /// this follows the link's speed.
    #[inline]
    fn reckon_wire_time(&mut self) {
        let bits = std::mem::take(&mut self.wire_bytes) as u64 * 8;
        if let Some(gone_at) = &mut self.gone_at {
            let sending = Duration::from_nanos(bits * 1000 / u64::from(self.port.carrier.megabits().max(10)));
            let start = Instant::now() + FETCH;
            *gone_at = ((*gone_at).max(start) + sending).min(start + MAX_BACKLOG);
        }
    }

    /// After a no, it takes no more frames for a moment, or a busy queue would never be empty.
    pub(super) fn has_drained(&mut self) -> bool {
        let now = Instant::now();
        let has_drained = self.waiting.is_empty() && self.gone_at.is_none_or(|gone_at| now >= gone_at);
        self.closed_until = (!has_drained).then_some(now + DRAINING_PAUSE);
        has_drained
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        self.closed_until.take_if(|until| Instant::now() >= *until);
        self.waiting.len() < BURST && self.closed_until.is_none()
    }

    /// Whether room has come since a call for a buffer found none. It says so once.
    pub(super) fn has_new_room(&mut self) -> bool {
        self.has_room() && std::mem::take(&mut self.was_full)
    }

    /// Whether it waits for the port, which has no interrupt for that.
    pub(super) fn is_held_up(&self) -> bool {
        !self.waiting.is_empty() || self.closed_until.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::super::spec::Spec;
    use super::*;

    #[test]
    fn a_nic_has_drained_once_its_link_has_had_the_time_and_takes_no_frame_until_then() {
        let port = Arc::new(Port::open(&Spec::new("net_null1,no-rx=1", 2)).unwrap());
        port.carrier.note(10);
        let (began, counters) = (Instant::now(), &mut DeviceCounters::default());
        let mut sender = Sender { gone_at: Some(began), ..Sender::new(port, 0) };
        for _ in 0..8 {
            sender.next_frame(Size::Usual, counters).unwrap();
            sender.commit(1250, None, counters);
        }
        assert!(!sender.has_drained());
        sender.closed_until.as_mut().map(|until| *until += Duration::from_secs(60)).unwrap();
        assert!(sender.next_frame(Size::Usual, counters).is_none());

        sender.flush(counters);
        while !sender.has_drained() {}
        assert!(began.elapsed() >= Duration::from_millis(8));
        assert!(sender.has_new_room() && sender.next_frame(Size::Usual, counters).is_some());
    }
}
