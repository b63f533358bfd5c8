//! Shares the service's thread among the users who are attached.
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

/// A user with a process attached.
pub(crate) struct User {
    pub(crate) account: Arc<Account>,
    /// Whether the user is held to a slice.
    pub(crate) is_timed: bool,
    /// The last pass in which the user had work, by its time, and how long that work took.
    spent: Cell<(Instant, Duration)>,
    rests_until: Cell<Instant>,
}

impl User {
    /// Notes work that was done in the pass that began at `pass`.
    pub(crate) fn spend(&self, pass: Instant, time: Duration) {
        let (then, earlier) = self.spent.get();
        let spent = if then == pass { earlier + time } else { time };
        self.spent.set((pass, spent));
        if spent > SLICE {
            self.rests_until.set(pass + spent + (spent - SLICE));
        }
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
        user.is_timed && now < user.rests_until.get() && self.are_several()
    }

    pub(crate) fn are_several(&self) -> bool {
        self.all.values().filter(|user| user.strong_count() != 0).nth(1).is_some()
    }

    pub(crate) fn find_or_add(&mut self, account: Arc<Account>, now: Instant) -> Rc<User> {
        let key = (account.user, account.is_trusted);
        self.all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let user = Rc::new(User {
                is_timed: !account.is_trusted,
                account,
                spent: (now, Duration::ZERO).into(),
                rests_until: now.into(),
            });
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
