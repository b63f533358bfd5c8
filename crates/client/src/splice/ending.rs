//! `shutdown` and `close`, which give back first, so that the end is the kernel's own.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::net::{self, Shutdown, sockopt};
use tasio_queues::control::Audience;
use tasio_queues::{Change, Side};

use super::Splice;
use super::give_back::{SHORT_WAIT, WRITER_WAIT};
use crate::session::sleep_briefly;
use crate::{Client, Direction, Errno};

/// At an end, a reader that keeps moving is left to take a backlog above this size, which saves copying it twice more.
const LARGE_BACKLOG: u32 = 64 << 10;
const READER_PAUSE: Duration = Duration::from_millis(2);
const EAGER_READER_PAUSE: Duration = Duration::from_millis(100);
/// A peer on another host also stands still for a retransmission timeout, if a retransmission is lost.
const EAGER_PEER_PAUSE: Duration = Duration::from_millis(300);
/// It has this many such pauses in all, or a peer that read a byte at a time could hold up a `close` for an hour.
const READER_PAUSES: u32 = 5;

impl Splice {
    fn let_reader_finish(&self, client: &Client) {
        if (self.audience() != Audience::Trusted || self.is_on_device()) && !client.is_eager() {
            return;
        }
        let ring = self.outgoing();
        let pause = if self.is_on_device() {
            EAGER_PEER_PAUSE
        } else if client.is_eager() {
            EAGER_READER_PAUSE
        } else {
            READER_PAUSE
        };
        let began = Instant::now();
        let mut moved = (ring.consumed(), began);
        let is_worth_waiting =
            |moved: Instant| moved.elapsed() < pause && began.elapsed() < READER_PAUSES * pause;
        while ring.held() > LARGE_BACKLOG && ring.tail().is_live() && is_worth_waiting(moved.1) {
            self.session().let_service_run(moved.1.elapsed());
            if ring.consumed() != moved.0 {
                moved = (ring.consumed(), Instant::now());
            }
        }
    }

    fn give_back_outgoing(&self) {
        self.outgoing().seal();
        self.resend_outgoing();
        // The FIN must not come before the bytes that another thread is resending.
        let began = Instant::now();
        let is_trusted = || self.audience() == Audience::Trusted || self.own_resends.load(Relaxed) != 0;
        while self.outgoing().is_resending()
            && began.elapsed() < if is_trusted() { WRITER_WAIT } else { SHORT_WAIT }
            && self.pause_for_resend(sleep_briefly)
        {}
        // A peer on another host cannot take the rest from the ring, and must not see a clean end.
        if self.is_on_device() && self.owes_resend() {
            self.abort();
        }
    }

    /// The kernel is about to say that the incoming bytes have ended, and would answer a late resend with a reset.
    fn settle_incoming(&self) {
        self.incoming().seal();
        if self.audience() == Audience::Trusted {
            self.resend_for_peer();
        }
        if !self.candidate.is_shared(self.socket()) {
            self.keep_unread();
        }
        self.ask_for_resend();
        if !self.session().shuns(self.audience()) {
            self.await_resend(SHORT_WAIT, || self.incoming().is_given_back());
        }
    }

    /// `shutdown`.
    pub fn shut_down(&self, client: &Client, how: Shutdown) -> Result<(), Errno> {
        self.poll_kernel();
        if how != Shutdown::Read {
            self.let_reader_finish(client);
        }
        if self.is_on_device() && !self.give_back_to_shut_down(how) {
            return Ok(());
        }
        if how != Shutdown::Read {
            self.give_back_outgoing();
        }
        if how != Shutdown::Write {
            self.settle_incoming();
        }
        let result = net::shutdown(self.socket(), how);
        self.shutdowns.fetch_add(1, Relaxed);
        self.end().signal(Change::all(), |_| false);
        result
    }

    /// Says that this process is about to close the socket, or to have `exec` close it.
    pub fn leave(&self, client: &Client, is_certain: bool) {
        self.count(client);
        self.candidate.settle(self.carried(Direction::In).saturating_add(self.carried(Direction::Out)));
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
            self.let_reader_finish(client);
        }
        if self.is_on_device() {
            // The service's close is then the last, with all the bytes in the kernel.
            self.give_back();
            // A socket that is still on its way there may never arrive.
            self.take_back_offer();
            if self.is_lent() {
                return;
            }
        }
        incoming.seal();
        if (!incoming.remainder().1.extent.is_empty() || self.kept.len() != 0) && is_certain {
            // As on Linux, closing with bytes unread resets the connection (RFC 2525, 2.17).
            let _ = sockopt::set_socket_linger(self.socket(), Some(Duration::ZERO));
        }
        self.give_back_outgoing();
        if is_certain {
            self.free_pages();
        }
        self.grant.peer().signal(Change::all(), |_| false);
    }

    /// Frees the rings' pages, as a splice with a stranger ends. They count against whoever touched them first, and
    /// the stranger could keep them mapped for ever.
    pub(super) fn free_pages(&self) {
        if self.audience() == Audience::Trusted {
            return;
        }
        if self.outgoing().held() != 0 || !self.incoming().remainder().1.extent.is_empty() {
            // Nobody may read the zeros that take these bytes' place, nor see the connection end cleanly.
            let _ = net::connect_unspec(self.socket());
            self.incoming().reclaim();
        }
        self.grant.memory.trim(Side::First);
        self.grant.memory.trim(Side::Second);
    }
}
