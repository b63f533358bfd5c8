//! Core scaling: once a tick, gives the cores' loads to the `controller`, which says how many cores are needed,
//! and starts the migrations that `balance` chooses.

mod balance;
mod controller;

use tasio_dataplane::{Groups, LoadSample, Migration, TICK};
use tasio_wire::FlowGroup;

use self::balance::Balance;
pub use self::controller::Allotment;
use self::controller::Controller;
use crate::config::Scaling;
use crate::env::Env;
use crate::host::Host;
use crate::timers::Timer;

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

pub(crate) struct Scaler {
    controller: Controller,
    balance: Balance,
    /// Each core's latest load.
    samples: Vec<LoadSample>,
    /// Each group's frames since the last tick.
    frames: [u32; FlowGroup::COUNT],
    /// Moves are planned on estimates, so only so many follow one tick.
    moves_left: u8,
    announced: Option<Allotment>,
    migrations: u64,
    migrated_flows: u64,
}

impl Scaler {
    pub(crate) fn new(scaling: Scaling) -> Self {
        let cores = usize::from(scaling.cores.get());
        Self {
            controller: Controller::new(scaling),
            balance: Balance::new(cores),
            samples: vec![LoadSample::default(); cores],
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
    fn random_plan(&self, env: &Env<impl Host>) -> Option<Migration> {
        let owners = env.core.router.owners();
        let random = |what: usize| env.config.keyed_hash(("shuffle", self.migrations, what)) as usize;
        let first = random(FlowGroup::COUNT) % FlowGroup::COUNT;
        let cores = self.samples.len();
        let from = owners[first];
        let to = (usize::from(from) + 1 + random(FlowGroup::COUNT + 1).checked_rem(cores - 1)?) % cores;
        let is_taken = |index: usize| owners[index] == from && (index == first || random(index) % 2 == 0);
        let groups: Groups = FlowGroup::all().filter(|group| is_taken(group.index())).collect();
        Some(Migration { groups, from, to: to.try_into().ok()? })
    }

    pub(crate) fn handle_load(&mut self, env: &mut Env<impl Host>, core: usize, sample: LoadSample) {
        for (sum, count) in self.frames.iter_mut().zip(sample.frames) {
            *sum = sum.saturating_add(count);
        }
        self.samples[core] = sample;
        env.timers.start(Timer::Rescale, env.now());
    }

    pub(crate) fn handle_timer(&mut self, env: &mut Env<impl Host>) {
        let busy = self.samples.iter().map(|sample| sample.busy);
        let delay = self.samples.iter().map(|sample| sample.delay).max().unwrap_or_default();
        self.controller.handle_tick(busy.clone().sum(), delay, env.now());
        let frames = std::mem::replace(&mut self.frames, [0; FlowGroup::COUNT]);
        self.balance.handle_tick(busy.clone(), frames);
        self.moves_left = match self.controller.scaling.shuffle {
            true if frames == [0; FlowGroup::COUNT] => 0,
            true => u8::MAX,
            false => self.active().saturating_add(1),
        };
        let is_gathered =
            self.controller.scaling.shuffle || *env.core.router.owners() == [0; FlowGroup::COUNT];
        if !(self.controller.is_at_rest() && is_gathered && busy.sum::<f64>() == 0.0) {
            env.set_timer(Timer::Rescale, TICK);
        }
        self.start_migration(env);
    }

    pub(crate) fn handle_migrated(&mut self, env: &mut Env<impl Host>, flows: usize) {
        self.migrations += 1;
        self.migrated_flows += flows as u64;
        self.start_migration(env);
    }

    fn start_migration(&mut self, env: &mut Env<impl Host>) {
        if env.core.router.is_migrating() || self.moves_left == 0 {
            return;
        }
        self.moves_left -= 1;
        let plan = if self.controller.scaling.shuffle {
            self.random_plan(env)
        } else {
            self.balance.plan(env.core.router.owners(), self.active())
        };
        if let Some(plan) = plan {
            env.core.migrate(plan, &mut env.host);
        }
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

    /// The latest samples of the cores beyond the first.
    pub(crate) fn secondary_samples(&self) -> &[LoadSample] {
        &self.samples[1..]
    }
}
