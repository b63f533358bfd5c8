//! Questions about the slow path's state.

use tasio_dataplane::FlowCounters;
use tasio_fastpath::SegmentCounters;
use tasio_wire::FourTuple;

use super::SlowPath;
use crate::config::Config;
use crate::counters::{Counters, Inventory};
use crate::host::Host;
use crate::listeners::Listing;
use crate::scaling::Scaler;

impl<H: Host> SlowPath<H> {
    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.env.config
    }

    /// What the slow path has done.
    pub fn counters(&self) -> &Counters {
        &self.env.counters
    }

    /// What all flows have carried and dropped. The shards' part is up to a tick old.
    pub fn flow_counters(&self) -> FlowCounters {
        let mut sum = self.env.core.counters();
        self.scaler.iter().flat_map(Scaler::shard_counters).for_each(|counters| sum.add(counters));
        sum
    }

    /// The fast path's part of those.
    pub fn fast_counters(&self) -> SegmentCounters {
        self.flow_counters().segments
    }

    /// How much state there is now.
    pub fn inventory(&self) -> Inventory {
        Inventory {
            clients: self.registry.len(),
            accounts: self.env.accounts.len(),
            listeners: self.listeners.len(),
            sockets: self.sockets.len(),
            control_blocks: self.connections.len(),
            flows: self.env.core.fast_path().flows() + self.env.core.router.flows(),
            arenas: self.sockets.arenas().len(),
            neighbours: self.neighbours.len(),
            timers: self.env.timers.count() + self.env.core.timers(),
        }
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
