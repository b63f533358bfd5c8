//! What comes from the network: packets that belong to no flow, the kernel's connections, and changes to the link.

use tasio_dataplane::{NewFlow, Order, QueueId, TcbId};
use tasio_fastpath::Medium;
use tasio_queues::ClientId;
use tasio_wire::Packet;

use super::SlowPath;
use crate::accounts::Charge;
use crate::host::Host;
use crate::tcp::ForKernel;

impl<H: Host> SlowPath<H> {
    pub(super) fn handle_packet(&mut self, packet: &Packet<'_>, frame: &[u8], medium: Medium) {
        match packet {
            _ if medium == Medium::Wire && self.env.shares_addresses() => {
                self.tcp().handle_shared(packet, frame)
            }
            Packet::Tcp(segment) => self.tcp().handle_segment(segment, frame, medium),
            Packet::IcmpError(error) => self.tcp().handle_icmp_error(error),
            Packet::Arp(arp) => self.neighbours.handle_arp(&mut self.env, arp),
            Packet::Ndp(ndp) => self.neighbours.handle_ndp(&mut self.env, ndp),
            Packet::EchoRequest(ping) => self.env.handle_ping(ping),
            Packet::Other => self.env.drop_frame("other_protocol"),
        }
        self.run_deferred();
    }

    /// Carries a connection whose kernel socket has been frozen, until it comes out of [`Self::poll_for_kernel`].
    /// `queue` is the one that its frames have been seen to come by.
    pub fn take_over(
        &mut self,
        flow: NewFlow,
        holder: ClientId,
        charge: Charge,
        queue: Option<QueueId>,
    ) -> TcbId {
        self.tcp().take_over(flow, holder, charge, queue)
    }

    /// Gives an order to such a connection's flow.
    pub fn order(&mut self, tcb: TcbId, order: Order) {
        self.env.core.order(tcb, order);
        self.take_reports();
    }

    /// Whether [`Self::poll_for_kernel`] would give anything.
    #[inline]
    pub fn has_for_kernel(&self) -> bool {
        !self.env.for_kernel.is_empty()
    }

    /// The next frame or connection that the kernel must be given.
    #[inline]
    pub fn poll_for_kernel(&mut self) -> Option<ForKernel> {
        self.env.for_kernel.pop_front()
    }

    /// The link is back, and may lead somewhere else. Whatever waited for it is sent at once.
    pub fn handle_link_up(&mut self) {
        self.env.announce_addresses();
        self.tcp().resume_all();
        self.neighbours.handle_link_up(&mut self.env);
        self.run_deferred();
    }

    /// The device has gone for good. Its connections end now, as they could only time out.
    pub fn handle_device_loss(&mut self) {
        self.env.has_lost_device = true;
        self.tcp().fail_all_on_wire();
        self.run_deferred();
    }

    /// The device's MTU has changed, to no more than it was at the start.
    pub fn handle_mtu(&mut self, mtu: u16) {
        if std::mem::replace(&mut self.env.config.mtu, mtu) > mtu {
            self.tcp().follow_mtu();
        }
    }
}
