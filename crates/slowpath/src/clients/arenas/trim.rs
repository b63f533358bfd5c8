//! Gives back the pages of one arena's payload that nobody has used for a while.

use std::sync::Arc;
use std::time::Duration;

use tasio_fastpath::Instant;
use tasio_queues::{Arena, ClientId, Cursor, End, HighWater, Side};

/// How often arenas are looked at. A stream that has not moved between two looks loses its pages, and so does
/// a spare chunk that has not been needed for two such gaps.
pub(super) const LOOK_GAP: Duration = Duration::from_secs(1);

/// Freeing pages holds up packets, so it is done a little at a time.
const CHUNKS_PER_STEP: usize = 16;

/// A stream, as its writer's end, and where it stood.
type Stream = (u8, Side, Cursor);

/// Frees the pages of the stream that `end` writes, unless that has moved on.
pub(crate) fn shed_if_at(end: &End, stood: Cursor) {
    if end.outgoing().staged() == stood {
        end.outgoing().free_idle_chunk(ClientId::MAX);
    }
}

#[derive(Default)]
pub(super) struct Trim {
    /// How much of the pool was needed before each of the last two looks, and has been since.
    needed: [HighWater; 3],
    /// The streams that held chunks at the last look.
    holders: Vec<Stream>,
    looked: Instant,
    /// Those that stood at the same place the time before.
    idle: Vec<Stream>,
}

impl Trim {
    /// Frees a few chunks of the first `slots` connections or of the pool, or looks for some. Says
    /// whether there may be more to do. The streams that are to give theirs up are added to `to_shed`.
    pub(super) fn step(
        &mut self,
        arena: &Arc<Arena>,
        slots: usize,
        now: Instant,
        to_shed: &mut Vec<Stream>,
    ) -> bool {
        let [older, newer, current] = self.needed;
        let current = current.max(arena.take_high_water());
        self.needed = [older, newer, current];
        if self.idle.is_empty() && now - self.looked >= LOOK_GAP {
            self.needed = [newer, current, HighWater::default()];
            self.looked = now;
            // Only taking a chunk makes a holder, so an arena of idle connections is not searched.
            if current.max(newer) != HighWater::default() || !self.holders.is_empty() {
                self.look(arena, slots);
                return true;
            }
        }
        if !self.idle.is_empty() {
            to_shed.extend(self.idle.drain(self.idle.len().saturating_sub(CHUNKS_PER_STEP)..));
            return true;
        }
        arena.trim(self.needed.into_iter().fold(HighWater::default(), HighWater::max), CHUNKS_PER_STEP)
    }

    fn look(&mut self, arena: &Arc<Arena>, slots: usize) {
        let streams =
            (0..=u8::MAX).take(slots).flat_map(|slot| [Side::First, Side::Second].map(|side| (slot, side)));
        let holders = streams.filter_map(|(slot, side)| {
            let end = End::new(arena.clone(), slot, side);
            end.outgoing().holds_chunk().then(|| (slot, side, end.outgoing().staged()))
        });
        let before = std::mem::replace(&mut self.holders, holders.collect());
        let is_idle = |holder: &Stream| {
            let is_empty = || End::new(arena.clone(), holder.0, holder.1).outgoing().released() == holder.2;
            before[before.partition_point(|old| old.0 < holder.0)..].iter().take(2).any(|old| old == holder)
                && is_empty()
        };
        self.idle = self.holders.iter().copied().filter(is_idle).collect();
    }
}
