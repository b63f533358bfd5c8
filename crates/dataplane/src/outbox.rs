//! Holds the frames that belong to no flow, until there is room to send them.

use std::collections::VecDeque;

use tasio_fastpath::{BURST, Medium};
use tasio_wire::{FrameSink, Headers};

/// Beyond this, frames are dropped as a full queue in the network would drop them.
const MAX_WAITING: usize = 8192;

/// A frame that belongs to no flow.
pub enum Outgoing {
    /// A segment with no data.
    Segment(Headers),
    /// A whole frame of any other kind.
    Frame(Vec<u8>),
}

#[derive(Default)]
pub(crate) struct Outbox([VecDeque<Outgoing>; 2]);

impl Outbox {
    pub(crate) fn push(&mut self, medium: Medium, outgoing: Outgoing) {
        let queue = &mut self.0[medium as usize];
        if queue.len() < MAX_WAITING {
            queue.push_back(outgoing);
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self, medium: Medium) -> bool {
        self.0[medium as usize].is_empty()
    }

    /// Sends up to a burst, and returns the number of frames.
    #[inline]
    pub(crate) fn drain(&mut self, medium: Medium, sink: &mut (impl FrameSink + ?Sized)) -> usize {
        let queue = &mut self.0[medium as usize];
        let mut sent = 0;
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
