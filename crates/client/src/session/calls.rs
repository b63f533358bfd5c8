//! Requests and their answers, over the control socket or through the mailbox.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::thread::futex;
use tasio_control::{ReceivedFds, ReplyTimeout};
use tasio_queues::Command;
use tasio_queues::control::{Reply, Request};
use tasio_spin::Spin;

use super::{Session, Unanswered};
use crate::wait::POLLING_TICK;
use crate::{Errno, Fallback, lock};

/// A thread that waits at the mailbox wakes this often, to check that the service is still there.
const SLEEPS_PER_SECOND: i64 = 20;

impl Session {
    /// Asks the service, and waits for its answer.
    pub(crate) fn call(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Reply, ReceivedFds), Fallback> {
        self.call_locked(&self.lock_requests()?, request, fds, || self.command(Command::RequestPending))
    }

    /// Takes the lock on requests, once all that were sent earlier have been answered.
    pub(crate) fn lock_requests(&self) -> Result<MutexGuard<'_, Unanswered>, Fallback> {
        // In a forked child, a dead session's locks may be held by threads that are not there.
        let mut unanswered = self.is_alive().then(|| lock(&self.request_lock)).ok_or(Fallback::NoService)?;
        self.collect_locked(&mut unanswered, Duration::from_secs(ReplyTimeout::Long as u64));
        if unanswered.is_empty() && self.is_alive() { Ok(unanswered) } else { Err(Fallback::NoService) }
    }

    pub(crate) fn call_locked(
        &self,
        _locked: &MutexGuard<'_, Unanswered>,
        request: &Request,
        fds: &[BorrowedFd<'_>],
        send_mail: impl FnOnce(),
    ) -> Result<(Reply, ReceivedFds), Fallback> {
        if matches!(request, Request::Fork { .. } | Request::Export(_) | Request::Adopt(_)) {
            crate::note_sharing();
        }
        let answer = if fds.is_empty() && matches!(request, Request::Connect(..) | Request::Prepare(..)) {
            self.call_by_mailbox(request).map(|reply| (reply, ReceivedFds::default()))
        } else {
            self.handoff().wake_service();
            match self.attachment.send(request, fds) {
                Err(Errno::BADF | Errno::TOOMANYREFS | Errno::NOMEM | Errno::NOBUFS) => {
                    return Err(Fallback::EXHAUSTED);
                }
                sent => sent
                    .inspect(|()| send_mail())
                    .and_then(|()| self.attachment.await_reply(ReplyTimeout::Long)),
            }
        };
        match answer {
            Ok((Reply::Refused(refusal), _)) => Err(Fallback::Refused(refusal)),
            Ok(answer) => Ok(answer),
            Err(_) => {
                // A service that was only stopped must find this client gone when it goes on.
                let _ = rustix::net::shutdown(self.attachment.socket.as_fd(), rustix::net::Shutdown::Both);
                self.mark_dead();
                Err(Fallback::NoService)
            }
        }
    }

    /// Signals do not interrupt this. Its timeout counts sleeps, so that time spent stopped is not held against the service.
    fn call_by_mailbox(&self, request: &Request) -> Result<Reply, Errno> {
        let mailbox = &self.context.mailbox;
        let mut spinner = lock(&self.spinner);
        let mut spin = Spin::new(Instant::now());
        mailbox.ask(request);
        self.ring();
        spinner.expect_to_share_cpu();
        let mut sleeps = 0;
        while sleeps < ReplyTimeout::Long as i64 * SLEEPS_PER_SECOND {
            let is_spinning = self.attachment.adapter.run_service() && self.check_alive()
                || !self.is_sandboxed()
                    && spin.waited() < POLLING_TICK
                    && spinner.spin_once(&mut spin, Some(self.handoff()));
            let parked = (!is_spinning).then(|| mailbox.wait_queue.announce());
            if let Some(answer) = mailbox.take_answer() {
                spinner.finish(spin, Instant::now());
                return answer.map_err(|_| Errno::PROTO);
            }
            let Some((word, value)) = parked else { continue };
            let length = Timespec { tv_sec: 0, tv_nsec: 1_000_000_000 / SLEEPS_PER_SECOND };
            let woken = futex::wait(word, futex::Flags::empty(), value, Some(&length));
            sleeps += i64::from(woken == Err(Errno::TIMEDOUT));
            if !self.check_alive() {
                break;
            }
        }
        Err(Errno::TIMEDOUT)
    }
}
