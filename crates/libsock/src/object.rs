//! The things that descriptors stand for. Duplicates of a descriptor share one.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::Mutex;
use smallvec::SmallVec;
use tasio_client::epoll::Interest;
use tasio_client::{Candidate, Connection, Listening, Splice, Unconnected};
use tasio_queues::stats::{ConnectionKey, Path};

use crate::client::CLIENT;
use crate::kernel::borrow;
use crate::set_waiters::SetWaiters;
use crate::stats;
use crate::submission_queue::SubmissionQueue;

/// The table keeps a kind in the low bits of its address.
#[repr(align(16))]
pub(crate) struct Object {
    pub(crate) kind: Kind,
    /// Whether the socket's addresses are IPv6 ones, whatever its connection's are.
    pub(crate) ipv6: bool,
    /// Whether a `connect` is asking the service, so that the socket may be about to change its kind.
    pub(crate) is_connecting: AtomicBool,
    /// Whether another object has taken its place, so that losing its entries closes nothing.
    pub(crate) is_replaced: AtomicBool,
    /// Whether it is in the file actions of a `posix_spawn`.
    pub(crate) is_spawned: AtomicBool,
    /// How many entries of the table stand for it.
    pub(crate) descriptors: AtomicU32,
    /// The epoll sets that have an item for it.
    epolls: Mutex<SmallVec<[Weak<Object>; 1]>>,
}

pub(crate) enum Kind {
    /// All that is done to such a socket reaches the kernel.
    Unconnected(Box<Unconnected>),
    /// A connection that the kernel carries, and that may be spliced later.
    Kernel(Arc<Candidate>),
    Spliced(Spliced),
    /// A connection that the service carries.
    Stream(Connection),
    Listening {
        listening: Box<Listening>,
        port: u16,
    },
    Epoll(Box<Epoll>),
    Ring(Arc<SubmissionQueue>),
}

pub(crate) struct Spliced {
    pub(crate) splice: Arc<Splice>,
    /// That of the socket at the program's numbers.
    pub(crate) placeholder_cookie: u64,
}

pub(crate) struct Epoll {
    /// The descriptor by which it was last used.
    pub(crate) number: AtomicI32,
    pub(crate) interest: Mutex<Interest<Object>>,
    /// Whether a process that the library knows nothing of may use it. Its members stay with the kernel.
    pub(crate) is_foreign: AtomicBool,
    /// Whether it is foreign, or a `fork` has given it to another process.
    pub(crate) is_forked: AtomicBool,
    /// Whether it has come through `fork`, and this process has yet to use it.
    pub(crate) is_inherited: AtomicBool,
    /// Whether it has come through `fork`.
    pub(crate) is_parents: AtomicBool,
    /// It is made by the first `fork`.
    pub(crate) waiters: OnceLock<SetWaiters>,
}

impl Epoll {
    /// Notes that another process is about to have it too.
    pub(crate) fn note_fork(&self) {
        if !self.is_forked.swap(true, Relaxed) {
            self.interest.lock().note_fork(crate::kernel::borrow(self.number.load(Relaxed)));
        }
    }

    /// Whether another process may be the one that waits for its members.
    pub(crate) fn may_be_waited_on_elsewhere(&self) -> bool {
        self.is_forked.load(Relaxed) && !self.waiters.get().is_some_and(SetWaiters::is_alone)
    }

    #[inline]
    pub(crate) fn take_inherited(&self) -> bool {
        self.is_inherited.load(Relaxed) && self.is_inherited.swap(false, Relaxed)
    }
}

impl Kind {
    pub(crate) fn epoll(fd: c_int, is_foreign: bool) -> Self {
        let (is_forked, is_foreign) = (is_foreign.into(), is_foreign.into());
        Self::Epoll(Box::new(Epoll {
            number: fd.into(),
            interest: Mutex::default(),
            is_foreign,
            is_forked,
            is_inherited: false.into(),
            is_parents: false.into(),
            waiters: OnceLock::new(),
        }))
    }
}

impl Object {
    /// Says in the statistics how it stands, at one of its numbers.
    pub(crate) fn publish(&self, fd: c_int) {
        match &self.kind {
            Kind::Kernel(candidate) => stats::on_kernel(fd, candidate.cause()),
            Kind::Spliced(Spliced { splice, .. }) => {
                let path = if splice.is_on_device() { Path::TakenOver } else { Path::Spliced };
                stats::accelerated(fd, path, splice.key());
            }
            Kind::Stream(connection) => {
                let (local, remote) = connection.endpoint().addresses();
                stats::accelerated(fd, Path::Carried, ConnectionKey::of(local, remote));
            }
            _ => stats::close(fd),
        }
    }

    pub(crate) fn new(kind: Kind, ipv6: bool) -> Arc<Self> {
        Arc::new(Self {
            kind,
            ipv6,
            is_connecting: false.into(),
            is_replaced: false.into(),
            is_spawned: false.into(),
            descriptors: AtomicU32::new(0),
            epolls: Mutex::default(),
        })
    }

    #[inline(always)]
    pub(crate) fn connection(&self) -> Option<&Connection> {
        if let Kind::Stream(connection) = &self.kind { Some(connection) } else { None }
    }

    #[inline(always)]
    pub(crate) fn splice(&self) -> Option<&Splice> {
        if let Kind::Spliced(spliced) = &self.kind { Some(&spliced.splice) } else { None }
    }

    #[inline]
    pub(crate) fn candidate(&self) -> Option<&Arc<Candidate>> {
        if let Kind::Kernel(candidate) = &self.kind { Some(candidate) } else { None }
    }

    /// What is kept for a kernel connection, whether or not it is spliced now.
    pub(crate) fn any_candidate(&self) -> Option<&Arc<Candidate>> {
        self.candidate().or_else(|| Some(self.splice()?.candidate()))
    }

    /// Whether the library reports its readiness alone, so that it is not in the kernel's epoll sets.
    #[inline]
    pub(crate) fn is_accelerated(&self) -> bool {
        matches!(self.kind, Kind::Stream(_) | Kind::Spliced(_))
    }

    /// Says that this process is about to lose its last descriptor, `fd`, for a kernel connection.
    pub(crate) fn leave(&self, fd: c_int, is_certain: bool) {
        match &self.kind {
            Kind::Kernel(candidate) => _ = candidate.leave(&CLIENT, borrow(fd)),
            Kind::Spliced(Spliced { splice, .. }) => splice.leave(&CLIENT, is_certain),
            _ => {}
        }
    }

    pub(crate) fn descriptor_count(&self) -> usize {
        self.descriptors.load(Acquire) as usize
    }

    #[inline]
    pub(crate) fn listening(&self) -> Option<&Listening> {
        if let Kind::Listening { listening, .. } = &self.kind { Some(listening) } else { None }
    }

    #[inline]
    pub(crate) fn epoll(&self) -> Option<&Epoll> {
        if let Kind::Epoll(epoll) = &self.kind { Some(epoll) } else { None }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.descriptors.load(Acquire) == 0
    }

    /// Notes that an epoll set has an item for this.
    pub(crate) fn join(&self, set: &Arc<Self>) {
        let mut epolls = self.epolls.lock();
        epolls.retain(|known| known.strong_count() != 0 && known.as_ptr() != Arc::as_ptr(set));
        epolls.push(Arc::downgrade(set));
    }

    pub(crate) fn is_in_an_epoll(&self) -> bool {
        !self.epolls.lock().is_empty()
    }

    pub(crate) fn epolls(&self) -> SmallVec<[Arc<Self>; 2]> {
        self.epolls.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn take_epolls(&self) -> SmallVec<[Arc<Self>; 2]> {
        let epolls = std::mem::take(&mut *self.epolls.lock());
        epolls.iter().filter_map(Weak::upgrade).collect()
    }

    /// Drops this set's items for something that has been closed.
    pub(crate) fn forget(&self, member: &Self) {
        let items = self.epoll().map(|epoll| epoll.interest.lock().remove_all(member));
        drop(items);
    }

    /// One of its descriptors has gone. With the last, it leaves every epoll set, as a file does.
    pub(crate) fn close_descriptor(&self) {
        if self.descriptors.fetch_sub(1, AcqRel) == 1 {
            self.take_epolls().iter().for_each(|set| set.forget(self));
            if let Some(splice) = self.splice().filter(|_| !self.is_replaced.load(Acquire)) {
                splice.leave(&CLIENT, true);
            }
            let items = self.epoll().map(|epoll| epoll.interest.lock().clear());
            drop(items);
        }
    }
}
