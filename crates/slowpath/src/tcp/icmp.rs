//! ICMP errors about our segments. Each counts only if it quotes a number in flight (RFC 5927, 4.1).

use rustix::io::Errno;
use tasio_dataplane::{Order, TcbId};
use tasio_fastpath::Medium;
use tasio_wire::{IcmpError, IcmpErrorKind};

use super::Tcp;
use super::tcb::Phase;
use crate::host::Host;

impl<H: Host> Tcp<'_, H> {
    pub(crate) fn handle_icmp_error(&mut self, error: &IcmpError) {
        let Some(id) =
            self.state.tcbs.find(&error.tuple).filter(|&id| self.state.tcbs[id].medium == Medium::Wire)
        else {
            return self.env.drop_frame("no_connection");
        };
        let errno = match error.kind {
            IcmpErrorKind::TooBig { mtu } => {
                return self.lower_mtu(id, error, mtu.try_into().unwrap_or(u16::MAX));
            }
            IcmpErrorKind::NetworkUnreachable => Errno::NETUNREACH,
            IcmpErrorKind::PortUnreachable => Errno::CONNREFUSED,
            IcmpErrorKind::ProtocolUnreachable => Errno::NOPROTOOPT,
            IcmpErrorKind::ParameterProblem => Errno::PROTO,
            IcmpErrorKind::Prohibited if !error.tuple.remote.ip.is_v4() => Errno::ACCESS,
            IcmpErrorKind::HostUnreachable | IcmpErrorKind::Prohibited | IcmpErrorKind::TimeExceeded => {
                Errno::HOSTUNREACH
            }
        };
        // An open connection rides errors out (RFC 5927, 5.2).
        if matches!(&self.state.tcbs[id].phase, Phase::Opening(handshake) if handshake.initial == error.seq) {
            self.fail(id, errno);
        }
    }

    /// RFC 1191 and RFC 8201.
    fn lower_mtu(&mut self, id: TcbId, error: &IcmpError, mtu: u16) {
        match self.state.tcbs[id].phase {
            Phase::Synchronized(key) => self.env.core.order(key, Order::TooBig(error.seq, mtu)),
            _ => self.env.drop_frame("implausible_icmp"),
        }
    }
}
