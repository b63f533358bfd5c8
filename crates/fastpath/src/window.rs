//! The window that we offer, which follows the client's reading.

use tasio_queues::{Corrupt, MAX_BACKLOG};

use crate::entry::FlowEntry;
use crate::flow::Status;

impl FlowEntry<'_> {
    /// Whether the receive buffer is under half full. If not, the client is asked for a kick once it is.
    #[inline]
    pub(crate) fn has_receive_room(&self) -> bool {
        let buffer = self.flow.buffers.receive();
        buffer.drains_below(self.flow.receiver.cursor, buffer.limit().div_ceil(2))
    }

    /// Moves the window's edge as far as the client's reading allows, and returns the window field.
    #[inline]
    pub(crate) fn advertise(&mut self) -> Result<u16, Corrupt> {
        let has_room = self.has_receive_room();
        self.flow.status.set(Status::AWAITS_ROOM, !has_room);
        let is_counted = self.flow.duplicate_acks_owed != 0 && !self.flow.has(Status::SACK);
        let buffer = self.flow.buffers.receive();
        let receiver = &mut self.flow.receiver;
        let scale = self.flow.receive_scale;
        let backlog = receiver.cursor.since(buffer.released());
        if backlog > MAX_BACKLOG {
            return Err(Corrupt("the start of the receive stream"));
        }
        let free = buffer.limit().saturating_sub(backlog).min(u32::from(u16::MAX) << scale);
        // RFC 9293, 3.8.6.2.2: a small window opens only by whole segments. Without SACK, duplicate ACKs must keep the
        // same window, or the peer would not count them as duplicates.
        let step = if has_room { 0 } else { self.flow.sender.mss.into() };
        if free >= (receiver.edge - receiver.next) + step && !is_counted {
            receiver.edge = receiver.next + free;
        }
        Ok(u16::try_from((receiver.edge - receiver.next) >> scale).unwrap_or(u16::MAX))
    }
}
