//! Notices that a flow has turned to bulk, which the kernel carries faster: it merges and cuts segments in batches.

use crate::FlowEvents;
use crate::entry::FlowEntry;
use crate::flow::Status;

/// What the fast path saves on a message pays for about this many further segments of it.
const SEGMENTS_PER_MESSAGE: u8 = 2;

/// A flow is bulk once it has moved this many more segments than its messages have paid for.
const MAX_DEBT: u8 = 64;

impl FlowEntry<'_> {
    /// Counts a segment with data, in either direction.
    #[inline]
    pub(crate) fn weigh_segment(&mut self, len: u32, ends_message: bool) {
        if !self.flow.has(Status::AVOIDS_BULK) {
            return;
        }
        if !ends_message {
            self.flow.bulk_debt = self.flow.bulk_debt.saturating_add(1);
            if self.flow.bulk_debt >= MAX_DEBT {
                self.raise(FlowEvents::BULK);
            }
        } else if len < self.max_payload() {
            // A peer that uses TSO sets PSH on some full segments of a stream.
            self.flow.bulk_debt = self.flow.bulk_debt.saturating_sub(SEGMENTS_PER_MESSAGE);
        }
    }
}
