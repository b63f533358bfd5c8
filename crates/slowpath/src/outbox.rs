//! The slow path's own frames, until there is room to send them.

use std::collections::VecDeque;

use tasio_fastpath::{BURST, FrameSink, Medium};
use tasio_wire::Headers;

/// Beyond this, frames are dropped as a full queue in the network would drop them.
const MAX_WAITING: usize = 8192;

pub(crate) enum Outgoing {
    /// A segment with no data.
    Segment(Headers),
    Frame(Vec<u8>),
}

#[derive(Default)]
pub(crate) struct Outbox([VecDeque<Outgoing>; 2]);

impl Outbox {
    pub(crate) fn push(&mut self, port: Medium, outgoing: Outgoing) {
        let queue = &mut self.0[port as usize];
        if queue.len() < MAX_WAITING {
            queue.push_back(outgoing);
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self, port: Medium) -> bool {
        self.0[port as usize].is_empty()
    }

    /// Sends up to a burst, and says how many frames that was.
    #[inline]
    pub(crate) fn drain(&mut self, port: Medium, sink: &mut impl FrameSink) -> usize {
        let (queue, mut sent) = (&mut self.0[port as usize], 0);
        while sent < BURST
            && let Some(outgoing) = queue.front()
            && let Some(frame) = sink.next_frame()
        {
            let len = match outgoing {
                Outgoing::Segment(headers) => headers.emit(frame, 0),
                Outgoing::Frame(bytes) => {
                    frame[..bytes.len()].copy_from_slice(bytes);
                    bytes.len()
                }
            };
            sink.commit(len);
            queue.pop_front();
            sent += 1;
        }
        sent
    }
}
