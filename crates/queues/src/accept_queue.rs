//! A listener's shared state: the connections that wait to be accepted, by any of its holders.

use crate::sync::{AtomicU32, AtomicU64, Line, Ordering, join, split};
use crate::{ClientId, Place, Shareable, SocketOptions, Watchers};

#[derive(Default)]
#[repr(C)]
struct OfferEntry {
    /// The offer's ticket, and the client that claimed it or zero. With the client's id, the service can clean up after
    /// one that dies before it sends [`Command::Accepted`](crate::Command).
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
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct AcceptQueue {
    offered: Line<AtomicU32>,
    /// Every offer before this ticket has been claimed. Any holder that finds it out of date advances it.
    taken: Line<AtomicU32>,
    /// The time at which a holder took the lock on the kernel listener's `accept`, or zero.
    kernel_accept_lock: AtomicU64,
    unattended: AtomicU32,
    handed_on: AtomicU32,
    watches_used: AtomicU32,
    /// The listener's options, which its connections inherit.
    pub options: SocketOptions,
    watches: [AtomicU64; if cfg!(loom) { 1 } else { 1024 }],
    entries: [OfferEntry; Self::CAPACITY as usize],
}

// SAFETY: `repr(C)` throughout, and atomics alone.
unsafe impl Shareable for AcceptQueue {}

impl AcceptQueue {
    /// The most offers that can be open at once.
    pub const CAPACITY: u32 = if cfg!(loom) { 2 } else { 8192 };

    fn entry(&self, ticket: u32) -> &OfferEntry {
        &self.entries[(ticket % Self::CAPACITY) as usize]
    }

    /// Offers a connection. The service numbers offers in order, and reuses an entry only once it knows who claimed it.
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
            let next = ticket.wrapping_add(1);
            let _ = self.taken.compare_exchange(ticket, next, Ordering::AcqRel, Ordering::Relaxed);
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

    /// Takes the lock for accepting from a blocking kernel listener. `now` is in milliseconds.
    ///
    /// Without the lock, the loser of a race would block in the kernel and miss this queue. The lock expires, since its
    /// holder may be stopped, killed or cancelled, or jump out of a signal handler.
    #[must_use]
    pub fn try_lock_kernel_accept(&self, now: u64) -> bool {
        const LEASE_MILLISECONDS: u64 = 100;
        let began = self.kernel_accept_lock.load(Ordering::Relaxed);
        (began == 0 || now.abs_diff(began) > LEASE_MILLISECONDS)
            && self
                .kernel_accept_lock
                .compare_exchange(began, now, Ordering::Acquire, Ordering::Relaxed)
                .is_ok()
    }

    /// Releases the lock that was taken at the time `began`, unless it has expired and another holder has it.
    pub fn unlock_kernel_accept(&self, began: u64) {
        let _ = self.kernel_accept_lock.compare_exchange(began, 0, Ordering::Release, Ordering::Relaxed);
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
