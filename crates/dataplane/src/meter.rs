//! How hard one thread works, and for which queues.

use std::time::Duration;

use tasio_fastpath::Instant;

use crate::flows::FlowCounters;
use crate::shard::QueueId;

/// How often a thread that has work reports its load.
pub const TICK: Duration = Duration::from_millis(10);

/// One thread's load over one tick.
#[derive(Clone, Default)]
pub struct LoadSample {
    /// The part of the time that went on work.
    pub busy: f64,
    /// How long that work had been waiting, on average.
    pub delay: Duration,
    /// The totals of each shard that it has now.
    pub shards: Vec<(QueueId, FlowCounters)>,
}

/// Adds up one thread's work.
#[derive(Default)]
pub struct Meter {
    /// When this tick began. An idle thread has none.
    began: Option<Instant>,
    busy: Duration,
    /// The sum of each piece of work's length times its delay, in seconds squared.
    waited: f64,
    /// Since when every pass has had a full burst. No device says how long a frame has waited, but it is no longer than this.
    backlog_since: Option<Instant>,
}

impl Meter {
    /// Notes whether the pass that began at `now` has taken a full burst from some queue.
    #[inline]
    pub fn note_backlog(&mut self, has_backlog: bool, now: Instant) {
        self.backlog_since = has_backlog.then(|| self.backlog_since.unwrap_or(now));
    }

    /// Work that began at `now` has taken this long.
    #[inline]
    pub fn note_work(&mut self, time: Duration, now: Instant) {
        self.began.get_or_insert(now);
        self.busy += time;
        if let Some(since) = self.backlog_since {
            self.waited += time.as_secs_f64() * (now - since).as_secs_f64();
        }
    }

    /// When the tick ends.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.began.map(|began| began + TICK)
    }

    /// Ends the tick if it is due, with a sample that has no shards yet. If it had no work, no further tick begins until there
    /// is some.
    #[inline]
    pub fn poll_sample(&mut self, now: Instant) -> Option<LoadSample> {
        let began = self.began.filter(|&began| began + TICK <= now)?;
        let busy = std::mem::take(&mut self.busy);
        self.began = (!busy.is_zero()).then_some(now);
        Some(LoadSample {
            busy: busy.div_duration_f64(now - began).min(1.0),
            delay: Duration::try_from_secs_f64(std::mem::take(&mut self.waited) / busy.as_secs_f64())
                .unwrap_or_default(),
            shards: Vec::new(),
        })
    }
}
