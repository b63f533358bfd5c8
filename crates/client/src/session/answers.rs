//! The requests that are under way on the control socket. Any number of threads can have one, and none waits for another's.
//!
//! Answers come in the order of their requests, but for [`Reply::Info`]. One waiting thread at a time polls the socket, and
//! the rest sleep until it has read something. Whichever reads an answer runs what its asker left to be done with it.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tasio_control::ReceivedFds;
use tasio_queues::Handle;
use tasio_queues::control::{Reply, Request};

use super::Session;
use crate::{Errno, Fallback, lock};

/// The service cuts off a client that lets more answers pile up than the socket holds.
const MAX_UNANSWERED: usize = 64;

pub(crate) type Answer = Result<(Reply, ReceivedFds), Fallback>;
type Sequel = Box<dyn FnOnce(&Arc<Session>, Answer) + Send>;

struct Sent {
    at: Instant,
    /// The connection, if the request is for its figures.
    info_of: Option<Handle>,
    sequel: Sequel,
}

#[derive(Default)]
pub(super) struct Unanswered {
    sent: VecDeque<Sent>,
    /// Whether a thread is polling the socket. It would sleep on if another took its answer.
    has_reader: bool,
    followers: u32,
}

impl Unanswered {
    /// When the oldest was sent.
    pub(super) fn since(&self) -> Option<Instant> {
        self.sent.front().map(|sent| sent.at)
    }

    pub(super) fn is_full(&self) -> bool {
        self.sent.len() >= MAX_UNANSWERED
    }
}

/// The lock is never held while the service is waited for.
#[derive(Default)]
pub(super) struct Answers {
    unanswered: Mutex<Unanswered>,
    reader_is_done: Condvar,
}

pub(super) type Locked<'a> = MutexGuard<'a, Unanswered>;

impl Session {
    /// Takes the answers that have come, and then waits for as long as `deadline` gives a time that is still to come.
    pub(super) fn await_answers(
        &self,
        deadline: impl Fn(&Unanswered) -> Option<Instant>,
    ) -> Option<Locked<'_>> {
        // In a forked child, a dead session's locks may be held by threads that are not there.
        let mut unanswered = self.is_alive().then(|| lock(&self.answers.unanswered))?;
        loop {
            if !unanswered.has_reader {
                self.take_answers(&mut unanswered);
            }
            match deadline(&unanswered).and_then(|deadline| deadline.checked_duration_since(Instant::now())) {
                Some(left) => unanswered = self.await_news(unanswered, left),
                None => return Some(unanswered),
            }
        }
    }

    fn await_news<'a>(&'a self, mut unanswered: Locked<'a>, most: Duration) -> Locked<'a> {
        if unanswered.has_reader {
            unanswered.followers += 1;
            let woken = self.answers.reader_is_done.wait_timeout(unanswered, most);
            (unanswered, _) = woken.unwrap_or_else(PoisonError::into_inner);
            unanswered.followers -= 1;
            return unanswered;
        }
        unanswered.has_reader = true;
        drop(unanswered);
        self.attachment.await_readable(most);
        unanswered = lock(&self.answers.unanswered);
        unanswered.has_reader = false;
        if unanswered.followers != 0 {
            self.answers.reader_is_done.notify_all();
        }
        unanswered
    }

    fn take_answers(&self, unanswered: &mut Unanswered) {
        while !unanswered.sent.is_empty() {
            let answer = match self.attachment.take_reply() {
                Err(Errno::AGAIN) => return,
                Err(_) => {
                    self.mark_dead();
                    Err(Fallback::NoService)
                }
                Ok((Reply::Refused(refusal), _)) => Err(Fallback::Refused(refusal)),
                Ok(answer) => Ok(answer),
            };
            let info_of = if let Ok((Reply::Info(handle, _), _)) = answer { Some(handle) } else { None };
            let index = unanswered.sent.iter().position(|sent| sent.info_of == info_of).unwrap_or(0);
            if let Some((sent, session)) = unanswered.sent.remove(index).zip(self.this.upgrade()) {
                (sent.sequel)(&session, answer);
            }
        }
    }

    /// Sends a request. `sequel` is run with its answer. It must make no request, and must not lock `commands`, which a
    /// thread that forks holds as it reads answers.
    pub(super) fn send_request(
        &self,
        mut unanswered: Locked<'_>,
        request: &Request,
        fds: &[BorrowedFd<'_>],
        sequel: Sequel,
    ) -> Result<(), Fallback> {
        if unanswered.is_full() {
            return Err(Fallback::EXHAUSTED);
        }
        self.handoff().wake_service();
        match self.attachment.send(request, fds) {
            Ok(()) => {
                let info_of = if let Request::Info(handle) = *request { Some(handle) } else { None };
                unanswered.sent.push_back(Sent { at: Instant::now(), info_of, sequel });
                Ok(())
            }
            Err(Errno::PIPE | Errno::CONNRESET) => {
                self.mark_dead();
                Err(Fallback::NoService)
            }
            Err(_) => Err(Fallback::EXHAUSTED),
        }
    }
}
