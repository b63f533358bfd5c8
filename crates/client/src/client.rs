//! A process's one session, which is opened when first needed and again after the service returns.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use tasio_control::{discovery, lease};
use tasio_queues::Terms;
use tasio_queues::control::{Audience, Refusal, Request};
use tasio_queues::stats::REASONS;
use tasio_spin::WaitPolicy;

use crate::attachment::RETRY;
use crate::fallback::Tally;
use crate::fork::{ChildSession, Inheritance};
use crate::handles::HandleTable;
use crate::session::LONG_WAIT;
use crate::{Adapter, Attachment, Counts, Errno, Fallback, RingSearch, Session, Urgency, lock};

/// The variable that is `always` if every connection is to be spliced as it opens, and otherwise `auto` or unset.
pub const POLICY_VARIABLE: &str = "TASIO_TCP_POLICY";

enum State {
    /// The last try failed for this reason, and the next must not come before this time.
    Detached(Option<(Fallback, Instant)>),
    Attached(Attachment),
    /// The queues were asked for at this time, just after attaching if the flag is set.
    Opening(Attachment, Instant, bool),
    Open(Arc<Session>),
}

const DETACHED: State = State::Detached(None);

/// A process's way to whichever service is running, and its record of what it has left to the kernel.
pub struct Client {
    adapter: &'static dyn Adapter,
    state: Mutex<State>,
    /// Where to look for a service. While this is unset, the environment is read at each try.
    paths: OnceLock<Vec<PathBuf>>,
    disabled: OnceLock<Fallback>,
    is_eager: OnceLock<bool>,
    has_checked_process: AtomicBool,
    has_io_uring: AtomicBool,
    has_hidden_io: AtomicBool,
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
            is_eager: OnceLock::new(),
            has_checked_process: AtomicBool::new(false),
            has_io_uring: AtomicBool::new(false),
            has_hidden_io: AtomicBool::new(false),
            has_opened: AtomicBool::new(false),
            is_sandboxed: AtomicBool::new(false),
            counts: Counts::new(),
        }
    }

    /// Reads the environment for good, since programs overwrite theirs and change directory. It attaches only if that is
    /// the one way to keep the service from leaving.
    pub fn configure(&self) {
        let paths = discovery::candidates().into_iter().filter_map(|path| std::path::absolute(path).ok());
        let paths = self.paths.get_or_init(|| paths.collect());
        self.is_eager();
        WaitPolicy::current();
        // Only the last path can be that of a service on demand.
        match paths.last().map(|path| lease::take(path).and_then(|lease| self.adapter.keep(lease))) {
            Some(Ok(lease)) => std::mem::forget(lease),
            None | Some(Err(Errno::NOENT)) => {}
            Some(Err(_)) => self.attach_now(),
        }
    }

    /// Attaches to a service at one of these paths, and from now on looks nowhere else.
    pub fn attach_at(&self, paths: Vec<PathBuf>) {
        let _ = self.paths.set(paths);
        self.attach_now();
    }

    /// Attaches before there is a need to, while the process still has the user, the root and the namespaces that it
    /// was started with.
    pub fn attach_now(&self) {
        let mut state = lock(&self.state);
        if matches!(*state, State::Detached(_)) && !self.is_sandboxed() {
            *state = self.attach().map_or(DETACHED, State::Attached);
        }
    }

    fn attach(&self) -> Option<Attachment> {
        match self.paths.get() {
            Some(paths) => Attachment::new(paths, self.adapter),
            None => Attachment::new(&discovery::candidates(), self.adapter),
        }
    }

    /// Whether connections are spliced as they open, and not once they have shown that they would gain. That would break a
    /// program whose I/O the client cannot see, so it is left out there.
    pub fn is_eager(&self) -> bool {
        *self
            .is_eager
            .get_or_init(|| std::env::var_os(POLICY_VARIABLE).is_some_and(|policy| policy == "always"))
            && !self.has_hidden_io()
    }

    /// Chooses the policy `always` or `auto`, in place of the environment. It must come before any other call.
    pub fn set_eager(&self, is_eager: bool) {
        let _ = self.is_eager.set(is_eager);
    }

    /// The session. The service has `patience` to open it, from when it was asked. If it has yet to, the error is
    /// [`Fallback::ShortLived`], and it has no more reason than that to leave a connection to the kernel.
    fn session_within(&self, patience: impl Fn(&Attachment) -> Duration) -> Result<Arc<Session>, Fallback> {
        let mut state = lock(&self.state);
        loop {
            match &*state {
                State::Open(session) if session.check_alive() => return Ok(session.clone()),
                State::Detached(Some((reason, next_try))) if Instant::now() < *next_try => {
                    return Err(*reason);
                }
                _ if self.is_sandboxed() => return Err(Fallback::Sandbox),
                _ => {}
            }
            let fail = |reason| State::Detached(Some((reason, Instant::now() + RETRY)));
            let ask = |attachment: Attachment, is_new| {
                // A failure shows again as the answer is read.
                let _ = attachment.send(&Request::Open, &[]);
                State::Opening(attachment, Instant::now(), is_new)
            };
            *state = match std::mem::replace(&mut *state, DETACHED) {
                State::Detached(_) | State::Open(_) => {
                    self.attach().map_or_else(|| fail(Fallback::NoService), |new| ask(new, true))
                }
                State::Attached(attachment) => ask(attachment, false),
                State::Opening(attachment, since, is_new) => {
                    match attachment.reply_by(since + patience(&attachment)) {
                        Ok(answer) => match Session::new(attachment, HandleTable::default(), answer) {
                            Some(session) => {
                                self.has_opened.store(true, Relaxed);
                                self.adapter.session_opened();
                                State::Open(session)
                            }
                            None => fail(Fallback::EXHAUSTED),
                        },
                        Err(Errno::AGAIN) => {
                            *state = State::Opening(attachment, since, is_new);
                            return Err(if since.elapsed() < LONG_WAIT {
                                Fallback::ShortLived
                            } else {
                                Fallback::NoService
                            });
                        }
                        Err(_) if is_new && since.elapsed() < LONG_WAIT => fail(Fallback::OtherRelease),
                        // An attachment made long ago may be to a service that has since been replaced.
                        Err(_) => DETACHED,
                    }
                }
            };
        }
    }

    /// The session, which is waited for unless the service has said that it opens and denies no connection.
    fn session_or_passive(&self, passive_wait: Duration) -> Result<Arc<Session>, Fallback> {
        self.session_within(|attachment| {
            if self.is_eager() || !discovery::is_passive(&attachment.path) { LONG_WAIT } else { passive_wait }
        })
    }

    /// The session, for a socket that the service may be carrying already.
    pub fn session(&self) -> Option<Arc<Session>> {
        self.session_or_passive(Duration::ZERO).ok().filter(|session| session.terms().has_listeners())
    }

    /// Fails if the process as it is now must leave everything to the kernel.
    pub(crate) fn check_splicing(&self) -> Result<(), Fallback> {
        if self.shut_out().is_none() && !self.has_checked_process.swap(true, Relaxed) {
            if let Err(reason) = self.adapter.check_process() {
                self.disable(reason);
            } else if self.adapter.has_hidden_io() {
                self.note_hidden_io();
            }
        }
        self.shut_out().map_or(Ok(()), Err)
    }

    /// See [`Adapter::hidden_rings`].
    pub(crate) fn hidden_rings(&self, urgency: Urgency) -> RingSearch {
        let search = self.adapter.hidden_rings(if self.is_eager() { Urgency::High } else { urgency });
        if matches!(search, RingSearch::Found(_)) {
            self.note_hidden_io();
        }
        search
    }

    fn note_hidden_io(&self) {
        self.has_hidden_io.store(true, Relaxed);
        self.note_io_uring();
    }

    /// Whether the process may have an io_uring whose requests the client cannot see.
    #[inline]
    pub fn has_hidden_io(&self) -> bool {
        self.has_hidden_io.load(Relaxed)
    }

    fn check_room(&self) -> Result<(), Fallback> {
        self.check_splicing()?;
        let is_opening = || {
            self.has_opened() || matches!(*lock(&self.state), State::Opening(..) | State::Detached(Some(_)))
        };
        if is_opening() || self.adapter.has_room_for_session() { Ok(()) } else { Err(Fallback::EXHAUSTED) }
    }

    /// The session, for a socket that is about to connect or has just begun to listen. A service that needs no part in
    /// that is waited for only this long.
    pub(crate) fn session_for_new_socket(&self, passive_wait: Duration) -> Result<Arc<Session>, Fallback> {
        self.check_room()?;
        self.session_or_passive(passive_wait)
    }

    /// The session, for a connection that the kernel is carrying.
    pub(crate) fn session_for_splice(&self) -> Result<Arc<Session>, Fallback> {
        self.check_room()?;
        let session = self.session_within(|_| if self.is_eager() { LONG_WAIT } else { Duration::ZERO })?;
        if session.terms() & (Terms::NO_SPLICE | Terms::TAKES_OVER) == Terms::NO_SPLICE {
            Err(Fallback::PeerOnKernel)
        } else {
            Ok(session)
        }
    }

    /// Asks the service to take on a kernel socket.
    pub(crate) fn offer<T>(
        &self,
        socket: BorrowedFd<'_>,
        request: impl Fn(&Arc<Session>) -> Result<T, Fallback>,
    ) -> Result<T, Fallback> {
        let attempt = || {
            let session = self.session_for_new_socket(Duration::ZERO)?;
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
        let ask = |session: &Arc<Session>| {
            let has_device = session.terms().contains(Terms::DEVICE) && self.disabled().is_none();
            if has_device {
                session.call(&Request::Owns(ip), &[])
            } else {
                Err(Fallback::Refused(Refusal::NoRoute))
            }
        };
        self.offer(socket, ask).is_ok() && rustix::net::sockopt::set_ip_freebind(socket, true).is_ok()
    }

    /// Has the next new socket [check the process](Adapter::check_process) again.
    pub fn recheck_process(&self) {
        self.has_checked_process.store(false, Relaxed);
    }

    /// Why the process accelerates no more connections in any way, if it does not.
    #[inline]
    pub fn shut_out(&self) -> Option<Fallback> {
        self.disabled.get().copied()
    }

    /// Why the service is to open no connection for this process, if it is not.
    #[inline]
    pub fn disabled(&self) -> Option<Fallback> {
        self.shut_out().or(self.has_io_uring.load(Relaxed).then_some(Fallback::IoUring))
    }

    /// Leaves all new connections to the kernel from now on.
    pub fn disable(&self, reason: Fallback) {
        if self.disabled.set(reason).is_ok() {
            self.stop_accepting();
        }
    }

    /// Notes that the process has an io_uring. A connection that the service has opened cannot go back to the kernel, so
    /// it makes no more of those.
    pub fn note_io_uring(&self) {
        if !self.has_io_uring.swap(true, Relaxed) {
            self.stop_accepting();
        }
    }

    fn stop_accepting(&self) {
        if let State::Open(session) = &*lock(&self.state) {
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
        tasio_spin::stop_reading_quotas();
        if let State::Open(session) = &*lock(&self.state) {
            // This leaves a spare waiter for `poll`.
            if session.terms().has_listeners() {
                drop(session.waiter(Audience::Trusted));
            }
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
        self.counts.add_fallback(reason.cause());
        // The service counts its own refusals.
        if !matches!(reason, Fallback::Refused(_)) {
            self.count_for_service(reason.name());
        }
    }

    /// Tells the service why a connection that is closing was never spliced, if it was not.
    pub(crate) fn close_tally(&self, tally: &Tally) {
        if let Some(index) = self.counts.close_tally(tally) {
            self.count_for_service(REASONS[index]);
        }
    }

    fn count_for_service(&self, reason: &str) {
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
            State::Detached(_) => None,
            State::Attached(attachment) | State::Opening(attachment, ..) => {
                attachment.derive().map(Child::Attached)
            }
            State::Open(session) => session.prepare_fork().map(Child::Inheriting),
        };
    }

    /// Ends the fork in the child, which must never write its parent's queues.
    pub fn finish_in_child(self) -> Option<Inheritance> {
        let Self { mut state, child } = self;
        crate::splice::forget_listed();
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
