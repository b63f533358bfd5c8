//! The work on outgoing segments that a device can do.

use crate::Ip;

/// What a device does for the TCP segments that it is given [unfinished](crate::Headers::emit_unfinished).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    /// Whether it finishes their checksums. If not, it takes none.
    pub checksum: bool,
    /// The longest IPv4 frame that it cuts into segments, or zero.
    pub longest_v4: u16,
    /// The same for IPv6.
    pub longest_v6: u16,
    /// The most payload in each of the segments that it makes.
    pub largest_mss: u16,
}

impl Offloads {
    /// The longest frame to `remote` that the device cuts, or zero.
    #[inline]
    pub fn longest_to(self, remote: Ip) -> u16 {
        if remote.is_v4() { self.longest_v4 } else { self.longest_v6 }
    }
}
