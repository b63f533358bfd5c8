//! Shares each of the service's threads among the users who are attached.
//!
//! In one pass of the loop a user's clients get a slice of time, and the rest of their work waits.
//! A step that overruns the slice is paid for with a rest of the same length, so even a user whose
//! every request is slow leaves the others half of the time.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tasio_slowpath::Account;

const SLICE: Duration = Duration::from_micros(500);

/// What a kick is taken to cost. Reading the clock would cost as much again.
pub(crate) const KICK_TIME: Duration = Duration::from_nanos(30);

/// What one user has had of one thread's time.
#[derive(Clone, Copy)]
pub(crate) struct Slice {
    /// The last pass in which the user had work, by its time, and how long that work took.
    pass: Instant,
    spent: Duration,
    rests_until: Instant,
}

impl Slice {
    pub(crate) fn new(now: Instant) -> Self {
        Self { pass: now, spent: Duration::ZERO, rests_until: now }
    }

    /// With work that was done in the pass that began at `pass`.
    pub(crate) fn after(self, pass: Instant, time: Duration) -> Self {
        let spent = if self.pass == pass { self.spent + time } else { time };
        let rests_until = if spent > SLICE { pass + spent + (spent - SLICE) } else { self.rests_until };
        Self { pass, spent, rests_until }
    }

    #[inline]
    pub(crate) fn is_overrun(self, now: Instant) -> bool {
        now < self.rests_until
    }
}

/// A user with a process attached.
pub(crate) struct User {
    pub(crate) account: Arc<Account>,
    /// Whether the user is held to a slice.
    pub(crate) is_timed: bool,
    slice: Cell<Slice>,
}

impl User {
    /// Notes work that was done in the pass that began at `pass`.
    pub(crate) fn spend(&self, pass: Instant, time: Duration) {
        self.slice.set(self.slice.get().after(pass, time));
    }
}

#[derive(Default)]
pub(crate) struct Users {
    all: HashMap<(u32, bool), Weak<User>>,
    /// All the time that has been put down to any user.
    pub(crate) measured: Duration,
}

impl Users {
    /// Whether this user's work must wait for a later pass.
    #[inline]
    pub(crate) fn is_resting(&self, user: &User, now: Instant) -> bool {
        // With nobody else to serve, a rest would be a waste.
        user.is_timed && user.slice.get().is_overrun(now) && self.are_several()
    }

    pub(crate) fn are_several(&self) -> bool {
        self.all.values().filter(|user| user.strong_count() != 0).nth(1).is_some()
    }

    pub(crate) fn find_or_add(&mut self, account: Arc<Account>, now: Instant) -> Rc<User> {
        let key = (account.user, account.is_trusted);
        self.all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let user =
                Rc::new(User { is_timed: !account.is_trusted, account, slice: Slice::new(now).into() });
            self.all.retain(|_, user| user.strong_count() != 0);
            self.all.insert(key, Rc::downgrade(&user));
            user
        })
    }
}

#[cfg(test)]
mod tests {
    use tasio_slowpath::{Config, SlowPath};

    use super::*;
    use crate::machine::Machine;
    use crate::netlink::Netlink;

    #[test]
    fn a_user_who_overruns_a_turn_rests_for_as_long_unless_alone() {
        let mut paths = SlowPath::new(Config::default(), Machine::new(Netlink::open().unwrap(), None));
        let (mut users, pass) = (Users::default(), Instant::now());
        let [hog, other] = [1, 2].map(|id| users.find_or_add(paths.env.accounts.account(id), pass));
        hog.spend(pass, SLICE);
        assert!(!users.is_resting(&hog, pass));
        hog.spend(pass, 9 * SLICE);
        let resting = |slices| users.is_resting(&hog, pass + SLICE * slices);
        assert_eq!([0, 18, 19].map(resting), [true, true, false]);
        assert!(!users.is_resting(&other, pass));
        drop(other);
        assert!(!resting(0));
    }
}
