//! One end of a kernel connection whose bytes go through shared memory.
//!
//! The kernel's connection stays open throughout. Each direction is the kernel's, then the [ring](Ring)'s, and at last
//! the kernel's again. Every orderly end is preceded by a give-back, so the FIN, the reset and TIME-WAIT are the
//! kernel's own.
//!
//! | Module | Job |
//! |---|---|
//! | `grant` | getting the memory from the service |
//! | `opening`, `give_back`, `ending` | opening a ring, giving its bytes back, and closing |
//! | `receive`, `send`, `kept` | moving bytes, by whichever way is due |
//! | `blobs` | sending large values by reference |
//! | `readiness`, `blocking` | what `poll` reports, and how a call waits |
//! | `device` | what differs where the other end is the service |
//! | `upkeep` | what is checked now and then |

mod blobs;
mod blocking;
mod device;
mod ending;
mod give_back;
mod grant;
mod kept;
mod opening;
mod readiness;
mod receive;
mod send;
mod upkeep;

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, fence};
use std::sync::{Arc, Weak};
use std::time::Instant;

use tasio_queues::control::Audience;
use tasio_queues::{Change, Handle, Ring, SpliceEnd, Stage};

use self::blobs::Blobs;
use self::blocking::Settings;
pub(crate) use self::grant::{Grant, Offer, Outcome, Record, Unmatched};
use self::kept::Kept;
pub(crate) use self::readiness::SpliceProgress;
pub use self::receive::{ReadFlags, Room};
pub use self::send::Feed;
use self::upkeep::Upkeep;
pub(crate) use self::upkeep::forget_listed;
pub use self::upkeep::sweep;
use crate::waiter::{CachedNotifiers, Marked};
use crate::{Candidate, Client, Direction, Errno, KeptFd, Session, kernel};

/// What Linux's receive buffer holds for a program that does not read.
const RECEIVE_BUFFER: u32 = 128 << 10;

/// One process's hold on one end of a spliced connection.
pub struct Splice {
    /// It is dropped before the grant, which then wakes the peer.
    socket: KeptFd,
    grant: Grant,
    candidate: Arc<Candidate>,
    notifiers: CachedNotifiers,
    /// Whether a thread of this process has the write lock, and so is worth waiting for.
    is_writing: AtomicBool,
    /// Whether the outgoing ring holds much less than the kernel would, with the peer's receive buffer.
    has_small_ring: AtomicBool,
    /// How many more bytes may go to the kernel before the peer is waited for, or zero if it will not be.
    head_start: AtomicU32,
    /// An error that was taken from the kernel's socket, or that Linux would have put there.
    error: AtomicI32,
    /// How many writes have found no room or have gone to the kernel, wrapping.
    other_writes: AtomicU32,
    /// How often this process has shut the socket down.
    shutdowns: AtomicU32,
    /// How many calls the kernel has served.
    kernel_calls: AtomicU32,
    /// When the kernel's socket was last polled, and when the last write was, by the coarse clock.
    polled_at: AtomicU64,
    written_at: AtomicU64,
    /// Since when, by that clock, somebody else has been seen to be resending, or zero.
    resending_since: AtomicU64,
    /// How many threads of this process are resending the outgoing ring, or trying to.
    own_resends: AtomicU32,
    /// When the service was sent the socket, by the coarse clock, and whether its thaw has been waited for in vain.
    offered_at: AtomicU64,
    was_thaw_slow: AtomicBool,
    kept: Kept,
    blobs: Blobs,
    settings: Settings,
    upkeep: Upkeep,
    this: Weak<Self>,
}

impl Splice {
    pub(crate) fn new(mut grant: Grant, socket: KeptFd, candidate: Arc<Candidate>) -> Arc<Self> {
        grant.is_in_use = true;
        // Only the policy `always` splices before the peer has joined, and only a connector can be ahead of an `accept`.
        let is_ahead = candidate.holders.opener == crate::kernel::Opener::Active && !grant.is_on_device();
        let head_start = if is_ahead && !grant.peer().has(Stage::JOINED) { opening::HEAD_START } else { 0 };
        Arc::new_cyclic(|this| Self {
            settings: Settings::of(socket.as_fd()),
            grant,
            socket,
            candidate,
            notifiers: CachedNotifiers::default(),
            is_writing: false.into(),
            has_small_ring: false.into(),
            head_start: head_start.into(),
            error: 0.into(),
            other_writes: 0.into(),
            shutdowns: 0.into(),
            kernel_calls: 0.into(),
            polled_at: 0.into(),
            written_at: 0.into(),
            resending_since: 0.into(),
            own_resends: 0.into(),
            offered_at: 0.into(),
            was_thaw_slow: false.into(),
            kept: Kept::default(),
            blobs: Blobs::default(),
            upkeep: Upkeep::new(),
            this: this.clone(),
        })
    }

    /// Lets the peer write to the ring. From here on, every call on the socket must come to this splice.
    pub fn begin(&self, client: &Client) {
        self.name_holder();
        self.end().reach(Stage::READY);
        self.tend();
        if self.is_on_device() && client.is_eager() {
            self.await_freeze();
        }
        self.count(client);
    }

    /// Ends a splice that has been [given back](Self::is_given_back). The socket's later calls go to the kernel.
    pub fn finish(&self, client: &Client) {
        self.release_writer();
        self.free_pages();
        self.count(client);
        if !self.candidate.is_forbidden() {
            self.candidate.tally.note(self.reason_for_ending().cause());
        }
        self.candidate.resume(
            client,
            [Direction::In, Direction::Out].map(|direction| self.carried(direction)),
            self.is_on_device(),
        );
    }

    fn reason_for_ending(&self) -> crate::Fallback {
        if !self.session().is_alive() && !self.session().is_abandoned() {
            crate::Fallback::NoService
        } else if self.session().terms().contains(tasio_queues::Terms::OFF) {
            crate::Fallback::Refused(tasio_queues::control::Refusal::Off)
        } else {
            crate::Fallback::GivenBack
        }
    }

    /// This splice, for a forked child. Threads that the child lacks may have counts on the parent's value, which could
    /// then never close the socket.
    ///
    /// # Safety
    /// The process has no other thread, and never uses `parent` again.
    pub unsafe fn inherit(parent: &Arc<Self>) -> Arc<Self> {
        std::mem::forget(parent.clone());
        // SAFETY: the leaked count keeps the parent's value from being dropped, so this moves it.
        let mut moved = unsafe { std::ptr::read(Arc::as_ptr(parent)) };
        std::mem::take(&mut moved.notifiers).abandon();
        let child = Arc::new_cyclic(|this| Self {
            is_writing: false.into(),
            own_resends: 0.into(),
            kept: moved.kept.inherit(),
            blobs: moved.blobs.inherit(),
            written_at: 0.into(),
            upkeep: Upkeep::new(),
            this: this.clone(),
            ..moved
        });
        child.candidate.replace_splice(&child);
        child
    }

    /// The kernel's socket, which answers for everything but the bytes.
    #[inline]
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// The socket's `SO_COOKIE`.
    pub fn cookie(&self) -> u64 {
        self.grant.record.cookie
    }

    /// What is kept for the whole life of the connection.
    #[inline]
    pub fn candidate(&self) -> &Arc<Candidate> {
        &self.candidate
    }

    /// The session that its waiters must belong to. The splice outlasts it.
    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.grant.record.session
    }

    /// Its name in the statistics.
    pub fn key(&self) -> tasio_queues::stats::ConnectionKey {
        self.grant.key
    }

    /// Its name in ready sets.
    #[inline]
    pub fn handle(&self) -> Handle {
        self.grant.handle
    }

    /// Who must be able to wake its waiters.
    #[inline]
    pub fn audience(&self) -> Audience {
        self.grant.pairing.audience
    }

    /// The state that all holders of this end share.
    #[inline]
    pub fn end(&self) -> &SpliceEnd {
        self.grant.end()
    }

    /// Whether the other end is ready for bytes in the ring.
    #[inline]
    fn is_paired(&self) -> bool {
        self.grant.peer().has(Stage::READY)
    }

    /// Whether both ends have taken the connection over, which for the service means that it has frozen the socket.
    pub fn has_begun(&self) -> bool {
        if self.is_on_device() { self.incoming().tail().is_open() } else { self.is_paired() }
    }

    #[inline]
    fn incoming(&self) -> &Ring {
        self.grant.memory.ring(self.grant.pairing.side.other())
    }

    #[inline]
    fn outgoing(&self) -> &Ring {
        self.grant.memory.ring(self.grant.pairing.side)
    }

    /// How many bytes have gone in one direction that the kernel has not counted.
    pub fn carried(&self, direction: Direction) -> u64 {
        let ring = if direction == Direction::In { self.incoming() } else { self.outgoing() };
        // A thaw starts the kernel's counts again.
        let was_thawed = self.is_on_device() && !self.is_lent() && self.incoming().tail().is_open();
        ring.consumed().saturating_add(ring.held().into()).saturating_add(if was_thawed {
            ring.kernel_bytes()
        } else {
            0
        })
    }

    /// `FIONREAD`.
    pub fn readable(&self) -> u32 {
        self.between_thaws(|| {
            let in_kernel =
                u32::try_from(kernel::unread(self.socket()) + self.kept.len() as u64).unwrap_or(u32::MAX);
            in_kernel.saturating_add(self.incoming().held())
        })
    }

    /// How many written bytes the peer's receive buffer would have had no room for, beyond the kernel's own.
    pub fn unsent(&self) -> u32 {
        self.outgoing().held().saturating_sub(if self.is_on_device() { 0 } else { RECEIVE_BUFFER })
    }

    /// How many written bytes the peer has yet to read, if writes go to the ring.
    pub fn backlog(&self) -> Option<u32> {
        self.outgoing().tail().is_live().then(|| self.outgoing().held())
    }

    /// Whether the [backlog](Self::backlog) is under `mark` bytes. If not, the peer reports room once it is.
    pub fn drains_below(&self, mark: u32) -> bool {
        self.outgoing().drains_below(mark)
    }

    fn keep_error(&self, error: Errno) {
        let _ = self.error.compare_exchange(0, error.raw_os_error(), Relaxed, Relaxed);
    }

    #[inline]
    fn has_error(&self) -> bool {
        self.error.load(Relaxed) != 0
    }

    /// The error that is kept here, which takes the place of any that the kernel has.
    fn take_kept_error(&self) -> Option<Errno> {
        let code = self.has_error().then(|| self.error.swap(0, Relaxed)).filter(|&code| code != 0)?;
        let _ = rustix::net::sockopt::socket_error(self.socket());
        Some(Errno::from_raw_os_error(code))
    }

    /// `SO_ERROR`.
    pub fn take_error(&self) -> Option<Errno> {
        self.poll_kernel();
        if self.is_lent() {
            return None;
        }
        self.take_kept_error().or_else(|| rustix::net::sockopt::socket_error(self.socket()).ok()?.err())
    }

    /// Makes a wait that the peer could be causing on purpose, unless it is [shunned](crate::strangers).
    #[cold]
    fn wait_unless_shunned<T>(&self, wait: impl FnOnce() -> T) -> Option<T> {
        if self.session().shuns(self.audience()) {
            self.upkeep.ask_for_review();
            return None;
        }
        let began = Instant::now();
        let outcome = wait();
        self.session().strangers.charge(self.audience(), began.elapsed());
        Some(outcome)
    }

    /// Wakes those who wait on the other end. It is false if this process has no way to one of them.
    fn signal_peer(&self, change: Change) -> bool {
        fence(SeqCst);
        self.signal_peer_after_update(change)
    }

    /// Like [`Self::signal_peer`], right after a compare-and-swap.
    #[inline]
    fn signal_peer_after_update(&self, change: Change) -> bool {
        if self.is_on_device() {
            self.session().kick(&self.grant.memory.handover().flow, change);
            return true;
        }
        let mut is_reached = true;
        self.grant.peer().signal_after_update(change, |watch| {
            let marked = self.session().mark(Some(self.grant.record.cookie), &self.notifiers, watch, change);
            is_reached &= marked != Marked::Unreachable;
            marked == Marked::Woken
        });
        is_reached
    }

    /// Wakes the threads that wait on this end, so that they look again at which way the bytes go.
    fn signal_holders(&self, change: Change) {
        let cached = CachedNotifiers::default();
        self.end().signal(change, |watch| self.session().mark(None, &cached, watch, change) == Marked::Woken);
    }
}
