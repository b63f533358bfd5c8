//! Choosing the call sites that elide, by trying another choice now and then and comparing what the process costs.
//!
//! The measure is the whole process's time for each byte that the program asks to have moved. So it includes faults,
//! the handler, caches and other threads' TLBs, and by the elapsed time a peer or a service that has been slowed down.
//! Nothing here reads a clock. Times are in nanoseconds.

use super::sites::Sites;

const MILLISECOND: u64 = 1_000_000;
/// Epochs start at a millisecond, so that a short program is decided quickly, and double with each trial up to this.
const LONGEST_EPOCH: u64 = 16 * MILLISECOND;
/// A choice is judged by its last so many epochs. Their median ignores a preemption or an idle spell.
const SAMPLES: usize = 7;
/// The first trial comes after this many epochs. A program that makes few large copies never gets a thread.
const FIRST_SAMPLES: usize = 3;
/// The epochs that pass before a choice is measured, if it elides more than the last one, and if it elides less.
/// Making spans pays only once their buffers are used again.
const SETTLING_UP: usize = 12;
const SETTLING_DOWN: usize = 1;
/// Before those, up to this many are left out while spans are being filled, which would make real copies look dear.
const MOST_SKIPPED: usize = 128;
/// A choice must take this many percent less CPU time than another to count as better.
const LEAST_GAIN: u64 = 3;
/// At this many percent above the price of real copies, elision is put on trial without delay.
const ALARM: u64 = 25;
/// After a trial the process uses this many times what that is taken to have cost, or else rests for the longest time.
const REST_FACTOR: u64 = 128;
const LONGEST_REST: u64 = 60_000 * MILLISECOND;

/// What the process has spent on some work.
#[derive(Clone, Copy)]
pub(super) struct Epoch {
    pub(super) cpu_time: u64,
    pub(super) elapsed: u64,
    pub(super) bytes: u64,
    /// Whether some of the time went into filling spans, so that copies could be real again.
    pub(super) has_given_up: bool,
}

impl Epoch {
    /// A price is a time for each MiB.
    fn price(&self, time: u64) -> u64 {
        time.saturating_mul(1 << 10) / (self.bytes >> 10).max(1)
    }

    fn time_at(&self, price: u64) -> u64 {
        price.saturating_mul(self.bytes >> 10) >> 10
    }
}

/// The prices of the latest epochs, by one clock.
#[derive(Clone, Copy)]
struct Prices {
    latest: [u64; SAMPLES],
    count: usize,
}

impl Prices {
    const NONE: Self = Self { latest: [0; SAMPLES], count: 0 };

    fn add(&mut self, price: u64) {
        self.latest[self.count % SAMPLES] = price;
        self.count += 1;
    }

    fn percentile(mut self, percent: usize) -> u64 {
        let prices = &mut self.latest[..self.count.clamp(1, SAMPLES)];
        prices.sort_unstable();
        prices[prices.len() * percent / 100]
    }

    fn median(self) -> u64 {
        self.percentile(50)
    }

    fn are_below(self, other: Self) -> bool {
        self.median() < other.median() / 100 * (100 - LEAST_GAIN)
    }

    /// Whether nearly all of them are below nearly all of the others, which noise seldom brings about.
    fn are_clearly_below(self, other: Self) -> bool {
        self.percentile(70) < other.percentile(25) / 100 * (100 - LEAST_GAIN)
    }
}

/// What the latest epochs under one choice have cost.
#[derive(Clone, Copy)]
struct Samples {
    cpu: Prices,
    elapsed: Prices,
}

impl Samples {
    const NONE: Self = Self { cpu: Prices::NONE, elapsed: Prices::NONE };

    fn add(&mut self, epoch: &Epoch) {
        self.cpu.add(epoch.price(epoch.cpu_time));
        self.elapsed.add(epoch.price(epoch.elapsed));
    }

    /// Elapsed time also follows the load that is offered, so only a clear loss of it counts.
    fn is_better_than(&self, other: &Self) -> bool {
        self.cpu.are_below(other.cpu) && !other.elapsed.are_clearly_below(self.elapsed)
    }
}

/// Another choice, while it is being tried.
#[derive(Clone, Copy)]
struct Trial {
    challenger: Sites,
    /// Those of the standing choice, from just before.
    baseline: Samples,
    /// The CPU time that the trial has taken, and what the baseline would have.
    spent: u64,
    expected: u64,
    /// How many epochs have been left out, and what they took beyond the baseline.
    skipped: usize,
    spent_on_skipped: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Trials {
    /// The standing choice.
    chosen: Sites,
    trial: Option<Trial>,
    samples: Samples,
    /// The price of real copies, when it was last measured.
    plain_price: u64,
    epoch_length: u64,
    /// The CPU time that must be used before the next trial, and the time that must pass if it is not.
    rest: (u64, u64),
    /// How many trials have ended.
    finished: u32,
}

impl Trials {
    pub(super) const fn new() -> Self {
        Self {
            chosen: Sites::NONE,
            trial: None,
            samples: Samples::NONE,
            plain_price: 0,
            epoch_length: MILLISECOND,
            rest: (0, 0),
            finished: 0,
        }
    }

    /// The sites that elide just now.
    pub(super) fn enabled(&self) -> Sites {
        self.trial.as_ref().map_or(self.chosen, |trial| trial.challenger)
    }

    /// Whether all copies are real, and not merely for a comparison.
    pub(super) fn is_resting(&self) -> bool {
        self.chosen == Sites::NONE && self.trial.is_none()
    }

    /// The least time that the next epoch should last.
    pub(super) fn epoch_length(&self) -> u64 {
        self.epoch_length
    }

    /// For how long there is nothing to measure, since all copies are real and the next trial is not near.
    pub(super) fn dormancy(&self) -> u64 {
        if self.is_resting() { self.rest.0.min(self.rest.1) } else { 0 }
    }

    /// Takes in an epoch that has just ended, in which the `seen` sites were in use.
    pub(super) fn handle_epoch(&mut self, epoch: &Epoch, seen: Sites) {
        self.rest = (self.rest.0.saturating_sub(epoch.cpu_time), self.rest.1.saturating_sub(epoch.elapsed));
        if let Some(trial) = self.trial.take() {
            return self.continue_trial(trial, epoch);
        }
        self.samples.add(epoch);
        if self.dormancy() != 0 {
            self.samples = Samples::NONE;
        }
        if let Some(challenger) = self.due_challenger(seen) {
            let baseline = std::mem::replace(&mut self.samples, Samples::NONE);
            self.trial =
                Some(Trial { challenger, baseline, spent: 0, expected: 0, skipped: 0, spent_on_skipped: 0 });
        }
    }

    /// The trials are of all sites against none. After every other one, a single site has a trial.
    fn due_challenger(&self, seen: Sites) -> Option<Sites> {
        if self.samples.cpu.count < if self.finished == 0 { FIRST_SAMPLES } else { SETTLING_UP + SAMPLES } {
            return None;
        }
        let site = seen.in_turn(self.finished / 2).filter(|&site| self.finished % 2 == 1 && site != seen);
        if self.chosen == Sites::NONE {
            return Some(site.map_or(Sites::ALL, |site| Sites::ALL.toggled(site)));
        }
        let is_rested = self.rest.0 == 0 || self.rest.1 == 0;
        let is_alarming = self.samples.cpu.median() / (100 + ALARM) > self.plain_price / 100;
        if is_rested || is_alarming { Some(Sites::NONE) } else { site.map(|site| self.chosen.toggled(site)) }
    }

    fn continue_trial(&mut self, mut trial: Trial, epoch: &Epoch) {
        let expected = epoch.time_at(trial.baseline.cpu.median());
        let allowance = expected.max(self.epoch_length).saturating_mul(SETTLING_UP as u64);
        // One epoch may hold any amount of other work, and so must not end a trial by itself.
        let spent = epoch.cpu_time.min(expected + allowance / 2);
        if epoch.has_given_up && trial.skipped < MOST_SKIPPED {
            trial.skipped += 1;
            trial.spent_on_skipped += spent.saturating_sub(expected);
            self.trial = Some(trial);
            return;
        }
        self.samples.add(epoch);
        trial.spent += spent;
        trial.expected += expected;
        let elides_more = trial.challenger.contains(self.chosen);
        if trial.spent > trial.expected + allowance {
            self.finish(&trial, false);
        } else if self.samples.cpu.count < SAMPLES + if elides_more { SETTLING_UP } else { SETTLING_DOWN } {
            self.trial = Some(trial);
        } else if trial.challenger == Sites::NONE {
            // Elision has to prove its gain each time.
            self.finish(&trial, !trial.baseline.is_better_than(&self.samples));
        } else {
            // One site's part is often smaller than the noise.
            let is_sure =
                self.chosen == Sites::NONE || self.samples.cpu.are_clearly_below(trial.baseline.cpu);
            self.finish(&trial, is_sure && self.samples.is_better_than(&trial.baseline));
        }
    }

    fn finish(&mut self, trial: &Trial, has_won: bool) {
        let cost = trial.spent.abs_diff(trial.expected) + trial.spent_on_skipped;
        if trial.challenger == Sites::NONE {
            self.plain_price = self.samples.cpu.median();
        }
        let rest = match (self.chosen, trial.challenger) {
            // A program gets quicker as it warms up, which favours the later choice. So a gain is checked at once.
            (Sites::NONE, _) if has_won => Some(0),
            (_, Sites::NONE) if !has_won && trial.baseline.cpu.are_clearly_below(self.samples.cpu) => {
                Some(cost)
            }
            (_, Sites::NONE) if !has_won => Some(trial.spent / 32 + trial.spent_on_skipped),
            // Noise can hide what it has cost to make spans.
            (Sites::NONE, _) | (_, Sites::NONE) => Some(cost.max(trial.spent / 8)),
            _ => None,
        };
        if let Some(cost) = rest {
            self.rest = (cost.saturating_mul(REST_FACTOR), LONGEST_REST);
        }
        if has_won {
            self.chosen = trial.challenger;
        }
        if !has_won || self.chosen == Sites::NONE {
            self.samples = Samples::NONE;
        }
        self.epoch_length = (2 * self.epoch_length).min(LONGEST_EPOCH);
        self.finished = self.finished.wrapping_add(1).max(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1000 * MILLISECOND;
    /// The price of an epoch in which spans are given up.
    const FILLING: u64 = 901;

    /// A simulated program that is always busy.
    struct Program {
        trials: Trials,
        sites: Sites,
        now: u64,
        random: u64,
    }

    impl Program {
        fn new(sites: Sites) -> Self {
            Self { trials: Trials::new(), sites, now: 0, random: 1 }
        }

        /// Up to a tenth either way, and now and then a preemption.
        fn noise(&mut self) -> u64 {
            self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let random = self.random >> 33;
            if random.is_multiple_of(50) { 400 } else { 90 + random % 21 }
        }

        /// Runs for `seconds`. `prices` gives the CPU time and the elapsed time under a choice, in percent of those
        /// with real copies. The result is the mean of each, without the noise.
        fn run(&mut self, seconds: u64, mut prices: impl FnMut(Sites) -> [u64; 2]) -> [u64; 2] {
            let end = self.now + seconds * SECOND;
            let mut totals = [0; 2];
            let mut total_bytes = 0;
            while self.now < end {
                let [cpu, wall] = prices(self.trials.enabled());
                let elapsed = self.trials.epoch_length();
                let bytes = elapsed * 100_000 / wall / self.noise();
                self.now += elapsed;
                self.trials.handle_epoch(
                    &Epoch { cpu_time: elapsed * cpu / wall, elapsed, bytes, has_given_up: cpu == FILLING },
                    self.sites,
                );
                totals = [totals[0] + cpu * bytes, totals[1] + wall * bytes];
                total_bytes += bytes;
            }
            totals.map(|total| total / total_bytes)
        }
    }

    fn when_eliding(prices: [u64; 2]) -> impl Fn(Sites) -> [u64; 2] {
        move |enabled| if enabled == Sites::NONE { [100, 100] } else { prices }
    }

    #[test]
    fn a_gain_is_taken_within_the_first_second() {
        let [cpu, _] = Program::new(Sites::SEND).run(1, when_eliding([50, 50]));
        assert!(cpu <= 52, "{cpu}");
    }

    #[test]
    fn a_loss_of_any_size_costs_little() {
        for price in [104, 110, 130, 200, 1000] {
            let [cpu, _] = Program::new(Sites::SEND).run(100, when_eliding([price, price]));
            assert!(cpu <= 101, "{price}: {cpu}");
        }
    }

    #[test]
    fn a_saving_that_slows_the_peer_down_is_given_up() {
        let [_, elapsed] = Program::new(Sites::SEND).run(100, when_eliding([60, 125]));
        assert!(elapsed <= 102, "{elapsed}");
    }

    #[test]
    fn a_saving_is_taken_though_the_load_sets_the_rate() {
        let [cpu, _] = Program::new(Sites::SEND).run(100, when_eliding([60, 100]));
        assert!(cpu <= 63, "{cpu}");
    }

    #[test]
    fn a_site_that_loses_is_left_out_and_one_that_gains_is_kept() {
        for loss in [20, 80] {
            let prices = |enabled: Sites| {
                let gain = 40 * u64::from(enabled.contains(Sites::SEND));
                [100 + loss * u64::from(enabled.contains(Sites::RECEIVE)) - gain; 2]
            };
            let mut program = Program::new(Sites::SEND.toggled(Sites::RECEIVE));
            program.run(60, prices);
            let [cpu, _] = program.run(100, prices);
            assert!(cpu <= 62, "{loss}: {cpu}");
        }
    }

    #[test]
    fn a_gain_that_turns_into_a_loss_is_given_up_at_once_and_taken_again_when_it_returns() {
        let mut program = Program::new(Sites::SEND);
        program.run(100, when_eliding([50, 50]));
        program.run(1, when_eliding([500, 500]));
        assert!(program.trials.is_resting());
        program.run(61, when_eliding([50, 50]));
        assert_eq!(program.trials.chosen, Sites::ALL);
    }

    #[test]
    fn a_slow_start_is_not_taken_for_a_gain() {
        let mut epochs = 0;
        let [cpu, _] = Program::new(Sites::SEND).run(2, |enabled| {
            epochs += 1;
            if epochs < 6 { [500; 2] } else { when_eliding([130; 2])(enabled) }
        });
        assert!(cpu <= 103, "{cpu}");
    }

    #[test]
    fn the_cost_of_leaving_is_not_taken_for_a_gain() {
        let mut program = Program::new(Sites::SEND);
        program.run(10, when_eliding([50, 50]));
        let mut epochs_off = 0;
        program.run(2, |enabled| {
            epochs_off += u32::from(enabled == Sites::NONE);
            if enabled == Sites::NONE && epochs_off < 30 {
                [FILLING; 2]
            } else {
                when_eliding([140; 2])(enabled)
            }
        });
        assert!(program.trials.is_resting());
    }

    #[test]
    fn a_gain_that_takes_long_to_build_up_is_found() {
        let mut epochs_on = 0;
        let mut program = Program::new(Sites::SEND);
        program.run(30, |enabled| {
            epochs_on = if enabled == Sites::NONE { 0 } else { epochs_on + 1 };
            when_eliding([if epochs_on < 10 { 250 } else { 50 }; 2])(enabled)
        });
        assert_eq!(program.trials.chosen, Sites::ALL);
    }
}
