//! Requests whose answers are waited for briefly or not at all, so that a paused service holds up no call.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tasio_queues::control::Request;

use super::{Answer, Session, sleep_after};
use crate::{Errno, Fallback, lock};

/// How long a service has for an answer without which a connection goes back to the kernel. The time counts from the
/// oldest request that is unanswered, so a paused service is waited for only once.
pub(crate) const BRIEF_WAIT: Duration = Duration::from_millis(100);
/// The same, for an answer that decides who opens a connection, and under the policy `always`.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(1);

impl Session {
    /// Sends a request. `sequel` is run when [`Self::collect_answers`] finds the answer, as in [`Self::send_request`].
    pub(crate) fn ask(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
        sequel: impl FnOnce(&Arc<Self>, Answer) + Send + 'static,
    ) -> Result<(), Fallback> {
        let unanswered = (!self.is_sandboxed()).then(|| self.await_answers(|_| None)).flatten();
        let unanswered = unanswered.ok_or(Fallback::NoService)?;
        if !self.send_withdrawals(None) {
            return Err(Fallback::EXHAUSTED);
        }
        self.send_request(unanswered, request, fds, Box::new(sequel))
    }

    /// Takes the answers that have come, and waits for each that is owed by now until its request is this old.
    pub(crate) fn collect_answers(&self, patience: Duration) {
        let now = Instant::now();
        self.await_answers(|unanswered| {
            unanswered.since().filter(|&sent| sent <= now).map(|sent| sent + patience)
        });
    }

    /// Whether a request has gone unanswered for longer than a service that is running would take.
    pub(crate) fn is_overdue(&self) -> bool {
        self.await_answers(|_| None)
            .is_none_or(|unanswered| unanswered.since().is_some_and(|sent| sent.elapsed() >= BRIEF_WAIT))
    }

    /// Sends a request that has no answer, if that can be done at once.
    pub(crate) fn tell(&self, request: &Request) {
        if self.is_alive() && !self.is_sandboxed() {
            let _ = self.attachment.send(request, &[]);
        }
    }

    /// Sends the service a socket to freeze. It is false if that cannot be done at once.
    pub(crate) fn lend(&self, socket: BorrowedFd<'_>, cookie: u64) -> bool {
        self.handoff().wake_service();
        self.send_withdrawals(None) && self.attachment.send(&Request::Freeze(cookie), &[socket]).is_ok()
    }

    /// Lets a moment pass in which the service can work, for a caller that has `waited` already.
    pub(crate) fn let_service_run(&self, waited: Duration) {
        self.handoff().wake_service();
        self.attachment.adapter.run_service();
        sleep_after(waited);
    }

    /// Ends the service's record of a kernel socket.
    pub(crate) fn withdraw(&self, cookie: u64) {
        if self.is_alive() && !self.is_sandboxed() {
            self.send_withdrawals(Some(cookie));
        }
    }

    /// It is false if the control socket has had no room for them all.
    fn send_withdrawals(&self, new: Option<u64>) -> bool {
        let mut withdrawals = lock(&self.withdrawals);
        withdrawals.extend(new);
        while withdrawals
            .pop_if(|&mut cookie| self.attachment.send(&Request::Withdraw(cookie), &[]) != Err(Errno::AGAIN))
            .is_some()
        {}
        withdrawals.is_empty()
    }
}
