//! Calls that may wait for a disk or a file server, which a pool of threads makes for the workers.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tasio::low::Waker;

/// The most threads that one kind of storage can keep waiting. Both kinds together stay under the pool's 500.
const MAX_THREADS: usize = 128;

/// What a call may wait for. Each kind has its own threads and limits, so a file server that has stalled holds up no
/// local file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    Local,
    Remote,
}

type Job = Box<dyn FnOnce() + Send>;

struct Jobs {
    waiting: VecDeque<Job>,
    threads: usize,
}

impl Storage {
    pub(crate) const ALL: [Self; 2] = [Self::Local, Self::Remote];

    fn jobs(self) -> MutexGuard<'static, Jobs> {
        static JOBS: [Mutex<Jobs>; 2] =
            [const { Mutex::new(Jobs { waiting: VecDeque::new(), threads: 0 }) }; _];
        JOBS[self as usize].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many jobs wait for a thread.
    pub(crate) fn backlog(self) -> usize {
        self.jobs().waiting.len()
    }

    /// Has another thread do `job`.
    pub(crate) fn run(self, job: impl FnOnce() + Send + 'static) {
        let mut jobs = self.jobs();
        if jobs.threads == MAX_THREADS {
            return jobs.waiting.push_back(Box::new(job));
        }
        jobs.threads += 1;
        drop(jobs);
        let work = move || {
            job();
            while let Some(job) = self.next_job() {
                job();
            }
        };
        blocking::unblock(work).detach();
    }

    /// If there is none, the calling thread no longer counts.
    fn next_job(self) -> Option<Job> {
        let mut jobs = self.jobs();
        let job = jobs.waiting.pop_front();
        jobs.threads -= usize::from(job.is_none());
        job
    }
}

/// The outcomes of one worker's jobs.
pub(crate) struct Completions<T> {
    sender: Sender<T>,
    finished: Receiver<T>,
    waker: Waker,
}

/// The means to hand one outcome to a worker, and wake it.
pub(crate) struct Completer<T>(Sender<T>, Waker);

impl<T> Completer<T> {
    pub(crate) fn complete(self, outcome: T) {
        let _ = self.0.send(outcome);
        self.1.wake();
    }
}

impl<T> Completions<T> {
    pub(crate) fn new(waker: Waker) -> Self {
        let (sender, finished) = mpsc::channel();
        Self { sender, finished, waker }
    }

    pub(crate) fn completer(&self) -> Completer<T> {
        Completer(self.sender.clone(), self.waker.clone())
    }

    pub(crate) fn pop(&self) -> Option<T> {
        self.finished.try_recv().ok()
    }
}
