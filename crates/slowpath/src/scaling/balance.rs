//! Which groups to move, to empty the cores that are not needed and to even out those that are.

use tasio_dataplane::{Groups, Migration};
use tasio_wire::FlowGroup;

use super::controller::SMOOTHING;

/// Groups leave a core only if it is this busy, and this much busier than another.
const WORTH_RELIEVING: f64 = 0.5;
const MIN_GAP: f64 = 0.12;

/// Moving more than half of the gap reverses it. A little more still narrows it, even with noise.
const MAX_OF_GAP: f64 = 0.6;

/// The smoothed loads.
pub(super) struct Balance {
    pub(super) busy: Vec<f64>,
    frames: [f64; FlowGroup::COUNT],
}

impl Balance {
    pub(super) fn new(cores: usize) -> Self {
        Self { busy: vec![0.0; cores], frames: [0.0; FlowGroup::COUNT] }
    }

    pub(super) fn handle_tick(&mut self, busy: impl Iterator<Item = f64>, frames: [u32; FlowGroup::COUNT]) {
        let smooth = |(mean, sample): (&mut f64, f64)| *mean += (sample - *mean) * SMOOTHING;
        self.busy.iter_mut().zip(busy).for_each(smooth);
        self.frames.iter_mut().zip(frames.map(f64::from)).for_each(smooth);
    }

    /// The next move for the first `active` cores, which is from then on counted as made.
    pub(super) fn plan(&mut self, owners: &[u8; FlowGroup::COUNT], active: u8) -> Option<Migration> {
        let by_load =
            |&one: &u8, &other: &u8| self.busy[usize::from(one)].total_cmp(&self.busy[usize::from(other)]);
        let (to, busiest) = ((0..active).min_by(by_load)?, (0..active).max_by(by_load)?);
        let retired = owners.iter().copied().find(|&owner| owner >= active);
        let from = retired.unwrap_or(busiest);
        let [source, target] = [from, to].map(|core| self.busy[usize::from(core)]);
        let total = self.busy.iter().sum::<f64>();
        let (wanted, most) = match retired {
            Some(_) if active == 1 => (f64::INFINITY, f64::INFINITY),
            Some(_) => ((total / f64::from(active) - target).max(MIN_GAP / 2.0), f64::INFINITY),
            None if source < WORTH_RELIEVING || source - target < MIN_GAP => return None,
            None => ((source - target) / 2.0, (source - target) * MAX_OF_GAP),
        };

        // A core's work is taken to be its groups', in proportion to their frames. The first has the
        // slow path's too, so there a frame is taken to cost no more than the average.
        let own = || FlowGroup::all().filter(|group| owners[group.index()] == from);
        let own_frames = own().map(|group| self.frames[group.index()]).sum::<f64>().max(1.0);
        let average =
            if from == 0 { total / self.frames.iter().sum::<f64>().max(1.0) } else { f64::INFINITY };
        let mut costs: Vec<_> = own()
            .map(|group| (self.frames[group.index()] * average.min(source / own_frames), group))
            .collect();
        costs.sort_unstable_by(|one, other| other.0.total_cmp(&one.0));

        let mut moved = 0.0;
        let chosen = costs.into_iter().filter(|&(cost, _)| {
            // Moving a group that does nothing would relieve nothing.
            let is_taken =
                moved < wanted && moved + cost <= most && (retired.is_some() || cost > source / 1000.0);
            moved += if is_taken { cost } else { 0.0 };
            is_taken
        });
        let groups: Groups = chosen.map(|(_, group)| group).collect();
        self.busy[usize::from(from)] -= moved;
        self.busy[usize::from(to)] += moved;
        (groups != Groups::NONE).then_some(Migration { groups, from, to })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs ticks with these frames for each group, each frame a thousandth of a core. Gives the moves made.
    fn settle(owners: &mut [u8; 128], frames: [u32; 128], active: u8) -> usize {
        let (mut balance, mut moves) = (Balance::new(16), 0);
        for _ in 0..100 {
            balance.handle_tick((0..16).map(|core| load(owners, frames, core).min(1.0)), frames);
            while let Some(plan) = balance.plan(owners, active) {
                plan.groups.iter().for_each(|group| owners[group.index()] = plan.to);
                moves += 1;
            }
        }
        moves
    }

    fn load(owners: &[u8; 128], frames: [u32; 128], core: u8) -> f64 {
        let own = owners.iter().zip(frames).filter(|&(&owner, _)| owner == core);
        own.map(|(_, count)| f64::from(count) / 1e3).sum()
    }

    #[test]
    fn load_is_spread_over_the_active_cores_and_then_stays_put() {
        let (mut owners, frames) = ([0; 128], std::array::from_fn(|group| [10, 90, 30, 60, 55][group % 5]));
        for active in [16, 8] {
            settle(&mut owners, frames, active);
            let most = (0..active).map(|core| load(&owners, frames, core)).fold(0.0, f64::max);
            assert!(most < (6.3 / f64::from(active) + MIN_GAP).max(WORTH_RELIEVING), "{most} of {active}");
            assert!(owners.iter().all(|&owner| owner < active));
            assert_eq!(settle(&mut owners, frames, active), 0);
        }
    }

    #[test]
    fn one_heavy_group_is_not_passed_back_and_forth() {
        let frames = std::array::from_fn(|group| if group == 7 { 950 } else { 0 });
        assert_eq!(settle(&mut [0; 128], frames, 2), 0);
    }
}
