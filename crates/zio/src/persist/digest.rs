//! The thread that digests: when asked, when the log fills, and about once a second in any case.
//!
//! It opens the files in a descriptor table of its own. So the program cannot close them, and their
//! closing does not drop the program's record locks.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustix::thread::{Timespec, futex};
use rustix_futex_sync::Mutex;
use tasio_interpose::{address_aside, errno};
use tasio_persist::{Appender, Capacity, Digester, Directory, Error, Log, recover};

use super::directory::Location;
use crate::sys::bare_thread::{self, BareThread};
use crate::sys::critical::Stack;
use crate::sys::raw;

/// The milliseconds between digests of a log that is not filling.
const PERIOD: u64 = 1000;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

// SAFETY: the stack is this thread's alone, and it is started under the lock.
pub(super) static THREAD: BareThread = unsafe { BareThread::on(Stack::Digest) };

/// Work for the thread, which ends if a job leaves it no digester.
type Job = Box<dyn FnOnce(&mut Option<Digester>) + Send>;

/// What the program and the thread share.
#[derive(Default)]
struct Shared {
    job: Mutex<Option<Job>>,
    /// Counts the times that the thread has been woken.
    wakeups: AtomicU32,
    /// Whether its last digest failed, or found that something else had changed the files.
    has_failed: AtomicBool,
}

/// The program's side of the thread.
pub(super) struct DigestThread(Arc<Shared>);

impl DigestThread {
    /// Starts the thread, which makes a log. Signals must be blocked.
    pub(super) fn start(location: &'static Location) -> Option<(Self, Appender)> {
        let shared = Arc::<Shared>::default();
        let argument = Arc::into_raw(Arc::clone(&shared));
        if !errno::preserved(|| THREAD.start(run, argument.cast_mut().cast())) {
            // SAFETY: no thread has taken this count.
            drop(unsafe { Arc::from_raw(argument) });
            return None;
        }
        let digest = Self(shared);
        let appender = digest.run(move |digester| {
            let (appender, directory) = make_log(location)?;
            *digester = Some(Digester::new(Arc::clone(appender.log()), directory));
            Some(appender)
        });
        if appender.is_none() {
            THREAD.join();
        }
        Some((digest, appender?))
    }

    /// Has the thread do `work`, and waits for it.
    pub(super) fn ask<R: Send + 'static>(&self, work: impl FnOnce(&mut Digester) -> R + Send + 'static) -> R {
        self.run(|digester| work(digester.as_mut().expect("the thread ends without one")))
    }

    fn run<R: Send + 'static>(&self, work: impl FnOnce(&mut Option<Digester>) -> R + Send + 'static) -> R {
        let reply = Arc::new((Mutex::new(None), AtomicU32::new(0)));
        let shared = Arc::clone(&reply);
        *self.0.job.lock() = Some(Box::new(move |digester| {
            let result = work(digester);
            *shared.0.lock() = Some(result);
            notify(&shared.1);
        }));
        self.wake();
        loop {
            if let Some(result) = reply.0.lock().take() {
                return result;
            }
            let _ = futex::wait(&reply.1, futex::Flags::PRIVATE, 0, None);
        }
    }

    /// Wakes the thread, which digests if the log is filling.
    pub(super) fn wake(&self) {
        notify(&self.0.wakeups);
    }

    /// Whether a digest in the background has gone wrong since the files were last released.
    pub(super) fn has_failed(&self) -> bool {
        self.0.has_failed.load(SeqCst)
    }

    /// Makes every file whole and plain.
    pub(super) fn release(&self) -> Result<(), Error> {
        let shared = Arc::clone(&self.0);
        self.ask(move |digester| {
            let result = digester.release();
            shared.has_failed.store(result.is_err(), SeqCst);
            result
        })
    }

    /// Ends the thread, and removes the log unless it still holds something.
    pub(super) fn stop(self) -> Result<(), Error> {
        let removed = self.run(|digester| digester.take().map_or(Ok(()), |it| it.remove_log_if_empty()));
        THREAD.join();
        removed
    }
}

fn notify(wakeups: &AtomicU32) {
    wakeups.fetch_add(1, SeqCst);
    let _ = futex::wake(wakeups, futex::Flags::PRIVATE, 1);
}

fn make_log(location: &Location) -> Option<(Appender, Directory)> {
    bare_thread::leave_shared_descriptors().ok()?;
    let directory =
        Directory::open(&location.path).ok().filter(|found| found.identity() == location.identity)?;
    // A parent that was killed after it had forked this process leaves an empty log.
    recover(&directory).ok()?;
    let log = Log::create(&directory, Capacity::STANDARD, |size| address_aside(size).unwrap_or(0)).ok()?;
    Some((Appender::new(log), directory))
}

extern "C" fn run(shared: *mut c_void) -> c_int {
    let _ = rustix::thread::set_name(c"tasio-digest");
    // SAFETY: `start` passed this count.
    let shared = unsafe { Arc::from_raw(shared.cast::<Shared>()) };
    let mut digester = None::<Digester>;
    let mut due = raw::now() + PERIOD;
    loop {
        let wakeups = shared.wakeups.load(SeqCst);
        let job = shared.job.lock().take();
        if let Some(job) = job {
            job(&mut digester);
            if digester.is_none() {
                return 0;
            }
        }
        match digester.as_mut().filter(|digester| !digester.log().is_empty()) {
            Some(digester) if raw::now() >= due || digester.log().is_filling() => {
                let has_failed = digester.digest().is_err() || digester.has_seen_outside_change();
                shared.has_failed.store(has_failed, SeqCst);
                due = raw::now() + PERIOD;
            }
            Some(_) => {}
            None => due = raw::now() + PERIOD,
        }
        let _ = futex::wait(&shared.wakeups, futex::Flags::PRIVATE, wakeups, Some(&TICK));
    }
}
