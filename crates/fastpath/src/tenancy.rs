//! A flow's coming and going: after its handshake, at its end, and between cores.

use crate::flow::{Flow, Rare};
use crate::table::Name;
use crate::{FastPath, FlowId, FlowSetup, Instant};

/// A flow that is in no fast path. It holds all that the flow knows and owes.
pub struct DetachedFlow {
    flow: Flow,
    rare: Rare,
}

impl FastPath {
    /// Takes over a connection whose handshake is done. It sends one segment at a time until
    /// [`Self::set_limit`] allows more.
    pub fn install(&mut self, setup: FlowSetup, now: Instant) -> FlowId {
        let rare =
            Rare { tuple: setup.tuple, reported: setup.send_next, full_mss: setup.mss, ..Rare::default() };
        self.attach(DetachedFlow { flow: Flow::new(setup, now), rare })
    }

    /// Takes over a flow, and goes on where the last fast path left off.
    pub fn attach(&mut self, DetachedFlow { flow, rare }: DetachedFlow) -> FlowId {
        let unused = || FlowId(self.rare.len().try_into().expect("memory ends before the numbers do"));
        let id = self.vacant.pop().unwrap_or_else(unused);
        self.flows.insert(id, flow);
        self.index.insert(Name(rare.tuple), id);
        match self.rare.get_mut(id.index()) {
            Some(place) => *place = rare,
            None => self.rare.push(rare),
        }
        self.vacant.reserve(self.flows());
        self.schedule.reserve(self.flows());
        self.activate(id).into_iter().for_each(|mut active| active.requeue());
        id
    }

    /// Gives up a flow, and never touches its streams again.
    pub fn detach(&mut self, id: FlowId) -> Option<DetachedFlow> {
        let flow = self.flows.remove(id)?;
        self.vacant.push(id);
        let rare = std::mem::take(&mut self.rare[id.index()]);
        self.index.remove(&Name(rare.tuple));
        Some(DetachedFlow { flow, rare })
    }
}
