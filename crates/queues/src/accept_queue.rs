//! A listener's shared state: the connections that wait to be accepted, by any of its holders.

use crate::sync::{AtomicU32, AtomicU64, Line, Ordering, join, split};
use crate::{ClientId, Place, Shareable, SocketOptions, Watchers};

#[derive(Default)]
#[repr(C)]
struct Entry {
    /// The offer's ticket, and the client that claimed it or zero. A claim names its client so
    /// that the service can clean up after one that dies before saying so.
    claim: AtomicU64,
    place: AtomicU64,
}

/// A connection that waits to be accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The offer's number, counted from zero.
    pub ticket: u32,
    /// Where the connection is.
    pub place: Place,
}

/// The queue from which a listener's holders accept.
#[repr(C)]
pub struct AcceptQueue {
    offered: Line<AtomicU32>,
    /// No offer before this ticket is unclaimed. Whoever sees it lag moves it on.
    taken: Line<AtomicU32>,
    /// When a holder began to accept from a blocking kernel listener, or zero.
    kernel_turn: AtomicU64,
    unattended: AtomicU32,
    handed_on: AtomicU32,
    watches_used: AtomicU32,
    /// The listener's options, which its connections inherit.
    pub options: SocketOptions,
    watches: [AtomicU64; 1024],
    entries: [Entry; Self::CAPACITY as usize],
}

// SAFETY: `repr(C)` throughout, and atomics alone.
unsafe impl Shareable for AcceptQueue {}

impl AcceptQueue {
    /// The most offers that can be open at once.
    pub const CAPACITY: u32 = 8192;

    fn entry(&self, ticket: u32) -> &Entry {
        &self.entries[(ticket % Self::CAPACITY) as usize]
    }

    /// Offers a connection. The service numbers offers in order, and reuses an entry only once it
    /// has heard who claimed it.
    pub fn offer(&self, offer: Offer) {
        let entry = self.entry(offer.ticket);
        entry.place.store(offer.place.encode(), Ordering::Relaxed);
        entry.claim.store(join(offer.ticket, 0), Ordering::Release);
        self.offered.store(offer.ticket.wrapping_add(1), Ordering::Release);
    }

    /// The oldest unclaimed offer.
    #[inline]
    pub fn peek(&self) -> Option<Offer> {
        for _ in 0..Self::CAPACITY {
            let ticket = self.taken.load(Ordering::Acquire);
            if ticket == self.offered.load(Ordering::Acquire) {
                break;
            }
            let entry = self.entry(ticket);
            if entry.claim.load(Ordering::Acquire) == join(ticket, 0) {
                return Some(Offer { ticket, place: Place::decode(entry.place.load(Ordering::Relaxed)) });
            }
            let _ = self.taken.compare_exchange(
                ticket,
                ticket.wrapping_add(1),
                Ordering::AcqRel,
                Ordering::Relaxed,
            );
        }
        None
    }

    /// About how many offers are unclaimed.
    pub fn waiting(&self) -> u32 {
        self.peek().map_or(0, |oldest| self.offered.load(Ordering::Relaxed).wrapping_sub(oldest.ticket))
    }

    /// Takes an offer for `client`, unless another holder was first.
    #[must_use]
    pub fn claim(&self, ticket: u32, client: ClientId) -> bool {
        let (open, claimed) = (join(ticket, 0), join(ticket, client.get()));
        self.entry(ticket).claim.compare_exchange(open, claimed, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Who has claimed an offer.
    pub fn claimant(&self, ticket: u32) -> Option<ClientId> {
        ClientId::new(split(self.entry(ticket).claim.load(Ordering::Acquire)).1)
    }

    /// How many offers have been made, wrapping.
    pub fn offered(&self) -> u32 {
        self.offered.load(Ordering::Acquire)
    }

    /// Takes the turn to accept from a blocking kernel listener, at the time `now` in milliseconds.
    ///
    /// Holders take turns so that the loser of a race does not block in the kernel and miss the accept queue. A
    /// turn lapses, since its holder may be stopped, killed or cancelled, or jump out of a signal handler.
    #[must_use]
    pub fn try_lock_kernel_accept(&self, now: u64) -> bool {
        const LEASE_MILLISECONDS: u64 = 100;
        let began = self.kernel_turn.load(Ordering::Relaxed);
        (began == 0 || now.abs_diff(began) > LEASE_MILLISECONDS)
            && self.kernel_turn.compare_exchange(began, now, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    /// Ends the turn that was taken at that time, unless it has lapsed and is another's.
    pub fn unlock_kernel_accept(&self, began: u64) {
        let _ = self.kernel_turn.compare_exchange(began, 0, Ordering::Release, Ordering::Relaxed);
    }

    /// The ready sets that follow this listener.
    pub fn watchers(&self) -> Watchers<'_> {
        Watchers { used: &self.watches_used, entries: &self.watches }
    }

    /// Whether nobody is known to wait for this listener through the library: it is new, or was
    /// handed to a program that may not have the library. Connections then go to the kernel's.
    pub fn is_unattended(&self) -> bool {
        self.unattended.load(Ordering::Relaxed) != 0
    }

    /// Whether the listener has ever been left to `exec` or sent away.
    pub fn is_handed_on(&self) -> bool {
        self.handed_on.load(Ordering::Relaxed) != 0
    }

    /// Sets [`Self::is_handed_on`].
    pub fn hand_on(&self) {
        self.handed_on.store(1, Ordering::Relaxed);
    }

    /// Sets [`Self::is_unattended`]. The service looks when it is told that the options changed.
    pub fn set_unattended(&self, on: bool) {
        self.unattended.store(on.into(), Ordering::Relaxed);
    }
}
