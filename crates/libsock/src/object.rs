//! The things that descriptors stand for. Duplicates of a descriptor share one.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;
use tasio_client::{Connection, Listener, Session, lock};
use tasio_queues::{Handle, SocketOptions, State, Watchers};

use crate::epoll::Epoll;
use crate::listening::Listening;
use crate::table;

pub(crate) struct Object {
    pub(crate) kind: Kind,
    /// How many entries of the table stand for it.
    pub(crate) descriptors: AtomicU32,
    /// The epoll sets that have an item for it.
    epolls: Mutex<SmallVec<[Weak<Object>; 1]>>,
}

pub(crate) enum Kind {
    Fresh(Box<Fresh>),
    Stream(Stream),
    Listening(Box<Listening>),
    Epoll(Box<Epoll>),
}

/// A TCP socket that has neither connected nor listened. All that is done to it reaches the kernel.
#[derive(Default)]
pub(crate) struct Fresh {
    pub(crate) ipv6: bool,
    /// Whether it has an option that tasio cannot honour.
    pub(crate) barred: AtomicBool,
    /// Whether a fork has given it to another process too, which would not see it connect.
    pub(crate) shared: AtomicBool,
    pub(crate) options: SocketOptions,
}

impl Fresh {
    /// This socket, for a forked child.
    pub(crate) fn inherit(&self) -> Self {
        let barred = self.barred.load(Acquire).into();
        let copy = Self { ipv6: self.ipv6, barred, shared: true.into(), options: SocketOptions::default() };
        copy.options.inherit(&self.options);
        copy
    }
}

/// An accelerated connection.
pub(crate) struct Stream {
    pub(crate) connection: Connection,
    /// Whether the socket's addresses are IPv6 ones, whatever the connection's are.
    pub(crate) ipv6: bool,
    /// How many writes have found no room, wrapping. Each is owed an edge once there is some.
    pub(crate) refused_writes: AtomicU32,
}

impl Stream {
    pub(crate) fn new(connection: Connection, ipv6: bool) -> Self {
        Self { connection, ipv6, refused_writes: AtomicU32::new(0) }
    }

    #[inline]
    pub(crate) fn is_nonblocking(&self) -> bool {
        self.connection.endpoint().state().contains(State::NONBLOCKING)
    }

    pub(crate) fn set_nonblocking(&self, on: bool) {
        if !self.connection.is_lost() {
            self.connection.endpoint().set(State::NONBLOCKING, on);
        }
    }
}

impl Object {
    pub(crate) fn new(kind: Kind) -> Arc<Self> {
        Arc::new(Self { kind, descriptors: AtomicU32::new(0), epolls: Mutex::default() })
    }

    #[inline]
    pub(crate) fn epoll(&self) -> Option<&Epoll> {
        match &self.kind {
            Kind::Epoll(epoll) => Some(epoll),
            _ => None,
        }
    }

    /// What a waiter needs to follow this connection, or this listening socket's `listener`.
    pub(crate) fn watchable<'a>(
        &'a self,
        listener: Option<&'a Listener>,
    ) -> Option<(&'a Arc<Session>, Watchers<'a>, Handle)> {
        match &self.kind {
            Kind::Stream(Stream { connection, .. }) => {
                Some((connection.session(), connection.endpoint().watchers(), connection.handle()))
            }
            _ => listener
                .map(|listener| (listener.session(), listener.accept_queue().watchers(), listener.handle())),
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.descriptors.load(Acquire) == 0
    }

    /// Notes that an epoll set has an item for this.
    pub(crate) fn join(&self, epoll: &Arc<Self>) {
        let mut epolls = lock(&self.epolls);
        epolls.retain(|known| known.strong_count() != 0 && known.as_ptr() != Arc::as_ptr(epoll));
        epolls.push(Arc::downgrade(epoll));
    }

    pub(crate) fn is_in_an_epoll(&self) -> bool {
        !lock(&self.epolls).is_empty()
    }

    fn take_epolls(&self) -> impl Iterator<Item = Arc<Self>> {
        let epolls = std::mem::take(&mut *lock(&self.epolls));
        epolls.into_iter().filter_map(|epoll| epoll.upgrade())
    }

    /// One of its descriptors has gone. With the last, it leaves every epoll set, as a file does.
    pub(crate) fn close_descriptor(&self) {
        if self.descriptors.fetch_sub(1, AcqRel) == 1 {
            self.take_epolls().for_each(|set| set.epoll().into_iter().for_each(|epoll| epoll.forget(self)));
            self.epoll().into_iter().for_each(Epoll::clear);
        }
    }

    /// Makes this socket, of which `fd` is a descriptor, another kind, or the kernel's alone.
    pub(crate) fn turn_into(&self, fd: c_int, kind: Option<Kind>) -> Option<Arc<Self>> {
        let (new, epolls) = (kind.map(Self::new), SmallVec::<[_; 2]>::from_iter(self.take_epolls()));
        for number in SmallVec::<[_; 2]>::from_iter(table::numbers_of(self, fd)) {
            table::set(number, new.clone());
        }
        epolls.iter().for_each(|set| crate::epoll::transfer(set, self, new.as_ref()));
        new
    }
}
