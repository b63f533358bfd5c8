//! What the slow path has done, and what it holds.

use std::collections::BTreeMap;

use crate::{Host, SlowPath};

/// Totals since the start.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// TCP connections that peers opened.
    pub accepted: u64,
    /// TCP connections that clients opened.
    pub connected: u64,
    /// Pairs of clients joined directly.
    pub spliced: u64,
    /// Clients' connects that a rule forbade.
    pub denied: u64,
    /// SYNs answered with a cookie.
    pub cookies_sent: u64,
    /// Connections made from one.
    pub cookies_accepted: u64,
    /// Resets sent.
    pub resets_sent: u64,
    /// Connections that a peer reset.
    pub resets_received: u64,
    /// Retransmission timeouts.
    pub timeouts: u64,
    /// Well-formed frames dropped, by reason.
    pub dropped: BTreeMap<&'static str, u64>,
    /// Connections left to the kernel, by reason.
    pub fallbacks: BTreeMap<&'static str, u64>,
}

/// How much state there is now. It is all zeros once the clients have gone and the timers run out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// Client processes.
    pub clients: usize,
    /// Users who are charged for anything.
    pub accounts: usize,
    /// Listening sockets.
    pub listeners: usize,
    /// Ends of connections, spliced or not.
    pub sockets: usize,
    /// TCP control blocks, in any state.
    pub control_blocks: usize,
    /// Flows in the fast path.
    pub flows: usize,
    /// Arenas.
    pub arenas: usize,
    /// Next hops.
    pub neighbours: usize,
    /// Timers.
    pub timers: usize,
}

impl<H: Host> SlowPath<H> {
    /// What has been done.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// What is held.
    pub fn inventory(&self) -> Inventory {
        Inventory {
            clients: self.clients.len(),
            accounts: self.accounts.len(),
            listeners: self.listeners.len(),
            sockets: self.sockets.len(),
            control_blocks: self.tcbs.len(),
            flows: self.flows(),
            arenas: self.arenas.len(),
            neighbours: self.neighbours.len(),
            timers: self.timers.len() + self.core.flows.timers(),
        }
    }

    pub(crate) fn drop_frame(&mut self, reason: &'static str) {
        *self.counters.dropped.entry(reason).or_default() += 1;
    }
}
