//! How long a process is willing to wait for peers that it does not trust.
//!
//! A few steps of a splice wait for the peer, or for what shared memory says is another holder. An honest peer makes
//! those waits rare and short. A stranger that makes them add up is *shunned*: nothing waits for it, and its connections
//! go back to the kernel, until it has been quiet for long enough.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use tasio_queues::control::{Audience, Party};

/// A stranger may take one part in this many of the process's time, after a first allowance.
const SHARE: u32 = 1000;
const ALLOWANCE: Duration = Duration::from_millis(50);
/// The most that one wait counts for. An honest peer that is idle can cause a long one.
const MAX_CHARGE: Duration = Duration::from_millis(100);
const FOR_GOOD: Duration = Duration::from_secs(1 << 32);

/// For each stranger, the time until which its waits have been paid for. It is only ever tried, since a forked child
/// may find it locked for good.
#[derive(Default)]
pub(crate) struct Strangers(Mutex<Vec<(Party, Instant)>>);

/// A user can make any number of containers, and is one stranger in them all. Only root's are each on their own.
fn key(audience: Audience) -> Option<Party> {
    let Audience::Stranger(party) = audience else { return None };
    Some(if party.user == 0 { party } else { Party { container: 0, ..party } })
}

impl Strangers {
    fn add_debt(&self, audience: Audience, debt: Duration) {
        let Some((party, mut debts)) = key(audience).zip(self.0.try_lock().ok()) else { return };
        let now = Instant::now();
        debts.retain(|&(_, paid_until)| paid_until > now);
        match debts.iter_mut().find(|(debtor, _)| *debtor == party) {
            Some((_, paid_until)) => *paid_until = (*paid_until + debt).min(now + FOR_GOOD),
            None => debts.push((party, now + debt)),
        }
    }

    /// Notes a wait that these peers may have caused.
    pub(crate) fn charge(&self, audience: Audience, wait: Duration) {
        self.add_debt(audience, wait.min(MAX_CHARGE) * SHARE);
    }

    /// Shuns them for good.
    pub(crate) fn ban(&self, audience: Audience) {
        self.add_debt(audience, FOR_GOOD);
    }

    pub(crate) fn shuns(&self, audience: Audience) -> bool {
        let Some((party, debts)) = key(audience).and_then(|party| Some((party, self.0.try_lock().ok()?)))
        else {
            return false;
        };
        debts
            .iter()
            .any(|&(debtor, paid_until)| debtor == party && paid_until > Instant::now() + ALLOWANCE * SHARE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stranger(user: u32, container: u64) -> Audience {
        Audience::Stranger(Party { user, container })
    }

    #[test]
    fn waits_add_up_for_a_user_in_all_their_containers_and_for_root_in_each() {
        let strangers = Strangers::default();
        for container in 0..3 {
            assert!(!strangers.shuns(stranger(5, 9)));
            strangers.charge(stranger(5, container), ALLOWANCE * 9 / 20);
        }
        strangers.ban(stranger(0, 1));
        strangers.ban(Audience::Trusted);
        let audiences = [stranger(5, 9), stranger(6, 0), stranger(0, 1), stranger(0, 2), Audience::Trusted];
        assert_eq!(audiences.map(|audience| strangers.shuns(audience)), [true, false, true, false, false]);
    }
}
