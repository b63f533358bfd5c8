//! Requests and their answers, over the control socket or through the mailbox.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::thread::futex;
use tasio_control::{ReceivedFds, ReplyTimeout};
use tasio_queues::Command;
use tasio_queues::control::{Reply, Request};
use tasio_spin::{Spin, Spinner};

use super::{Answer, Session};
use crate::wait::POLLING_TICK;
use crate::{Errno, Fallback, lock};

const TIMEOUT: Duration = Duration::from_secs(ReplyTimeout::Long as u64);

/// A thread that waits at the mailbox wakes this often, to check that the service is still there.
const SLEEPS_PER_SECOND: i64 = 20;

impl Session {
    /// Asks the service, and waits for its answer.
    pub(crate) fn call(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Answer {
        self.call_announced(request, fds, || self.command(Command::RequestPending))
    }

    /// Like [`Self::call`]. `announce` must send [`Command::RequestPending`].
    pub(crate) fn call_announced(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
        announce: impl FnOnce(),
    ) -> Answer {
        if matches!(request, Request::Fork { .. } | Request::Export(_) | Request::Adopt(_)) {
            crate::note_sharing();
        }
        let unanswered = self
            .await_answers(|unanswered| Some(unanswered.since().filter(|_| unanswered.is_full())? + TIMEOUT))
            .filter(|unanswered| unanswered.since().is_none_or(|sent| sent.elapsed() < TIMEOUT))
            .ok_or(Fallback::NoService)?;
        // The mailbox is quicker, but has room for one request, which would overtake those on the socket.
        let answer = if fds.is_empty()
            && matches!(request, Request::Connect(..) | Request::Prepare(..))
            && unanswered.since().is_none()
            && let Ok(mut spinner) = self.mailbox_user.try_lock()
        {
            drop(unanswered);
            self.call_by_mailbox(request, &mut spinner).ok().map(|reply| match reply {
                Reply::Refused(refusal) => Err(Fallback::Refused(refusal)),
                reply => Ok((reply, ReceivedFds::default())),
            })
        } else {
            let slot = Arc::new(Mutex::new(None));
            let own = slot.clone();
            self.send_request(
                unanswered,
                request,
                fds,
                Box::new(move |_, answer| *lock(&own) = Some(answer)),
            )?;
            announce();
            self.await_own(&slot)
        };
        answer.unwrap_or_else(|| {
            // A service that was only stopped must find this client gone when it goes on.
            let _ = rustix::net::shutdown(self.attachment.socket.as_fd(), rustix::net::Shutdown::Both);
            self.mark_dead();
            Err(Fallback::NoService)
        })
    }

    /// Its timeout counts waits of a second, so that time spent stopped is not held against the service.
    fn await_own(&self, slot: &Mutex<Option<Answer>>) -> Option<Answer> {
        (0..TIMEOUT.as_secs()).find_map(|_| {
            let deadline = Instant::now() + Duration::from_secs(1);
            self.await_answers(|_| lock(slot).is_none().then_some(deadline));
            lock(slot).take()
        })
    }

    /// Signals do not interrupt this. Its timeout counts sleeps, so that time spent stopped is not held against the service.
    fn call_by_mailbox(&self, request: &Request, spinner: &mut Spinner) -> Result<Reply, Errno> {
        let mailbox = &self.context.mailbox;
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
