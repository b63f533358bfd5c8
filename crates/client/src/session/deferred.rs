//! Requests whose answers are waited for briefly or not at all, so that a paused service holds up no call.
//!
//! Answers come in the order of their requests. Whichever thread reads one runs what its asker left to be done with it.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use tasio_control::ReceivedFds;
use tasio_queues::Handle;
use tasio_queues::control::{Reply, Request};

use super::{Session, sleep_after, sleep_briefly};
use crate::{Errno, Fallback, lock};

/// How long a service has for an answer without which a connection goes back to the kernel. The time counts from the
/// oldest request that is unanswered, so a paused service is waited for only once.
pub(crate) const BRIEF_WAIT: Duration = Duration::from_millis(100);
/// The same, for an answer that decides who opens a connection, and under the policy `always`.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(1);
/// The service cuts off a client that lets more answers pile up than the socket holds.
const MAX_UNANSWERED: usize = 64;

pub(crate) type Answer = Result<(Reply, ReceivedFds), Fallback>;
type Sequel = Box<dyn FnOnce(&Arc<Session>, Answer) + Send>;

/// When each unanswered request was sent, and what is to be done with its answer.
pub(crate) type Unanswered = VecDeque<(Instant, Sequel)>;

impl Session {
    /// Takes the lock on requests, unless a thread that is waiting for the service keeps it for this long.
    fn try_lock_requests(&self, patience: Duration) -> Option<MutexGuard<'_, Unanswered>> {
        let began = Instant::now();
        // In a forked child, a dead session's locks may be held by threads that are not there.
        while self.is_alive() {
            match self.request_lock.try_lock() {
                Ok(locked) => return Some(locked),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) if began.elapsed() >= patience => break,
                Err(TryLockError::WouldBlock) => sleep_briefly(),
            }
        }
        None
    }

    /// Sends a request. `sequel` is run when [`Self::collect_answers`] finds the answer, and must make no request.
    pub(crate) fn ask(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
        sequel: impl FnOnce(&Arc<Self>, Answer) + Send + 'static,
    ) -> Result<(), Fallback> {
        let locked = self.try_lock_requests(BRIEF_WAIT).filter(|_| !self.is_sandboxed());
        let mut unanswered = locked.ok_or(Fallback::NoService)?;
        self.collect_locked(&mut unanswered, Duration::ZERO);
        if unanswered.len() >= MAX_UNANSWERED || !self.send_withdrawals(None) {
            return Err(Fallback::EXHAUSTED);
        }
        self.handoff().wake_service();
        match self.attachment.send(request, fds) {
            Ok(()) => unanswered.push_back((Instant::now(), Box::new(sequel))),
            Err(Errno::PIPE | Errno::CONNRESET) => {
                self.mark_dead();
                return Err(Fallback::NoService);
            }
            Err(_) => return Err(Fallback::EXHAUSTED),
        }
        Ok(())
    }

    /// Takes the answers that have come, and waits for each of the others until its request is this old.
    pub(crate) fn collect_answers(&self, patience: Duration) {
        if let Some(mut unanswered) = self.try_lock_requests(patience) {
            self.collect_locked(&mut unanswered, patience);
        }
    }

    /// Whether a request has gone unanswered for longer than a service that is running would take.
    pub(crate) fn is_overdue(&self) -> bool {
        self.try_lock_requests(BRIEF_WAIT).is_none_or(|mut unanswered| {
            self.collect_locked(&mut unanswered, Duration::ZERO);
            unanswered.front().is_some_and(|(sent, _)| sent.elapsed() >= BRIEF_WAIT)
        })
    }

    pub(super) fn collect_locked(&self, unanswered: &mut Unanswered, patience: Duration) {
        while let Some(&(sent, _)) = unanswered.front() {
            let answer = match self.attachment.reply_by(sent + patience) {
                Err(Errno::AGAIN) => return,
                Err(_) => {
                    self.mark_dead();
                    Err(Fallback::NoService)
                }
                Ok((Reply::Refused(refusal), _)) => Err(Fallback::Refused(refusal)),
                Ok(answer) => Ok(answer),
            };
            if let Some(((_, sequel), session)) = unanswered.pop_front().zip(self.this.upgrade()) {
                sequel(&session, answer);
            }
        }
    }

    /// Sends a request that has no answer, if that can be done at once.
    pub(crate) fn tell(&self, request: &Request) {
        if self.is_alive() && !self.is_sandboxed() {
            let _ = self.attachment.send(request, &[]);
        }
    }

    /// Sends the service a socket to freeze. It is false if that cannot be done at once.
    pub(crate) fn lend(&self, socket: BorrowedFd<'_>, cookie: u64, handle: Handle) -> bool {
        self.handoff().wake_service();
        self.send_withdrawals(None)
            && self.attachment.send(&Request::Freeze(cookie, handle), &[socket]).is_ok()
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
