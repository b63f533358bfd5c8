//! What a connection is called and whose it is, for those who watch the service.

use tasio_dataplane::TcbId;
use tasio_fastpath::Medium;
use tasio_wire::FourTuple;

use super::Connections;
use super::handshake::Handshake;
use super::tcb::{Phase, Tcb};
use crate::env::Env;
use crate::host::Host;
use crate::listeners::Listeners;
use crate::sockets::Sockets;

impl Connections {
    /// A connection's four-tuple and path, unless it has only been prepared.
    pub(crate) fn name_of(&self, id: TcbId) -> Option<(FourTuple, &'static str)> {
        let Tcb { tuple, medium, phase, .. } = &self.tcbs[id];
        let path = if *medium == Medium::Wire { "device" } else { "loopback" };
        (!matches!(phase, Phase::Opening(Handshake { is_held: true, .. }))).then_some((*tuple, path))
    }

    /// The user whose connection has this name, or whose listener would take it.
    pub(crate) fn user_of(
        &self,
        env: &Env<impl Host>,
        sockets: &Sockets,
        listeners: &Listeners,
        tuple: &FourTuple,
    ) -> Option<u32> {
        let listener = match self.tcbs.find(tuple).map(|id| &self.tcbs[id]) {
            Some(&Tcb { socket: Some(socket), .. }) => return Some(sockets[socket].account().user),
            Some(Tcb { phase: Phase::Opening(handshake), .. }) => handshake.listener,
            Some(tcb) => return tcb.charge.as_ref().map(|charge| charge.account().user),
            None => listeners.listener_for(env, tuple).filter(|_| env.is_here(tuple.local.ip)),
        };
        Some(listeners.account(listener?).user)
    }
}
