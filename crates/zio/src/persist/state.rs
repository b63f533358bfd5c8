//! The log and its files, under the lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use rustix::io::Errno;
use rustix_futex_sync::Mutex;
use tasio_interpose::borrows_memory;
use tasio_persist::{Appender, Digester, Error, FileNumber, Identity, Log, Part, Refusal};

use super::digest::Digest;
use super::fitness::{self, Obstacle};
use super::{files, home, landing};
use crate::raw::{self, BlockedSignals};
use crate::{policy, signals};

/// Starting and releasing take a dozen syncs, so appends stay plain for this many milliseconds afterwards.
const REST: u64 = 1000;
/// A copied byte is written twice, so files are released after this many with none in place.
const MOST_COPIED: usize = 16 << 20;

/// A box that is never freed. A child starts another, since the lock's holder may not have come with it.
static STATE: AtomicPtr<Mutex<State>> = AtomicPtr::new(std::ptr::null_mut());
static RESTING_UNTIL: AtomicU64 = AtomicU64::new(0);
static HAS_HAD_LOG: AtomicBool = AtomicBool::new(false);

/// Files that are logged while there is no session could not be released, and every call on them fails.
#[derive(Default)]
pub(super) struct State(Option<Session>);

struct Session {
    digest: Digest,
    appender: Appender,
    files: Vec<File>,
    /// Whether the files may lack something that has been logged.
    is_ahead: bool,
    /// The bytes that have been copied since some were logged in place.
    copied: usize,
}

struct File {
    inode: u64,
    number: FileNumber,
    /// With all that has been logged.
    length: u64,
}

pub(super) fn reset() {
    STATE.store(Box::into_raw(Box::default()), SeqCst);
    HAS_HAD_LOG.store(false, SeqCst);
}

pub(super) fn has_had_log() -> bool {
    HAS_HAD_LOG.load(SeqCst)
}

/// Runs `work` under the lock. A child that no `fork` handler has seen has no thread to ask, and no session.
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
    fn session(&mut self) -> Result<&mut Session, Errno> {
        self.0.as_mut().ok_or(Errno::IO)
    }

    /// Starts logging a file, if it is fit for that.
    pub(super) fn take_on(&mut self, inode: u64, name: Vec<u8>) {
        if is_resting() || files::is_logged(inode) || files::any_logged() && self.0.is_none() {
            return;
        }
        let others = self.0.as_ref().map_or(0, |session| session.files.len());
        files::publish(inode, others, || {
            let added = fitness::check(inode).and_then(|()| self.add(inode, name));
            added.inspect_err(|obstacle| obstacle.note()).inspect_err(|_| rest()).ok()
        });
    }

    fn add(&mut self, inode: u64, name: Vec<u8>) -> Result<(), Obstacle> {
        let home = home::get().ok_or(Obstacle::NoLog)?;
        signals::catch(signals::TERMINATING);
        if self.0.is_none() {
            let (digest, appender) = Digest::start(home).ok_or(Obstacle::NoLog)?;
            self.0 = Some(Session { digest, appender, files: Vec::new(), is_ahead: false, copied: 0 });
            HAS_HAD_LOG.store(true, SeqCst);
        }
        let (session, identity) =
            (self.0.as_mut().ok_or(Obstacle::NoLog)?, Identity { inode, ..home.identity });
        let probed = name.clone();
        if session.digest.ask(move |digester| Ok(digester.is_locked(&probed))).unwrap_or(true) {
            return Err(Obstacle::Locked);
        }
        let added = session
            .digest
            .ask(move |digester| Ok((digester.add(&name, identity), digester.has_seen_stranger())));
        match added {
            Ok((Ok(Some((number, length))), _)) => session.files.push(File { inode, number, length }),
            Ok((_, true)) => return Err(Obstacle::Stranger),
            _ => return Err(Obstacle::Unopened),
        }
        Ok(())
    }

    /// The log, if the file is logged. After trouble in the background it is released instead, or this fails.
    pub(super) fn log_of(&mut self, inode: u64) -> Result<Option<(Arc<Log>, u64)>, Errno> {
        if files::is_logged(inode) && self.session()?.digest.is_troubled() {
            self.release()?;
        }
        Ok(self.0.as_ref().and_then(|session| {
            let file = session.files.iter().find(|file| file.inode == inode)?;
            Some((Arc::clone(session.appender.log()), file.length))
        }))
    }

    /// Logs an append to a logged file, or says that it has not.
    pub(super) fn append(
        &mut self,
        inode: u64,
        parts: &[Part<'_>],
        copy: impl Fn(&mut [u8]) -> bool,
    ) -> Result<bool, Errno> {
        let Session { digest, appender, files, is_ahead, copied } = self.session()?;
        let file = files.iter_mut().find(|file| file.inode == inode).ok_or(Errno::IO)?;
        let len = parts.iter().map(Part::len).sum::<usize>();
        *copied = if parts.iter().any(|part| matches!(part, Part::Leased(..))) { 0 } else { *copied + len };
        if *copied > MOST_COPIED + len {
            return Ok(false);
        }
        let mut outcome = appender.append(file.number, file.length, parts, &copy);
        if outcome == Err(Refusal::Full) {
            digest.ask(Digester::digest).map_err(|error| error.errno())?;
            outcome = appender.append(file.number, file.length, parts, &copy);
        }
        if outcome.is_ok() {
            (file.length, *is_ahead) = (file.length + len as u64, true);
            landing::offer(appender.log());
            if appender.log().is_filling() {
                digest.hurry();
            }
        }
        Ok(outcome.is_ok())
    }

    /// Makes the files whole, for a call that only looks at them.
    pub(super) fn catch_up(&mut self) -> Result<(), Errno> {
        if files::any_logged() && self.session()?.is_ahead {
            self.session()?.digest.ask(Digester::catch_up).map_err(|error| error.errno())?;
            self.session()?.is_ahead = false;
        }
        Ok(())
    }

    /// Makes the files whole, durable and plain.
    pub(super) fn release(&mut self) -> Result<(), Errno> {
        if !files::any_logged() {
            return Ok(());
        }
        self.session()?.release().map_err(|error| error.errno())
    }

    /// Releases the files, removes the log and ends its thread. A log that cannot be emptied stays, for recovery.
    pub(super) fn close(&mut self) -> Result<(), Error> {
        let Some(mut session) = self.0.take() else { return Ok(()) };
        let released = if session.files.is_empty() { Ok(()) } else { session.release() };
        landing::withdraw();
        rest();
        released.and(session.digest.stop())
    }
}

impl Session {
    fn release(&mut self) -> Result<(), Error> {
        self.digest.let_go()?;
        self.files.clear();
        (self.is_ahead, self.copied) = (false, 0);
        landing::withdraw();
        files::withdraw_all();
        if !policy::always() {
            rest();
        }
        Ok(())
    }
}
