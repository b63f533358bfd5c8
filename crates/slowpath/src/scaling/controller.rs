//! How many cores the load needs, and at what speed.
//!
//! The choices form levels: no CPU to itself, then one core, two and so on at the lowest speed, and
//! then all of them at each higher speed. The controller goes up a level when little is idle or work is
//! waiting, and comes down one when the recent peak would leave room to spare there.

use std::collections::VecDeque;
use std::time::Duration;

use tasio_fastpath::Instant;

use crate::config::Scaling;

/// The weight of a new tick in a smoothed load.
pub(super) const SMOOTHING: f64 = 0.3;

/// The peak is taken over this many ticks.
const WINDOW: usize = 30;

/// After a change, the load takes this many ticks to show its effect.
const SETTLING: u32 = 4;

/// Work must have been waiting for this many ticks in a row. One could be the scheduler's doing.
const DELAYED: u32 = 3;

/// With less than this much of a core to do, the service needs no CPU to itself. It claims one at twice that.
const NEGLIGIBLE: f64 = 0.05;

/// The thresholds are closer together than a load's noise. So a step down waits for the back-off, unless
/// `CLEAR_FALL` of a core would be left spare. A step that had to be undone doubles the back-off, within these
/// bounds, and is not tried again during it unless the load falls by `CLEAR_FALL`.
const CLEAR_FALL: f64 = 0.25;
const BACKOFF: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(32)];

/// What the load needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allotment {
    /// How many CPUs, counted from the first. With none, the first core still runs, on a share of its CPU.
    pub cores: u8,
    /// One of the [speeds](Scaling::speeds), if there are any.
    pub speed: Option<u32>,
}

/// The last step down.
#[derive(Clone, Copy)]
struct StepDown {
    to: usize,
    when: Instant,
    /// The peak that seemed to allow it, in cores at the slowest speed.
    peak: f64,
    /// When it was undone.
    undone: Option<Instant>,
}

pub(super) struct Controller {
    pub(super) scaling: Scaling,
    /// The fewest cores that the queues can be divided among, whatever time is idle.
    pub(super) fewest_cores: u8,
    level: usize,
    /// The smoothed load at each of the last ticks, in cores at the slowest speed.
    loads: VecDeque<f64>,
    settled: u32,
    delayed: u32,
    /// When the level below last had too little room.
    needed: Instant,
    step_down: Option<StepDown>,
    backoff: Duration,
}

impl Controller {
    pub(super) fn new(scaling: Scaling) -> Self {
        Self {
            scaling,
            fewest_cores: 0,
            level: 0,
            loads: VecDeque::with_capacity(WINDOW),
            settled: SETTLING,
            delayed: 0,
            needed: Instant::default(),
            step_down: None,
            backoff: BACKOFF[0],
        }
    }

    pub(super) fn allotment(&self) -> Allotment {
        self.allotment_at(self.level)
    }

    fn allotment_at(&self, level: usize) -> Allotment {
        let cores = self.scaling.cores.get().min(level.try_into().unwrap_or(u8::MAX));
        Allotment { cores, speed: self.scaling.speeds.get(level - usize::from(cores)).copied() }
    }

    /// How many times the slowest speed a level has.
    fn pace(&self, level: usize) -> f64 {
        let speeds = self.allotment_at(level).speed.zip(self.scaling.speeds.first());
        speeds.map_or(1.0, |(speed, &slowest)| f64::from(speed) / f64::from(slowest.max(1)))
    }

    /// How many cores this load would leave idle at a level.
    fn idle(&self, level: usize, load: f64) -> f64 {
        f64::from(self.allotment_at(level).cores) - load / self.pace(level)
    }

    /// Whether further ticks with no load would change nothing.
    pub(super) fn is_at_rest(&self) -> bool {
        self.level == 0 && self.loads.back().is_none_or(|&load| load < NEGLIGIBLE / 10.0)
    }

    /// Takes one tick's busy cores, and the longest that work waited on any.
    pub(super) fn handle_tick(&mut self, busy: f64, delay: Duration, now: Instant) {
        let before = self.loads.back().copied().unwrap_or(0.0);
        let load = before + (busy * self.pace(self.level) - before) * SMOOTHING;
        if self.loads.len() == WINDOW {
            self.loads.pop_front();
        }
        self.loads.push_back(load);
        self.settled = self.settled.saturating_add(1);
        self.delayed = if delay > self.scaling.delay { self.delayed.saturating_add(1) } else { 0 };
        let peak = self.loads.iter().copied().fold(0.0, f64::max);
        if self.room_below(peak) <= 0.0 {
            self.needed = now;
        }
        if self.settled >= SETTLING && self.needs_more(load) {
            self.climb(now);
        } else if self.can_do_with_less(peak, now) {
            self.level -= 1;
            self.step_down = Some(StepDown { to: self.level, when: now, peak, undone: None });
        }
    }

    fn needs_more(&self, load: f64) -> bool {
        let top = usize::from(self.scaling.cores.get()) + self.scaling.speeds.len().saturating_sub(1);
        let idle = self.idle(self.level, load);
        let cores = f64::from(self.allotment().cores);
        // Work that waits while cores are idle is in the wrong place, or is held up by something else.
        let is_queueing = self.delayed >= DELAYED && idle <= self.scaling.remove_above.min(cores / 2.0);
        let is_cramped = self.allotment().cores < self.fewest_cores.min(self.scaling.cores.get());
        match self.level {
            0 => load > 2.0 * NEGLIGIBLE,
            level => level < top && (idle < self.scaling.add_below || is_queueing || is_cramped),
        }
    }

    fn climb(&mut self, now: Instant) {
        let last = self.step_down.as_mut();
        if let Some(step_down) = last.filter(|last| last.to == self.level && last.undone.is_none()) {
            let was_soon = now - step_down.when < self.backoff;
            self.backoff = if was_soon { (self.backoff * 2).min(BACKOFF[1]) } else { BACKOFF[0] };
            step_down.undone = was_soon.then_some(now);
        }
        self.level += 1;
        self.settled = 0;
        self.delayed = 0;
    }

    fn can_do_with_less(&self, peak: f64, now: Instant) -> bool {
        let is_too_soon = |step_down: StepDown| {
            step_down.to + 1 == self.level
                && step_down.undone.is_some_and(|then| now - then < self.backoff)
                && peak > (step_down.peak - CLEAR_FALL).max(step_down.peak / 2.0)
        };
        let room = self.room_below(peak);
        let has_lasted = now - self.needed >= self.backoff;
        let is_sure = room > CLEAR_FALL || has_lasted || self.level == 1;
        room > 0.0 && is_sure && self.settled as usize >= WINDOW && !self.step_down.is_some_and(is_too_soon)
    }

    /// By how much of a core this load is under the threshold for a step down.
    fn room_below(&self, load: f64) -> f64 {
        match self.level {
            0 => 0.0,
            1 => NEGLIGIBLE - load,
            level if level <= self.fewest_cores.min(self.scaling.cores.get()).into() => 0.0,
            level => self.idle(level - 1, load) - (self.scaling.remove_above - 1.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use tasio_dataplane::TICK;

    use super::*;

    struct Bench {
        controller: Controller,
        now: Instant,
        changes: u32,
    }

    impl Bench {
        fn new(cores: u8, speeds: &[u32]) -> Self {
            let scaling = Scaling { speeds: speeds.into(), ..Scaling::new(cores.try_into().unwrap(), cores) };
            Self { controller: Controller::new(scaling), now: Instant(0), changes: 0 }
        }

        /// `load` gives the work there is at the slowest speed, and its delay, from the tick and the cores.
        fn run(&mut self, ticks: u32, load: impl Fn(u32, u8) -> (f64, Duration)) -> Allotment {
            for tick in 0..ticks {
                let before = self.controller.allotment();
                let (work, delay) = load(tick, before.cores);
                let busy =
                    (work / self.controller.pace(self.controller.level)).min(before.cores.max(1).into());
                self.now = self.now + TICK;
                self.controller.handle_tick(busy, delay, self.now);
                self.changes += u32::from(self.controller.allotment() != before);
            }
            self.controller.allotment()
        }

        fn hold(&mut self, ticks: u32, work: f64) -> Allotment {
            self.run(ticks, |_, _| (work, Duration::ZERO))
        }
    }

    #[test]
    fn cores_come_below_a_fifth_idle_and_go_above_one_and_a_quarter() {
        let mut bench = Bench::new(16, &[]);
        let cores =
            [0.02, 0.79, 0.81, 4.79, 4.81, 4.76, 4.74, 20.0, 0.0].map(|work| bench.hold(300, work).cores);
        assert_eq!(cores, [0, 1, 2, 5, 6, 6, 5, 16, 0]);
        assert!(bench.controller.is_at_rest());
    }

    #[test]
    fn queues_that_cannot_be_divided_evenly_keep_a_core_that_idle_time_would_not() {
        let mut bench = Bench::new(4, &[]);
        let cores = [4, 3].map(|fewest| {
            bench.controller.fewest_cores = fewest;
            bench.hold(600, 2.2).cores
        });
        assert_eq!(cores, [4, 3]);
    }

    #[test]
    fn all_cores_are_given_back_within_six_tenths_of_a_second() {
        let mut bench = Bench::new(16, &[]);
        assert_eq!([bench.hold(200, 15.0).cores, bench.hold(60, 0.0).cores], [16, 0]);
    }

    #[test]
    fn lasting_delay_adds_a_core_unless_they_are_mostly_idle() {
        let cores = |work, every| {
            let delay = |tick: u32| Duration::from_millis(tick.is_multiple_of(every).into());
            Bench::new(2, &[]).run(25, |tick, _| (work, delay(tick))).cores
        };
        assert_eq!([cores(0.6, 1), cores(0.6, 2), cores(0.3, 1)], [2, 1, 1]);
    }

    #[test]
    fn a_load_that_is_lighter_on_two_cores_than_on_one_makes_ever_fewer_changes() {
        let mut bench = Bench::new(2, &[]);
        bench.run(6000, |_, cores| (if cores < 2 { 0.9 } else { 0.7 }, Duration::ZERO));
        assert!(bench.changes <= 12, "{} changes in a minute", bench.changes);
        assert_eq!(bench.hold(60, 0.2).cores, 1);
    }

    #[test]
    fn noise_around_a_threshold_changes_nothing_twice() {
        let mut bench = Bench::new(8, &[]);
        bench.run(6000, |tick, _| (2.78 + 0.3 * f64::from(tick * tick % 97).sin(), Duration::ZERO));
        assert_eq!(bench.changes, 4);
    }

    #[test]
    fn speed_rises_only_once_every_core_is_in_use_and_falls_first() {
        let mut bench = Bench::new(2, &[1000, 1500, 3000]);
        let steps = [0.5, 1.5, 2.2, 5.0, 2.2, 1.5, 0.5].map(|work| bench.hold(300, work));
        let expected = [(1, 1000), (2, 1000), (2, 1500), (2, 3000), (2, 1500), (2, 1000), (1, 1000)];
        assert_eq!(steps.map(|step| (step.cores, step.speed.unwrap())), expected);
    }
}
