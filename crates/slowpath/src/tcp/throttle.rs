//! Limits on the answers that unwanted segments draw.
//!
//! An attacker who can count the answers on his own connection learns what his forged segments have
//! taken from any budget that he shares with the victim (CVE-2016-5696). So all answers that depend
//! on a guess at a connection's numbers come out of that connection's own budget.

use std::time::Duration;

use tasio_fastpath::Instant;

use crate::config::Config;

/// RFC 5961, 7, for each handshake and each connection in TIME-WAIT. A flow has its own in the fast path.
const CHALLENGES: u32 = 10;
const CHALLENGE_PERIOD: Duration = Duration::from_secs(1);

/// Resets for segments that belong to no connection: from this many to three times as many.
const MIN_RESETS: u32 = 500;
const RESET_PERIOD: Duration = Duration::from_millis(10);

/// So many answers in each period.
#[derive(Default)]
pub(crate) struct Throttle {
    left: u32,
    renewal: Instant,
}

impl Throttle {
    fn spend(&mut self, now: Instant, period: Duration, budget: impl FnOnce() -> u32) -> bool {
        if now >= self.renewal {
            *self = Self { left: budget(), renewal: now + period };
        }
        self.left.checked_sub(1).inspect(|&left| self.left = left).is_some()
    }

    /// Whether the connection that has this throttle may answer one more doubtful segment.
    pub(crate) fn allows_challenge(&mut self, now: Instant) -> bool {
        self.spend(now, CHALLENGE_PERIOD, || CHALLENGES)
    }

    /// Whether a segment that belongs to no connection may be answered. That budget has to be
    /// shared, so its size is a new secret in each period, and no count shows what others took.
    pub(crate) fn allows_reset(&mut self, config: &Config, now: Instant) -> bool {
        self.spend(now, RESET_PERIOD, || MIN_RESETS + config.keyed_hash(("resets", now.0)) % (2 * MIN_RESETS))
    }
}
