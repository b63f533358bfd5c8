//! Everything that is due later. Setting a timer again moves it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::Hash;

use foldhash::HashMap;
use tasio_fastpath::Instant;
use tasio_wire::Ip;

use crate::ListenerId;
use crate::clients::SocketId;
use crate::tcp::TcbId;

/// The slow path's own timers. A flow's go with it, from core to core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    /// A SYN or a SYN-ACK has had no answer.
    Handshake(TcbId),
    /// TIME-WAIT is over.
    Expire(TcbId),
    Uncork(SocketId),
    /// Time to see whether a spliced reader has kept its writer waiting too long.
    Stall(SocketId),
    /// Time to ask the kernel again whether an exported socket is still open.
    Exported(SocketId),
    /// No program has taken up a listener that was handed on.
    Abandoned(ListenerId),
    /// Time to ask the kernel whether a listener still has its port.
    Audit(ListenerId),
    /// Time to ask again where a neighbour is, or to forget it.
    Neighbour(Ip),
    /// A neighbour's connections are due the news that was held back.
    Redirect(Ip),
    /// Time to look up the routes of some more connections.
    Reroute,
    /// The owned addresses are announced a second time.
    Announce,
    TrimArenas,
    /// Time to see whether the cores suit the load.
    Review,
}

/// Stands for a timer that is not running.
const NEVER: Instant = Instant(u64::MAX);

/// A timer's name. Connections have `KINDS` of them each, which are kept in a table.
pub(crate) trait Name<const KINDS: usize>: Copy + Ord + Hash {
    /// A connection's timer, as its number and the kind's.
    fn place(self) -> Option<(usize, usize)>;
}

impl Name<2> for Timer {
    fn place(self) -> Option<(usize, usize)> {
        match self {
            Self::Handshake(id) => Some((id.index(), 0)),
            Self::Expire(id) => Some((id.index(), 1)),
            _ => None,
        }
    }
}

/// When each timer is due.
struct Due<T, const KINDS: usize> {
    of_connections: Vec<[Instant; KINDS]>,
    others: HashMap<T, Instant>,
    /// How many run of each kind that connections have.
    running: [u32; KINDS],
}

impl<T: Name<KINDS>, const KINDS: usize> Due<T, KINDS> {
    fn get(&self, timer: T) -> Instant {
        match timer.place() {
            Some((id, kind)) => self.of_connections.get(id).map_or(NEVER, |kinds| kinds[kind]),
            None => self.others.get(&timer).copied().unwrap_or(NEVER),
        }
    }

    fn replace(&mut self, timer: T, when: Instant) -> Instant {
        let Some((id, kind)) = timer.place() else {
            let before =
                if when == NEVER { self.others.remove(&timer) } else { self.others.insert(timer, when) };
            return before.unwrap_or(NEVER);
        };
        self.of_connections.resize(self.of_connections.len().max(id + 1), [NEVER; KINDS]);
        let before = std::mem::replace(&mut self.of_connections[id][kind], when);
        self.running[kind] = self.running[kind] + u32::from(when != NEVER) - u32::from(before != NEVER);
        before
    }

    fn len(&self) -> usize {
        self.others.len() + self.running.iter().sum::<u32>() as usize
    }
}

pub(crate) struct Timers<T, const KINDS: usize> {
    /// An entry that `due` does not bear out is left to be skipped, but is never the first.
    order: BinaryHeap<Reverse<(Instant, T)>>,
    due: Due<T, KINDS>,
}

impl<T: Name<KINDS>, const KINDS: usize> Timers<T, KINDS> {
    pub(crate) fn new() -> Self {
        let due = Due { of_connections: Vec::new(), others: HashMap::default(), running: [0; KINDS] };
        Self { order: BinaryHeap::new(), due }
    }

    pub(crate) fn set(&mut self, timer: T, when: Instant) {
        let before = self.due.replace(timer, when);
        if before == when {
            return;
        }
        if when != NEVER {
            self.order.push(Reverse((when, timer)));
        }
        if before != NEVER {
            self.drop_stale();
        }
    }

    fn drop_stale(&mut self) {
        let (due, order) = (&self.due, &mut self.order);
        let is_live = |&Reverse((when, timer)): &Reverse<(Instant, T)>| due.get(timer) == when;
        if order.len() > 2 * due.len() + 1024 {
            // Setting, cancelling and setting one time leaves two entries that are both borne out.
            let mut live: Vec<_> = order.drain().filter(is_live).collect();
            live.sort_unstable();
            live.dedup();
            *order = live.into();
        }
        while order.peek().is_some_and(|first| !is_live(first)) {
            order.pop();
        }
    }

    /// Sets a timer unless it is running.
    pub(crate) fn start(&mut self, timer: T, when: Instant) {
        if self.due.get(timer) == NEVER {
            self.set(timer, when);
        }
    }

    pub(crate) fn cancel(&mut self, timer: T) {
        self.set(timer, NEVER);
    }

    #[inline]
    pub(crate) fn next(&self) -> Option<Instant> {
        self.order.peek().map(|first| first.0.0)
    }

    /// The timer that runs out next.
    #[inline]
    pub(crate) fn peek(&self) -> Option<T> {
        self.order.peek().map(|first| first.0.1)
    }

    #[inline]
    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<T> {
        let &Reverse((_, timer)) = self.order.peek().filter(|first| first.0.0 <= now)?;
        self.cancel(timer);
        Some(timer)
    }

    /// Stops a timer, and says when it would have run out.
    pub(crate) fn take(&mut self, timer: T) -> Option<Instant> {
        let when = Some(self.due.get(timer)).filter(|&when| when != NEVER)?;
        self.cancel(timer);
        Some(when)
    }

    /// How many connections run a timer of this one's kind.
    pub(crate) fn running(&self, timer: T) -> u32 {
        timer.place().map_or(0, |(_, kind)| self.due.running[kind])
    }

    pub(crate) fn len(&self) -> usize {
        self.due.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_that_is_set_and_cancelled_without_end_takes_bounded_room_and_fires_once() {
        let (mut timers, flipped) = (Timers::new(), Timer::Expire(TcbId::default()));
        timers.set(Timer::TrimArenas, Instant(1));
        for _ in 0..5000 {
            timers.cancel(flipped);
            timers.set(flipped, Instant(2));
        }
        assert!(timers.order.len() < 1100);
        let fired: Vec<_> = std::iter::from_fn(|| timers.pop_due(Instant(2))).collect();
        assert_eq!((fired, timers.next()), (vec![Timer::TrimArenas, flipped], None));
    }
}
