//! How much a segment may carry.

use tasio_fastpath::FlowInfo;
use tasio_wire::{Ip, TcpOptions};

/// A smaller MSS would let a peer make us send mostly headers.
pub const MIN_MSS: u16 = 64;
const TIMESTAMPS_LEN: u16 = 12;

/// What every IPv6 link carries. A report of less is discarded (RFC 8201, 4).
pub(crate) const MIN_MTU_V6: u16 = 1280;

/// The largest payload, with no options, in a packet of `mtu` bytes.
pub fn mss_for(mtu: u16, ip: Ip) -> u16 {
    mtu.saturating_sub(if ip.is_v4() { 40 } else { 60 }).max(MIN_MSS)
}

/// What is left of `mss` for data.
pub fn net_of_options(mss: u16, timestamps: bool) -> u16 {
    mss - if timestamps { TIMESTAMPS_LEN } else { 0 }
}

/// The largest payload of an established flow in a packet of `mtu` bytes.
pub(crate) fn payload_for(mtu: u16, ip: Ip, progress: &FlowInfo) -> u16 {
    net_of_options(mss_for(mtu, ip), progress.timestamp.is_some())
}

/// The MSS that a SYN's options state, or that is assumed if they do not (RFC 9293, 3.7.1).
pub fn offered_mss(options: &TcpOptions, ip: Ip) -> u16 {
    options.mss.unwrap_or(mss_for(if ip.is_v4() { 576 } else { MIN_MTU_V6 }, ip))
}
