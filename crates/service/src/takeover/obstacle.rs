//! Why a connection through the device is left to the kernel.

use strum::IntoStaticStr;

/// The variants' names are those of counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Obstacle {
    OtherInterface,
    UpperInterface,
    LowerInterface,
    NoNeighbour,
    Ipsec,
    Nat,
    Conntrack,
    /// Nothing that it has sent since the firewall changed has been acknowledged.
    Firewall,
    UnfinishedChecksum,
    OversizedFrame,
    StrayFrame,
    NoAnswer,
    SocketOption,
    SecondaryAddress,
    NoPrivilege,
    /// It is closing, or the kernel's queue does not empty.
    Unsettled,
    OutOfResources,
}

impl Obstacle {
    /// What an operator should know, with the remedy in brackets.
    pub(crate) fn advice(self) -> Option<&'static str> {
        Some(match self {
            Self::UpperInterface => {
                "connections stay with the kernel, as they go through a bond, a bridge or a VLAN above the device \
                 (name the interface that has the address in `device`)"
            }
            Self::LowerInterface => {
                "connections stay with the kernel, as their frames arrive on an interface below the device, or on a \
                 new queue (on a bond, set `xdp-mode` to generic; after adding queues, restart the service)"
            }
            Self::UnfinishedChecksum | Self::OversizedFrame => {
                "connections stay with the kernel, as their frames arrive uncut or with unfinished checksums \
                 (on a veth pair, run `ethtool -K IFACE tx off tso off gso off` on the peer's end; on virtio, \
                 only the driver's mode on the NIC itself gets them finished)"
            }
            Self::StrayFrame => {
                "connections have gone back to the kernel, as some of their frames were merged or came another way \
                 (under a bond, a bridge or a VLAN, run `ethtool -K IFACE gro off lro off` on the lower interface)"
            }
            Self::Conntrack => {
                "connections stay with the kernel, as their entries in conntrack cannot be changed \
                 (load the nf_conntrack_netlink module)"
            }
            Self::SecondaryAddress => {
                "connections of IPv6 sockets stay with the kernel, as their address is not the one that their route \
                 prefers (give the route that address as its `src`, or listen on an IPv4 socket)"
            }
            Self::NoPrivilege => {
                "connections stay with the kernel, as the service may not use TCP_REPAIR, or bind to their port \
                 (give it CAP_NET_ADMIN, and CAP_NET_BIND_SERVICE for ports under 1024)"
            }
            _ => return None,
        })
    }
}
