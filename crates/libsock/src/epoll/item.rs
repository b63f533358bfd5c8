//! One descriptor's registration in a set, and the events that it has to report.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLRDNORM, EPOLLWRNORM};
use tasio_client::{Connection, Listener, Progress, Readiness, Session};
use tasio_queues::{Change, Handle, Watchers};

use crate::object::{Kind, Object};

const READING: u32 = (EPOLLIN | EPOLLRDNORM).cast_unsigned();
const WRITING: u32 = (EPOLLOUT | EPOLLWRNORM).cast_unsigned();
const EDGE: u32 = EPOLLET.cast_unsigned();
pub(super) const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE.cast_unsigned();
pub(super) const ONE_SHOT: u32 = EPOLLONESHOT.cast_unsigned();

pub(super) struct Item {
    pub(super) fd: c_int,
    pub(super) object: Arc<Object>,
    pub(super) events: u32,
    pub(super) data: u64,
    /// A deleted item is kept, and still watched, since many programs add it again at once.
    pub(super) registered: bool,
    /// False once a one-shot item has fired.
    pub(super) armed: bool,
    /// For [`Crowd`](super::crowd::Crowd).
    pub(super) last_report: u32,
    /// The handle under which it is in `Interest::watched`.
    pub(super) watched_as: Option<Handle>,
    pub(super) listener: Option<Arc<Listener>>,
    /// What an edge-triggered item last reported, and what had happened by then.
    pub(super) last_edge: Option<(u32, History)>,
    /// Whether the socket may have got room to write since it was last looked at.
    may_have_room: bool,
}

/// A socket is changed first and marked afterwards, so a mark may be for something that has been reported.
/// An edge-triggered item therefore compares the socket with what it was at the last report.
#[derive(Clone, Copy)]
pub(super) enum History {
    Connection { progress: Progress, refused_writes: u32 },
    Listener { offered: u32 },
}

impl Item {
    /// An item that is not yet registered.
    pub(super) fn new(fd: c_int, object: Arc<Object>) -> Self {
        Self {
            fd,
            object,
            events: 0,
            data: 0,
            registered: false,
            armed: false,
            last_report: 0,
            watched_as: None,
            listener: None,
            last_edge: None,
            may_have_room: false,
        }
    }

    #[inline]
    pub(super) fn connection(&self) -> Option<&Connection> {
        match &self.object.kind {
            Kind::Stream(stream) => Some(&stream.connection),
            _ => None,
        }
    }

    pub(super) fn watchable(&self) -> Option<(&Arc<Session>, Watchers<'_>, Handle)> {
        self.object.watchable(self.listener.as_deref())
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.events & EXCLUSIVE != 0 && self.events & READING != 0
    }

    #[inline]
    pub(super) fn is_level_triggered(&self) -> bool {
        self.events & (EDGE | ONE_SHOT) == 0
    }

    /// Notes a change of its socket, and says whether that gives it a place in the ready list.
    #[inline]
    pub(super) fn note(&mut self, change: Change) -> bool {
        self.may_have_room |= change.contains(Change::WRITABLE);
        let reading = if change.contains(Change::READABLE) { READING } else { 0 };
        let writing = if change.contains(Change::WRITABLE) { WRITING } else { 0 };
        // A change in the other direction matters only if it has ended the connection.
        self.armed && (self.events & (reading | writing) != 0 || self.pending().0 != 0)
    }

    #[inline]
    fn ready(&self) -> u32 {
        match (&self.object.kind, &self.listener) {
            _ if !(self.registered && self.armed) => 0,
            (Kind::Stream(stream), _) => {
                stream.connection.readiness(Readiness::from_bits_truncate(self.events)).bits()
            }
            (_, Some(listener)) if listener.has_connection() => self.events & Readiness::READABLE.bits(),
            _ => 0,
        }
    }

    fn history(&self) -> Option<History> {
        match &self.object.kind {
            Kind::Stream(stream) => Some(History::Connection {
                progress: stream.connection.progress(),
                refused_writes: stream.refused_writes.load(Relaxed),
            }),
            _ => Some(History::Listener { offered: self.listener.as_ref()?.accept_queue().offered() }),
        }
    }

    /// The events that a wait would report now, and for an edge-triggered item the history behind them.
    #[inline]
    fn pending(&self) -> (u32, Option<History>) {
        if self.events & EDGE == 0 { (self.ready(), None) } else { self.pending_edge() }
    }

    fn pending_edge(&self) -> (u32, Option<History>) {
        // The history is read last, as the events may include a change that comes between the two. What comes
        // there and is not in the events shows as a new kind of event, at its mark.
        let events = self.ready();
        let history = self.history();
        let is_new = self
            .last_edge
            .zip(history)
            .is_none_or(|((reported, then), now)| events & !reported != 0 || self.has_changed(then, now));
        (if is_new { events } else { 0 }, history)
    }

    fn has_changed(&self, then: History, now: History) -> bool {
        match (then, now) {
            (
                History::Connection { progress: then, refused_writes: refused_then },
                History::Connection { progress: now, refused_writes: refused_now },
            ) => {
                let has_written = now.sent != then.sent || refused_now != refused_then;
                now.phase != then.phase
                    || self.events & READING != 0 && now.received != then.received
                    || self.events & WRITING != 0 && self.may_have_room && has_written
            }
            (History::Listener { offered: then }, History::Listener { offered: now }) => now != then,
            _ => true,
        }
    }

    #[inline]
    pub(super) fn has_events(&self) -> bool {
        self.pending().0 != 0
    }

    /// The events to report, of which there may be none.
    #[inline]
    pub(super) fn take_events(&mut self) -> u32 {
        let (events, history) = self.pending();
        self.may_have_room = false;
        if events != 0 {
            self.armed = self.events & ONE_SHOT == 0;
            self.last_edge = history.map(|history| (events, history));
        }
        events
    }
}
