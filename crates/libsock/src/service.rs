//! The process's one session, which is opened when first needed and again after the service returns.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use tasio_client::{Attachment, Session, lock};
use tasio_control::discovery;
use tasio_queues::control::Refusal;

use crate::report::Fallback;
use crate::{headroom, kernel, listening};

/// How often a process without a service looks for one, while it has a use for it.
pub(crate) const RETRY: Duration = Duration::from_millis(250);

/// Arenas take addresses, though little memory. Under a lower limit they could starve the program.
const MIN_ADDRESS_SPACE: u64 = 1 << 40;

pub(crate) enum Link {
    /// With the time of the next try.
    DetachedFlow(Option<Instant>),
    Attached(Attachment),
    Open(Arc<Session>),
}

pub(crate) static LINK: Mutex<Link> = Mutex::new(Link::DetachedFlow(None));

/// Read at load, since programs overwrite their environment and change directory.
static PATHS: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Why this process makes no new accelerated sockets.
static BAR: OnceLock<Fallback> = OnceLock::new();
static OPENED: AtomicBool = AtomicBool::new(false);
static CONFINED: AtomicBool = AtomicBool::new(false);
static LOOKED_FOR_RINGS: AtomicBool = AtomicBool::new(false);

fn attach() -> Link {
    let paths = PATHS.get_or_init(|| {
        discovery::candidates().into_iter().filter_map(|path| std::path::absolute(path).ok()).collect()
    });
    Attachment::new(paths, &headroom::Hidden).map_or(Link::DetachedFlow(None), Link::Attached)
}

fn opened() {
    OPENED.store(true, Relaxed);
    headroom::reserve();
}

/// Attaches now, while the process is still the user and in the root that it was started with.
pub(crate) fn start() {
    let mut link = lock(&LINK);
    if matches!(*link, Link::DetachedFlow(_)) {
        *link = attach();
    }
}

/// The session, for a socket that is accelerated already.
pub(crate) fn session() -> Option<Arc<Session>> {
    let mut link = lock(&LINK);
    match &*link {
        Link::Open(session) if session.check_alive() => return Some(session.clone()),
        Link::DetachedFlow(Some(next_try)) if Instant::now() < *next_try => return None,
        _ if is_confined() => return None,
        _ => {}
    }
    let began = Instant::now();
    let open = |link| if let Link::Attached(attachment) = link { Session::open(attachment) } else { None };
    // An attachment made long ago may be to a service that has since been replaced.
    let session = open(std::mem::replace(&mut *link, Link::DetachedFlow(None)))
        .or_else(|| (began.elapsed() < RETRY).then(|| open(attach())).flatten());
    // A service that is stopped makes each try slow, so tries are spaced by what they cost.
    let next_try = Instant::now() + RETRY.max(30 * began.elapsed());
    *link = session.clone().inspect(|_| opened()).map_or(Link::DetachedFlow(Some(next_try)), Link::Open);
    session
}

/// The session, for a socket that the kernel could serve instead.
pub(crate) fn session_for_new_socket() -> Result<Arc<Session>, Fallback> {
    if barred().is_none() && !LOOKED_FOR_RINGS.swap(true, Relaxed) {
        if uses_io_uring() {
            bar(Fallback::IoUring);
        } else if getrlimit(Resource::As).current.is_some_and(|limit| limit < MIN_ADDRESS_SPACE) {
            bar(Fallback::MemoryLimit);
        }
    }
    if let Some(reason) = barred() {
        return Err(reason);
    }
    if !is_open() && !headroom::is_ample() {
        return Err(Fallback::Refused(Refusal::Exhausted));
    }
    session().ok_or(Fallback::NoService)
}

/// Whether the program has a ring, or the library that makes them without passing any door.
fn uses_io_uring() -> bool {
    let linked = tasio_interpose::next!(io_uring_queue_init: fn()) as usize
        != tasio_interpose::next!(tasio_no_such_symbol: fn()) as usize;
    linked || kernel::descriptors_of_kind(b"anon_inode:[io_uring]").is_some_and(|rings| !rings.is_empty())
}

/// Has the next new socket check again what the process has been up to.
pub(crate) fn look_again() {
    LOOKED_FOR_RINGS.store(false, Relaxed);
}

pub(crate) fn barred() -> Option<Fallback> {
    BAR.get().copied()
}

/// Leaves all new connections to the kernel from now on.
pub(crate) fn bar(reason: Fallback) {
    if BAR.set(reason).is_ok() {
        listening::for_each(|_, listening| listening.withdraw());
    }
}

/// Whether a session has ever been opened, so that the process may have connections.
pub(crate) fn is_open() -> bool {
    OPENED.load(Relaxed)
}

/// Gets ready for a system-call filter, which may allow little more than the program itself uses.
pub(crate) fn confine() {
    tasio_interpose::before_seccomp_filter();
    bar(Fallback::Sandbox);
    if let Link::Open(session) = &*lock(&LINK) {
        // This leaves a spare one for `poll`.
        drop(session.waiter());
        session.confine();
    }
    CONFINED.store(true, Relaxed);
}

#[inline]
pub(crate) fn is_confined() -> bool {
    CONFINED.load(Relaxed)
}
