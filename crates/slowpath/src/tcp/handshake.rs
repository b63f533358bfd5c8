//! The state of one handshake, and the SYNs that it sends.

use tasio_dataplane::mss::mss_for;
use tasio_fastpath::Instant;
use tasio_wire::{Flags, Headers, Ip, Seq, TcpOptions, Timestamps};

use crate::host::ListenerId;

/// Enough to advertise the largest buffer.
pub(super) const WINDOW_SCALE: u8 = 7;

/// The flags with which a SYN asks for ECN (RFC 3168, 6.1.1).
const ASKS_FOR_ECN: Flags = Flags::ECE.union(Flags::CWR);

#[derive(Default)]
pub(super) struct Handshake {
    /// ISS.
    pub(super) initial: Seq,
    /// Absent in SYN-SENT.
    pub(super) peer: Option<PeerSyn>,
    /// Absent in an active open.
    pub(super) listener: Option<ListenerId>,
    pub(super) mtu: u16,
    pub(super) window: u16,
    /// Whether it was prepared, and its program has yet to ask for the first SYN.
    pub(super) is_held: bool,
    pub(super) retries: u8,
    pub(super) began: Instant,
    /// When the latest SYN went.
    pub(super) sent: Instant,
}

/// What the peer's SYN said.
#[derive(Clone, Copy)]
pub(super) struct PeerSyn {
    /// IRS.
    pub(super) initial: Seq,
    pub(super) options: TcpOptions,
    pub(super) ecn: bool,
}

impl PeerSyn {
    pub(super) fn new(headers: &Headers) -> Self {
        let wanted = if headers.flags.contains(Flags::ACK) { Flags::ECE } else { ASKS_FOR_ECN };
        Self { initial: headers.seq, options: headers.options, ecn: headers.flags & ASKS_FOR_ECN == wanted }
    }
}

impl Handshake {
    /// SND.NXT and RCV.NXT, once there is a peer to tell.
    pub(super) fn numbers(&self) -> Option<(Seq, Seq)> {
        self.peer.map(|peer| (self.initial + 1, peer.initial + 1))
    }

    /// A SYN that offers every option, or a SYN-ACK with those that the peer offered.
    pub(super) fn syn(&self, ip: Ip, clock: u32) -> Headers {
        let mut syn =
            Headers { seq: self.initial, flags: Flags::SYN, window: self.window, ..Headers::default() };
        syn.options.mss = Some(mss_for(self.mtu, ip));
        if let Some(peer) = self.peer {
            syn.ack = peer.initial + 1;
            syn.flags |= if peer.ecn { Flags::ACK | Flags::ECE } else { Flags::ACK };
            syn.options.window_scale = peer.options.window_scale.and(Some(WINDOW_SCALE));
            syn.options.sack_permitted = peer.options.sack_permitted;
            syn.options.timestamps =
                peer.options.timestamps.map(|theirs| Timestamps { value: clock, echo: theirs.value });
        } else {
            // RFC 3168, 6.1.1.1: some paths drop a SYN that asks for ECN, so only the first does.
            syn.flags.set(ASKS_FOR_ECN, self.retries == 0);
            syn.options.window_scale = Some(WINDOW_SCALE);
            syn.options.sack_permitted = true;
            syn.options.timestamps = Some(Timestamps { value: clock, echo: 0 });
        }
        syn
    }
}
