//! How hard one core works, and for which groups.

use std::time::Duration;

use tasio_fastpath::{BURST, Instant, SegmentCounters};
use tasio_wire::FlowGroup;

/// How often a core that has work says so, and the controller looks.
pub(super) const TICK: Duration = Duration::from_millis(10);

/// One tick of one core.
#[derive(Clone)]
pub(super) struct Reading {
    /// The part of the time that went on work.
    pub(super) busy: f64,
    /// How long that work had been waiting, on average.
    pub(super) delay: Duration,
    /// The frames that came from the core's queue, by group.
    pub(super) frames: [u32; FlowGroup::COUNT],
    /// These two are not for the tick, but as they stand.
    pub(super) counters: SegmentCounters,
    pub(super) flows: usize,
}

impl Default for Reading {
    fn default() -> Self {
        let frames = [0; FlowGroup::COUNT];
        Self { busy: 0.0, delay: Duration::ZERO, frames, counters: SegmentCounters::default(), flows: 0 }
    }
}

pub(super) struct Meter {
    /// When this tick began. An idle core has none.
    began: Option<Instant>,
    busy: Duration,
    /// The sum of each piece of work's length times its delay, in seconds squared.
    waited: f64,
    frames: [u32; FlowGroup::COUNT],
    /// Since when the queue has given only full bursts. No device says how long a frame has waited,
    /// but it is no longer than this.
    backlog_since: Option<Instant>,
    /// The age of the mail that is being worked on.
    mail_age: Duration,
}

impl Meter {
    pub(super) fn new() -> Self {
        Self {
            began: None,
            busy: Duration::ZERO,
            waited: 0.0,
            frames: [0; FlowGroup::COUNT],
            backlog_since: None,
            mail_age: Duration::ZERO,
        }
    }

    #[inline]
    pub(super) fn note_frame(&mut self, group: FlowGroup) {
        self.frames[group.index()] = self.frames[group.index()].saturating_add(1);
    }

    #[inline]
    pub(super) fn note_burst(&mut self, frames: usize, now: Instant) {
        self.backlog_since = (frames >= BURST).then(|| self.backlog_since.unwrap_or(now));
    }

    pub(super) fn note_mail(&mut self, age: Duration) {
        self.mail_age = self.mail_age.max(age);
    }

    /// Work that began at `now` has taken this long.
    #[inline]
    pub(super) fn note_work(&mut self, time: Duration, now: Instant) {
        let delay = std::mem::take(&mut self.mail_age).max(now - self.backlog_since.unwrap_or(now));
        self.began.get_or_insert(now);
        self.busy += time;
        if !delay.is_zero() {
            self.waited += time.as_secs_f64() * delay.as_secs_f64();
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.began.map(|began| began + TICK)
    }

    /// Ends the tick. The first with no work in it is the last.
    pub(super) fn read(&mut self, now: Instant) -> Reading {
        let (busy, length) = (std::mem::take(&mut self.busy), now - self.began.unwrap_or(now));
        self.began = (!busy.is_zero()).then_some(now);
        Reading {
            busy: busy.div_duration_f64(length.max(TICK)).min(1.0),
            delay: Duration::try_from_secs_f64(std::mem::take(&mut self.waited) / busy.as_secs_f64())
                .unwrap_or_default(),
            frames: std::mem::replace(&mut self.frames, [0; FlowGroup::COUNT]),
            ..Reading::default()
        }
    }
}
