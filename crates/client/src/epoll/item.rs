//! One descriptor's registration in a set, and the events that it has to report.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EPOLLET, EPOLLEXCLUSIVE, EPOLLONESHOT};
use tasio_queues::{Change, Cursor, Handle, SocketOption, Stage, State};

use crate::splice::SpliceProgress;
use crate::{Connection, Listener, Readiness, Splice, Watchable};

const READING: u32 = Readiness::READABLE.bits();
const WRITING: u32 = Readiness::WRITABLE.bits();
const EDGE: u32 = EPOLLET.cast_unsigned();
const EXCLUSIVE: u32 = EPOLLEXCLUSIVE.cast_unsigned();
const ONE_SHOT: u32 = EPOLLONESHOT.cast_unsigned();

/// What a descriptor in a set stands for.
pub trait Member {
    /// What it is.
    fn role(&self) -> Role<'_>;

    /// For a listening socket, which was added as `fd`, [starts accepting](crate::Listening::start_accepting).
    fn start_accepting(&self, fd: RawFd) -> Option<Arc<Listener>>;
}

/// The kinds of [`Member`]. All but the first two are in the kernel's set too.
pub enum Role<'a> {
    /// A connection that the service carries.
    Connection(&'a Connection),
    /// A spliced connection.
    Splice(&'a Splice),
    /// A connection that is the kernel's for now.
    Candidate,
    /// A listening socket.
    Listening,
    /// Another epoll set.
    Nested,
    /// A socket that has yet to connect or listen.
    Unconnected,
}

impl<'a> Role<'a> {
    /// The accelerated socket that it is. That of a listening one is its `listener`, if it has one now.
    #[inline(always)]
    pub fn socket(self, listener: Option<&'a Listener>) -> Option<Watchable<'a>> {
        match self {
            Self::Splice(splice) => Some(Watchable::Splice(splice)),
            Self::Connection(connection) => Some(Watchable::Connection(connection)),
            _ => listener.map(Watchable::Listener),
        }
    }
}

/// One descriptor's registration in a set.
pub struct Item<M> {
    /// The number by which it was added.
    pub fd: RawFd,
    /// What that stood for.
    pub member: Arc<M>,
    /// The events and flags that the program asked for.
    pub events: u32,
    /// The program's own value.
    pub data: u64,
    /// A deleted item is kept, and still watched, since many programs add it again at once.
    pub is_registered: bool,
    /// False once a one-shot item has fired.
    pub is_armed: bool,
    /// For [`PollBackoff`](super::poll_backoff::PollBackoff).
    pub(super) last_report: u32,
    /// The index of the waiter that its socket marks, and the socket's handle.
    pub(super) watched_as: Option<(usize, Handle)>,
    /// Whether its kernel socket is in the set's private one.
    pub(super) follows_kernel: bool,
    /// Whether the set is one that a `fork` has shared.
    pub(super) is_forked: bool,
    pub(super) listener: Option<Arc<Listener>>,
    /// What an edge-triggered item last reported, and what had happened by then.
    pub(super) last_edge: Option<(u32, History)>,
    /// The end of the bytes that had arrived when it was last checked for a report.
    received: Option<u64>,
    /// Whether the socket may have got room to write since then.
    may_have_room: bool,
}

/// A socket is changed first and marked afterwards, so a mark may be for something that has been reported.
/// An edge-triggered item therefore compares the socket with what it was at the last report.
#[derive(Clone, Copy)]
pub(super) enum History {
    Connection(Progress),
    Splice(SpliceProgress),
    Listener { offered: u32 },
}

/// A connection at one moment. A field that differs between two moments shows an event between them.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    /// The end of the bytes that have arrived.
    received: Cursor,
    /// The end of those that have been written.
    sent: Cursor,
    refused_writes: u32,
    phase: Phase,
}

/// What stands in for TCP's state.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Phase {
    state: State,
    has_received_end: bool,
    has_sent_end: bool,
    is_lost: bool,
    /// `SO_RCVLOWAT`. Setting it is an event on Linux, if that many bytes are waiting.
    low_water: Option<u64>,
}

impl Progress {
    #[inline]
    fn of(connection: &Connection) -> Self {
        let incoming = connection.end.incoming();
        let outgoing = connection.end.outgoing();
        let phase = Phase {
            state: connection.endpoint().state() & (State::CONNECTING | State::ABORTED | State::READ_SHUT),
            has_received_end: incoming.is_finished(),
            has_sent_end: outgoing.is_finished(),
            is_lost: connection.is_lost(),
            low_water: connection.endpoint().options.get(SocketOption::ReceiveLowWater),
        };
        let refused_writes = connection.refused_writes.load(Relaxed);
        Self { received: incoming.written(), sent: outgoing.staged(), refused_writes, phase }
    }
}

impl<M: Member> Item<M> {
    /// An item that is not yet registered.
    pub(super) fn new(fd: RawFd, member: Arc<M>) -> Self {
        Self {
            fd,
            member,
            events: 0,
            data: 0,
            is_registered: false,
            is_armed: false,
            last_report: 0,
            watched_as: None,
            follows_kernel: false,
            is_forked: false,
            listener: None,
            last_edge: None,
            received: None,
            may_have_room: false,
        }
    }

    #[inline(always)]
    pub(super) fn socket(&self) -> Option<Watchable<'_>> {
        self.member.role().socket(self.listener.as_deref())
    }

    /// A number that changes whenever bytes arrive in shared memory.
    #[inline(always)]
    fn arrivals(&self) -> Option<u64> {
        match self.member.role() {
            Role::Splice(splice) => Some(splice.arrivals()),
            Role::Connection(connection) => Some(connection.end.incoming().written().position().into()),
            _ => None,
        }
    }

    /// Whether another holder of both the socket and the set has put it back in the kernel's half.
    #[inline(always)]
    pub fn is_restored(&self) -> bool {
        self.is_forked
            && matches!(self.member.role(), Role::Splice(splice) if splice.end().has(Stage::REGISTERED))
    }

    /// Whether it has `EPOLLONESHOT`.
    pub fn is_one_shot(&self) -> bool {
        self.events & ONE_SHOT != 0
    }

    /// Whether bytes have arrived since it was last checked for a report, so that the waiter may hold a mark for them.
    #[inline]
    pub(super) fn has_received_unseen(&self) -> bool {
        self.arrivals() != self.received
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.events & EXCLUSIVE != 0 && self.events & READING != 0
    }

    #[inline]
    pub(super) fn is_level_triggered(&self) -> bool {
        self.events & (EDGE | ONE_SHOT) == 0
    }

    /// Notes a change of its socket. It is true if that gives it a place in the ready list.
    #[inline]
    pub(super) fn note(&mut self, change: Change) -> bool {
        self.may_have_room |= change.contains(Change::WRITABLE);
        let reading = if change.contains(Change::READABLE) { READING } else { 0 };
        let writing = if change.contains(Change::WRITABLE) { WRITING } else { 0 };
        // A change in the other direction matters only if it has ended the connection. The mark may be old, so
        // bytes that have come since must not take its place in the order.
        self.is_armed
            && (self.events & (reading | writing) != 0 || self.pending().0 & !(READING | WRITING) != 0)
    }

    /// Which of `events` its socket is ready for, with those that are always reported.
    #[inline(always)]
    pub(super) fn readiness(&self, events: u32) -> u32 {
        let Some(socket) = self.socket() else { return 0 };
        socket.readiness(Readiness::from_bits_truncate(events)).bits()
    }

    #[inline(always)]
    fn ready(&self) -> u32 {
        if self.is_registered && self.is_armed && !self.is_restored() {
            self.readiness(self.events)
        } else {
            0
        }
    }

    fn history(&self) -> Option<History> {
        Some(match self.socket()? {
            Watchable::Connection(connection) => History::Connection(Progress::of(connection)),
            Watchable::Splice(splice) => History::Splice(splice.progress()),
            Watchable::Listener(listener) => History::Listener { offered: listener.accept_queue().offered() },
        })
    }

    /// The events that a wait would report now, and for an edge-triggered item the history behind them.
    #[inline]
    fn pending(&self) -> (u32, Option<History>) {
        if self.events & EDGE == 0 { (self.ready(), None) } else { self.pending_edge() }
    }

    fn pending_edge(&self) -> (u32, Option<History>) {
        // The history is read last, so that it covers every change that the events include. A change between the
        // two reads is not lost: it adds a kind of event that was not reported, which counts as new at its mark.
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
            (History::Connection(then), History::Connection(now)) => {
                let has_written = now.sent != then.sent || now.refused_writes != then.refused_writes;
                now.phase != then.phase
                    || self.events & READING != 0 && now.received != then.received
                    || self.events & WRITING != 0 && self.may_have_room && has_written
            }
            (History::Splice(then), History::Splice(now)) => {
                now.state != then.state
                    || self.events & (READING | Readiness::URGENT.bits()) != 0
                        && now.received != then.received
                    || self.events & WRITING != 0 && self.may_have_room && now.written != then.written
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
        self.received = self.arrivals();
        if events != 0 {
            self.is_armed = !self.is_one_shot();
            self.last_edge = history.map(|history| (events, history));
        }
        events
    }
}
