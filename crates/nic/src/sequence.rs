//! The sequence numbers of the kernel's TCP sockets, which only BPF can read while a program is using them.

use std::io;
use std::net::{IpAddr, SocketAddr};

use aya::include_bytes_aligned;

use crate::unattached::Unattached;

/// Where the question and the answer lie in the frame.
const START: usize = 16;
const FRAME_LEN: usize = 64;
/// `BPF_F_CURRENT_NETNS`.
const OWN_NAMESPACE: i32 = -1;

/// Where a socket is.
#[derive(Clone, Copy, Debug)]
pub struct SocketPlace {
    /// The id that the caller's network namespace has for the socket's, if that is another.
    pub namespace: Option<i32>,
    /// Its own address.
    pub local: SocketAddr,
    /// Its peer's.
    pub remote: SocketAddr,
}

/// A socket's sequence numbers at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceNumbers {
    /// That of the first byte from the peer.
    pub first_received: u32,
    /// That of its own first byte. It is one less if the socket has sent the first SYN, which the kernel counts.
    pub first_sent: u32,
    /// `RCV.NXT`.
    pub receive_next: u32,
    /// `SND.UNA`.
    pub unacknowledged: u32,
    /// `SND.NXT`.
    pub send_next: u32,
}

/// The loaded program of `sequence/read.c`.
pub struct SequenceReader(Unattached);

impl SequenceReader {
    /// Loads it, which needs `CAP_BPF` and `CAP_NET_ADMIN`.
    pub fn open() -> io::Result<Self> {
        Unattached::load(include_bytes_aligned!(concat!(env!("OUT_DIR"), "/read.o"))).map(Self)
    }

    /// The numbers of the established socket at this place.
    pub fn read(&self, place: SocketPlace) -> Option<SequenceNumbers> {
        let question = question(place);
        // The kernel changes a number and its count of bytes one after the other, so a reading may be torn.
        let mut last = self.run(&question)?;
        for _ in 0..4 {
            let next = self.run(&question)?;
            if (next.first_received, next.first_sent) == (last.first_received, last.first_sent) {
                return Some(next);
            }
            last = next;
        }
        None
    }

    fn run(&self, question: &[u8]) -> Option<SequenceNumbers> {
        let mut frame = [0_u8; FRAME_LEN];
        (self.0.run(question, &[], &mut frame).ok()? == 1).then_some(())?;
        let [receive_next, bytes_received, unacknowledged, bytes_acked, send_next] =
            frame[START..].as_chunks().0.first_chunk()?.map(low_half);
        Some(SequenceNumbers {
            first_received: receive_next.wrapping_sub(bytes_received),
            first_sent: unacknowledged.wrapping_sub(bytes_acked),
            receive_next,
            unacknowledged,
            send_next,
        })
    }
}

#[expect(clippy::cast_possible_truncation, reason = "sequence numbers wrap")]
fn low_half(word: [u8; 8]) -> u32 {
    u64::from_ne_bytes(word) as u32
}

/// The frame for a place. Its tuple is that of a segment which the socket receives.
fn question(SocketPlace { namespace, local, remote }: SocketPlace) -> Vec<u8> {
    let mut frame = vec![0; START];
    frame.extend(namespace.unwrap_or(OWN_NAMESPACE).to_ne_bytes());
    frame.extend(u32::from(local.ip().to_canonical().is_ipv4()).to_ne_bytes());
    for end in [remote, local] {
        match end.ip().to_canonical() {
            IpAddr::V4(ip) => frame.extend(ip.octets()),
            IpAddr::V6(ip) => frame.extend(ip.octets()),
        }
    }
    frame.extend([remote, local].iter().flat_map(|end| end.port().to_be_bytes()));
    frame.resize(FRAME_LEN, 0);
    frame
}
