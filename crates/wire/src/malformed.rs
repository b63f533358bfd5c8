//! Why a frame is refused.

/// What is wrong with a frame. The variants' names are those of counters, and do not change between releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Malformed {
    /// The frame is shorter than its headers, or than the length that they give.
    Truncated,
    /// The IP version or a length in the IP header is impossible.
    BadIpHeader,
    /// The IPv4 header's checksum is wrong.
    BadIpChecksum,
    /// An IP fragment. TCP avoids them by path-MTU discovery, and tasio does not reassemble them.
    Fragment,
    /// An address that cannot be one host's: unspecified, multicast, broadcast, or IPv4-mapped in IPv6.
    BadAddress,
    /// The TCP data offset is under 20 bytes or beyond the segment.
    BadTcpHeader,
    /// The TCP checksum is wrong.
    BadTcpChecksum,
    /// The TCP checksum covers only the pseudo-header. The sender left the rest to hardware that is not
    /// there, as a Linux peer on a veth pair does until `ethtool -K IFACE tx off`.
    UnfinishedTcpChecksum,
    /// A TCP option has an impossible length.
    BadOption,
    /// The ICMP checksum is wrong.
    BadIcmpChecksum,
    /// An IPv6 extension header is out of place, routes the packet onward, or has an option that must
    /// be understood.
    ExtensionHeader,
    /// A neighbour solicitation or advertisement fails the checks of RFC 4861, 7.1.
    BadNeighbourDiscovery,
}
