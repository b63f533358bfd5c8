//! How a client tells a flow that it has written, or made room: it leaves a *kick* with the thread that has the flow.
//!
//! Each of the service's shards has a [`KickSet`] in each client's context. The set has a log for each CPU, so two threads
//! that run at once write different cache lines. A kick only makes a flow look at its buffers, so a wrong one does no harm.

use crate::marks::{Bitmap, Log, ones};
use crate::sync::{AtomicU32, AtomicU64, Ordering, fence, fence_after_update};
use crate::{Change, Handle, Shareable, Sleeper};

/// CPUs whose numbers are this far apart share a lane.
pub(crate) const LANES: usize = if cfg!(loom) { 2 } else { 64 };

const LANE_ENTRIES: usize = if cfg!(loom) { 2 } else { 256 };
const KICK_LEAVES: usize = if cfg!(loom) { 2 } else { 1 << 16 };

/// The reader stops polling the empty lanes whenever one has carried this many kicks, since threads move between CPUs.
const PRUNING_STEP: u32 = if cfg!(loom) { 1 } else { 4096 };

/// The bits of a [`FlowAddress`] that hold the flow's index.
const INDEX_BITS: u32 = 24;

/// Where a connection's flow is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowPlace {
    /// The number of its shard's kick set.
    pub shard: u8,
    /// Its index in that shard.
    pub index: u32,
}

/// A connection's shared record of its [`FlowPlace`].
#[derive(Default)]
#[repr(C)]
pub struct FlowAddress(AtomicU32);

impl FlowAddress {
    /// Where the flow is, or last was.
    #[inline]
    pub fn get(&self) -> Option<FlowPlace> {
        let word = self.0.load(Ordering::Relaxed).checked_sub(1)?;
        Some(FlowPlace { shard: word.to_be_bytes()[0], index: word % (1 << INDEX_BITS) })
    }

    /// Records that the flow has arrived here. It must then look at its buffers, for the kicks that went elsewhere.
    pub fn set(&self, place: FlowPlace) {
        self.0.store((u32::from(place.shard) << INDEX_BITS) + place.index + 1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub(crate) fn clear(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    /// Has `kick` tell the flow of a change that has been published. `kick` must end in a full fence.
    ///
    /// A flow that arrives somewhere after the first fence sees the change by itself, so two tries are enough.
    #[inline]
    pub fn follow(&self, mut kick: impl FnMut(FlowPlace)) {
        let first = self.get();
        match first {
            Some(place) => kick(place),
            None => fence(Ordering::SeqCst),
        }
        if let Some(place) = self.get().filter(|&place| Some(place) != first) {
            kick(place);
        }
    }
}

/// The part of a kick set that is read at every poll, and seldom written.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct KickHeader {
    pub(crate) sleeper: Sleeper,
    /// A bit for each lane that the reader polls.
    lanes: AtomicU64,
    summary: AtomicU64,
}

/// The rest, which takes memory only where it is used.
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub(crate) struct KickLanes {
    lanes: [Log<LANE_ENTRIES>; LANES],
    leaves: [AtomicU64; KICK_LEAVES],
}

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl Shareable for KickLanes {}

impl KickLanes {
    /// The bytes that a client can make the service touch. The leaves in use grow only with the number of flows.
    pub(crate) const TOUCHED: usize = size_of::<[Log<LANE_ENTRIES>; LANES]>();
}

/// One client's kicks for one shard.
#[derive(Clone, Copy)]
pub struct KickSet<'a> {
    pub(crate) header: &'a KickHeader,
    pub(crate) body: &'a KickLanes,
}

impl<'a> KickSet<'a> {
    /// Whether the shard must be rung, and by which bell.
    #[inline]
    pub fn sleeper(self) -> &'a Sleeper {
        &self.header.sleeper
    }

    #[inline]
    fn bitmap(self) -> Bitmap<'a> {
        Bitmap { summary: &self.header.summary, leaves: &self.body.leaves }
    }

    /// Kicks the flow with this index, from a thread on this CPU. Call [`Sleeper::claim_bell`] next.
    #[inline]
    pub fn mark(self, cpu: u32, index: u32, change: Change) {
        let lane = cpu as usize % LANES;
        let log = &self.body.lanes[lane];
        for token in change.tokens(Handle(index)) {
            if !log.try_append(token, Log::<LANE_ENTRIES>::ENTRIES) && !log.append(token) {
                self.bitmap().set(token, || ());
            }
        }
        fence_after_update();
        if self.header.lanes.load(Ordering::Relaxed) >> lane & 1 == 0 {
            self.header.lanes.fetch_or(1 << lane, Ordering::Relaxed);
            fence_after_update();
        }
    }

    #[inline]
    fn lanes(self, mask: u64) -> impl Iterator<Item = (u32, &'a Log<LANE_ENTRIES>)> {
        ones(mask).map(move |lane| (lane, &self.body.lanes[lane as usize % LANES]))
    }

    /// Whether there is no kick.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.lanes(self.header.lanes.load(Ordering::Relaxed)).all(|(_, log)| log.is_empty())
            && self.bitmap().is_empty()
    }

    /// Takes the kicks, and visits those of the flows whose indices are below `flows`. Returns how many it took.
    #[inline]
    pub fn drain(self, flows: u32, mut visit: impl FnMut(u32, Change)) -> u32 {
        let mut visit = |token| {
            let (Handle(index), change) = Change::from_token(token);
            visit(index, change);
        };
        let mask = self.header.lanes.load(Ordering::Relaxed);
        let mut taken = 0;
        let mut is_pruning_due = false;
        for (_, log) in self.lanes(mask) {
            let [from, to] = log.drain(2 * flows, &mut visit);
            taken += to.wrapping_sub(from);
            is_pruning_due |= from / PRUNING_STEP != to / PRUNING_STEP;
        }
        if !self.bitmap().is_empty() {
            self.bitmap().drain(2 * flows, &mut |token| {
                taken += 1;
                visit(token);
            });
        }
        if is_pruning_due && !mask.is_power_of_two() {
            self.prune();
        }
        taken
    }

    /// A writer appends and then reads the mask, so either it sets its bit again or its lane is seen not to be empty.
    #[cold]
    fn prune(self) {
        let mask = self.header.lanes.swap(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let busy = self.lanes(mask).filter(|(_, log)| !log.is_empty());
        self.header.lanes.fetch_or(busy.fold(0, |mask, (lane, _)| mask | 1 << lane), Ordering::Relaxed);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::ContextMemory;

    fn drained(set: KickSet<'_>, flows: u32) -> BTreeSet<u32> {
        let mut indices = BTreeSet::new();
        set.drain(flows, |index, _| _ = indices.insert(index));
        assert!(set.is_empty());
        indices
    }

    #[test]
    fn no_kick_is_lost_however_many_wait_on_however_many_cpus() {
        let (context, _fd) = ContextMemory::create(2).unwrap();
        let set = context.kicks(1).unwrap();
        for cpus in [1, 3, 200, 1] {
            (0..20_000).for_each(|index| set.mark(index % cpus, index, Change::READABLE));
            assert!(context.kicks(0).unwrap().is_empty());
            assert_eq!(drained(set, 20_000), BTreeSet::from_iter(0..20_000));
        }
    }

    #[test]
    fn the_lane_of_a_cpu_that_a_thread_has_left_is_no_longer_polled() {
        let (context, _fd) = ContextMemory::create(1).unwrap();
        let set = context.kicks(0).unwrap();
        set.mark(5, 0, Change::READABLE);
        for _ in 0..2 * PRUNING_STEP {
            set.mark(9, 0, Change::READABLE);
            assert_eq!(drained(set, 1), [0].into());
        }
        assert_eq!(set.header.lanes.load(Ordering::Relaxed), 1 << 9);
    }

    #[test]
    fn a_kick_follows_a_flow_that_moves_under_it() {
        let address = FlowAddress::default();
        let [old, new] = [(0, 0), (128, 1 << 20)].map(|(shard, index)| FlowPlace { shard, index });
        address.follow(|_| panic!("there is no flow yet"));
        address.set(old);
        let mut kicked = Vec::new();
        address.follow(|place| {
            kicked.push(place);
            address.set(new);
        });
        assert_eq!(kicked, [old, new]);
    }
}
