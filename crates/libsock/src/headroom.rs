//! Keeps the library's descriptors from costing the program its own, and the reverse.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tasio_client::{Errno, KeptFd, lock};
use tasio_interpose::hidden::HiddenFd;

/// A forked child's control socket, and the two descriptors that bring it its queues.
const NEEDED: usize = 3;

/// Up to this many, the library's descriptors are kept within the program's limit. The rest go
/// above it if the hard limit allows, and otherwise may take a sixteenth of it.
const FEW: u64 = 16;

static KEPT: AtomicU64 = AtomicU64::new(0);

/// Only ever tried, since a forked child may find it locked for good.
static SPARES: Mutex<Vec<HiddenFd>> = Mutex::new(Vec::new());

fn any_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

fn are_free<const COUNT: usize>() -> bool {
    [(); COUNT].map(|()| any_descriptor()).iter().all(Option::is_some)
}

/// Whether the program would not miss a few descriptors.
pub(crate) fn is_ample() -> bool {
    are_free::<16>()
}

/// Sets descriptors aside, unless the limit can be raised instead.
pub(crate) fn reserve() {
    let limit = getrlimit(Resource::Nofile);
    if limit.current == limit.maximum
        && is_ample()
        && let Ok(mut spares) = SPARES.try_lock()
    {
        let missing = NEEDED - spares.len();
        spares.extend(std::iter::from_fn(|| HiddenFd::new(any_descriptor()?).ok()).take(missing));
    }
}

/// Follows a change of the limit, which may have left the spares above it and useless.
pub(crate) fn limit_changed() {
    close_spares();
    reserve();
}

fn close_spares() {
    if let Ok(mut spares) = SPARES.try_lock() {
        spares.clear();
    }
}

/// The limit on descriptors, raised as far as it goes until this is dropped.
pub(crate) struct Raised(Rlimit);

impl Raised {
    pub(crate) fn new() -> Option<Self> {
        let limit = getrlimit(Resource::Nofile);
        let raised = Rlimit { current: limit.maximum, ..limit };
        (limit != raised && setrlimit(Resource::Nofile, raised).is_ok()).then(|| Self(limit))
    }
}

impl Drop for Raised {
    fn drop(&mut self) {
        // The program may have set a limit of its own meanwhile.
        if getrlimit(Resource::Nofile) == (Rlimit { current: self.0.maximum, ..self.0 }) {
            let _ = setrlimit(Resource::Nofile, self.0);
        }
    }
}

/// Room for a few descriptors, until this is dropped.
pub(crate) struct Headroom(Option<Raised>);

impl Headroom {
    /// Makes room if the program has left too little.
    pub(crate) fn make() -> Option<Self> {
        if are_free::<NEEDED>() {
            return None;
        }
        close_spares();
        Some(Self(Raised::new()))
    }
}

impl Drop for Headroom {
    fn drop(&mut self) {
        self.0 = None;
        reserve();
    }
}

struct Counted(HiddenFd);

impl AsFd for Counted {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        KEPT.fetch_sub(1, Relaxed);
    }
}

/// Keeps other threads from hiding a descriptor. `fork` copies the descriptors before the memory, so a child could
/// otherwise believe that it owns one which it lacks.
pub(crate) fn hold_hiding() -> MutexGuard<'static, ()> {
    static HIDING: Mutex<()> = Mutex::new(());
    lock(&HIDING)
}

/// Hides one of the client's descriptors from the program.
pub(crate) fn hide(fd: OwnedFd) -> Result<KeptFd, Errno> {
    let _hiding = hold_hiding();
    let _raised = (KEPT.load(Relaxed) >= FEW).then(Raised::new);
    let hidden = HiddenFd::new(fd)?;
    KEPT.fetch_add(1, Relaxed);
    Ok(Box::new(Counted(hidden)))
}

/// Whether the library has fewer descriptors than its share of the limit.
pub(crate) fn is_below_quota() -> bool {
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|limit| limit.unwrap_or(u64::MAX));
    KEPT.load(Relaxed) < (soft / 16).max(FEW).saturating_add(hard - soft)
}
