//! Where outgoing frames are written, and the offloads that it has.

use crate::Ip;

/// Takes outgoing frames: a device, or a queue in memory.
pub trait FrameSink {
    /// A buffer for the next frame to send, as long as the MTU plus the Ethernet header, with arbitrary
    /// contents. Nothing is sent unless [`commit`](Self::commit) follows.
    ///
    /// `None` means that there is no room now. A device then wakes a sleeping thread once there is room.
    fn next_frame(&mut self) -> Option<&mut [u8]>;

    /// Queues the first `len` bytes of the buffer that [`next_frame`](Self::next_frame) just gave.
    fn commit(&mut self, len: usize);

    /// The checksum and segmentation offloads, which never change.
    fn offloads(&self) -> Offloads {
        Offloads::default()
    }

    /// Like [`next_frame`](Self::next_frame), but as long as the longest frame that can be segmented.
    fn next_long_frame(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Like [`commit`](Self::commit), for an [unfinished](crate::Headers::emit_unfinished) segment, if
    /// the [`offloads`](Self::offloads) allow one. A long frame leaves as segments of `mss` bytes of payload.
    fn commit_unfinished(&mut self, len: usize, _mss: u16) {
        self.commit(len);
    }
}

/// What a device does for the TCP segments that it is given [unfinished](crate::Headers::emit_unfinished).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    /// Whether it computes TCP checksums over IPv4. Without that, no offload is used for that family.
    pub checksum_v4: bool,
    /// The same for IPv6.
    pub checksum_v6: bool,
    /// The longest IPv4 frame that it segments (TSO), or zero.
    pub longest_v4: u16,
    /// The same for IPv6.
    pub longest_v6: u16,
    /// The largest MSS that it segments to, or zero if it segments nothing.
    pub largest_mss: u16,
}

impl Offloads {
    /// Whether the device computes the checksums of segments to `remote`.
    #[inline]
    pub fn checksums_to(self, remote: Ip) -> bool {
        if remote.is_v4() { self.checksum_v4 } else { self.checksum_v6 }
    }

    /// The longest frame to `remote` that the device segments, or zero.
    #[inline]
    pub fn longest_to(self, remote: Ip) -> u16 {
        if remote.is_v4() { self.longest_v4 } else { self.longest_v6 }
    }
}
