//! What is left to the device: a segment's checksum, and splitting one long frame into several segments (TSO).

use tasio_queues::{Corrupt, Cursor, MappedStream};
use tasio_wire::checksum::PayloadSum;
use tasio_wire::{Headers, Offloads};

use crate::entry::FlowEntry;
use crate::flow::Status;
use crate::transmit::Plan;

/// The shortest payload for which offloads are used. A shorter one is summed as quickly as the device can be asked to,
/// and some NICs refuse a smaller MSS.
const MIN_TO_OFFLOAD: u32 = 256;

/// A frame's length, and whether its checksum is left to the device.
pub(crate) enum Written {
    Finished(usize),
    Unfinished(usize),
}

/// Writes a frame with `len` bytes from `cursor`, which moves past them, and computes its checksum unless the device will.
#[inline(always)]
pub(crate) fn write_frame(
    headers: &Headers,
    buffer: MappedStream<'_>,
    cursor: &mut Cursor,
    len: u32,
    frame: &mut [u8],
    offloads: Offloads,
) -> Result<Written, Corrupt> {
    let payload = &mut frame[headers.size()..][..len as usize];
    if len < MIN_TO_OFFLOAD {
        buffer.read(cursor, payload)?;
        Ok(Written::Finished(headers.emit(frame, len as usize)))
    } else if offloads.checksum {
        buffer.read(cursor, payload)?;
        Ok(Written::Unfinished(headers.emit_unfinished(frame, len as usize)))
    } else {
        let mut sum = PayloadSum::default();
        buffer.walk(cursor, len, |piece| sum.append(payload, piece.as_atomics()))?;
        Ok(Written::Finished(headers.emit_summed(frame, sum)))
    }
}

impl FlowEntry<'_> {
    /// Extends a planned segment with those that would follow it, up to `max` in all, for the device to split. Returns
    /// how many segments the plan then has.
    pub(crate) fn coalesce(&self, plan: &mut Plan, max: usize, offloads: Offloads) -> Result<usize, Corrupt> {
        // With any of these flags, consecutive segments differ or each needs a decision of its own.
        const NO_COALESCING: Status = Status::PACED
            .union(Status::FORCED)
            .union(Status::RETRANSMITTING)
            .union(Status::HAS_GAPS)
            .union(Status::SEND_CWR);
        let sender = &self.flow.sender;
        let mss = u32::from(self.flow.sender.mss);
        let is_full = matches!(*plan, Plan::Next { len, last: false, .. } if len == mss);
        if !is_full
            || !(MIN_TO_OFFLOAD..=offloads.largest_mss.into()).contains(&mss)
            || self.flow.status.intersects(NO_COALESCING)
        {
            return Ok(1);
        }
        let longest = usize::from(offloads.longest_to(self.flow.tuple(self.cold).remote.ip));
        let fits = longest.saturating_sub(Headers::MAX_SIZE).min(max * usize::from(sender.mss));
        let allowed = sender.window.min(sender.congestion_window).saturating_sub(self.flow.outstanding());
        let limit = allowed.min(fits.try_into().unwrap_or(0));
        let (unsent, finished) = self.unsent()?;
        let len = if unsent <= limit { unsent } else { limit - limit % mss };
        if len <= mss {
            return Ok(1);
        }
        *plan = Plan::Next { len, last: len == unsent, fin: finished && len == unsent };
        Ok(len.div_ceil(mss) as usize)
    }
}
