//! Divides the memory for payload among the arenas, as Linux's `tcp_mem` bounds that of its sockets.
//!
//! An arena that reaches its budget is under pressure: its streams keep what they hold, and what a peer has
//! been offered, but take on only small backlogs.

/// While memory is plentiful, an arena may fill a few connections before its next review, however many others there are.
const MIN_GROWTH: u64 = 16 << 20;

/// What one arena was last seen to use, or all of them.
#[derive(Clone, Copy, Default)]
pub(super) struct MemoryUse {
    pub(super) bytes: u64,
    pub(super) connections: u64,
}

impl MemoryUse {
    /// Replaces what this total knows of one arena's usage.
    pub(super) fn record(&mut self, known: &mut MemoryUse, seen: MemoryUse) {
        self.bytes = self.bytes - known.bytes + seen.bytes;
        self.connections = self.connections - known.connections + seen.connections;
        *known = seen;
    }

    /// The budget of one of so many arenas that use this much: what it has, and its connections' part of what nobody has.
    /// That is never under an equal share, so others cannot take it all, or pretend to.
    pub(super) fn share(&self, usage: MemoryUse, arenas: usize, memory: u64) -> u64 {
        let unused = memory.saturating_sub(self.bytes);
        let growth = (unused / self.connections.max(1) * usage.connections).max(MIN_GROWTH.min(unused / 16));
        let kept = if self.bytes <= memory { usage.bytes } else { 0 };
        (kept + growth).max(memory / arenas.max(1) as u64)
    }
}
