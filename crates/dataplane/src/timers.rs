//! A queue of named timers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::Hash;

use foldhash::HashMap;
use tasio_fastpath::Instant;

/// The most timers that are handled in one pass of a thread, so that a storm of them keeps no frames waiting.
pub(crate) const TIMERS_PER_PASS: usize = 256;

/// Stands for a timer that is not running.
const NEVER: Instant = Instant(u64::MAX);

/// A timer's name. Connections have `KINDS` of them each, which are kept in a table.
pub trait TimerName<const KINDS: usize>: Copy + Ord + Hash {
    /// For a connection's timer, the indices of the connection and of the kind.
    fn place(self) -> Option<(usize, usize)>;
}

/// When each timer is due.
struct Due<T, const KINDS: usize> {
    of_connections: Vec<[Instant; KINDS]>,
    others: HashMap<T, Instant>,
    /// How many run of each kind that connections have.
    running: [u32; KINDS],
}

impl<T: TimerName<KINDS>, const KINDS: usize> Due<T, KINDS> {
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

/// The timers that are running.
pub struct Timers<T, const KINDS: usize> {
    /// An entry that disagrees with `due` is stale. It is removed when it comes first, so the first is always live.
    order: BinaryHeap<Reverse<(Instant, T)>>,
    due: Due<T, KINDS>,
}

impl<T: TimerName<KINDS>, const KINDS: usize> Default for Timers<T, KINDS> {
    fn default() -> Self {
        let due = Due { of_connections: Vec::new(), others: HashMap::default(), running: [0; KINDS] };
        Self { order: BinaryHeap::new(), due }
    }
}

impl<T: TimerName<KINDS>, const KINDS: usize> Timers<T, KINDS> {
    /// Starts a timer, or moves it if it is running.
    pub fn set(&mut self, timer: T, when: Instant) {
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
            // Setting, cancelling and setting one time leaves two entries that both agree with `due`.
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
    pub fn start(&mut self, timer: T, when: Instant) {
        if self.due.get(timer) == NEVER {
            self.set(timer, when);
        }
    }

    /// Stops a timer.
    pub fn cancel(&mut self, timer: T) {
        self.set(timer, NEVER);
    }

    /// When the next timer runs out.
    #[inline]
    pub fn next(&self) -> Option<Instant> {
        self.order.peek().map(|first| first.0.0)
    }

    /// The timer that runs out next.
    #[inline]
    pub(crate) fn peek(&self) -> Option<T> {
        self.order.peek().map(|first| first.0.1)
    }

    /// Takes a timer that has run out.
    #[inline]
    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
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

    /// How many timers are running.
    pub fn count(&self) -> usize {
        self.due.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl TimerName<1> for Option<usize> {
        fn place(self) -> Option<(usize, usize)> {
            self.zip(Some(0))
        }
    }

    #[test]
    fn a_timer_that_is_set_and_cancelled_without_end_takes_bounded_room_and_fires_once() {
        let (mut timers, flipped) = (Timers::default(), Some(0));
        timers.set(None, Instant(1));
        for _ in 0..5000 {
            timers.cancel(flipped);
            timers.set(flipped, Instant(2));
        }
        assert!(timers.order.len() < 1100);
        let fired: Vec<_> = std::iter::from_fn(|| timers.pop_due(Instant(2))).collect();
        assert_eq!((fired, timers.next()), (vec![None, flipped], None));
    }
}
