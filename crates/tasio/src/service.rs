//! The process's one session, which is opened when first needed and again after the service returns.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use tasio_client::{Attachment, Errno, Housekeeping, Kept, Session, around_forks, lock};
use tasio_control::discovery;

/// The longest sleep of a thread that must notice a service coming or going.
pub(crate) const TICK: Duration = Duration::from_millis(500);

/// The least time between two looks for a service that is not there.
const RETRY: Duration = Duration::from_millis(100);

/// Arenas take addresses, though little memory. Under a lower limit they could starve the program.
const MIN_ADDRESS_SPACE: u64 = 1 << 40;

enum Link {
    /// With the time of the next try.
    DetachedFlow(Option<Instant>),
    Open(Arc<Session>),
}

static LINK: Mutex<Link> = Mutex::new(Link::DetachedFlow(None));

static FOLLOWS_FORKS: LazyLock<bool> = LazyLock::new(|| around_forks(before_fork, in_parent, in_child));

thread_local! {
    /// [`LINK`] is held across a fork, so that the child finds it whole.
    static FORKING: Cell<Option<MutexGuard<'static, Link>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|held| held.set(Some(lock(&LINK))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

/// Two processes must never write one session's queues. To the child, it is as if the service had
/// gone and another had come.
extern "C" fn in_child() {
    if let Ok(Some(link)) = FORKING.try_with(Cell::take)
        && let Link::Open(session) = &*link
    {
        session.abandon();
    }
}

/// A program that links this crate closes only the descriptors that it owns, so none is hidden.
struct InPlainSight;

impl Housekeeping for InPlainSight {
    fn keep(&self, fd: OwnedFd) -> Result<Kept, Errno> {
        Ok(Box::new(fd))
    }

    fn has_room(&self) -> bool {
        true
    }

    fn with_headroom(&self, work: &mut dyn FnMut()) {
        work();
    }
}

fn open() -> Option<Arc<Session>> {
    if getrlimit(Resource::As).current.is_some_and(|limit| limit < MIN_ADDRESS_SPACE) {
        return None;
    }
    Session::open(Attachment::new(&discovery::candidates(), &InPlainSight)?)
}

thread_local! {
    static STAND_IN: RefCell<Option<Arc<Session>>> = const { RefCell::new(None) };
}

/// Lets an in-process service's session stand in for the process's, on this thread, during `work`.
pub(crate) fn with_session<T>(session: Option<Arc<Session>>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Arc<Session>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            STAND_IN.set(self.0.take());
        }
    }
    let _restore = session.is_some().then(|| Restore(STAND_IN.replace(session)));
    work()
}

/// The session, unless there is no service.
pub(crate) fn session() -> Option<Arc<Session>> {
    tasio_client::look_for_zio();
    if let Ok(Some(session)) = STAND_IN.try_with(|session| session.borrow().clone()) {
        return session.check_alive().then_some(session);
    }
    if !*FOLLOWS_FORKS {
        return None;
    }
    let mut link = lock(&LINK);
    match &*link {
        Link::Open(session) if session.check_alive() => return Some(session.clone()),
        Link::DetachedFlow(Some(next_try)) if Instant::now() < *next_try => return None,
        _ => {}
    }
    let (began, session) = (Instant::now(), open());
    // A service that is stopped makes each try slow, so tries are spaced by what they cost.
    let pause = if began.elapsed() < TICK { RETRY } else { 30 * began.elapsed() };
    *link = session.clone().map_or(Link::DetachedFlow(Some(Instant::now() + pause)), Link::Open);
    session
}

/// The session, if its service serves the network namespace that `socket` is in.
pub(crate) fn session_for(socket: impl AsFd) -> Option<Arc<Session>> {
    session().filter(|session| session.serves(socket.as_fd()))
}
