//! The log and its files, under the lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use rustix::io::Errno;
use rustix_futex_sync::Mutex;
use tasio_interpose::borrows_memory;
use tasio_persist::{Appender, Digester, Error, FileNumber, Identity, Log, Part, Refusal};

use super::digest::DigestThread;
use super::eligibility::{self, Obstacle};
use super::{directory, files};
use crate::spans::log_room;
use crate::sys::raw::{self, BlockedSignals};
use crate::{policy, signals};

/// Starting and releasing take a dozen syncs, so appends stay plain for this many milliseconds afterwards.
const REST: u64 = 1000;
/// A byte that is copied into the log is written twice, so files are released after this many in a row.
const MAX_COPIED: usize = 16 << 20;

/// A box that is never freed. A child starts another, since the lock's holder may not have come with it.
static STATE: AtomicPtr<Mutex<State>> = AtomicPtr::new(std::ptr::null_mut());
static RESTING_UNTIL: AtomicU64 = AtomicU64::new(0);
static HAS_HAD_LOG: AtomicBool = AtomicBool::new(false);

/// The open log, if there is one. Files that are still logged without one could not be released, and every call on
/// them fails.
#[derive(Default)]
pub(super) struct State(Option<OpenLog>);

struct OpenLog {
    digest: DigestThread,
    appender: Appender,
    files: Vec<LoggedFile>,
    /// Whether the files may lack something that has been logged.
    is_ahead: bool,
    /// The bytes that have been copied since some were logged in place.
    copied: usize,
}

struct LoggedFile {
    inode: u64,
    number: FileNumber,
    /// Its length with all that has been logged.
    length: u64,
}

pub(super) fn reset() {
    STATE.store(Box::into_raw(Box::default()), SeqCst);
    HAS_HAD_LOG.store(false, SeqCst);
}

pub(super) fn has_had_log() -> bool {
    HAS_HAD_LOG.load(SeqCst)
}

/// Runs `work` under the lock. A child that no `fork` handler has seen has no thread to ask, and sees no log.
pub(super) fn with<R>(work: impl FnOnce(&mut State) -> R) -> R {
    // SAFETY: a published box is never freed.
    match unsafe { STATE.load(SeqCst).as_ref() }.filter(|_| !borrows_memory()) {
        Some(state) => {
            let _signals = BlockedSignals::new();
            work(&mut state.lock())
        }
        None => work(&mut State(None)),
    }
}

pub(super) fn rest() {
    RESTING_UNTIL.fetch_max(raw::now() + REST, SeqCst);
}

pub(super) fn rest_for_ever() {
    RESTING_UNTIL.store(u64::MAX, SeqCst);
}

pub(super) fn is_resting() -> bool {
    raw::now() < RESTING_UNTIL.load(SeqCst) || borrows_memory()
}

impl State {
    fn open_log(&mut self) -> Result<&mut OpenLog, Errno> {
        self.0.as_mut().ok_or(Errno::IO)
    }

    /// Starts logging a file, if it is eligible.
    pub(super) fn start_logging(&mut self, inode: u64, name: Vec<u8>) {
        if is_resting() || files::is_logged(inode) || files::any_logged() && self.0.is_none() {
            return;
        }
        let others = self.0.as_ref().map_or(0, |open_log| open_log.files.len());
        files::publish(inode, others, || {
            let added = eligibility::check(inode).and_then(|()| self.add(inode, name));
            if let Err(obstacle) = added {
                eligibility::note(obstacle);
                rest();
            }
            added.is_ok()
        });
    }

    fn add(&mut self, inode: u64, name: Vec<u8>) -> Result<(), Obstacle> {
        const NO_LOG: Obstacle =
            "the log could not be made: it needs room, and leave to write in the directory";
        let location = directory::get().ok_or(NO_LOG)?;
        signals::catch(signals::TERMINATING);
        if self.0.is_none() {
            let (digest, appender) = DigestThread::start(location).ok_or(NO_LOG)?;
            self.0 = Some(OpenLog { digest, appender, files: Vec::new(), is_ahead: false, copied: 0 });
            HAS_HAD_LOG.store(true, SeqCst);
        }
        let open_log = self.0.as_mut().ok_or(NO_LOG)?;
        let (number, length) = open_log.digest.ask(move |digester| {
            if digester.is_locked(&name) {
                return Err(eligibility::LOCKED);
            }
            match digester.add(&name, Identity { inode, ..location.identity }) {
                Ok(Some(added)) => Ok(added),
                _ if digester.has_seen_outside_change() => Err("something else changed a logged file or the log"),
                _ => Err("the file could not be opened for reading and writing by its name, or too many are logged"),
            }
        })?;
        open_log.files.push(LoggedFile { inode, number, length });
        Ok(())
    }

    /// The log and the file's length, if the file is logged. If a digest in the background has gone wrong, this first
    /// releases every file.
    pub(super) fn log_of(&mut self, inode: u64) -> Result<Option<(Arc<Log>, u64)>, Errno> {
        if files::is_logged(inode) && self.open_log()?.digest.has_failed() {
            self.release()?;
        }
        Ok(self.0.as_ref().and_then(|open_log| {
            let file = open_log.files.iter().find(|file| file.inode == inode)?;
            Some((Arc::clone(open_log.appender.log()), file.length))
        }))
    }

    /// Logs an append to a logged file, or returns false if the write must be a plain one.
    pub(super) fn append(
        &mut self,
        inode: u64,
        parts: &[Part<'_>],
        copy: impl Fn(&mut [u8]) -> bool,
    ) -> Result<bool, Errno> {
        let OpenLog { digest, appender, files, is_ahead, copied } = self.open_log()?;
        let file = files.iter_mut().find(|file| file.inode == inode).ok_or(Errno::IO)?;
        let len = parts.iter().map(Part::len).sum::<usize>();
        *copied = if parts.iter().any(|part| matches!(part, Part::Leased(..))) { 0 } else { *copied + len };
        if *copied > MAX_COPIED + len {
            return Ok(false);
        }
        let mut outcome = appender.append(file.number, file.length, parts, &copy);
        if outcome == Err(Refusal::Full) {
            digest.ask(Digester::digest)?;
            outcome = appender.append(file.number, file.length, parts, &copy);
        }
        if outcome.is_ok() {
            file.length += len as u64;
            *is_ahead = true;
            log_room::offer(appender.log());
            if appender.log().is_filling() {
                digest.wake();
            }
        }
        Ok(outcome.is_ok())
    }

    /// Makes the files whole, for a call that only looks at them.
    pub(super) fn catch_up(&mut self) -> Result<(), Errno> {
        if files::any_logged() && self.open_log()?.is_ahead {
            self.open_log()?.digest.ask(Digester::catch_up)?;
            self.open_log()?.is_ahead = false;
        }
        Ok(())
    }

    /// Makes the files whole, durable and plain.
    pub(super) fn release(&mut self) -> Result<(), Errno> {
        if files::any_logged() { Ok(self.open_log()?.release()?) } else { Ok(()) }
    }

    /// Releases the files, removes the log and ends its thread. A log that cannot be emptied stays, for recovery.
    pub(super) fn close(&mut self) -> Result<(), Error> {
        let Some(mut open_log) = self.0.take() else { return Ok(()) };
        let released = if open_log.files.is_empty() { Ok(()) } else { open_log.release() };
        log_room::withdraw();
        rest();
        released.and(open_log.digest.stop())
    }
}

impl OpenLog {
    fn release(&mut self) -> Result<(), Error> {
        self.digest.release()?;
        self.files.clear();
        self.is_ahead = false;
        self.copied = 0;
        log_room::withdraw();
        files::withdraw_all();
        if !policy::always() {
            rest();
        }
        Ok(())
    }
}
