//! Why a frame is refused.

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// What is wrong with a frame. `reason as usize` is its place in [`Malformed::ALL`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Malformed {
            $($(#[$doc])* $variant,)*
        }

        impl Malformed {
            /// Every reason, in order, for tables of counters.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// The reason's name in counters, which does not change between releases.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

reasons! {
    /// The frame is shorter than its headers, or than the length that they give.
    Truncated = "truncated",
    /// The IP version or a length in the IP header is impossible.
    BadIpHeader = "bad_ip_header",
    /// The IPv4 header's checksum is wrong.
    BadIpChecksum = "bad_ip_checksum",
    /// An IP fragment. TCP avoids them by path-MTU discovery, and tasio does not reassemble them.
    Fragment = "fragment",
    /// An address that cannot be one host's: unspecified, multicast, broadcast, or IPv4-mapped in IPv6.
    BadAddress = "bad_address",
    /// The TCP data offset is under 20 bytes or beyond the segment.
    BadTcpHeader = "bad_tcp_header",
    /// The TCP checksum is wrong.
    BadTcpChecksum = "bad_tcp_checksum",
    /// The TCP checksum covers only the pseudo-header. The sender left the rest to hardware that is not
    /// there, as a Linux peer on a veth pair does until `ethtool -K IFACE tx off`.
    UnfinishedTcpChecksum = "unfinished_tcp_checksum",
    /// A TCP option has an impossible length.
    BadOption = "bad_option",
    /// The ICMP checksum is wrong.
    BadIcmpChecksum = "bad_icmp_checksum",
    /// An IPv6 extension header is out of place, routes the packet onward, or has an option that must
    /// be understood.
    ExtensionHeader = "extension_header",
    /// A neighbour solicitation or advertisement fails the checks of RFC 4861, 7.1.
    BadNeighbourDiscovery = "bad_neighbour_discovery",
}
