//! Connections on addresses that are shared with the kernel, which opens and ends them. The service carries one for a
//! while in between, and leaves the kernel every frame that is not part of that.

use tasio_dataplane::{Cause, LastState, NewFlow, Order, QueueId, TcbId};
use tasio_fastpath::Medium;
use tasio_queues::{Change, ClientId};
use tasio_wire::{Flags, FourTuple, Packet};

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
    pub(crate) fn take_over(
        &mut self,
        flow: NewFlow,
        holder: ClientId,
        charge: Charge,
        queue: Option<QueueId>,
    ) -> TcbId {
        let tuple = flow.setup.tuple;
        let shared_rate = self.shared_rate(charge.account().user);
        let tcb = Tcb::new(tuple, Medium::Wire, Some(flow.setup.remote_mac), Handshake::default());
        let id = self.insert_tcb(Tcb { charge: Some(charge), ..tcb });
        self.state.tcbs[id].phase = Phase::Synchronized;
        self.env.core.install(id, NewFlow { shared_rate, ..flow }, None, queue);
        self.env.core.order(id, Order::Holder(Some(holder)));
        id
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
        if let Some(id) = self.state.tcbs.find(&tuple) {
            match self.state.tcbs[id] {
                // It has raced the flow's arrival in its shard, or has come by another's queue.
                Tcb { medium: Medium::Wire, phase: Phase::Synchronized, .. } if is_ordinary => {
                    return self.env.forward_frame(id, frame);
                }
                Tcb { medium: Medium::Wire, phase: Phase::Synchronized, .. } => {
                    self.env.core.order(id, Order::GiveBack(Cause::Closing))
                }
                _ => return self.env.drop_frame("not_for_us"),
            }
        }
        self.env.for_kernel.push_back(ForKernel::Frame(tuple, frame.into()));
    }
}
