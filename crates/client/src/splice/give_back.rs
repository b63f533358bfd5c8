//! Moving a direction back to the kernel, with the bytes that its ring still holds.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{SOL_TCP, TCP_NOTSENT_LOWAT};
use rustix::event::Timespec;
use rustix::net::{self, SendFlags, sockopt};
use tasio_queues::control::{Audience, Request};
use tasio_queues::system::coarse_now;
use tasio_queues::{Change, Custody, Side, Source};

use super::Splice;
use crate::session::sleep_briefly;
use crate::{Errno, Readiness, kernel};

/// How long a reader that is leaving waits for a writer whose socket it cannot reach.
pub(super) const WRITER_WAIT: Duration = Duration::from_secs(1);
/// The wait for a resend where the ring can go on serving the bytes, or a peer of another user could be pretending.
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(20);
/// A peer that resends within this time is not held to have kept the process waiting.
const PROMPT_RESEND: Duration = Duration::from_millis(1);
/// A resend never blocks. One that lasts for this many milliseconds was begun by a process that has been killed.
const DEAD_RESEND: u64 = 5000;
pub(super) const ENDED: Readiness = Readiness::READ_CLOSED.union(Readiness::HUNG_UP).union(Readiness::ERROR);

impl Splice {
    /// Polls the kernel's socket, and acts on an end that the peer did not announce.
    pub(super) fn poll_kernel(&self) -> Readiness {
        self.poll_kernel_after(false)
    }

    /// The same. A frozen socket is polled only if it `has_event`.
    pub(super) fn poll_kernel_after(&self, has_event: bool) -> Readiness {
        self.polled_at.store(coarse_now(), Relaxed);
        if self.custody() != Custody::Returned
            && let Some(events) = self.poll_lent(has_event)
        {
            return events;
        }
        let was_drained = matches!(self.incoming().source(), Source::Ring(_));
        let events = kernel::readiness(self.socket(), Readiness::all(), &Timespec::default());
        let has_stray_bytes =
            was_drained && events.intersects(Readiness::READABLE) && kernel::unread(self.socket()) != 0;
        // A peer that has the client seals its ring before the kernel can show any of this.
        let is_announced = self.incoming().tail().is_sealed();
        if has_stray_bytes && !is_announced {
            // Some holder of the other end has written past the ring, and nothing tells where its bytes belong.
            self.abort();
            self.give_back();
        } else if events.intersects(ENDED) && !is_announced {
            // The peer was killed. Its kernel would have sent a reset, had it known of the unread bytes.
            if self.outgoing().held() != 0 && !events.contains(Readiness::ERROR) {
                self.keep_error(Errno::CONNRESET);
            }
            self.give_back();
        } else if events.intersects(Readiness::HUNG_UP | Readiness::ERROR) {
            self.outgoing().seal();
        }
        self.tend();
        events
    }

    /// Like [`Self::poll_kernel`], at most once in each tick of the coarse clock. It is true if it has polled.
    #[inline]
    pub(super) fn poll_kernel_if_due(&self, now: u64) -> bool {
        let is_due = self.is_poll_due(now);
        if is_due {
            self.poll_kernel();
        }
        is_due
    }

    /// Starts returning both directions to the kernel, and does not wait.
    #[cold]
    pub fn give_back(&self) {
        let was_open = [self.outgoing().seal(), self.incoming().seal()].contains(&true);
        self.resend_outgoing();
        if was_open {
            self.ask_for_resend();
            self.signal_holders(Change::READABLE);
        }
        self.upkeep.ask_for_review();
    }

    pub(super) fn ask_for_resend(&self) {
        // Each kind of blocked call looks at both directions when it wakes.
        self.grant.peer().signal(Change::all(), |_| false);
        if self.incoming().held() == 0 && !self.is_on_device() {
            self.release_writer();
        } else {
            self.signal_peer(Change::all());
        }
    }

    /// Whether the kernel has every byte and all that it takes to go on, so that the splice can be [finished](Self::finish).
    pub fn is_given_back(&self) -> bool {
        self.incoming().is_given_back()
            && self.outgoing().is_given_back()
            && !self.has_error()
            && self.kept.len() == 0
            && self.recall()
            && !self.is_held_by_service()
    }

    /// Gives the connection back, for a waiter that the peer cannot wake. It is true if the kernel will wake it.
    pub(crate) fn leave_to_kernel(&self) -> bool {
        self.give_back();
        self.pause_for_thaw();
        !self.is_lent()
    }

    /// Whether a give-back of both directions has begun.
    pub fn is_sealed(&self) -> bool {
        self.grant.memory.is_sealed()
    }

    /// Whether unread bytes are waiting for a resend that has been asked for.
    pub fn is_stranded(&self) -> bool {
        self.incoming().tail().is_sealed() && (self.incoming().held() != 0 || self.is_lent())
    }

    /// Returns both directions to the kernel, for a socket that is about to leave the client's sight. It is false if
    /// some bytes could not be returned. The splice then goes on serving those.
    pub fn give_back_wholly(&self) -> bool {
        self.give_back();
        if self.is_on_device() {
            self.await_return(WRITER_WAIT);
            self.tend();
            return self.is_given_back();
        }
        let wait = if self.session().shuns(self.audience()) { SHORT_WAIT } else { WRITER_WAIT };
        self.await_resend(wait, || self.is_given_back() || self.has_error()) && !self.has_error()
    }

    /// Has the incoming ring's bytes resent, and waits until `is_done`.
    pub(super) fn await_resend(&self, wait: Duration, is_done: impl Fn() -> bool) -> bool {
        if !is_done() {
            self.resend_for_peer();
        }
        let began = Instant::now();
        while !is_done() && !self.poll_kernel().intersects(ENDED) && began.elapsed() <= wait {
            sleep_briefly();
        }
        self.session().strangers.charge(self.audience(), began.elapsed().saturating_sub(PROMPT_RESEND));
        self.end().signal(Change::READABLE, |_| false);
        is_done()
    }

    /// A writer may be asleep outside the client, or stopped. So the reader resends for it, where the kernel lends its
    /// socket. A stranger could name any descriptor, and closing some kinds can block, so that is left to the service.
    pub(super) fn resend_for_peer(&self) {
        if self.is_on_device() {
            return;
        }
        self.fill_holes(self.grant.pairing.side.other());
        let (holder, fd) = self.grant.peer().holder();
        if self.audience() == Audience::Trusted
            && self.incoming().held() != 0
            && let Some(socket) = kernel::copy_descriptor(holder, fd)
            && sockopt::socket_cookie(&socket) == Ok(self.grant.pairing.peer_cookie)
        {
            self.incoming().reclaim();
            let _ = self.resend(self.grant.pairing.side.other(), socket.as_fd());
            self.end().signal(Change::READABLE, |_| false);
            self.signal_peer(Change::WRITABLE);
        } else if self.incoming().held() != 0 {
            self.session().tell(&Request::Resend(self.cookie()));
        }
    }

    /// Lets a moment pass while somebody is resending the outgoing ring. It is false if that is not waited for.
    pub(super) fn pause_for_resend(&self, pause: impl FnOnce()) -> bool {
        if self.own_resends.load(Relaxed) == 0 {
            return self.wait_unless_shunned(pause).is_some();
        }
        pause();
        true
    }

    pub(super) fn resend_outgoing(&self) {
        let ring = self.outgoing();
        self.fill_holes(self.grant.pairing.side);
        if !self.recall() || ring.is_reclaimed() && (ring.held() == 0 || ring.is_abandoned()) {
            return;
        }
        self.check_other_resend();
        let is_first = ring.reclaim();
        self.own_resends.fetch_add(1, Relaxed);
        let outcome = self.resend(self.grant.pairing.side, self.socket());
        self.own_resends.fetch_sub(1, Relaxed);
        if let Err(error) = outcome
            && error != Errno::PIPE
        {
            self.keep_error(error);
        }
        if is_first {
            // Blocked calls must move to the kernel's socket. Any other waiter is watching that already.
            self.grant.peer().signal(Change::READABLE, |_| false);
            self.end().signal(Change::WRITABLE, |_| false);
        }
        if self.other_writes.load(Relaxed) != 0 && ring.held() == 0 {
            self.signal_holders(Change::WRITABLE);
        }
    }

    /// Fails the connection if another holder has died while resending, since nothing tells how far it got.
    fn check_other_resend(&self) {
        let (now, since) = (coarse_now(), self.resending_since.load(Relaxed));
        if !self.outgoing().is_resending() {
            self.resending_since.store(0, Relaxed);
        } else if since == 0 {
            self.resending_since.store(now, Relaxed);
        } else if now.saturating_sub(since) > DEAD_RESEND {
            self.abort();
        }
    }

    pub(super) fn abort(&self) {
        let _ = net::connect_unspec(self.socket());
        self.keep_error(Errno::CONNRESET);
    }

    /// Sends a reclaimed ring's bytes through its writer's socket, as far as the kernel takes them.
    fn resend(&self, writer: Side, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        let Some(mut resend) = self.grant.memory.ring(writer).begin_resend() else { return Ok(()) };
        // Sending would take the socket's error, which is for whichever holder asks next.
        if kernel::readiness(socket, Readiness::empty(), &Timespec::default()).contains(Readiness::HUNG_UP) {
            resend.abandon();
            return Ok(());
        }
        let send = |bytes: &[u8]| kernel::send(socket, std::iter::once(bytes), SendFlags::empty());
        let mut outcome = self.grant.memory.resend(writer, &mut resend, send);
        if outcome == Err(Errno::AGAIN) {
            // The ring has taken these bytes already, so a limit on unsent bytes must not hold them up.
            let low_water = kernel::int_option(socket, SOL_TCP, TCP_NOTSENT_LOWAT).unwrap_or(0);
            kernel::set_int_option(socket, SOL_TCP, TCP_NOTSENT_LOWAT, i32::MAX);
            outcome = self.grant.memory.resend(writer, &mut resend, send);
            kernel::set_int_option(socket, SOL_TCP, TCP_NOTSENT_LOWAT, low_water);
        }
        match outcome {
            Ok(()) | Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS) => Ok(()),
            Err(error) => {
                resend.abandon();
                Err(error)
            }
        }
    }
}
