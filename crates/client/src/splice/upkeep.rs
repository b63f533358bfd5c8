//! What is checked now and then: stalled readers, pages that can be freed, and whether the splice should end.
//!
//! The client has no thread of its own, so this happens during the program's calls.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Mutex, Weak};

use tasio_queues::Stage;
use tasio_queues::control::PeerPath;
use tasio_queues::system::coarse_now;

use super::{RECEIVE_BUFFER, Splice};
use crate::Client;
use crate::kernel::TcpInfo;

/// The milliseconds between two reviews of a busy splice, and between two sweeps.
const REVIEW_GAP: u64 = 100;
const SWEEP_GAP: u64 = 500;
/// A splice that has been given back is kept for this many calls. Most are about to be closed, and putting the socket
/// back in the kernel's epoll sets would repeat an edge.
const CALLS_BEFORE_FINISHING: u32 = 16;
/// A peer that has not taken the connection over within this many calls is not waited for.
const CALLS_FOR_THE_PEER: u32 = 256;
/// A splice is replaced only while it holds less than this, which must go through the kernel.
const SMALL_BACKLOG: u32 = 16 << 10;

/// The splices whose outgoing rings have had large backlogs, that hold blobs, or whose sockets the service has. It is
/// only ever tried, since a forked child may find it locked for good.
static LISTED: Mutex<Vec<Weak<Splice>>> = Mutex::new(Vec::new());
static SWEPT_AT: AtomicU64 = AtomicU64::new(0);

pub(super) struct Upkeep {
    wants_review: AtomicBool,
    reviewed_at: AtomicU64,
    /// Whether this process has told the peer that it holds the socket.
    is_named: AtomicBool,
    is_listed: AtomicBool,
    /// Whether a write has gone beyond the ring's first part since the last sweep, and whether one has found no room.
    has_written: AtomicBool,
    was_refused: AtomicBool,
    /// Where the reader was at the last sweep, plus one.
    last_head: AtomicU64,
    /// How many reviews have found the splice given back.
    late_calls: AtomicU32,
}

impl Upkeep {
    pub(super) fn new() -> Self {
        Self {
            wants_review: false.into(),
            reviewed_at: coarse_now().into(),
            is_named: false.into(),
            is_listed: false.into(),
            has_written: false.into(),
            was_refused: false.into(),
            last_head: 0.into(),
            late_calls: 0.into(),
        }
    }

    pub(super) fn ask_for_review(&self) {
        self.wants_review.store(true, Relaxed);
    }
}

/// Frees the pages of rings that have gone quiet, and gives back those whose readers have stalled. A thread that waits
/// calls this at each tick.
pub fn sweep() {
    let now = coarse_now();
    if now.wrapping_sub(SWEPT_AT.load(Relaxed)) < SWEEP_GAP {
        return;
    }
    SWEPT_AT.store(now, Relaxed);
    if let Ok(mut listed) = LISTED.try_lock() {
        listed.retain(|splice| splice.upgrade().is_some_and(|splice| splice.sweep()));
    }
}

/// Forgets the parent's splices, in a forked child.
pub(crate) fn forget_listed() {
    if let Ok(mut listed) = LISTED.try_lock() {
        listed.clear();
    }
}

impl Splice {
    /// Reads the coarse clock, and does what has come due.
    #[inline]
    pub(super) fn tick(&self) -> u64 {
        let now = coarse_now();
        if now.wrapping_sub(self.upkeep.reviewed_at.load(Relaxed)) >= REVIEW_GAP
            || !self.upkeep.is_named.load(Relaxed)
        {
            self.tick_slowly(now);
        }
        now
    }

    #[cold]
    fn tick_slowly(&self, now: u64) {
        if self.upkeep.is_named.load(Relaxed) {
            self.upkeep.reviewed_at.store(now, Relaxed);
            self.upkeep.ask_for_review();
        }
        if !self.upkeep.is_named.load(Relaxed) || self.candidate.holders.is_shared() {
            self.name_holder();
        }
        // A peer that had shut down writing sends nothing when it is killed, so only a stall shows that.
        if self.incoming().tail().is_sealed() && self.outgoing().held() != 0 {
            self.note_backlog(true);
        }
        if self.is_lent() {
            self.list();
        }
        self.candidate.stay(self.socket());
        sweep();
    }

    /// Tells the peer which process to borrow the socket from.
    pub fn name_holder(&self) {
        self.upkeep.is_named.store(true, Relaxed);
        self.end().set_holder(rustix::process::getpid().as_raw_pid(), self.socket().as_raw_fd());
    }

    /// Has the sweep look after the outgoing ring.
    #[inline]
    pub(super) fn note_backlog(&self, is_refused: bool) {
        let flag = if is_refused { &self.upkeep.was_refused } else { &self.upkeep.has_written };
        flag.store(true, Relaxed);
        self.list();
    }

    #[inline]
    pub(super) fn list(&self) {
        if !self.upkeep.is_listed.load(Relaxed)
            && let Ok(mut listed) = LISTED.try_lock()
        {
            // A program that never waits must not make the list grow.
            if listed.len() == listed.capacity() {
                listed.retain(|splice| splice.strong_count() != 0);
            }
            listed.push(self.this.clone());
            self.upkeep.is_listed.store(true, Relaxed);
        }
    }

    /// It is true if the splice should stay in the list.
    fn sweep(&self) -> bool {
        let ring = self.outgoing();
        self.check_service();
        self.tend();
        let has_blobs = self.sweep_blobs();
        let has_written = self.upkeep.has_written.swap(false, Relaxed);
        let has_moved = self.upkeep.last_head.swap(ring.consumed() + 1, Relaxed) != ring.consumed() + 1;
        if ring.held() == 0 {
            self.upkeep.was_refused.store(false, Relaxed);
            // The check is repeated under the lock. A sealed ring takes no more bytes, whoever has that.
            let lock = ring.try_lock();
            if !has_written
                && !self.is_lent()
                && (lock.is_some() || ring.tail().is_sealed())
                && ring.held() == 0
            {
                self.grant.memory.trim(self.grant.pairing.side);
                self.upkeep.is_listed.store(has_blobs, Relaxed);
                return has_blobs;
            }
        } else if !has_moved
            && !has_written
            && (self.upkeep.was_refused.load(Relaxed) || ring.held() > RECEIVE_BUFFER)
        {
            // The kernel holds a little more than the ring, counts it against its own limits, and has the timeouts.
            self.give_back();
        }
        true
    }

    /// Whether the caller should [review](Self::review) the splice, once its present call is over.
    #[inline]
    pub fn wants_review(&self) -> bool {
        self.upkeep.wants_review.load(Relaxed)
    }

    /// Gives the splice back if it has outlived its use. It is true if it should now be [finished](Self::finish).
    pub fn review(&self, client: &Client) -> bool {
        self.upkeep.wants_review.store(false, Relaxed);
        self.count(client);
        let kernel_calls = self.kernel_calls.load(Relaxed);
        if self.is_given_back() {
            return self.upkeep.late_calls.fetch_add(1, Relaxed) >= CALLS_BEFORE_FINISHING
                || self.end().has(Stage::REGISTERED)
                || client.is_eager() && TcpInfo::of(self.socket()).is_established();
        }
        if !client.is_sandboxed() {
            // This finds out whether the other holders have gone.
            self.candidate.holders.is_sole(self.socket());
        }
        let is_in_vain = !self.has_begun() && kernel_calls >= CALLS_FOR_THE_PEER;
        let is_unwatched = self.grant.pairing.path != PeerPath::Local && !self.session().check_alive();
        let is_shunned = self.session().shuns(self.audience());
        if is_in_vain
            || is_unwatched
            || is_shunned
            || self.candidate.is_forbidden()
            || self.is_replaceable(client)
        {
            self.give_back();
        }
        false
    }

    /// Whether the splice belongs to a service that has been replaced, or to a parent process, and could be made anew.
    /// Only the present service can list it, switch it off, and give its ends new ways to wake each other.
    fn is_replaceable(&self, client: &Client) -> bool {
        !self.session().check_alive()
            && !self.candidate.holders.is_shared()
            && self.incoming().held().max(self.outgoing().held()) < SMALL_BACKLOG
            && client.session_for_splice().is_ok()
    }

    /// Counts the connection as accelerated once both ends have taken it over. A forked child leaves that to its parent.
    pub fn count(&self, client: &Client) {
        if self.has_begun() && !self.session().is_abandoned() {
            client.counts.accelerate_tally(&self.candidate.tally);
        }
    }
}
