//! What `poll` reports for a spliced connection, and which of the kernel's events a sleeper must hear of.

use std::sync::atomic::Ordering::Relaxed;

use tasio_queues::{Custody, Source};

use super::Splice;
use crate::Readiness;
use crate::kernel::TcpInfo;

const ALWAYS: Readiness = Readiness::ERROR.union(Readiness::HUNG_UP);

/// A spliced connection at one moment. A field that differs between two moments shows an event between them.
#[derive(Clone, Copy)]
pub(crate) struct SpliceProgress {
    pub(crate) received: u64,
    pub(crate) written: (u64, u32),
    /// TCP's state, and the count of shutdowns, which need not change that.
    pub(crate) state: (u8, u32),
}

impl Splice {
    /// Whether both directions are in their rings, so that the kernel has nothing to add.
    #[inline]
    fn is_in_rings(&self) -> bool {
        self.outgoing().tail().is_live() && self.incoming().tail().is_live()
    }

    /// Whether the kernel's socket can bring no news but that the peer was killed.
    pub fn bypasses_kernel(&self) -> bool {
        self.is_in_rings() && matches!(self.incoming().source(), Source::Ring(_))
    }

    /// What Linux's `tcp_poll` would say, of the events in `wanted` and those always reported.
    #[inline(always)]
    pub fn readiness(&self, wanted: Readiness) -> Readiness {
        if !self.is_in_rings() {
            return self.mixed_readiness(wanted);
        }
        let mut ready = Readiness::empty();
        if wanted.intersects(Readiness::READABLE) {
            match self.incoming().source() {
                Source::Ring(unread) => ready.set(Readiness::READABLE, !unread.extent.is_empty()),
                _ => return self.mixed_readiness(wanted),
            }
        }
        if wanted.intersects(Readiness::WRITABLE) && self.outgoing().is_writable() {
            ready |= Readiness::WRITABLE;
        }
        ready & wanted
    }

    #[cold]
    fn mixed_readiness(&self, wanted: Readiness) -> Readiness {
        // The ring is checked on both sides of the poll, since its bytes may move to the kernel meanwhile.
        let has_ring_bytes = || matches!(self.source(), Source::Ring(unread) if !unread.extent.is_empty());
        let had_ring_bytes = has_ring_bytes();
        let mut ready = self.poll_kernel();
        if had_ring_bytes || has_ring_bytes() {
            ready |= Readiness::READABLE;
        }
        if self.outgoing().tail().is_live() {
            ready.set(
                Readiness::WRITABLE,
                wanted.intersects(Readiness::WRITABLE) && self.outgoing().is_writable(),
            );
        } else if self.owes_resend() && !ready.intersects(ALWAYS) {
            ready.remove(Readiness::WRITABLE);
        }
        if self.has_error() {
            ready |= Readiness::all().difference(Readiness::URGENT);
        }
        ready & (wanted | ALWAYS)
    }

    /// The events of the kernel's socket that must end a sleep for `wanted`. [`Self::note_kernel_event`] follows each.
    pub fn kernel_interest(&self, wanted: Readiness) -> Readiness {
        let mut interest = wanted.difference(Readiness::WRITABLE);
        // A killed peer shows as an end that was not announced.
        if !self.incoming().tail().is_sealed() {
            interest |= Readiness::READ_CLOSED;
        }
        let is_writable_in_kernel =
            wanted.intersects(Readiness::WRITABLE) && !self.outgoing().tail().is_live();
        if (is_writable_in_kernel || self.owes_resend()) && !self.outgoing().is_resending() && !self.is_lent()
        {
            interest |= Readiness::WRITABLE;
        }
        interest
    }

    /// Whether the kernel's socket has not been polled in this tick of the [coarse clock](crate::coarse_now).
    #[inline]
    pub fn is_poll_due(&self, now: u64) -> bool {
        self.polled_at.load(Relaxed) != now
    }

    /// Follows a poll of the kernel's socket that has found none of the events of [interest](Self::kernel_interest).
    pub fn note_quiet(&self, now: u64) {
        self.polled_at.store(now, Relaxed);
    }

    /// Follows an event on the kernel's socket.
    pub fn note_kernel_event(&self) {
        self.poll_kernel_after(true);
    }

    /// How many bytes have been put in the incoming ring, wrapping.
    #[inline]
    pub(crate) fn arrivals(&self) -> u64 {
        self.incoming().tail().position()
    }

    pub(crate) fn progress(&self) -> SpliceProgress {
        let (state, through_kernel) = if self.is_in_rings() {
            (TcpInfo::ESTABLISHED, self.incoming().kernel_bytes())
        } else {
            let info = TcpInfo::of(self.socket());
            (info.state(), info.bytes_received())
        };
        // The kernel's first bytes may still be arriving while the ring is open.
        let is_draining = matches!(self.incoming().source(), Source::Draining(_));
        let through_kernel =
            if is_draining { TcpInfo::of(self.socket()).bytes_received() } else { through_kernel };
        let written = (self.outgoing().tail().position(), self.other_writes.load(Relaxed));
        // A thaw starts the kernel's counts again, and so is an event of its own.
        let is_thawed = self.is_on_device() && self.custody() == Custody::Returned;
        let state = (state, self.shutdowns.load(Relaxed) + u32::from(is_thawed) + u32::from(self.has_fin()));
        SpliceProgress { received: through_kernel.wrapping_add(self.arrivals()), written, state }
    }

    /// Starts loading what a read and a reply will need.
    #[inline]
    pub(crate) fn prefetch(&self) {
        tasio_queues::prefetch::to_read(self.grant.peer());
        self.incoming().prefetch_to_read();
        self.outgoing().prefetch_to_write();
    }

    /// Starts loading the first bytes that wait, and the room for the reply. It needs what [`Self::prefetch`] has asked for.
    #[inline]
    pub(crate) fn prefetch_bytes(&self) {
        if let Source::Ring(unread) = self.incoming().source()
            && let Some(run) = self.grant.memory.runs(self.grant.pairing.side.other(), unread.extent).next()
        {
            tasio_queues::prefetch::to_read(run.as_ptr());
        }
        if let Some(run) =
            self.grant.memory.runs(self.grant.pairing.side, self.outgoing().tail().next_byte()).next()
        {
            tasio_queues::prefetch::to_write(run.as_ptr());
        }
    }
}
