//! Flow groups: the parts into which connections are divided where a device has no queues to do that.
//!
//! A connection's group is the low bits of a Toeplitz hash, as in receive-side scaling. The key repeats every 16 bits, which
//! makes the hash a function of the exclusive or of the four-tuple's 16-bit words: two table look-ups.

use zerocopy::network_endian::U16;

use crate::ethernet::{self, EthernetHeader, view};
use crate::ip::{self, Ipv4Header};
use crate::{FourTuple, Packet, parse};

/// With this key any seven adjacent bits of a four-tuple tell the groups apart, so a run of ports or of addresses is spread
/// evenly, whatever its stride.
const KEY: [u8; 2] = [0x6f, 0x9f];

/// For the high and the low byte of a word, what each value adds to the hash.
const TERMS: [[u8; 256]; 2] = [terms(0), terms(8)];

const fn terms(first_bit: u32) -> [u8; 256] {
    let [high, low] = KEY;
    let key = u32::from_be_bytes([high, low, high, low]);
    let (mut terms, mut value) = ([0; 256], 1usize);
    while value < 256 {
        let window = key.rotate_left(first_bit + 7 - value.trailing_zeros());
        terms[value] = terms[value & (value - 1)] ^ window.to_le_bytes()[0] & 0x7f;
        value += 1;
    }
    terms
}

/// One of [`FlowGroup::COUNT`] sets of connections. Both directions of a connection are in the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowGroup(u8);

impl FlowGroup {
    /// The number of groups.
    pub const COUNT: usize = 128;

    /// A number below [`Self::COUNT`].
    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0 & 0x7f)
    }

    /// A connection's group. The prefixes of two mapped IPv4 addresses cancel out.
    pub fn of(tuple: &FourTuple) -> Self {
        let addresses = fold(&tuple.local.ip.0) ^ fold(&tuple.remote.ip.0);
        Self::of_folded(addresses ^ tuple.local.port ^ tuple.remote.port)
    }

    /// The group of the segment in a frame, without validating the headers. It is right for any frame that [`parse`]
    /// accepts as TCP, and arbitrary for others.
    #[inline]
    pub fn of_frame(frame: &[u8]) -> Option<Self> {
        let (link, packet) = view::<EthernetHeader>(frame).ok()?;
        let (addresses, segment) = match link.ether_type.get() {
            ethernet::IPV4 => {
                let (header, rest) =
                    view::<Ipv4Header>(packet).ok().filter(|(it, _)| it.protocol == ip::TCP)?;
                (fold(&header.source) ^ fold(&header.destination), rest.get(header.options_len().ok()?..)?)
            }
            ethernet::IPV6 => match ethernet::take::<ip::Ipv6Header>(packet).ok()? {
                (header, rest) if header.next_header == ip::TCP => {
                    (fold(&header.source.0) ^ fold(&header.destination.0), rest)
                }
                _ => return Self::of_unusual_frame(frame),
            },
            _ => return None,
        };
        let ([source, destination], _) = view::<[U16; 2]>(segment).ok()?;
        Some(Self::of_folded(addresses ^ source.get() ^ destination.get()))
    }

    #[cold]
    fn of_unusual_frame(frame: &[u8]) -> Option<Self> {
        match parse(frame) {
            Ok(Packet::Tcp(segment)) => Some(Self::of(&segment.headers.tuple)),
            _ => None,
        }
    }

    #[inline]
    fn of_folded(word: u16) -> Self {
        let [high, low] = word.to_be_bytes().map(usize::from);
        Self(TERMS[0][high] ^ TERMS[1][low])
    }
}

#[inline]
fn fold(bytes: &[u8]) -> u16 {
    bytes.as_chunks().0.iter().fold(0, |folded, &word| folded ^ u16::from_be_bytes(word))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::net::{IpAddr, SocketAddr};

    use proptest::prelude::*;

    use super::*;
    use crate::Headers;

    /// The hash as it is defined, a bit at a time.
    fn toeplitz(key: &[u8], input: &[u8]) -> u32 {
        let bit = |bytes: &[u8], index: usize| u32::from(bytes[index / 8] >> (7 - index % 8) & 1);
        let window = |start: usize| (start..start + 32).fold(0, |word, index| word << 1 | bit(key, index));
        (0..input.len() * 8)
            .filter(|&index| bit(input, index) == 1)
            .fold(0, |hash, index| hash ^ window(index))
    }

    fn octets(ip: IpAddr) -> Vec<u8> {
        match ip {
            IpAddr::V4(ip) => ip.octets().into(),
            IpAddr::V6(ip) => ip.octets().into(),
        }
    }

    fn addresses() -> impl Strategy<Value = [IpAddr; 2]> {
        prop_oneof![
            any::<[[u8; 4]; 2]>().prop_map(|pair| pair.map(IpAddr::from)),
            any::<[[u8; 16]; 2]>().prop_map(|pair| pair.map(IpAddr::from)),
        ]
    }

    proptest! {
        #[test]
        fn a_name_its_frame_and_the_definition_agree_on_the_group([from, to] in addresses(), ports: [u16; 2]) {
            let input = [octets(from), octets(to), ports.map(u16::to_be_bytes).concat()].concat();
            let expected = toeplitz(&KEY.repeat(20), &input) as usize % FlowGroup::COUNT;
            let tuple = FourTuple::new(SocketAddr::new(from, ports[0]), SocketAddr::new(to, ports[1]));
            let mut frame = [0; 100];
            Headers { tuple, ..Headers::default() }.emit(&mut frame, 0);
            prop_assert_eq!(FlowGroup::of(&tuple).index(), expected);
            prop_assert_eq!(FlowGroup::of_frame(&frame).map(FlowGroup::index), Some(expected));
        }
    }

    #[test]
    fn a_run_of_ports_is_spread_evenly_whatever_its_stride() {
        for stride in [1, 2, 4, 256] {
            let name =
                |step: u16| FourTuple::new(([10, 0, 0, 1], 80).into(), ([10, 0, 0, 2], step * stride).into());
            let groups: HashSet<_> = (0..128).map(|step| FlowGroup::of(&name(step))).collect();
            assert_eq!(groups.len(), FlowGroup::COUNT);
        }
    }
}
