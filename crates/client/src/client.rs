//! A process's one session, which is opened when first needed and again after the service returns.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use tasio_control::{ReplyTimeout, discovery};
use tasio_queues::control::Request;

use crate::attachment::RETRY;
use crate::fork::{ChildSession, Inheritance};
use crate::handles::HandleTable;
use crate::{Adapter, Attachment, Counts, Fallback, Session, lock};

/// A try that takes this long has met a stopped service. The next waits thirty times as long as it took.
const SLOW_TRY: Duration = Duration::from_millis(250);

enum State {
    Detached { next_try: Option<Instant> },
    Attached(Attachment),
    Open(Arc<Session>),
}

const DETACHED: State = State::Detached { next_try: None };

/// A process's way to whichever service is running, and its record of what it has left to the kernel.
pub struct Client {
    adapter: &'static dyn Adapter,
    state: Mutex<State>,
    /// Where to look for a service. While this is unset, the environment is read at each try.
    paths: OnceLock<Vec<PathBuf>>,
    disabled: OnceLock<Fallback>,
    has_checked_process: AtomicBool,
    has_opened: AtomicBool,
    is_sandboxed: AtomicBool,
    /// The counts of this process's connections.
    pub counts: Counts,
}

impl Client {
    /// A client that has yet to look for a service.
    pub const fn new(adapter: &'static dyn Adapter) -> Self {
        Self {
            adapter,
            state: Mutex::new(DETACHED),
            paths: OnceLock::new(),
            disabled: OnceLock::new(),
            has_checked_process: AtomicBool::new(false),
            has_opened: AtomicBool::new(false),
            is_sandboxed: AtomicBool::new(false),
            counts: Counts::new(),
        }
    }

    /// Attaches now, while the process is still the user and in the root that it was started with. Later tries use
    /// the same paths, since programs overwrite their environment and change directory.
    pub fn attach_early(&self) {
        let paths = discovery::candidates().into_iter().filter_map(|path| std::path::absolute(path).ok());
        self.attach_at(paths.collect());
    }

    /// Attaches to a service at one of these paths, and from now on looks nowhere else.
    pub fn attach_at(&self, paths: Vec<PathBuf>) {
        let _ = self.paths.set(paths);
        let mut state = lock(&self.state);
        if matches!(*state, State::Detached { .. }) {
            *state = self.attach().map_or(DETACHED, State::Attached);
        }
    }

    fn attach(&self) -> Option<Attachment> {
        match self.paths.get() {
            Some(paths) => Attachment::new(paths, self.adapter),
            None => Attachment::new(&discovery::candidates(), self.adapter),
        }
    }

    /// The session, for a socket that is accelerated already.
    pub fn session(&self) -> Option<Arc<Session>> {
        let mut state = lock(&self.state);
        match &*state {
            State::Open(session) if session.check_alive() => return Some(session.clone()),
            State::Detached { next_try: Some(next_try) } if Instant::now() < *next_try => return None,
            _ if self.is_sandboxed() => return None,
            _ => {}
        }
        let began = Instant::now();
        let open = |attachment| Session::open(attachment, HandleTable::default(), ReplyTimeout::Short);
        let mut session = match std::mem::replace(&mut *state, DETACHED) {
            State::Attached(attachment) => open(attachment),
            _ => None,
        };
        // An attachment made long ago may be to a service that has since been replaced.
        if session.is_none() && began.elapsed() < SLOW_TRY {
            session = self.attach().and_then(open);
        }
        if let Some(session) = &session {
            *state = State::Open(session.clone());
            self.has_opened.store(true, Relaxed);
            self.adapter.session_opened();
        } else {
            let pause = if began.elapsed() < SLOW_TRY { RETRY } else { 30 * began.elapsed() };
            *state = State::Detached { next_try: Some(Instant::now() + pause) };
        }
        session
    }

    /// The session, for a socket that the kernel could serve instead.
    pub(crate) fn session_for_new_socket(&self) -> Result<Arc<Session>, Fallback> {
        if self.disabled().is_none()
            && !self.has_checked_process.swap(true, Relaxed)
            && let Err(reason) = self.adapter.check_process()
        {
            self.disable(reason);
        }
        if let Some(reason) = self.disabled() {
            return Err(reason);
        }
        if !self.has_opened() && !self.adapter.has_room_for_session() {
            return Err(Fallback::EXHAUSTED);
        }
        self.session().ok_or(Fallback::NoService)
    }

    /// Asks the service to take on a kernel socket.
    pub(crate) fn offer<T>(
        &self,
        socket: BorrowedFd<'_>,
        request: impl Fn(&Arc<Session>) -> Result<T, Fallback>,
    ) -> Result<T, Fallback> {
        let attempt = || {
            let session = self.session_for_new_socket()?;
            if session.serves(socket) { request(&session) } else { Err(Fallback::OtherNamespace) }
        };
        match attempt() {
            // That may have been the first sign of a service's death, and another may have taken its place.
            Err(Fallback::NoService) => attempt(),
            answer => answer,
        }
    }

    /// Lets a socket bind to `ip` if that is the service's alone, which the kernel would refuse. It is true if the
    /// `bind` is now worth making again.
    pub fn allow_owned_address(&self, socket: BorrowedFd<'_>, ip: IpAddr) -> bool {
        self.offer(socket, |session| session.call(&Request::Owns(ip), &[])).is_ok()
            && rustix::net::sockopt::set_ip_freebind(socket, true).is_ok()
    }

    /// Has the next new socket [check the process](Adapter::check_process) again.
    pub fn recheck_process(&self) {
        self.has_checked_process.store(false, Relaxed);
    }

    /// Why the process makes no new accelerated sockets, if it does not.
    #[inline]
    pub fn disabled(&self) -> Option<Fallback> {
        self.disabled.get().copied()
    }

    /// Leaves all new connections to the kernel from now on.
    pub fn disable(&self, reason: Fallback) {
        if self.disabled.set(reason).is_ok()
            && let State::Open(session) = &*lock(&self.state)
        {
            session.stop_accepting();
        }
    }

    /// Whether a session has ever been opened, so that the process may have connections.
    #[inline]
    pub fn has_opened(&self) -> bool {
        self.has_opened.load(Relaxed)
    }

    /// Gets ready for a seccomp filter, which may allow little more than the program itself uses.
    pub fn enter_sandbox(&self) {
        self.disable(Fallback::Sandbox);
        if let State::Open(session) = &*lock(&self.state) {
            // This leaves a spare waiter for `poll`.
            drop(session.waiter());
            session.enter_sandbox();
        }
        self.is_sandboxed.store(true, Relaxed);
    }

    /// Whether [`Self::enter_sandbox`] has been called.
    #[inline]
    pub fn is_sandboxed(&self) -> bool {
        self.is_sandboxed.load(Relaxed)
    }

    /// Counts a connection that is left to the kernel, both here and for the service.
    pub fn count_fallback(&self, reason: Fallback) {
        self.counts.add_fallback(reason);
        // The caller may be a signal handler, whose thread has the lock.
        if let Ok(State::Open(session)) = self.state.try_lock().as_deref() {
            session.count_fallback(reason);
        }
    }

    /// Keeps other threads from changing the session until a `fork` is over, so that the child finds it whole.
    pub fn begin_fork(&self) -> Fork<'_> {
        Fork { state: lock(&self.state), child: None }
    }
}

/// A `fork` that is under way. The parent drops it afterwards.
pub struct Fork<'a> {
    state: MutexGuard<'a, State>,
    child: Option<Child>,
}

enum Child {
    Attached(Attachment),
    Inheriting(ChildSession),
}

impl Fork<'_> {
    /// Has the service give the child an attachment of its own, and all the parent's sockets. Without this, the
    /// child finds them lost, as if the service had gone and another had come.
    pub fn pass_on_sockets(&mut self) {
        self.child = match &*self.state {
            State::Detached { .. } => None,
            State::Attached(attachment) => attachment.derive().map(Child::Attached),
            State::Open(session) => session.prepare_fork().map(Child::Inheriting),
        };
    }

    /// Ends the fork in the child, which must never write its parent's queues.
    pub fn finish_in_child(self) -> Option<Inheritance> {
        let Self { mut state, child } = self;
        let parent = if let State::Open(session) = &*state { Some(session.clone()) } else { None };
        match &parent {
            Some(session) => session.abandon(),
            None => *state = DETACHED,
        }
        let attachment = match child? {
            Child::Attached(attachment) => attachment,
            // A child with no socket needs no session yet.
            Child::Inheriting(child) if !child.has_sockets() => child.attachment,
            Child::Inheriting(child) => {
                let inheritance = child.open(parent?)?;
                *state = State::Open(inheritance.session.clone());
                return Some(inheritance);
            }
        };
        *state = State::Attached(attachment);
        None
    }
}
