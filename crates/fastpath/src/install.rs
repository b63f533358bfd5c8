//! Adding and removing flows: after a handshake, at the end of a connection, and when one moves to another shard.

use crate::flow::{ColdState, Flow};
use crate::{FastPath, FlowId, FlowSetup, Instant};

/// The whole state of a flow that has been taken out of its fast path.
pub struct DetachedFlow {
    flow: Flow,
    cold: ColdState,
}

impl FastPath {
    /// Takes over a connection whose handshake is done. It sends one segment at a time until
    /// [`Self::set_limit`] allows more.
    pub fn install(&mut self, setup: FlowSetup, now: Instant) -> FlowId {
        let FlowSetup { tuple, send_next, mss, .. } = setup;
        let cold = ColdState { tuple, reported: send_next, full_mss: mss, ..ColdState::default() };
        self.attach(DetachedFlow { flow: Flow::new(setup, now), cold })
    }

    /// Takes over a flow, and goes on where the last fast path left off.
    pub fn attach(&mut self, DetachedFlow { flow, cold }: DetachedFlow) -> FlowId {
        let unused = || FlowId(self.cold.len().try_into().expect("memory ends before the numbers do"));
        let id = self.free_ids.pop().unwrap_or_else(unused);
        self.flows.insert(id, flow);
        match self.cold.get_mut(id.index()) {
            Some(place) => *place = cold,
            None => self.cold.push(cold),
        }
        self.add_to_index(id);
        self.free_ids.reserve(self.flows());
        self.schedule.reserve(self.flows());
        self.with(id, |entry| entry.requeue());
        id
    }

    /// Gives up a flow, and never touches its streams again.
    pub fn detach(&mut self, id: FlowId) -> Option<DetachedFlow> {
        let flow = self.flows.remove(id)?;
        self.free_ids.push(id);
        self.remove_from_index(id);
        let cold = std::mem::take(&mut self.cold[id.index()]);
        Some(DetachedFlow { flow, cold })
    }
}
