//! A splice whose other end is the service, which carries the connection to another host.
//!
//! From the moment that the outgoing ring opens, the service has the socket. It may have frozen that, or be thawing it, so
//! until it is [returned](Custody::Returned) nothing is written to it and no end that it shows is believed. The service
//! also gives the kernel both rings' bytes, so a give-back here is only a seal and a wait.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::net::{self, Shutdown};
use tasio_queues::control::{PeerPath, Traffic};
use tasio_queues::system::coarse_now;
use tasio_queues::{Change, Custody, Handover, RingLock, Shut, Source};

use super::give_back::{ENDED, SHORT_WAIT, WRITER_WAIT};
use super::opening::PEER_WAIT;
use super::{ReadFlags, Room, Splice};
use crate::kernel::{TcpInfo, Totals};
use crate::session::BRIEF_WAIT;
use crate::{Errno, Readiness, kernel};

impl Splice {
    /// Whether the other end is the service.
    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.grant.is_on_device()
    }

    #[inline]
    fn handover(&self) -> &Handover {
        self.grant.memory.handover()
    }

    /// Who speaks for the connection. Within a host, the kernel's socket is always right.
    #[inline]
    pub(super) fn custody(&self) -> Custody {
        if self.is_on_device() { self.handover().custody() } else { Custody::Returned }
    }

    /// Whether the service has the socket, or is being sent it.
    #[inline]
    pub(super) fn is_lent(&self) -> bool {
        !matches!(self.custody(), Custody::Kernel | Custody::Returned)
    }

    /// Whether the service has had the peer's FIN.
    pub(super) fn has_fin(&self) -> bool {
        self.is_on_device() && self.handover().has_fin()
    }

    /// Whether the service still has its copy of the socket, whose close could then be the last.
    pub(super) fn is_held_by_service(&self) -> bool {
        self.is_on_device() && kernel::is_locked_by_a_process(self.socket(), Handover::LOCKED_BYTE)
    }

    /// Opens the outgoing ring, and sends the service the socket. The service may never take that, so for now the ring holds
    /// only what the kernel would take back at once. It is false if the kernel keeps the connection.
    pub(super) fn lend(&self, lock: &RingLock<'_>, totals: &Totals, limit: u32) -> bool {
        let wants_bulk = self.grant.pairing.path == PeerPath::Device(Traffic::Any);
        // The service waits for the kernel's last bytes to be acknowledged, and the ring's would wait with it.
        if !wants_bulk && totals.queued != 0 || totals.info.is_window_narrow() || !self.session().is_alive() {
            return false;
        }
        self.offered_at.store(coarse_now(), Relaxed);
        if !self.handover().advance(Custody::Kernel, Custody::Offered) {
            return false;
        }
        self.has_small_ring.store(!wants_bulk, Relaxed);
        let _ = lock.open(totals.written, totals.queued, limit);
        if totals.queued != 0 {
            self.push_kernel_bytes();
        }
        self.list();
        if !self.session().lend(self.socket(), self.cookie()) {
            self.grant.memory.seal();
            self.handover().advance(Custody::Offered, Custody::Returned);
        }
        true
    }

    /// Waits until the service has taken the connection over, or will not. It is for the policy `always`.
    pub(super) fn await_freeze(&self) {
        let is_over = || {
            self.incoming().tail().is_open()
                || self.is_sealed()
                || TcpInfo::of(self.socket()).is_window_narrow()
        };
        self.await_service(PEER_WAIT, || {
            self.tend();
            is_over()
        });
    }

    fn await_service(&self, most: Duration, is_done: impl Fn() -> bool) -> bool {
        let began = Instant::now();
        while !is_done() {
            if began.elapsed() >= most {
                return false;
            }
            self.session().let_service_run(began.elapsed());
        }
        true
    }

    /// Takes the next step in getting the socket back, once the rings are sealed. It is true if the kernel has it.
    #[cold]
    pub(super) fn recall(&self) -> bool {
        match self.custody() {
            Custody::Kernel => _ = self.handover().advance(Custody::Kernel, Custody::Returned),
            Custody::Returned => {}
            _ => self.check_service(),
        }
        self.custody() == Custody::Returned
    }

    /// Waits until the kernel has the connection again, and the service has let go of the socket.
    pub(super) fn await_return(&self, most: Duration) -> bool {
        self.await_service(most, || self.recall() && !self.is_held_by_service())
    }

    /// Spares a call the `AGAIN` that it would get during a thaw. A service that is slow is waited for only once.
    pub(super) fn pause_for_thaw(&self) {
        if self.is_lent() && self.outgoing().tail().is_sealed() && !self.was_thaw_slow.load(Relaxed) {
            self.was_thaw_slow.store(!self.await_service(SHORT_WAIT, || self.recall()), Relaxed);
        }
    }

    /// Makes a call that asks the kernel's socket about itself, or sets an option, at a time when it is connected.
    pub fn between_thaws<T>(&self, mut call: impl FnMut() -> T) -> T {
        if self.is_lent() {
            let outcome = call();
            if self.custody() < Custody::Thawing {
                return outcome;
            }
            self.await_service(WRITER_WAIT, || self.recall());
        }
        call()
    }

    /// Does without a service that has not taken the socket, or has died with it.
    pub(super) fn check_service(&self) {
        match self.custody() {
            Custody::Offered
                if Duration::from_millis(coarse_now().saturating_sub(self.offered_at.load(Relaxed)))
                    > BRIEF_WAIT =>
            {
                self.take_back_offer();
            }
            custody @ (Custody::Service | Custody::Thawing)
                if !self.session().check_alive()
                    && !self.is_held_by_service()
                    && self.custody() == custody =>
            {
                self.reset_frozen(custody)
            }
            _ => {}
        }
    }

    /// Keeps the socket from the service, unless that has it already.
    pub(super) fn take_back_offer(&self) {
        if self.handover().advance(Custody::Offered, Custody::Returned) {
            self.grant.memory.seal();
            self.signal_holders(Change::all());
        }
    }

    /// Ends a connection that nobody is left to thaw.
    #[cold]
    fn reset_frozen(&self, custody: Custody) {
        self.grant.memory.seal();
        // The peer ignores a reset from the socket's old place. It answers a FIN from there, and that draws a reset
        // from the kernel once the socket has gone.
        if (1..1 << 31).contains(&self.outgoing().consumed()) && custody == Custody::Service {
            let _ = net::shutdown(self.socket(), Shutdown::Write);
        }
        self.abort();
        self.handover().advance(custody, Custody::Returned);
        self.signal_holders(Change::all());
    }

    /// Like [`Self::poll_kernel`], while the socket may come to be frozen. It is `None` once that is over.
    pub(super) fn poll_lent(&self, has_event: bool) -> Option<Readiness> {
        let is_needed = has_event || !matches!(self.incoming().source(), Source::Ring(_));
        let mut events = Readiness::empty();
        if is_needed && self.custody() < Custody::Thawing {
            let was_drained = matches!(self.incoming().source(), Source::Ring(_));
            events = kernel::readiness(self.socket(), Readiness::all(), &Timespec::default());
            if events.intersects(ENDED | Readiness::URGENT)
                || was_drained && events.intersects(Readiness::READABLE)
            {
                self.give_back();
            }
        }
        self.check_service();
        self.tend();
        match self.custody() {
            Custody::Kernel => Some(events),
            Custody::Service if self.has_fin() || self.awaits_shutdown(Shut::READ) => {
                Some(Readiness::READABLE | Readiness::READ_CLOSED)
            }
            Custody::Offered | Custody::Service => Some(events & Readiness::READABLE),
            Custody::Thawing => Some(Readiness::empty()),
            Custody::Returned => None,
        }
    }

    /// Reads the kernel's first bytes, while the socket may come to be frozen. If there are none, and the rings are
    /// sealed, this waits a little for the socket to be returned.
    pub(super) fn receive_lent<R: Room + ?Sized>(
        &self,
        room: &mut R,
        skip: usize,
        flags: ReadFlags,
    ) -> Result<usize, Errno> {
        let has_fin = self.has_fin();
        // Whatever a frozen socket gets after it has been drained is a copy of the ring's bytes.
        let mut received = if self.incoming().is_drained() {
            Err(Errno::AGAIN)
        } else {
            self.receive_from_kernel(room, skip, flags)
        };
        // Under `TCP_REPAIR`, a peek may see the bytes that wait to be sent.
        if flags.contains(ReadFlags::PEEK) && self.custody() >= Custody::Thawing {
            received = Err(Errno::AGAIN);
        }
        match received {
            outcome @ (Ok(1..) | Err(Errno::FAULT | Errno::NOMEM)) => return outcome,
            Err(Errno::AGAIN)
                if has_fin && self.incoming().held() == 0 && self.custody() == Custody::Service =>
            {
                return Ok(0);
            }
            Err(Errno::AGAIN) if self.awaits_shutdown(Shut::READ) => return Ok(0),
            Err(Errno::AGAIN) => {}
            // These are what a thaw shows.
            Ok(0) | Err(Errno::PERM | Errno::NOTCONN | Errno::CONNABORTED) => self.give_back(),
            Err(error) => {
                self.keep_error(error);
                self.give_back();
            }
        }
        self.pause_for_thaw();
        Err(Errno::AGAIN)
    }

    /// Gives the connection back for a `shutdown`. It is false if the service is slow, and has been left to make the call.
    pub(super) fn give_back_to_shut_down(&self, how: Shutdown) -> bool {
        self.give_back();
        self.await_service(WRITER_WAIT, || self.recall()) || {
            self.handover().defer_shutdown(match how {
                Shutdown::Read => Shut::READ,
                Shutdown::Write => Shut::WRITE,
                Shutdown::Both => Shut::all(),
            });
            self.signal_holders(Change::all());
            self.recall()
        }
    }

    /// Whether the service has been left to shut this direction down. Calls must act as if it had, once no byte is unread.
    pub(super) fn awaits_shutdown(&self, how: Shut) -> bool {
        self.is_lent()
            && self.handover().deferred_shutdown().contains(how)
            && (how == Shut::WRITE || self.incoming().held() == 0 && self.custody() == Custody::Service)
    }
}
