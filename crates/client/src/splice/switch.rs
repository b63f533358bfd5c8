//! Moving a direction from the kernel to its ring, and back again.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{SO_SNDBUF, SOL_SOCKET, SOL_TCP, TCP_NOTSENT_LOWAT};
use rustix::event::Timespec;
use rustix::net::{self, SendFlags, Shutdown, sockopt};
use tasio_queues::control::Audience;
use tasio_queues::{Change, Resend, Ring, RingLock, Side, Source};

use super::{RECEIVE_BUFFER, Splice};
use crate::kernel::{self, TcpInfo, Totals};
use crate::session::{coarse_now, sleep_briefly};
use crate::{Client, Errno, Readiness};

/// What the kernel spends on each segment beside its payload, with a margin.
const SEGMENT_OVERHEAD: u64 = 4096;
/// How long a reader that is leaving waits for a writer whose socket it cannot reach.
const WRITER_WAIT: Duration = Duration::from_secs(1);
/// The wait for a resend where the ring can go on serving the bytes, or a peer of another user could be pretending.
const SHORT_WAIT: Duration = Duration::from_millis(20);
/// A resend never blocks. One that lasts for this many milliseconds was begun by a process that has been killed.
const DEAD_RESEND: u64 = 5000;
/// At an end, a reader that keeps moving is left to take a backlog above this size, which saves copying it twice more.
const LARGE_BACKLOG: u32 = 64 << 10;
const READER_PAUSE: Duration = Duration::from_millis(2);
const EAGER_READER_PAUSE: Duration = Duration::from_millis(100);
/// It has this many such pauses in all, or a peer that read a byte at a time could hold up a `close` for an hour.
const READER_PAUSES: u32 = 5;
/// Bytes are resent from a private copy, since the peer can change the ring's.
const RESEND_PIECE: usize = 256 << 10;

/// How often a call starts again after a ring has changed under it, if another user may be doing that on purpose.
const ATTEMPTS_WITH_A_STRANGER: u64 = 32;

const ENDED: Readiness = Readiness::READ_CLOSED.union(Readiness::HUNG_UP).union(Readiness::ERROR);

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
        self.has_small_ring.store(limit < RECEIVE_BUFFER, Relaxed);
        let is_open = lock.open(totals.written, totals.queued, limit);
        if is_open {
            if totals.queued != 0 {
                self.push_kernel_bytes();
                // The reader may have taken those bytes since they were counted. Their room is free only once it has
                // looked again.
                if !self.signal_peer(Change::READABLE) {
                    self.give_back();
                }
            }
            self.grant.peer().signal(Change::READABLE, |_| false);
        }
        is_open
    }

    /// The kernel may be holding bytes back for more, which now go to the ring. Setting `TCP_NODELAY` sends them.
    fn push_kernel_bytes(&self) {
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
        if self.incoming().set_drained() {
            self.signal_peer(Change::WRITABLE);
        }
    }

    #[cold]
    fn check_drained(&self, kernel_bytes: u64) -> Source {
        let has_all_arrived = TcpInfo::of(self.socket()).bytes_received() >= kernel_bytes;
        if has_all_arrived && kernel::unread(self.socket()) == 0 && self.incoming().set_drained() {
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

    fn resend_outgoing(&self) {
        let ring = self.outgoing();
        if ring.is_reclaimed() && (ring.held() == 0 || ring.is_abandoned()) {
            return;
        }
        self.check_other_resend();
        let is_first = ring.reclaim();
        if let Err(error) = self.resend(self.grant.pairing.side, self.socket())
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

    fn abort(&self) {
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
        let mut outcome = self.resend_pieces(&mut resend, writer, socket);
        if outcome == Err(Errno::AGAIN) {
            // The ring has taken these bytes already, so a limit on unsent bytes must not hold them up.
            let low_water = kernel::int_option(socket, SOL_TCP, TCP_NOTSENT_LOWAT).unwrap_or(0);
            kernel::set_int_option(socket, SOL_TCP, TCP_NOTSENT_LOWAT, i32::MAX);
            outcome = self.resend_pieces(&mut resend, writer, socket);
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

    fn resend_pieces(
        &self,
        resend: &mut Resend<'_>,
        writer: Side,
        socket: BorrowedFd<'_>,
    ) -> Result<(), Errno> {
        let mut buffer = vec![0; resend.extent.take(RESEND_PIECE).len() as usize];
        while !resend.extent.is_empty() {
            let mut len = 0;
            for run in self.grant.memory.runs(writer, resend.extent.take(RESEND_PIECE)) {
                len += run.copy_to(&mut buffer[len..]);
            }
            let sent = kernel::send(socket, std::iter::once(&buffer[..len]), SendFlags::empty())?;
            resend.advance(u32::try_from(sent).unwrap_or(u32::MAX));
        }
        Ok(())
    }

    /// Polls the kernel's socket, and acts on an end that the peer did not announce.
    pub(super) fn poll_kernel(&self) -> Readiness {
        self.polled_at.store(coarse_now(), Relaxed);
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

    fn ask_for_resend(&self) {
        // Each kind of blocked call looks at both directions when it wakes.
        self.grant.peer().signal(Change::all(), |_| false);
        if self.incoming().held() == 0 {
            self.release_writer();
        } else {
            self.signal_peer(Change::all());
        }
    }

    /// Whether the kernel has every byte and all that it takes to go on, so that the splice can be [finished](Self::finish).
    pub fn is_given_back(&self) -> bool {
        self.incoming().is_given_back() && self.outgoing().is_given_back() && !self.has_error()
    }

    /// Whether a give-back of both directions has begun.
    pub fn is_sealed(&self) -> bool {
        self.grant.memory.is_sealed()
    }

    /// Whether unread bytes are waiting for a resend that has been asked for.
    pub fn is_stranded(&self) -> bool {
        self.incoming().tail().is_sealed() && self.incoming().held() != 0
    }

    /// Returns both directions to the kernel, for a socket that is about to leave the client's sight. It is false if
    /// some bytes could not be returned. The splice then goes on serving those.
    pub fn give_back_wholly(&self) -> bool {
        self.give_back();
        self.await_resend(WRITER_WAIT, || self.is_given_back() || self.has_error()) && !self.has_error()
    }

    /// Has the incoming ring's bytes resent, and waits until `is_done`.
    fn await_resend(&self, wait: Duration, is_done: impl Fn() -> bool) -> bool {
        if !is_done() {
            self.resend_for_peer();
        }
        let began = Instant::now();
        while !is_done() {
            if self.poll_kernel().intersects(ENDED) || began.elapsed() > wait {
                return is_done();
            }
            sleep_briefly();
        }
        true
    }

    /// A writer may be asleep outside the client, or stopped. So the reader resends for it, where the kernel lends its
    /// socket. A stranger could name any descriptor, and closing some kinds can block.
    fn resend_for_peer(&self) {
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
        }
    }

    fn let_reader_finish(&self, client: &Client, ring: &Ring) {
        let pause = if client.is_eager() { EAGER_READER_PAUSE } else { READER_PAUSE };
        let began = Instant::now();
        let mut moved = (ring.consumed(), began);
        let is_worth_waiting =
            |moved: Instant| moved.elapsed() < pause && began.elapsed() < READER_PAUSES * pause;
        while ring.held() > LARGE_BACKLOG && ring.tail().is_live() && is_worth_waiting(moved.1) {
            sleep_briefly();
            if ring.consumed() != moved.0 {
                moved = (ring.consumed(), Instant::now());
            }
        }
    }

    fn give_back_outgoing(&self, client: &Client) {
        self.let_reader_finish(client, self.outgoing());
        self.outgoing().seal();
        self.resend_outgoing();
        // The FIN must not come before the bytes that another thread is resending.
        let began = Instant::now();
        let wait = if self.audience() == Audience::Trusted { WRITER_WAIT } else { SHORT_WAIT };
        while self.outgoing().is_resending() && began.elapsed() < wait {
            sleep_briefly();
        }
    }

    /// `shutdown`.
    pub fn shut_down(&self, client: &Client, how: Shutdown) -> Result<(), Errno> {
        self.poll_kernel();
        if how != Shutdown::Read {
            self.give_back_outgoing(client);
        }
        if how != Shutdown::Write {
            // The kernel will say that the bytes have ended, which must not be while some are on their way to it.
            self.incoming().seal();
            self.ask_for_resend();
            self.await_resend(SHORT_WAIT, || self.incoming().is_given_back());
        }
        let result = net::shutdown(self.socket(), how);
        self.shutdowns.fetch_add(1, Relaxed);
        self.end().signal(Change::all(), |_| false);
        result
    }

    /// Says that this process is about to close the socket, or to have `exec` close it.
    pub fn leave(&self, client: &Client, is_certain: bool) {
        self.count(client);
        if !self.candidate.leave(client, self.socket()) {
            // The reader could not have this process's bytes resent later, and the other holders may all be dead.
            // After a shutdown, the peer would learn of their death only by writing to the kernel.
            if self.written_at.load(Relaxed) != 0 && self.outgoing().held() != 0
                || self.outgoing().tail().is_sealed()
            {
                self.give_back();
                self.resend_for_peer();
            }
            return;
        }
        let incoming = self.incoming();
        if incoming.held() == 0 {
            self.let_reader_finish(client, self.outgoing());
        }
        incoming.seal();
        if !incoming.remainder().1.extent.is_empty() && is_certain {
            // As on Linux, closing with bytes unread resets the connection (RFC 2525, 2.17).
            let _ = sockopt::set_socket_linger(self.socket(), Some(Duration::ZERO));
        }
        self.outgoing().seal();
        self.give_back_outgoing(client);
        self.grant.peer().signal(Change::all(), |_| false);
    }
}
