//! A burst of received frames, taken in stages so that its cache misses overlap.

use arrayvec::ArrayVec;
use tasio_wire::{Packet, Segment, parse};

use crate::prefetch::prefetch_payload;
use crate::receive::Verdict;
use crate::{FastPath, FlowId, Instant, Medium};

/// The most frames handled, or sent, in one go.
pub const BURST: usize = 64;

impl FastPath {
    /// Handles up to [`BURST`] frames, and returns those that are for the slow path, in order.
    pub fn handle_burst<'a>(
        &mut self,
        frames: &[&'a [u8]],
        medium: Medium,
        now: Instant,
    ) -> ArrayVec<&'a [u8], BURST> {
        let mut for_slow_path = 0u64;
        let mut segments = ArrayVec::<(u8, Segment<'_>), BURST>::new();
        for (number, frame) in (0..).zip(&frames[..frames.len().min(BURST)]) {
            match parse(frame) {
                Ok(Packet::Tcp(segment)) => segments.push((number, segment)),
                Ok(_) => for_slow_path |= 1 << number,
                Err(reason) => self.counters.malformed[reason as usize] += 1,
            }
        }
        // Each of these loops is short enough for the processor to overlap the cache misses of several iterations.
        let tuples = || segments.iter().map(|(_, segment)| &segment.headers.tuple);
        let hashes = ArrayVec::<u64, BURST>::from_iter(tuples().map(|tuple| self.index.hash(tuple)));
        // A burst that starts and ends with the same flow seldom has many others, so prefetching would not pay.
        let has_many_flows = hashes.first() != hashes.last();
        if has_many_flows {
            hashes.iter().for_each(|&hash| self.prefetch_hashed(hash));
        }
        let mut ids = ArrayVec::<Option<FlowId>, BURST>::new();
        ids.extend(tuples().zip(&hashes).map(|(tuple, &hash)| self.find_hashed(tuple, hash)));
        if has_many_flows {
            let flows = || ids.iter().filter_map(|id| self.flows.get((*id)?));
            flows()
                .for_each(|flow| flow.buffers.prefetch_to_receive(flow.receiver.cursor, flow.sender.oldest));
            flows().for_each(|flow| prefetch_payload(flow.buffers.receive(), flow.receiver.cursor));
        }
        for ((number, segment), id) in segments.iter().zip(&ids) {
            if !id.is_some_and(|id| self.handle_segment(id, segment, medium, now)) {
                for_slow_path |= 1 << number;
            }
        }
        let rest = (0..).zip(frames).take_while(|(number, _)| for_slow_path.unbounded_shr(*number) != 0);
        rest.filter(|(number, _)| for_slow_path >> number & 1 != 0).map(|(_, &frame)| frame).collect()
    }

    /// Handles one segment of a flow. Returns false if the segment is for the slow path.
    #[inline]
    pub fn handle_segment(
        &mut self,
        id: FlowId,
        segment: &Segment<'_>,
        medium: Medium,
        now: Instant,
    ) -> bool {
        let Some(mut entry) = self.entry(id) else { return false };
        match entry.handle_segment(segment, medium, now) {
            Verdict::Accepted => self.counters.segments_received += 1,
            Verdict::Dropped(reason) => self.counters.dropped[reason as usize] += 1,
            Verdict::ToSlowPath => return false,
        }
        true
    }
}
