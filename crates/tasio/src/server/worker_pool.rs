//! The workers' loop, which leaves none of them idle while a task is ready.
//!
//! In ZygOS an idle core interrupts a busy one to make it poll its NIC queue. Here there is one
//! source of events, and any worker may poll it. One idle worker, the watcher, waits there. The
//! others spin briefly and then park. A worker that is about to be busy first sees to it that
//! another will take any task that is left, and that another will watch.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use tasio_client::lock;
use tasio_spin::{Spin, Spinner};

use super::scheduler::Scheduler;

/// A worker with tasks in hand polls for events this often, between tasks.
const POLL_GAP: Duration = Duration::from_micros(20);

/// Where tasks come from, and what is done with them.
pub trait Work {
    /// What a task stands for.
    type Value;

    /// Wakes the tasks that have something to do. If it `may_wait`, it returns once there are some
    /// or [`Self::wake`] has been called. One worker at a time calls this.
    fn poll(&self, scheduler: &Scheduler<Self::Value>, may_wait: bool) -> io::Result<()>;

    /// Ends the present wait in [`Self::poll`], or else the next.
    fn wake(&self);

    /// Gives a task its turn. It is true if it has more to do.
    fn run(&self, value: &Self::Value) -> bool;
}

/// What the workers share.
pub struct WorkerPool<W: Work> {
    /// The work.
    pub work: W,
    /// Its tasks.
    pub scheduler: Scheduler<W::Value>,
    is_watched: CachePadded<AtomicBool>,
    spinning: CachePadded<AtomicUsize>,
    parked: AtomicUsize,
    parking: Mutex<()>,
    unparked: Condvar,
    is_stopping: AtomicBool,
}

impl<W: Work> WorkerPool<W> {
    /// Makes one. Each of the `workers` then calls [`Self::serve`].
    pub fn new(work: W, workers: usize) -> Self {
        Self {
            work,
            scheduler: Scheduler::new(workers),
            is_watched: CachePadded::default(),
            spinning: CachePadded::default(),
            parked: AtomicUsize::new(0),
            parking: Mutex::new(()),
            unparked: Condvar::new(),
            is_stopping: AtomicBool::new(false),
        }
    }

    /// Runs one worker, until [`Self::stop`]. A failure to poll for events stops them all.
    pub fn serve(&self, worker: usize) -> io::Result<()> {
        let mut spinner = Spinner::default();
        let mut polled_at = Instant::now();
        while !self.is_stopping.load(Relaxed) {
            let Some(task) = self.scheduler.take(worker) else {
                if !self.watch(true)? {
                    self.idle(&mut spinner);
                }
                polled_at = Instant::now();
                continue;
            };
            self.hand_over();
            let has_more = self.work.run(&task.value);
            let now = Instant::now();
            // Before the task is queued again, so that it goes behind those that came meanwhile.
            if now - polled_at >= POLL_GAP {
                polled_at = now;
                self.watch(false)?;
            }
            self.scheduler.finish(task, has_more);
        }
        Ok(())
    }

    /// Makes each worker return, once it has finished the task in hand.
    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.work.wake();
        let _parking = lock(&self.parking);
        self.unparked.notify_all();
    }

    /// Polls for events, unless another worker is doing so. It is true if this one did.
    fn watch(&self, may_wait: bool) -> io::Result<bool> {
        if self.is_watched.load(Relaxed) || self.is_watched.swap(true, SeqCst) {
            return Ok(false);
        }
        // Whoever leaves a task behind after this sees the watcher, and rouses it.
        fence(SeqCst);
        let may_wait = may_wait && !self.scheduler.has_work() && !self.is_stopping.load(SeqCst);
        self.work.poll(&self.scheduler, may_wait).inspect_err(|_| self.stop())?;
        self.is_watched.store(false, SeqCst);
        Ok(true)
    }

    fn is_needed(&self) -> bool {
        !self.is_watched.load(SeqCst) || self.scheduler.has_work() || self.is_stopping.load(SeqCst)
    }

    /// Waits until there is a task to take, or no watcher.
    fn idle(&self, spinner: &mut Spinner) {
        let mut spin = Spin::new(Instant::now());
        self.spinning.fetch_add(1, SeqCst);
        while !self.is_needed() && spinner.spin_once(&mut spin, None) {}
        self.spinning.fetch_sub(1, SeqCst);
        if !self.is_needed() {
            let parking = lock(&self.parking);
            self.parked.fetch_add(1, SeqCst);
            fence(SeqCst);
            let _parking = if self.is_needed() { Ok(parking) } else { self.unparked.wait(parking) };
            self.parked.fetch_sub(1, SeqCst);
        }
        spinner.finish(spin, Instant::now());
    }

    /// Gets one idle worker moving if any is needed. If that one takes a task, it does the same.
    fn hand_over(&self) {
        fence(SeqCst);
        if self.spinning.load(SeqCst) != 0 {
            return;
        }
        if self.parked.load(SeqCst) != 0 {
            if self.is_needed() {
                // A worker holds the lock from its last check until it waits.
                drop(lock(&self.parking));
                self.unparked.notify_one();
            }
        } else if self.is_watched.load(SeqCst) && self.scheduler.has_work() {
            self.work.wake();
        }
    }
}
