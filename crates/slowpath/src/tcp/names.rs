//! What a connection is called and whose it is, for those who watch the service.

use tasio_fastpath::Medium;
use tasio_wire::FourTuple;

use super::{Handshake, Phase, Tcb, TcbId};
use crate::{Host, SlowPath};

impl<H: Host> SlowPath<H> {
    /// A connection's four-tuple and path, unless it has only been prepared.
    pub(crate) fn name_of(&self, id: TcbId) -> Option<(FourTuple, &'static str)> {
        let Tcb { tuple, port, phase, .. } = &self.tcbs[id.0];
        let path = if *port == Medium::Wire { "device" } else { "loopback" };
        (!matches!(phase, Phase::Opening(Handshake { is_held: true, .. }))).then_some((*tuple, path))
    }

    /// The user whose connection has this name, or whose listener would take it.
    pub fn user_of(&self, tuple: &FourTuple) -> Option<u32> {
        let listener = match self.by_tuple.get(tuple).map(|id| &self.tcbs[id.0]) {
            Some(&Tcb { socket: Some(socket), .. }) => return Some(self.socket(socket).account().user),
            Some(Tcb { phase: Phase::Opening(handshake), .. }) => handshake.listener,
            Some(tcb) => return tcb.charge.as_ref().map(|charge| charge.account().user),
            None => self.listener_for(tuple).filter(|_| self.is_here(tuple.local.ip)),
        };
        Some(self.listeners.account(listener?).user)
    }
}
