//! Core scaling: once a tick, gives the cores' loads to the `controller`, which says how many cores are needed,
//! and moves the queues that `balance` chooses.

mod balance;
mod controller;

use tasio_dataplane::{FlowCounters, LoadSample, QueueId, TICK};

use self::balance::Balance;
pub use self::controller::Allotment;
use self::controller::Controller;
use crate::config::Scaling;
use crate::env::Env;
use crate::host::Host;
use crate::timers::Timer;

/// A queue's move between two cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Migration {
    /// The queue, which takes its shard along.
    pub queue: QueueId,
    /// The core that has it.
    pub from: u8,
    /// The core that gets it.
    pub to: u8,
}

/// How the cores are being used.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    /// How many are meant to have queues.
    pub active: u8,
    /// The part of its time that each has lately spent on work. A lone core is not measured.
    pub busy: Vec<f64>,
    /// How many times a queue has moved from one to another.
    pub migrations: u64,
    /// How many flows those queues had.
    pub migrated_flows: u64,
}

pub(crate) struct Scaler {
    controller: Controller,
    balance: Balance,
    /// Each core's latest load.
    samples: Vec<LoadSample>,
    /// Each shard's latest totals, and its number of segments at the last tick.
    shards: Vec<(FlowCounters, u64)>,
    /// Moves are planned on estimates, so only so many follow one tick.
    moves_left: u8,
    announced: Option<Allotment>,
    migrations: u64,
    migrated_flows: u64,
}

impl Scaler {
    pub(crate) fn new(scaling: Scaling) -> Self {
        let cores = usize::from(scaling.cores.get());
        let queues = usize::from(scaling.queues);
        Self {
            controller: Controller::new(scaling),
            balance: Balance::new(cores, queues),
            samples: vec![LoadSample::default(); cores],
            shards: vec![Default::default(); queues],
            moves_left: 0,
            announced: None,
            migrations: 0,
            migrated_flows: 0,
        }
    }

    fn active(&self) -> u8 {
        self.controller.allotment().cores.max(1)
    }

    pub(crate) fn handle_load(&mut self, env: &mut Env<impl Host>, core: usize, mut sample: LoadSample) {
        for (queue, counters) in sample.shards.drain(..) {
            self.shards[queue.index()].0 = counters;
        }
        self.samples[core] = sample;
        env.timers.start(Timer::Rescale, env.now());
    }

    pub(crate) fn handle_timer(&mut self, env: &mut Env<impl Host>) {
        let busy = self.samples.iter().map(|sample| sample.busy);
        let delay = self.samples.iter().map(|sample| sample.delay).max().unwrap_or_default();
        let segments =
            Vec::from_iter(self.shards.iter_mut().map(|(FlowCounters { segments, .. }, before)| {
                let total = segments.segments_received + segments.segments_sent;
                total.saturating_sub(std::mem::replace(before, total))
            }));
        self.balance.handle_tick(busy.clone(), &segments);
        self.controller.fewest_cores = self.balance.fewest_cores(self.active());
        self.controller.handle_tick(busy.clone().sum(), delay, env.now());
        let shuffles = self.controller.scaling.shuffle;
        let has_traffic = segments.iter().any(|&count| count != 0);
        self.moves_left =
            if shuffles { u8::MAX * u8::from(has_traffic) } else { self.controller.scaling.queues };
        if !(self.controller.is_at_rest()
            && (shuffles || self.balance.is_gathered())
            && busy.sum::<f64>() == 0.0)
        {
            env.set_timer(Timer::Rescale, TICK);
        }
    }

    #[inline]
    pub(crate) fn poll_migration(&mut self, env: &Env<impl Host>) -> Option<Migration> {
        let shuffles = self.controller.scaling.shuffle;
        if self.moves_left == 0 || shuffles && self.is_migrating() {
            return None;
        }
        let plan = if shuffles {
            self.balance.plan_at_random(env.config.keyed_hash(("shuffle", self.migrations)))
        } else {
            self.balance.plan(self.active())
        };
        self.moves_left = plan.map_or(0, |_| self.moves_left - 1);
        plan
    }

    pub(crate) fn handle_migrated(&mut self, queue: QueueId, flows: usize) {
        self.balance.handle_migrated(queue);
        self.migrations += 1;
        self.migrated_flows += flows as u64;
    }

    pub(crate) fn is_migrating(&self) -> bool {
        self.balance.is_migrating()
    }

    pub(crate) fn poll_allotment(&mut self) -> Option<Allotment> {
        let allotment = self.controller.allotment();
        (self.announced.replace(allotment) != Some(allotment)).then_some(allotment)
    }

    pub(crate) fn usage(&self) -> Usage {
        let Self { migrations, migrated_flows, .. } = *self;
        let busy = self.samples.iter().map(|sample| sample.busy).collect();
        Usage { active: self.active(), busy, migrations, migrated_flows }
    }

    pub(crate) fn shard_counters(&self) -> impl Iterator<Item = &FlowCounters> {
        self.shards.iter().map(|(counters, _)| counters)
    }
}
