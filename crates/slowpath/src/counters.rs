//! What the slow path has done, and what it holds.

use std::collections::BTreeMap;

/// Totals since the start.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// TCP connections that peers opened.
    pub accepted: u64,
    /// TCP connections that clients opened.
    pub connected: u64,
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
    /// Ends of connections.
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
