//! Spaces a flow's segments out to its own rate, and to the one that it shares with other flows.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Instant;

/// The most credit that an idle or late sender can spend in one burst, in nanoseconds. A flow's covers the time that a
/// sleeping thread takes to wake, and a shared rate's covers a time slice.
const FLOW_CREDIT: u64 = 200_000;
const SHARED_CREDIT: u64 = 10_000_000;

/// A segment costs a shared rate at least its headers, or tiny ones would fill the link for nothing.
const MIN_CHARGE: u32 = 64;

/// A flow's own rate. The last charge is kept in bytes, so that a change of rate applies to it too.
struct FlowRate {
    bytes_per_second: NonZeroU64,
    since: Instant,
    bytes: u32,
}

impl FlowRate {
    fn spent_until(&self) -> Instant {
        Instant(self.since.0 + nanoseconds_for(self.bytes, self.bytes_per_second))
    }

    fn spend(&mut self, bytes: u32, now: Instant) {
        self.since = self.spent_until().max(Instant(now.0.saturating_sub(FLOW_CREDIT)));
        self.bytes = bytes;
    }
}

fn nanoseconds_for(bytes: u32, bytes_per_second: NonZeroU64) -> u64 {
    u64::from(bytes) * 1_000_000_000 / bytes_per_second
}

/// A rate of payload that flows share, on whichever cores they are.
#[derive(Debug)]
pub struct SharedRate {
    /// Zero once the limit has been lifted.
    bytes_per_second: AtomicU64,
    spent_until: AtomicU64,
}

impl SharedRate {
    /// A rate that starts with no credit.
    pub fn new(bytes_per_second: NonZeroU64, now: Instant) -> Arc<Self> {
        Arc::new(Self { bytes_per_second: bytes_per_second.get().into(), spent_until: now.0.into() })
    }

    /// Changes the rate, or lifts it, for all that is sent from now on.
    pub fn set(&self, bytes_per_second: Option<NonZeroU64>) {
        self.bytes_per_second.store(bytes_per_second.map_or(0, NonZeroU64::get), Ordering::Relaxed);
    }

    /// The time until which the bytes sent so far use up the rate.
    pub fn spent_until(&self) -> Instant {
        Instant(self.spent_until.load(Ordering::Relaxed))
    }

    fn spend(&self, bytes: u32, now: Instant) -> Instant {
        let rate = NonZeroU64::new(self.bytes_per_second.load(Ordering::Relaxed));
        let cost = rate.map_or(0, |rate| nanoseconds_for(bytes.max(MIN_CHARGE), rate));
        self.spent_until.fetch_max(now.0.saturating_sub(SHARED_CREDIT), Ordering::Relaxed);
        Instant(self.spent_until.fetch_add(cost, Ordering::Relaxed) + cost)
    }
}

#[derive(Default)]
pub(crate) struct Pacer {
    own: Option<FlowRate>,
    /// The length of the first segment of a pair. Segments leave in twos because peers acknowledge
    /// in twos: a lone one's ACK would be delayed, and that would look like a queue.
    unpaid: Option<u32>,
    /// The shared rate, and when the flow may next send under it. A flow is charged as it sends, and then waits until
    /// all charges up to its own have run out. So flows take turns without waking each other.
    shared: Option<(Arc<SharedRate>, Instant)>,
}

impl Pacer {
    /// Whether anything paces the flow.
    pub(crate) fn is_on(&self) -> bool {
        self.own.is_some() || self.shared.is_some()
    }

    pub(crate) fn has_own_rate(&self) -> bool {
        self.own.is_some()
    }

    /// Whether the next segment is the second of a pair.
    pub(crate) fn is_in_pair(&self) -> bool {
        self.own.is_some() && self.unpaid.is_some()
    }

    /// When the next segment may leave.
    pub(crate) fn next(&self) -> Instant {
        let own = self.own.as_ref().map(FlowRate::spent_until);
        own.max(self.shared.as_ref().map(|&(_, next_send)| next_send)).unwrap_or_default()
    }

    pub(crate) fn set_rate(&mut self, rate: Option<NonZeroU64>) {
        let (since, bytes) = self.own.as_ref().map_or((Instant::default(), 0), |own| (own.since, own.bytes));
        self.own = rate.map(|bytes_per_second| FlowRate { bytes_per_second, since, bytes });
    }

    pub(crate) fn share(&mut self, rate: Arc<SharedRate>) {
        let next_send = rate.spent_until();
        self.shared = Some((rate, next_send));
    }

    pub(crate) fn charge(&mut self, bytes: u32, now: Instant) {
        if let Some(own) = &mut self.own {
            match self.unpaid.take() {
                Some(first) => own.spend(first + bytes, now),
                None => self.unpaid = Some(bytes),
            }
        }
        if let Some((rate, next_send)) = &mut self.shared {
            *next_send = rate.spend(bytes, now);
        }
    }
}
