//! Questions about the slow path's state.

use tasio_dataplane::LoadSample;
use tasio_fastpath::SegmentCounters;
use tasio_wire::FourTuple;

use super::SlowPath;
use crate::config::Config;
use crate::counters::{Counters, Inventory};
use crate::host::Host;
use crate::listeners::Listing;
use crate::scaling::{Allotment, Scaler, Usage};

impl<H: Host> SlowPath<H> {
    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.env.config
    }

    /// What the slow path has done.
    pub fn counters(&self) -> &Counters {
        &self.env.counters
    }

    fn secondary_samples(&self) -> impl Iterator<Item = &LoadSample> {
        self.scaler.iter().flat_map(Scaler::secondary_samples)
    }

    /// What all cores have carried and dropped. The part of any but the first is up to a tick old.
    pub fn fast_counters(&self) -> SegmentCounters {
        let mut sum = self.env.core.fast_path().counters().clone();
        self.secondary_samples().for_each(|sample| sum.add(&sample.counters));
        sum
    }

    /// How much state there is now.
    pub fn inventory(&self) -> Inventory {
        let secondary_flows: usize = self.secondary_samples().map(|sample| sample.flows).sum();
        Inventory {
            clients: self.registry.len(),
            accounts: self.env.accounts.len(),
            listeners: self.listeners.len(),
            sockets: self.sockets.len(),
            control_blocks: self.connections.len(),
            flows: self.env.core.fast_path().flows() + secondary_flows,
            arenas: self.sockets.arenas().len(),
            neighbours: self.neighbours.len(),
            timers: self.env.timers.count() + self.env.core.timers(),
        }
    }

    /// How the cores are being used.
    pub fn usage(&self) -> Usage {
        self.scaler.as_ref().map_or(Usage { active: 1, ..Usage::default() }, Scaler::usage)
    }

    /// What the load needs, at the start and whenever that has changed.
    pub fn poll_allotment(&mut self) -> Option<Allotment> {
        self.scaler.as_mut()?.poll_allotment()
    }

    /// Every listener, in no order.
    pub fn listings(&self) -> impl Iterator<Item = Listing> {
        self.listeners.listings(self.env.is_draining)
    }

    /// Whether any connection would lose something if the service stopped now.
    pub fn has_open_connections(&self) -> bool {
        self.listings().any(|listing| listing.waiting != 0)
            || self.sockets.has_open(|tcb| self.connections.name_of(tcb).is_some())
    }

    /// The user whose connection has this name, or whose listener would take it.
    pub fn user_of(&self, tuple: &FourTuple) -> Option<u32> {
        self.connections.user_of(&self.env, &self.sockets, &self.listeners, tuple)
    }
}
