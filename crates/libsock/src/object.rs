//! The things that descriptors stand for. Duplicates of a descriptor share one.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use smallvec::SmallVec;
use tasio_client::epoll::Interest;
use tasio_client::{Connection, Listening, Unconnected};

pub(crate) struct Object {
    pub(crate) kind: Kind,
    /// Whether the socket's addresses are IPv6 ones, whatever its connection's are.
    pub(crate) ipv6: bool,
    /// Whether a `connect` is asking the service, so that the socket may be about to change its kind.
    pub(crate) is_connecting: AtomicBool,
    /// How many entries of the table stand for it.
    pub(crate) descriptors: AtomicU32,
    /// The epoll sets that have an item for it.
    epolls: Mutex<SmallVec<[Weak<Object>; 1]>>,
}

pub(crate) enum Kind {
    /// All that is done to such a socket reaches the kernel.
    Unconnected(Box<Unconnected>),
    Stream(Connection),
    Listening {
        listening: Box<Listening>,
        port: u16,
    },
    Epoll(Box<Epoll>),
}

pub(crate) struct Epoll {
    /// The descriptor by which it was last used.
    pub(crate) number: AtomicI32,
    pub(crate) interest: Mutex<Interest<Object>>,
}

impl Kind {
    pub(crate) fn epoll(fd: c_int) -> Self {
        Self::Epoll(Box::new(Epoll { number: fd.into(), interest: Mutex::default() }))
    }
}

impl Object {
    pub(crate) fn new(kind: Kind, ipv6: bool) -> Arc<Self> {
        Arc::new(Self {
            kind,
            ipv6,
            is_connecting: false.into(),
            descriptors: AtomicU32::new(0),
            epolls: Mutex::default(),
        })
    }

    #[inline(always)]
    pub(crate) fn connection(&self) -> Option<&Connection> {
        if let Kind::Stream(connection) = &self.kind { Some(connection) } else { None }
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
            let items = self.epoll().map(|epoll| epoll.interest.lock().clear());
            drop(items);
        }
    }
}
