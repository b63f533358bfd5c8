//! Requests and their answers, over the control socket or through the mailbox.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::MutexGuard;
use std::time::Instant;

use rustix::event::Timespec;
use rustix::thread::futex;
use tasio_control::{ReceivedFds, ReplyTimeout};
use tasio_queues::Command;
use tasio_queues::control::{Reply, Request};
use tasio_spin::Spin;

use super::{Declined, EXHAUSTED, Session};
use crate::{Errno, lock};

/// A thread that waits at the mailbox notices this often that the service has gone.
const NAPS_PER_SECOND: i64 = 20;

impl Session {
    /// Asks the service, and waits for its answer.
    pub(crate) fn call(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Reply, ReceivedFds), Declined> {
        self.call_in_turn(&self.take_turn()?, request, fds, || self.command(Command::RequestPending))
    }

    pub(crate) fn take_turn(&self) -> Result<MutexGuard<'_, ()>, Declined> {
        // In a forked child, a dead session's locks may be held by threads that are not there.
        self.is_alive().then(|| lock(&self.turn)).ok_or(Declined::NoService)
    }

    pub(crate) fn call_in_turn(
        &self,
        _turn: &MutexGuard<'_, ()>,
        request: &Request,
        fds: &[BorrowedFd<'_>],
        send_mail: impl FnOnce(),
    ) -> Result<(Reply, ReceivedFds), Declined> {
        if matches!(request, Request::Fork { .. } | Request::Export(_) | Request::Adopt(_)) {
            crate::note_sharing();
        }
        let answer = if fds.is_empty() && matches!(request, Request::Connect(..) | Request::Prepare(..)) {
            self.call_by_mailbox(request).map(|reply| (reply, ReceivedFds::default()))
        } else {
            self.handoff().wake_service();
            match self.attachment.send(request, fds) {
                Err(Errno::BADF | Errno::TOOMANYREFS | Errno::NOMEM | Errno::NOBUFS) => {
                    return Err(EXHAUSTED);
                }
                sent => sent
                    .inspect(|()| send_mail())
                    .and_then(|()| self.attachment.await_reply(ReplyTimeout::Long)),
            }
        };
        match answer {
            Ok((Reply::Refused(refusal), _)) => Err(Declined::Refused(refusal)),
            Ok(answer) => Ok(answer),
            Err(_) => {
                // A service that was only stopped must find this client gone when it goes on.
                let _ = rustix::net::shutdown(self.attachment.socket.as_fd(), rustix::net::Shutdown::Both);
                self.give_up();
                Err(Declined::NoService)
            }
        }
    }

    /// Signals do not interrupt it, and naps are counted as they pass, as on the control socket.
    fn call_by_mailbox(&self, request: &Request) -> Result<Reply, Errno> {
        let (mailbox, mut spinner, mut spin) =
            (&self.context.mailbox, lock(&self.spinner), Spin::new(Instant::now()));
        mailbox.ask(request);
        self.ring();
        spinner.expect_company();
        let mut naps = 0;
        while naps < ReplyTimeout::Long as i64 * NAPS_PER_SECOND {
            let is_spinning = self.attachment.keeper.run_service() && self.check_alive()
                || spinner.turn(&mut spin, Some(self.handoff()));
            let parked = (!is_spinning).then(|| mailbox.wait_queue.announce());
            if let Some(answer) = mailbox.take_answer() {
                spinner.finish(spin, Instant::now());
                return answer.map_err(|_| Errno::PROTO);
            }
            let Some((word, value)) = parked else { continue };
            let nap = Timespec { tv_sec: 0, tv_nsec: 1_000_000_000 / NAPS_PER_SECOND };
            naps += i64::from(
                futex::wait(word, futex::Flags::empty(), value, Some(&nap)) == Err(Errno::TIMEDOUT),
            );
            if !self.check_alive() {
                break;
            }
        }
        Err(Errno::TIMEDOUT)
    }
}
