//! Which queues to move, to empty the cores that are not needed and to even out those that are.

use tasio_dataplane::QueueId;

use super::Migration;
use super::controller::SMOOTHING;

/// A queue leaves a core only if that is this busy, and this much busier than another.
const WORTH_RELIEVING: f64 = 0.5;
const MIN_GAP: f64 = 0.12;

/// Moving more than half of the gap reverses it. A little more still narrows it, even with noise.
const MAX_OF_GAP: f64 = 0.6;

/// A core that is this busy is keeping work waiting.
const FULL: f64 = 0.95;

#[derive(Clone, Copy, Default)]
struct Queue {
    /// The core that has it, or will once it has moved.
    core: u8,
    is_moving: bool,
    /// Its segments in a tick, smoothed.
    segments: f64,
    /// The share of a core that it is taken to need.
    cost: f64,
}

/// Where the queues are, and the smoothed loads.
pub(super) struct Balance {
    pub(super) busy: Vec<f64>,
    queues: Vec<Queue>,
}

impl Balance {
    /// The first core starts with every queue.
    pub(super) fn new(cores: usize, queues: usize) -> Self {
        Self { busy: vec![0.0; cores], queues: vec![Queue::default(); queues] }
    }

    pub(super) fn handle_tick(&mut self, busy: impl Iterator<Item = f64>, segments: &[u64]) {
        let smooth = |mean: &mut f64, sample: f64| *mean += (sample - *mean) * SMOOTHING;
        self.busy.iter_mut().zip(busy).for_each(|(mean, sample)| smooth(mean, sample));
        let mut of_core = vec![0.0; self.busy.len()];
        for (queue, &count) in self.queues.iter_mut().zip(segments) {
            smooth(&mut queue.segments, count as f64);
            of_core[usize::from(queue.core)] += queue.segments;
        }
        // A core's work is taken to be its queues', in proportion to their segments. The first may also be steering frames,
        // so there a segment is taken to cost no more than the average.
        let average = self.busy.iter().sum::<f64>() / of_core.iter().sum::<f64>().max(1.0);
        for queue in &mut self.queues {
            let core = usize::from(queue.core);
            let each = self.busy[core] / of_core[core].max(1.0);
            queue.cost = queue.segments * if core == 0 { each.min(average) } else { each };
        }
    }

    /// The fewest cores to which the queues can be dealt, the heaviest first, so that no core is full that has several. It
    /// looks no further than one core either side of `active`.
    pub(super) fn fewest_cores(&self, active: u8) -> u8 {
        let mut costs =
            Vec::from_iter(self.queues.iter().map(|queue| queue.cost).filter(|&cost| is_felt(cost)));
        costs.sort_unstable_by(|one, other| other.total_cmp(one));
        let is_enough = |cores: u8| {
            let mut loads = vec![0.0_f64; cores.into()];
            costs.iter().all(|cost| {
                loads.iter_mut().min_by(|one, other| one.total_cmp(other)).is_some_and(|idlest| {
                    *idlest += cost;
                    *idlest < FULL || *idlest <= *cost
                })
            })
        };
        (active - 1..=active).find(|&cores| is_enough(cores)).unwrap_or(active + 1)
    }

    /// The next move for the first `active` cores, which is from then on counted as made.
    pub(super) fn plan(&mut self, active: u8) -> Option<Migration> {
        let load = |core: u8| self.busy[usize::from(core)];
        let to = (0..active).min_by(|&one, &other| load(one).total_cmp(&load(other)))?;
        let settled = || self.queues.iter().enumerate().filter(|(_, queue)| !queue.is_moving);
        let retired = settled().filter(|(_, queue)| queue.core >= active);
        let busiest_after = |queue: &Queue| (load(queue.core) - queue.cost).max(load(to) + queue.cost);
        let relieves = |queue: &Queue| {
            let gap = load(queue.core) - load(to);
            // A full core hides how much it has left undone, so there any move is worth making that fills no other.
            let is_narrowed =
                queue.cost <= gap * MAX_OF_GAP || load(queue.core) >= FULL && load(to) + queue.cost < FULL;
            load(queue.core) >= WORTH_RELIEVING && gap >= MIN_GAP && is_felt(queue.cost) && is_narrowed
        };
        let (index, _) = retired.max_by(|one, other| one.1.cost.total_cmp(&other.1.cost)).or_else(|| {
            settled().filter(|(_, queue)| relieves(queue)).max_by(|(_, one), (_, other)| {
                let by_source = load(one.core).total_cmp(&load(other.core));
                by_source.then(busiest_after(other).total_cmp(&busiest_after(one)))
            })
        })?;
        self.start(index, to)
    }

    /// Any move, for tests.
    pub(super) fn plan_at_random(&mut self, random: u32) -> Option<Migration> {
        let index = (random as usize).checked_rem(self.queues.len())?;
        let step = 1 + (random as usize >> 16).checked_rem(self.busy.len() - 1)?;
        self.start(index, ((usize::from(self.queues[index].core) + step) % self.busy.len()).try_into().ok()?)
    }

    fn start(&mut self, index: usize, to: u8) -> Option<Migration> {
        let queue = &mut self.queues[index];
        let from = std::mem::replace(&mut queue.core, to);
        queue.is_moving = true;
        self.busy[usize::from(from)] = (self.busy[usize::from(from)] - queue.cost).max(0.0);
        self.busy[usize::from(to)] += queue.cost;
        Some(Migration { queue: QueueId(index.try_into().ok()?), from, to })
    }

    pub(super) fn handle_migrated(&mut self, queue: QueueId) {
        self.queues[queue.index()].is_moving = false;
    }

    pub(super) fn is_migrating(&self) -> bool {
        self.queues.iter().any(|queue| queue.is_moving)
    }

    /// Whether the first core has every queue.
    pub(super) fn is_gathered(&self) -> bool {
        self.queues.iter().all(|queue| queue.core == 0)
    }
}

/// Moving a queue that does next to nothing would relieve nothing.
fn is_felt(cost: f64) -> bool {
    cost > 0.01
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs ticks with these segments for each queue, each segment a thousandth of a core. Gives the moves made.
    fn settle(balance: &mut Balance, segments: &[u64], active: u8) -> usize {
        let mut moves = 0;
        for _ in 0..100 {
            let loads = loads(balance, segments);
            balance.handle_tick(loads.iter().map(|load| load.min(1.0)), segments);
            while let Some(plan) = balance.plan(active) {
                balance.handle_migrated(plan.queue);
                moves += 1;
            }
        }
        moves
    }

    fn loads(balance: &Balance, segments: &[u64]) -> Vec<f64> {
        let mut loads = vec![0.0; balance.busy.len()];
        for (queue, &count) in balance.queues.iter().zip(segments) {
            loads[usize::from(queue.core)] += count as f64 / 1e3;
        }
        loads
    }

    #[test]
    fn load_is_spread_over_the_active_cores_and_then_stays_put() {
        let (mut balance, segments) = (Balance::new(16, 64), [21, 183, 62, 114].repeat(16));
        for active in [16, 8] {
            settle(&mut balance, &segments, active);
            let most = loads(&balance, &segments).into_iter().fold(0.0, f64::max);
            assert!(most < (6.1 / f64::from(active) + MIN_GAP).max(WORTH_RELIEVING), "{most} of {active}");
            assert!(balance.queues.iter().all(|queue| queue.core < active));
            assert_eq!(settle(&mut balance, &segments, active), 0);
        }
    }

    #[test]
    fn one_heavy_queue_is_not_passed_back_and_forth_and_needs_one_core() {
        let mut balance = Balance::new(2, 4);
        assert_eq!(settle(&mut balance, &[0, 990, 0, 0], 2), 0);
        assert_eq!(balance.fewest_cores(2), 1);
    }

    #[test]
    fn four_queues_of_over_half_a_core_need_four_cores() {
        let mut balance = Balance::new(4, 4);
        for active in [3, 4] {
            settle(&mut balance, &[550; 4], active);
            assert_eq!(balance.fewest_cores(active), 4);
        }
    }
}
