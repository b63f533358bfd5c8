//! Gives back the pages of one arena's payload that nobody has used for a while.

use std::sync::Arc;
use std::time::Duration;

use tasio_fastpath::Instant;
use tasio_queues::{Arena, Cursor, End, HighWater, Side};

/// How often arenas are scanned. A stream that has not moved between two scans loses its pages, and so does
/// a spare chunk that has not been needed for two such gaps.
pub(super) const SCAN_GAP: Duration = Duration::from_secs(1);

/// Freeing pages holds up packets, so it is done a little at a time.
const CHUNKS_PER_STEP: usize = 16;

/// A stream, as its writer's end, and where it stood.
type StreamPosition = (u8, Side, Cursor);

#[derive(Default)]
pub(super) struct Trim {
    /// How much of the pool was needed before each of the last two scans, and has been since.
    needed: [HighWater; 3],
    /// The streams that held chunks at the last scan.
    holders: Vec<StreamPosition>,
    scanned: Instant,
    /// Those that stood at the same place the time before.
    idle: Vec<StreamPosition>,
}

impl Trim {
    /// Frees a few chunks of the first `slots` connections or of the pool, or scans for some. Returns
    /// true if there may be more to do. The streams that are to give theirs up are added to `to_shed`.
    pub(super) fn step(
        &mut self,
        arena: &Arc<Arena>,
        slots: usize,
        now: Instant,
        to_shed: &mut Vec<StreamPosition>,
    ) -> bool {
        let [older, newer, current] = self.needed;
        let current = current.max(arena.pool().take_high_water());
        self.needed = [older, newer, current];
        if self.idle.is_empty() && now - self.scanned >= SCAN_GAP {
            self.needed = [newer, current, HighWater::default()];
            self.scanned = now;
            // Only taking a chunk makes a holder, so an arena of idle connections is not searched.
            if current.max(newer) != HighWater::default() || !self.holders.is_empty() {
                self.scan(arena, slots);
                return true;
            }
        }
        if !self.idle.is_empty() {
            to_shed.extend(self.idle.drain(self.idle.len().saturating_sub(CHUNKS_PER_STEP)..));
            return true;
        }
        arena.trim(self.needed.into_iter().fold(HighWater::default(), HighWater::max), CHUNKS_PER_STEP)
    }

    fn scan(&mut self, arena: &Arc<Arena>, slots: usize) {
        let streams =
            (0..=u8::MAX).take(slots).flat_map(|slot| [Side::First, Side::Second].map(|side| (slot, side)));
        let holders = streams.filter_map(|(slot, side)| {
            let end = End::new(arena.clone(), slot, side);
            end.outgoing().holds_chunk().then(|| (slot, side, end.outgoing().staged()))
        });
        let before = std::mem::replace(&mut self.holders, holders.collect());
        let is_idle = |holder: &StreamPosition| {
            let is_empty = || End::new(arena.clone(), holder.0, holder.1).outgoing().released() == holder.2;
            before[before.partition_point(|old| old.0 < holder.0)..].iter().take(2).any(|old| old == holder)
                && is_empty()
        };
        self.idle = self.holders.iter().copied().filter(is_idle).collect();
    }
}
