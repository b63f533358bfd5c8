//! A client's notices that it has written to a flow, or made room in it.

use arrayvec::ArrayVec;
use tasio_fastpath::{BURST, FlowId, SocketBuffers};
use tasio_queues::{Change, FlowPlace, KickSet};

use super::Flows;
use crate::orders::Cause;

impl Flows {
    /// Tells a flow's holders where to kick it, and makes up for the kicks that have gone elsewhere.
    pub(crate) fn invite_kicks(&mut self, flow: FlowId) {
        let address = match self.buffers(flow) {
            SocketBuffers::Streams(end) => &end.peer().flow,
            SocketBuffers::Rings(memory) => &memory.handover().flow,
        };
        address.set(FlowPlace { shard: self.kick_set, index: flow.0 });
        self.kick(flow, Change::all());
    }

    /// Takes a client's kicks, and returns their number. They are handled a burst at a time, so that their cache misses overlap.
    #[inline]
    pub(crate) fn handle_kicks(&mut self, kicks: KickSet<'_>) -> u32 {
        let mut burst = ArrayVec::<_, BURST>::new();
        let taken = kicks.drain(self.fast.id_bound(), |index, change| {
            self.fast.prefetch_flow(FlowId(index));
            burst.push((FlowId(index), change));
            if burst.is_full() {
                burst.drain(..).for_each(|(flow, change)| self.kick(flow, change));
            }
        });
        burst.into_iter().for_each(|(flow, change)| self.kick(flow, change));
        self.kicks += u64::from(taken);
        taken
    }

    /// A client may name any flow, or one that has gone.
    #[inline]
    pub(super) fn kick(&mut self, flow: FlowId, change: Change) {
        match self.fast.buffers(flow) {
            Some(SocketBuffers::Rings(memory)) if memory.send_buffer().ring().tail().is_sealed() => {
                self.give_back(flow, Cause::Program)
            }
            _ => self.fast.handle_kick(flow, change),
        }
    }
}
