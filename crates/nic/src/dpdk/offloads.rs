//! Which offloads a port really has. DPDK has one flag for both IP families, and a driver may mean only one by it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tasio_wire::{Flags, FourTuple, Headers, IpEndpoint, Offloads};

/// The MSS of the sample segments.
pub(super) const SAMPLE_MSS: u16 = 512;

/// Keeps those of the `claimed` offloads whose sample frames the driver `accepts`.
pub(super) fn confirm(claimed: Offloads, mut accepts: impl FnMut(&[u8]) -> bool) -> Offloads {
    let mut confirm = |ip: IpAddr, checksum: bool, longest: u16| {
        let checksum = checksum && accepts(&sample(ip, 1));
        (checksum, if checksum && longest != 0 && accepts(&sample(ip, 2)) { longest } else { 0 })
    };
    let (checksum_v4, longest_v4) =
        confirm(Ipv4Addr::LOCALHOST.into(), claimed.checksum_v4, claimed.longest_v4);
    let (checksum_v6, longest_v6) =
        confirm(Ipv6Addr::LOCALHOST.into(), claimed.checksum_v6, claimed.longest_v6);
    let largest_mss = if longest_v4 | longest_v6 == 0 { 0 } else { claimed.largest_mss };
    Offloads { checksum_v4, checksum_v6, longest_v4, longest_v6, largest_mss }
}

/// An unfinished frame with the payload of this many segments.
fn sample(ip: IpAddr, segments: usize) -> Vec<u8> {
    let end = IpEndpoint { ip: ip.into(), port: 1 };
    let headers =
        Headers { tuple: FourTuple { local: end, remote: end }, flags: Flags::ACK, ..Headers::default() };
    let len = segments * usize::from(SAMPLE_MSS);
    let mut frame = vec![0; headers.size() + len];
    headers.emit_unfinished(&mut frame, len);
    frame
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Offloads = Offloads {
        checksum_v4: true,
        checksum_v6: true,
        longest_v4: 9000,
        longest_v6: 9000,
        largest_mss: 1460,
    };

    /// The NIC of an EC2 instance may finish IPv6 checksums or not, and never segments IPv6.
    #[test]
    fn what_ena_refuses_is_done_in_software() {
        let is_v4 = |frame: &[u8]| frame[12..14] == [8, 0];
        let is_long = |frame: &[u8]| frame.len() > 2 * usize::from(SAMPLE_MSS);
        assert_eq!(confirm(ALL, is_v4), Offloads { checksum_v6: false, longest_v6: 0, ..ALL });
        assert_eq!(confirm(ALL, |frame| is_v4(frame) || !is_long(frame)), Offloads { longest_v6: 0, ..ALL });
        assert_eq!([confirm(ALL, |_| true), confirm(ALL, |_| false)], [ALL, Offloads::default()]);
    }
}
