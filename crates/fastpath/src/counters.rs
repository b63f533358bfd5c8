//! What the fast path has carried, and what it has dropped and why.

use strum::VariantNames;
use tasio_wire::Malformed;

/// Why a well-formed segment of an installed flow was dropped. The variants' names are those of counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum DropReason {
    /// It came from the wire for a flow on the loopback, or the reverse.
    #[strum(serialize = "wrong_port")]
    WrongMedium,
    /// It has no ACK flag.
    NoAck,
    /// Its timestamp is older than one already seen (RFC 7323, 5.3).
    OldTimestamp,
    /// All of it has been received before.
    Duplicate,
    /// It lies beyond the receive window.
    OutOfWindow,
    /// It acknowledges what was never sent, or what is far too old (RFC 5961, 5.2).
    BadAck,
    /// It is out of order, and too many gaps are open already.
    TooManyGaps,
    /// The connection's arena has no memory for it.
    NoMemory,
    /// The program will never read it.
    NoReader,
    /// The client has corrupted the connection's memory.
    CorruptStream,
}

/// Totals since the start.
#[derive(Clone, Debug, Default)]
pub struct SegmentCounters {
    /// Segments that reached a flow.
    pub segments_received: u64,
    /// Segments sent, with or without data.
    pub segments_sent: u64,
    /// Payload delivered to clients.
    pub bytes_received: u64,
    /// Payload sent, retransmissions included.
    pub bytes_sent: u64,
    /// Segments sent again.
    pub retransmissions: u64,
    /// Segments kept that arrived ahead of a gap.
    pub out_of_order: u64,
    pub(crate) dropped: [u64; DropReason::VARIANTS.len()],
    pub(crate) malformed: [u64; Malformed::VARIANTS.len()],
}

impl SegmentCounters {
    /// Adds another shard's.
    pub fn add(&mut self, other: &Self) {
        self.segments_received += other.segments_received;
        self.segments_sent += other.segments_sent;
        self.bytes_received += other.bytes_received;
        self.bytes_sent += other.bytes_sent;
        self.retransmissions += other.retransmissions;
        self.out_of_order += other.out_of_order;
        let reasons = self.dropped.iter_mut().chain(&mut self.malformed);
        for (sum, count) in reasons.zip(other.dropped.iter().chain(&other.malformed)) {
            *sum += count;
        }
    }

    /// How many frames were malformed in this way.
    pub fn malformed(&self, reason: Malformed) -> u64 {
        self.malformed[reason as usize]
    }

    /// Every reason for a drop, malformed frames included, by its stable name.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let malformed = Malformed::VARIANTS.iter().copied().zip(self.malformed);
        malformed.chain(DropReason::VARIANTS.iter().copied().zip(self.dropped))
    }
}
