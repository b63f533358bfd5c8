//! Hints that let the cache misses of a burst overlap.

use tasio_queues::Cursor;
use tasio_queues::prefetch::{lines, to_read};

use crate::buffers::Buffer;
use crate::{FastPath, FlowId};

impl FastPath {
    /// Starts loading a flow.
    #[inline]
    pub fn prefetch_flow(&self, id: FlowId) {
        self.flows.prefetch(id);
    }

    /// Starts loading what [`Self::progress`] reads.
    #[inline]
    pub fn prefetch_progress(&self, id: FlowId) {
        self.prefetch_flow(id);
        if let Some(cold) = self.cold.get(id.index()) {
            to_read(&cold.recovery.rearmed);
            to_read(&cold.full_mss);
        }
    }
}

/// Starts loading the payload at `cursor`. The hardware follows on from the first lines.
#[inline]
pub(crate) fn prefetch_payload(buffer: Buffer<'_>, cursor: Cursor) {
    lines(buffer.address_of(cursor), 2);
}
