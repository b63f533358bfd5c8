//! ICMP errors about our segments. Each counts only if it quotes a number in flight (RFC 5927, 4.1).

use rustix::io::Errno;
use tasio_fastpath::Medium;
use tasio_wire::{IcmpError, IcmpErrorKind};

use super::{Phase, TcbId};
use crate::flows::Order;
use crate::{Host, SlowPath};

impl<H: Host> SlowPath<H> {
    pub(crate) fn handle_icmp_error(&mut self, error: &IcmpError) {
        let Some(&id) = self.by_tuple.get(&error.tuple).filter(|id| self.tcbs[id.0].port == Medium::Wire)
        else {
            return self.drop_frame("no_connection");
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
        if matches!(&self.tcbs[id.0].phase, Phase::Opening(handshake) if handshake.initial == error.seq) {
            self.fail(id, errno);
        }
    }

    /// RFC 1191 and RFC 8201.
    fn lower_mtu(&mut self, id: TcbId, error: &IcmpError, mtu: u16) {
        match self.tcbs[id.0].phase {
            Phase::Synchronized(key) => self.order(key, Order::TooBig(error.seq, mtu)),
            _ => self.drop_frame("implausible_icmp"),
        }
    }
}
