//! Segments whose numbers are near the live ones.

use tasio_fastpath::Instant;
use tasio_wire::{Ecn, Flags, Headers, SackBlock, Seq, TcpOptions, Timestamps};

use crate::input::Input;
use crate::peer::Peer;

/// The options of a peer's SYNs.
pub(super) fn offer(input: &mut Input<'_>) -> TcpOptions {
    TcpOptions {
        mss: input.pick(&[Some(1460), Some(1460), Some(1000), Some(300), Some(0), Some(u16::MAX), None]),
        window_scale: input.pick(&[Some(2), Some(0), Some(14), Some(u8::MAX), None]),
        sack_permitted: !input.percent(25),
        timestamps: (!input.percent(25)).then(Timestamps::default),
        ..TcpOptions::default()
    }
}

/// A right SYN or SYN-ACK, which may agree on ECN.
pub(super) fn syn(input: &mut Input<'_>, peer: &Peer) -> Headers {
    let (syn, ecn) = (peer.syn(), if peer.is_called { Flags::ECE } else { Flags::ECE | Flags::CWR });
    Headers { flags: if input.percent(40) { syn.flags } else { syn.flags | ecn }, ..syn }
}

/// Any segment, and its length. `oldest` is the first number that the service has outstanding.
pub(super) fn segment(input: &mut Input<'_>, peer: &Peer, oldest: Seq, now: Instant) -> (Headers, u32) {
    let mut headers = peer.ack();
    // A grid makes pieces meet and overlap.
    headers.seq = match input.below(16) {
        0..9 => peer.next,
        9..13 => peer.next + 500 * input.below(8),
        13 => peer.next - 500 * input.below(4),
        14 => peer.next + (u32::from(peer.window) << input.pick(&[0, 7])) - input.pick(&[0, 500]),
        _ => peer.sent.last().map_or(peer.next, |&(start, len)| start + len),
    } + input.error();
    headers.ack = match input.below(8) {
        0..4 => oldest,
        4..7 => edge(peer, oldest, input.index(4).cast_signed()),
        _ => peer.highest(),
    } + input.error();
    headers.options.sack = (0..input.pick(&[0, 0, 1, 1, 2, 4])).map(|_| block(input, peer, oldest)).collect();
    if input.percent(30) {
        headers.window = input.pick(&[0_u16, 0, 1, 300, 3000, 20_000]);
        headers.ecn = input.pick(&[Ecn::Capable0, Ecn::CongestionExperienced]);
    }
    if input.percent(25) {
        headers.flags |= input.pick(&[Flags::ECE, Flags::ECE, Flags::CWR, Flags::PSH | Flags::URG]);
    }
    if input.percent(20) {
        let value = input.pick(&[peer.stamps.echo, now.millis()]).wrapping_add(input.error());
        let echo = peer.stamps.value.wrapping_sub(input.pick(&[0, 1, 300])).wrapping_add(input.error());
        headers.options.timestamps = (!input.percent(10)).then_some(Timestamps { value, echo });
    }
    if input.percent(3) {
        headers = match input.below(8) {
            0..3 => Headers { flags: headers.flags | Flags::FIN, ..headers },
            3 => syn(input, peer),
            4 | 5 => {
                Headers { seq: input.pick(&[peer.initial, headers.seq]), flags: Flags::SYN, ..peer.syn() }
            }
            _ => Headers { flags: Flags::from_bits_retain(input.any()), ..headers },
        };
    }
    (headers, input.pick(&[0, 0, 0, 0, 1, 500, 500, 1000, 1400]))
}

/// The end of the service's segment that is `step` places after the one at `oldest`.
fn edge(peer: &Peer, oldest: Seq, step: isize) -> Seq {
    let first = peer.edges.partition_point(|&edge| edge <= oldest);
    peer.edges[first.saturating_add_signed(step).min(peer.edges.len() - 1)]
}

/// A block of whole segments, give or take. Those before `oldest` report duplicates (RFC 2883).
fn block(input: &mut Input<'_>, peer: &Peer, oldest: Seq) -> SackBlock {
    let first = input.index(16).cast_signed() - 4;
    let last = first + input.pick(&[1, 1, 2, 3, 8, 1000]);
    let [start, end] = [first, last].map(|step| edge(peer, oldest, step) + input.error());
    SackBlock { start, end }
}

/// Many tiny segments with tiny blocks, none of which meet, to fill the tables of ranges.
pub(super) fn crumbs(input: &mut Input<'_>, peer: &Peer, oldest: Seq) -> Vec<(Headers, u32)> {
    let (count, gap, backwards) = (input.below(48), input.pick(&[2, 3, 100]), input.any::<bool>());
    let crumb = |index| {
        let offset = gap * if backwards { count - index } else { index + 1 };
        let mut headers = Headers { seq: peer.next + offset, ack: oldest, ..peer.ack() };
        headers.options.sack.push(SackBlock { start: oldest + offset, end: oldest + offset + 1 });
        (headers, 1)
    };
    (0..count).map(crumb).collect()
}
