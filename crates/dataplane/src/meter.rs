//! How hard one core works, and for which groups.

use std::time::Duration;

use tasio_fastpath::{BURST, FastPath, Instant, SegmentCounters};
use tasio_wire::FlowGroup;

/// How often a core that has work reports its load.
pub const TICK: Duration = Duration::from_millis(10);

/// One core's load over one tick.
#[derive(Clone)]
pub struct LoadSample {
    /// The part of the time that went on work.
    pub busy: f64,
    /// How long that work had been waiting, on average.
    pub delay: Duration,
    /// The frames that came from the core's queue, by group.
    pub frames: [u32; FlowGroup::COUNT],
    /// The core's totals since the start.
    pub counters: SegmentCounters,
    /// How many flows it has now.
    pub flows: usize,
}

impl Default for LoadSample {
    fn default() -> Self {
        let frames = [0; FlowGroup::COUNT];
        Self { busy: 0.0, delay: Duration::ZERO, frames, counters: SegmentCounters::default(), flows: 0 }
    }
}

#[derive(Default)]
pub(crate) struct Meter {
    /// When this tick began. An idle core has none.
    began: Option<Instant>,
    busy: Duration,
    /// The sum of each piece of work's length times its delay, in seconds squared.
    waited: f64,
    /// This tick's sample, which so far has only its frames.
    sample: LoadSample,
    /// Since when the queue has given only full bursts. No device says how long a frame has waited,
    /// but it is no longer than this.
    backlog_since: Option<Instant>,
    /// The age of the oldest message that is being worked on.
    message_age: Duration,
}

impl Meter {
    #[inline]
    pub(crate) fn note_frame(&mut self, group: FlowGroup) {
        self.sample.frames[group.index()] = self.sample.frames[group.index()].saturating_add(1);
    }

    #[inline]
    pub(crate) fn note_burst(&mut self, frames: usize, now: Instant) {
        self.backlog_since = (frames >= BURST).then(|| self.backlog_since.unwrap_or(now));
    }

    pub(crate) fn note_messages(&mut self, age: Duration) {
        self.message_age = self.message_age.max(age);
    }

    /// Work that began at `now` has taken this long.
    #[inline]
    pub(crate) fn note_work(&mut self, time: Duration, now: Instant) {
        let delay = std::mem::take(&mut self.message_age).max(now - self.backlog_since.unwrap_or(now));
        self.began.get_or_insert(now);
        self.busy += time;
        if !delay.is_zero() {
            self.waited += time.as_secs_f64() * delay.as_secs_f64();
        }
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.began.map(|began| began + TICK)
    }

    /// Ends the tick. If it had no work, no further tick begins until there is some.
    pub(crate) fn take_sample(&mut self, fast: &FastPath, now: Instant) -> LoadSample {
        let busy = std::mem::take(&mut self.busy);
        let length = now - self.began.unwrap_or(now);
        self.began = (!busy.is_zero()).then_some(now);
        LoadSample {
            busy: busy.div_duration_f64(length.max(TICK)).min(1.0),
            delay: Duration::try_from_secs_f64(std::mem::take(&mut self.waited) / busy.as_secs_f64())
                .unwrap_or_default(),
            counters: fast.counters().clone(),
            flows: fast.flows(),
            ..std::mem::take(&mut self.sample)
        }
    }
}
