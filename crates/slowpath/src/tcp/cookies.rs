//! SYN cookies: what a handshake must remember, put into numbers that the peer sends back.
//!
//! Our initial sequence number is the sum of a keyed hash, the peer's initial number, and the MSS
//! in the top three bits. The other options go in the low bits of our timestamp, if there is one.

use std::time::Duration;

use tasio_dataplane::mss::{MIN_MSS, offered_mss};
use tasio_fastpath::Instant;
use tasio_wire::{FourTuple, Headers, Seq, TcpOptions};

use super::handshake::PeerSyn;
use crate::env::Env;

/// A cookie is good in the period in which it was made, and in the next.
const PERIOD: Duration = Duration::from_secs(64);
pub(super) const LIFE: Duration = PERIOD.saturating_mul(2);

/// The MSS is rounded down to one of these: the least, the defaults of IPv4 and IPv6, a tunnel's,
/// Ethernet's for IPv6 and IPv4, and a jumbo frame's.
const SIZES: [u16; 8] = [MIN_MSS, 536, 1220, 1300, 1380, 1440, 1460, 8940];
const SIZE_SHIFT: u32 = 29;

/// The timestamp's low bits. No shift is as large as the one that stands for none (RFC 7323, 2.3).
const NO_SCALE: u8 = 0xf;
const SACK: u8 = 1 << 4;
const ECN: u8 = 1 << 5;
const OPTION_BITS: u8 = (1 << 6) - 1;

pub(super) struct Cookie {
    pub(super) initial: Seq,
    pub(super) timestamp: u32,
    /// As much of the SYN as will come back.
    pub(super) peer: PeerSyn,
}

pub(super) enum Verdict {
    Valid(PeerSyn),
    /// The cookie is good, and an earlier segment is missing. Taking this one for the first would
    /// lose that data unnoticed, so the peer must send again.
    Early,
    Invalid,
}

impl<H> Env<H> {
    /// The options are hashed too, so that a segment which has lost its timestamp is not taken for
    /// one from a peer that scales no windows.
    fn cookie_hash(&self, tuple: &FourTuple, options: Option<u8>, age: u64) -> u32 {
        let period = (self.now() - Instant::default()).as_secs() / PERIOD.as_secs();
        self.config.keyed_hash(("cookie", tuple, options, period.wrapping_sub(age)))
    }

    /// The answer to a SYN, when our timestamp is `clock`. An absurdly small MSS gets none.
    pub(super) fn make_cookie(&self, syn: &Headers, clock: u32) -> Option<Cookie> {
        let peer = PeerSyn::new(syn);
        let tuple = &syn.tuple;
        let mss = offered_mss(&peer.options, tuple.remote.ip);
        let (size, _) = (0u32..).zip(SIZES).filter(|&(_, size)| size <= mss).last()?;
        let options = peer.options.timestamps.map(|_| {
            peer.options.window_scale.map_or(NO_SCALE, |shift| shift.min(NO_SCALE - 1))
                | if peer.options.sack_permitted { SACK } else { 0 }
                | if peer.ecn { ECN } else { 0 }
        });
        // The latest time that ends in those bits, so that the flow's own timestamps never go back.
        let behind = clock.wrapping_sub(options.unwrap_or(0).into()) & u32::from(OPTION_BITS);
        Some(Cookie {
            initial: peer.initial + self.cookie_hash(tuple, options, 0) + (size << SIZE_SHIFT),
            timestamp: clock.wrapping_sub(behind),
            peer: recall(syn, peer.initial, size, options),
        })
    }

    /// What a segment that belongs to no connection returns.
    pub(super) fn check_cookie(&self, ack: &Headers) -> Verdict {
        let options = ack.options.timestamps.map(|stamps| stamps.echo.to_le_bytes()[0] & OPTION_BITS);
        let mut verdict = Verdict::Invalid;
        for age in 0..2 {
            let hash = self.cookie_hash(&ack.tuple, options, age);
            // This is the MSS's bits, less the bytes that the peer has sent before this segment.
            let rest = ack.ack.0.wrapping_sub(ack.seq.0).wrapping_sub(hash);
            match rest.wrapping_neg() % (1 << SIZE_SHIFT) {
                0 => return Verdict::Valid(recall(ack, ack.seq - 1, rest >> SIZE_SHIFT, options)),
                // The handshake's window lets it be no further ahead.
                1..=0x1_0000 => verdict = Verdict::Early,
                _ => {}
            }
        }
        verdict
    }
}

fn recall(headers: &Headers, initial: Seq, size: u32, options: Option<u8>) -> PeerSyn {
    let bits = options.unwrap_or(NO_SCALE);
    let options = TcpOptions {
        mss: Some(SIZES[size as usize]),
        window_scale: Some(bits & NO_SCALE).filter(|&shift| shift != NO_SCALE),
        sack_permitted: bits & SACK != 0,
        timestamps: headers.options.timestamps,
        ..TcpOptions::default()
    };
    PeerSyn { initial, options, ecn: bits & ECN != 0 }
}
