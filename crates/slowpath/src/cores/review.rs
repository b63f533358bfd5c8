//! Once a tick: takes the cores' readings to the controller, and starts the moves that follow.

use tasio_wire::FlowGroup;

use super::balance::Balance;
use super::controller::Controller;
use super::meter::{Reading, TICK};
use super::migration::Plan;
use super::{Allotment, Groups, Scaling};
use crate::tcp::keyed_hash;
use crate::timers::Timer;
use crate::{Host, SlowPath};

/// How the cores are being used.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    /// How many are meant to have flow groups.
    pub active: u8,
    /// The part of its time that each has lately spent on work. A lone core is not measured.
    pub busy: Vec<f64>,
    /// How many times groups have moved from one to another.
    pub migrations: u64,
    /// How many flows were in them.
    pub migrated_flows: u64,
}

pub(super) struct Review {
    controller: Controller,
    balance: Balance,
    /// Each core's latest.
    readings: Vec<Reading>,
    /// Each group's frames since the last tick.
    frames: [u32; FlowGroup::COUNT],
    /// Moves are planned on estimates, so only so many follow one tick.
    moves_left: u8,
    announced: Option<Allotment>,
    migrations: u64,
    migrated_flows: u64,
}

impl Review {
    pub(super) fn new(scaling: Scaling) -> Self {
        let cores = usize::from(scaling.cores.get());
        Self {
            controller: Controller::new(scaling),
            balance: Balance::new(cores),
            readings: vec![Reading::default(); cores],
            frames: [0; FlowGroup::COUNT],
            moves_left: 0,
            announced: None,
            migrations: 0,
            migrated_flows: 0,
        }
    }

    fn active(&self) -> u8 {
        self.controller.allotment().cores.max(1)
    }

    /// Half of some core's groups, for another.
    fn random_plan(&self, owners: &[u8; FlowGroup::COUNT], secret: &[u8; 16]) -> Option<Plan> {
        let random = |what: usize| keyed_hash(secret, ("shuffle", self.migrations, what)) as usize;
        let (first, cores) = (random(FlowGroup::COUNT) % FlowGroup::COUNT, self.readings.len());
        let from = owners[first];
        let to = (usize::from(from) + 1 + random(FlowGroup::COUNT + 1).checked_rem(cores - 1)?) % cores;
        let is_taken = |index: usize| owners[index] == from && (index == first || random(index) % 2 == 0);
        let groups: Groups = FlowGroup::all().filter(|group| is_taken(group.index())).collect();
        Some(Plan { groups, from, to: to.try_into().ok()? })
    }
}

impl<H: Host> SlowPath<H> {
    pub(super) fn handle_reading(&mut self, core: usize, reading: Reading) {
        let Some(review) = &mut self.cores.review else { return };
        review
            .frames
            .iter_mut()
            .zip(reading.frames)
            .for_each(|(sum, count)| *sum = sum.saturating_add(count));
        review.readings[core] = reading;
        self.timers.start(Timer::Review, self.now);
    }

    pub(crate) fn review_cores(&mut self) {
        let Some(review) = &mut self.cores.review else { return };
        let busy = review.readings.iter().map(|reading| reading.busy);
        let delay = review.readings.iter().map(|reading| reading.delay).max().unwrap_or_default();
        review.controller.handle_tick(busy.clone().sum(), delay, self.now);
        let frames = std::mem::replace(&mut review.frames, [0; FlowGroup::COUNT]);
        review.balance.handle_tick(busy.clone(), frames);
        review.moves_left = match review.controller.scaling.shuffle {
            true if frames == [0; FlowGroup::COUNT] => 0,
            true => u8::MAX,
            false => review.active().saturating_add(1),
        };
        let is_gathered = review.controller.scaling.shuffle || self.cores.owners == [0; FlowGroup::COUNT];
        if !(review.controller.is_at_rest() && is_gathered && busy.sum::<f64>() == 0.0) {
            self.timers.set(Timer::Review, self.now + TICK);
        }
        self.plan_move();
    }

    pub(super) fn handle_moved(&mut self, flows: usize) {
        if let Some(review) = &mut self.cores.review {
            review.migrations += 1;
            review.migrated_flows += flows as u64;
        }
        self.plan_move();
    }

    fn plan_move(&mut self) {
        let Some(review) = self.cores.review.as_mut().filter(|_| self.cores.moving.is_none()) else { return };
        let Some(left) = review.moves_left.checked_sub(1) else { return };
        review.moves_left = left;
        let plan = if review.controller.scaling.shuffle {
            review.random_plan(&self.cores.owners, &self.config.secret)
        } else {
            review.balance.plan(&self.cores.owners, review.active())
        };
        plan.into_iter().for_each(|plan| self.start_move(plan));
    }

    /// What the load needs, at the start and whenever that has changed.
    pub fn poll_allotment(&mut self) -> Option<Allotment> {
        let review = self.cores.review.as_mut()?;
        let allotment = Some(review.controller.allotment());
        allotment.filter(|_| std::mem::replace(&mut review.announced, allotment) != allotment)
    }

    /// How the cores are being used.
    pub fn usage(&self) -> Usage {
        let Some(review) = &self.cores.review else { return Usage { active: 1, ..Usage::default() } };
        let Review { migrations, migrated_flows, .. } = *review;
        let busy = review.readings.iter().map(|reading| reading.busy).collect();
        Usage { active: review.active(), busy, migrations, migrated_flows }
    }

    fn other_readings(&self) -> impl Iterator<Item = &Reading> {
        self.cores.review.iter().flat_map(|review| &review.readings[1..])
    }

    /// What all cores have carried and dropped. The part of any but the first is up to a tick old.
    pub fn fast_counters(&self) -> tasio_fastpath::SegmentCounters {
        let mut sum = self.core.flows.fast.counters().clone();
        self.other_readings().for_each(|reading| sum.add(&reading.counters));
        sum
    }

    /// Likewise, how many flows they have.
    pub(crate) fn flows(&self) -> usize {
        self.core.flows.fast.flows() + self.other_readings().map(|reading| reading.flows).sum::<usize>()
    }
}
