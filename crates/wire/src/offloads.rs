//! A device's checksum and segmentation offloads.

use crate::Ip;

/// What a device does for the TCP segments that it is given [unfinished](crate::Headers::emit_unfinished).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    /// Whether it computes TCP checksums. Without that, no offload is used.
    pub checksum: bool,
    /// The longest IPv4 frame that it segments (TSO), or zero.
    pub longest_v4: u16,
    /// The same for IPv6.
    pub longest_v6: u16,
    /// The largest MSS that it segments to.
    pub largest_mss: u16,
}

impl Offloads {
    /// The longest frame to `remote` that the device segments, or zero.
    #[inline]
    pub fn longest_to(self, remote: Ip) -> u16 {
        if remote.is_v4() { self.longest_v4 } else { self.longest_v6 }
    }
}
