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

use super::home::Home;
use crate::bare_thread::{self, BareThread};
use crate::critical::Stack;
use crate::raw;

/// The milliseconds between digests of a log that is not filling.
const PERIOD: u64 = 1000;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

// SAFETY: the stack is this thread's alone, and it is started under the lock.
static THREAD: BareThread = unsafe { BareThread::on(Stack::Digest) };

/// The thread ends after a job that leaves it no digester.
type Job = Box<dyn FnOnce(&mut Option<Digester>) + Send>;

#[derive(Default)]
struct Desk {
    job: Mutex<Option<Job>>,
    /// Counts the times that the thread has been called.
    bell: AtomicU32,
    /// Whether its last digest failed, or found that a stranger had been at the files.
    is_troubled: AtomicBool,
}

/// The program's side of the thread.
pub(super) struct Digest(Arc<Desk>);

impl Digest {
    /// Starts the thread, which makes a log. Signals must be blocked.
    pub(super) fn start(home: &'static Home) -> Option<(Self, Appender)> {
        let desk = Arc::<Desk>::default();
        let shared = Arc::into_raw(Arc::clone(&desk));
        if !errno::preserved(|| THREAD.start(run, shared.cast_mut().cast())) {
            // SAFETY: no thread has taken this count.
            drop(unsafe { Arc::from_raw(shared) });
            return None;
        }
        let digest = Self(desk);
        let appender = digest.carry_out(move |digester| {
            let (appender, directory) = make_log(home)?;
            *digester = Some(Digester::new(Arc::clone(appender.log()), directory));
            Some(appender)
        });
        if appender.is_none() {
            THREAD.join();
        }
        Some((digest, appender?))
    }

    /// Has the thread do `work`, and waits for it.
    pub(super) fn ask<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Digester) -> Result<R, Error> + Send + 'static,
    ) -> Result<R, Error> {
        self.carry_out(|digester| work(digester.as_mut().expect("the thread ends without one")))
    }

    fn carry_out<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Option<Digester>) -> R + Send + 'static,
    ) -> R {
        let reply = Arc::new((Mutex::new(None), AtomicU32::new(0)));
        let shared = Arc::clone(&reply);
        *self.0.job.lock() = Some(Box::new(move |digester| {
            let result = work(digester);
            *shared.0.lock() = Some(result);
            ring(&shared.1);
        }));
        self.hurry();
        loop {
            if let Some(result) = reply.0.lock().take() {
                return result;
            }
            let _ = futex::wait(&reply.1, futex::Flags::PRIVATE, 0, None);
        }
    }

    /// Wakes the thread, which digests if the log is filling.
    pub(super) fn hurry(&self) {
        ring(&self.0.bell);
    }

    /// Whether a digest in the background has gone wrong since the files were last let go of.
    pub(super) fn is_troubled(&self) -> bool {
        self.0.is_troubled.load(SeqCst)
    }

    /// Makes every file whole and plain.
    pub(super) fn let_go(&self) -> Result<(), Error> {
        let desk = Arc::clone(&self.0);
        self.ask(move |digester| {
            let result = digester.let_go();
            desk.is_troubled.store(result.is_err(), SeqCst);
            result
        })
    }

    /// Ends the thread, and removes the log unless it still holds something.
    pub(super) fn stop(self) -> Result<(), Error> {
        let removed =
            self.carry_out(|digester| digester.take().map_or(Ok(()), |it| it.remove_log_if_empty()));
        THREAD.join();
        removed
    }
}

pub(super) fn forget_in_child() {
    THREAD.forget_in_child();
}

fn ring(bell: &AtomicU32) {
    bell.fetch_add(1, SeqCst);
    let _ = futex::wake(bell, futex::Flags::PRIVATE, 1);
}

fn make_log(home: &Home) -> Option<(Appender, Directory)> {
    bare_thread::leave_shared_descriptors().ok()?;
    let directory = Directory::open(&home.path).ok().filter(|found| found.identity() == home.identity)?;
    // A parent that was killed after it had forked this process leaves an empty log.
    recover(&directory).ok()?;
    let log = Log::create(&directory, Capacity::STANDARD, |size| address_aside(size).unwrap_or(0)).ok()?;
    Some((Appender::new(log), directory))
}

extern "C" fn run(desk: *mut c_void) -> c_int {
    let _ = rustix::thread::set_name(c"tasio-digest");
    // SAFETY: `start` passed this count.
    let (desk, mut digester) = (unsafe { Arc::from_raw(desk.cast::<Desk>()) }, None::<Digester>);
    let mut due = raw::now() + PERIOD;
    loop {
        let (calls, job) = (desk.bell.load(SeqCst), desk.job.lock().take());
        if let Some(job) = job {
            job(&mut digester);
            if digester.is_none() {
                return 0;
            }
        }
        match digester.as_mut().filter(|digester| !digester.log().is_empty()) {
            Some(digester) if raw::now() >= due || digester.log().is_filling() => {
                desk.is_troubled.store(digester.digest().is_err() || digester.has_seen_stranger(), SeqCst);
                due = raw::now() + PERIOD;
            }
            Some(_) => {}
            None => due = raw::now() + PERIOD,
        }
        let _ = futex::wait(&desk.bell, futex::Flags::PRIVATE, calls, Some(&TICK));
    }
}
