//! Calls that may wait for a disk or a file server, which a pool of threads makes for the workers.

use std::sync::mpsc::{self, Receiver, Sender};

use tasio::low::Waker;

/// One worker's jobs, each of which gives a `T`.
pub(crate) struct Background<T> {
    sender: Sender<T>,
    finished: Receiver<T>,
    waker: Waker,
    len: usize,
}

impl<T: Send + 'static> Background<T> {
    pub(crate) fn new(waker: Waker) -> Self {
        let (sender, finished) = mpsc::channel();
        Self { sender, finished, waker, len: 0 }
    }

    /// The worker is woken when the job has finished.
    pub(crate) fn start(&mut self, job: impl FnOnce() -> T + Send + 'static) {
        self.len += 1;
        let sender = self.sender.clone();
        let waker = self.waker.clone();
        detach(move || {
            let _ = sender.send(job());
            waker.wake();
        });
    }

    /// Adds a job whose outcome is known already.
    pub(crate) fn finish(&mut self, outcome: T) {
        self.len += 1;
        let _ = self.sender.send(outcome);
        self.waker.wake();
    }

    pub(crate) fn next_finished(&mut self) -> Option<T> {
        self.finished.try_recv().ok().inspect(|_| self.len -= 1)
    }

    /// How many jobs have been started, and not yet taken back.
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

/// Starts a job whose end nobody waits for.
pub(crate) fn detach(job: impl FnOnce() + Send + 'static) {
    blocking::unblock(job).detach();
}
