//! Moving a direction from the kernel to its ring.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{SO_SNDBUF, SOL_SOCKET};
use rustix::net::sockopt;
use tasio_queues::control::Audience;
use tasio_queues::{Change, RingLock, Source};

use super::{RECEIVE_BUFFER, Splice};
use crate::Direction;
use crate::kernel::{self, TcpInfo, Totals};
use crate::session::sleep_briefly;

/// What the kernel spends on each segment beside its payload, with a margin.
const SEGMENT_OVERHEAD: u64 = 4096;
/// How often a call starts again after a ring has changed under it, if another user may be doing that on purpose.
const ATTEMPTS_WITH_A_STRANGER: u64 = 32;
/// How many bytes a connector sends through the kernel before it lets its peer catch up, and for how long.
pub(super) const HEAD_START: u32 = 16 << 10;
pub(super) const PEER_WAIT: Duration = Duration::from_millis(250);

impl Splice {
    /// Does what the outgoing direction is waiting for: opens its ring, or resends what that still holds.
    #[inline]
    pub fn tend(&self) {
        if !self.outgoing().tail().is_live() {
            self.tend_outgoing();
        }
    }

    #[cold]
    fn tend_outgoing(&self) {
        let ring = self.outgoing();
        if ring.tail().is_sealed() {
            self.resend_outgoing();
        } else if self.is_paired()
            && let Some(lock) = ring.try_lock()
        {
            self.try_open(&lock);
        }
    }

    /// Opens the outgoing ring, if the peer is ready for that. The ring may hold what the kernel would take back at once.
    pub(super) fn try_open(&self, lock: &RingLock<'_>) -> bool {
        let tail = self.outgoing().tail();
        if tail.is_open() || tail.is_sealed() || tail.has_reader_in_kernel() || !self.is_paired() {
            return false;
        }
        let Some(totals) = Totals::of(self.socket(), self.candidate.holders.opener) else { return false };
        let buffer = kernel::int_option(self.socket(), SOL_SOCKET, SO_SNDBUF).unwrap_or(0).unsigned_abs();
        let mss = u64::from(totals.info.mss());
        let limit = u32::try_from(u64::from(buffer) * mss / (mss + SEGMENT_OVERHEAD)).unwrap_or(buffer);
        if self.is_on_device() {
            return self.lend(lock, &totals, limit);
        }
        self.has_small_ring.store(limit < RECEIVE_BUFFER, Relaxed);
        let is_open = lock.open(totals.written, totals.queued, limit);
        // The review counts the connection as accelerated.
        self.upkeep.ask_for_review();
        if is_open && totals.queued != 0 {
            self.push_kernel_bytes();
            // The reader may have taken those bytes since they were counted. Their room is free only once it has looked
            // again.
            if !self.signal_peer(Change::READABLE) {
                self.give_back();
            }
        } else if is_open {
            self.grant.peer().signal(Change::READABLE, |_| false);
        }
        is_open
    }

    /// Counts a write that is to go to the kernel ahead of the ring. It is true, once, if the peer should be
    /// [awaited](Self::await_peer) first.
    pub(super) fn spends_head_start(&self, bytes: u32) -> bool {
        let left = self.head_start.load(Relaxed);
        self.head_start.store(left.saturating_sub(bytes), Relaxed);
        // A peer that has answered, through the kernel or an earlier splice, has had its chance to join.
        left != 0
            && bytes >= left
            && self.candidate.carried(Direction::In) == 0
            && TcpInfo::of(self.socket()).bytes_received() == 0
    }

    /// Waits a while for the peer to take the connection over. A connector could otherwise fill its send buffer before
    /// a busy server has accepted.
    #[cold]
    pub(super) fn await_peer(&self) {
        let began = Instant::now();
        while !self.is_paired() && !self.outgoing().tail().is_sealed() && began.elapsed() < PEER_WAIT {
            sleep_briefly();
        }
    }

    /// The kernel may be holding bytes back for more, which now go to the ring. Setting `TCP_NODELAY` sends them.
    pub(super) fn push_kernel_bytes(&self) {
        let before = sockopt::tcp_nodelay(self.socket()).unwrap_or(true);
        let _ = sockopt::set_tcp_nodelay(self.socket(), true);
        if !before {
            let _ = sockopt::set_tcp_nodelay(self.socket(), false);
        }
    }

    /// The attempts that one call may make. Among trusted holders, one fails only because another has succeeded.
    #[inline]
    pub(super) fn attempts(&self) -> std::ops::Range<u64> {
        0..if self.audience() == Audience::Trusted { u64::MAX } else { ATTEMPTS_WITH_A_STRANGER }
    }

    /// Where the next bytes are, once it has been checked whether the kernel's first ones have all been read.
    #[inline]
    pub(super) fn source(&self) -> Source {
        match self.incoming().source() {
            Source::Draining(kernel_bytes) => self.check_drained(kernel_bytes),
            Source::Kernel => {
                self.release_writer();
                Source::Kernel
            }
            source => source,
        }
    }

    /// Follows the end of the incoming ring. Its writer may be waiting for the room of the kernel's first bytes, and
    /// whoever sealed the ring may not have woken it.
    #[cold]
    pub(super) fn release_writer(&self) {
        // The service still adds to a sealed ring, and those bytes come after the kernel's.
        if !self.is_on_device() && self.incoming().set_drained() {
            self.signal_peer(Change::WRITABLE);
        }
    }

    /// How many of the kernel's first bytes are unread, once the ring's are known to follow on from them.
    pub(super) fn unread_before_ring(&self, kernel_bytes: u64) -> Option<u64> {
        let received = TcpInfo::of(self.socket()).bytes_received();
        // A segment has slipped past the freeze. The ring may have its bytes too, and only the thaw sorts that out.
        if received > kernel_bytes && self.is_on_device() {
            self.give_back();
            return None;
        }
        (received >= kernel_bytes).then(|| kernel::unread(self.socket()))
    }

    #[cold]
    fn check_drained(&self, kernel_bytes: u64) -> Source {
        if self.unread_before_ring(kernel_bytes) == Some(0) && self.incoming().set_drained() {
            self.signal_room();
        }
        self.incoming().source()
    }

    /// Tells the writer of room. One that cannot be woken will find the ring sealed at its next tick.
    pub(super) fn signal_room(&self) {
        if !self.signal_peer(Change::WRITABLE) {
            self.give_back();
        }
    }
}
