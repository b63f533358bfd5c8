//! Connections on addresses that are shared with the kernel, which opens and ends them. The service carries one for a
//! while in between, and leaves the kernel every frame that is not part of that.

use tasio_dataplane::{Cause, FlowKey, LastState, NewFlow, Order, TcbId};
use tasio_fastpath::Medium;
use tasio_queues::{Change, ClientId};
use tasio_wire::{Flags, FlowGroup, FourTuple, Packet};

use super::Tcp;
use super::handshake::Handshake;
use super::tcb::{Phase, Tcb};
use crate::accounts::Charge;
use crate::host::Host;

/// What the slow path has for the kernel.
pub enum ForKernel {
    /// A frame of this connection, which no flow has taken.
    Frame(FourTuple, Vec<u8>),
    /// A change to it, for whose waiters its core could not leave a mark.
    Changed(FourTuple, Change),
    /// The connection itself, whose flow has gone.
    Connection(FourTuple, Box<LastState>),
}

impl<H: Host> Tcp<'_, H> {
    pub(crate) fn take_over(&mut self, flow: NewFlow, holder: ClientId, charge: Charge) -> FlowKey {
        let tuple = flow.setup.tuple;
        let shared_rate = self.shared_rate(charge.account().user);
        let tcb = Tcb::new(tuple, Medium::Wire, Some(flow.setup.remote_mac), Handshake::default());
        let id = self.insert_tcb(Tcb { charge: Some(charge), ..tcb });
        let key = FlowKey { tcb: id, group: Some(FlowGroup::of(&tuple)) };
        self.state.tcbs[id].phase = Phase::Synchronized(key);
        self.env.core.install(key, NewFlow { shared_rate, ..flow }, None);
        self.env.core.order(key, Order::Holder(Some(holder)));
        key
    }

    pub(crate) fn handle_given_back(&mut self, id: TcbId, state: Box<LastState>) {
        self.env.for_kernel.push_back(ForKernel::Connection(self.state.tcbs[id].tuple, state));
        self.remove_tcb(id);
    }

    /// A core has a change to report on a connection that has no socket.
    pub(crate) fn handle_change(&mut self, id: TcbId, change: Change) {
        if let Some(tcb) = self.state.tcbs.get(id) {
            self.env.for_kernel.push_back(ForKernel::Changed(tcb.tuple, change));
        }
    }

    /// A packet for a shared address that no flow has taken.
    pub(crate) fn handle_shared(&mut self, packet: &Packet<'_>, frame: &[u8]) {
        let (tuple, is_ordinary) = match packet {
            Packet::Tcp(segment) => (
                segment.headers.tuple,
                !segment.headers.flags.intersects(Flags::SYN | Flags::RST | Flags::URG),
            ),
            Packet::IcmpError(error) => (error.tuple, false),
            _ => return self.env.drop_frame("not_for_us"),
        };
        match self.state.tcbs.find(&tuple).map(|id| &self.state.tcbs[id]) {
            Some(&Tcb { medium: Medium::Wire, phase: Phase::Synchronized(key), .. }) if is_ordinary => {
                // It has raced the flow's arrival on its core.
                return self.env.core.return_frame(key, frame);
            }
            Some(&Tcb { medium: Medium::Wire, phase: Phase::Synchronized(key), .. }) => {
                self.env.core.order(key, Order::GiveBack(Cause::Closing))
            }
            Some(_) => return self.env.drop_frame("not_for_us"),
            None => {}
        }
        self.env.for_kernel.push_back(ForKernel::Frame(tuple, frame.into()));
    }
}
