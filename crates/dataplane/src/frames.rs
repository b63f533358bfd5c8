//! Copies of frames that wait for another thread.

use arrayvec::ArrayVec;
use tasio_fastpath::BURST;

/// Frames are dropped beyond this many bytes, which is about the largest window.
const MAX_BYTES: usize = 8 << 20;

/// An emptied list keeps this much of its memory.
const KEPT_BYTES: usize = 256 << 10;

/// The name under which frames that found no room are counted.
pub const OVERFLOW: &str = "core_queue_full";

/// Copies of frames, in order.
#[derive(Default)]
pub struct Frames {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Frames {
    /// Returns false if there was no room.
    #[inline]
    pub fn push(&mut self, frame: &[u8]) -> bool {
        let has_room = self.bytes.len() < MAX_BYTES;
        if has_room {
            self.bytes.extend_from_slice(frame);
            self.ends.push(self.bytes.len());
        }
        has_room
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The frames from the one with this index on.
    #[inline]
    pub fn iter_from(&self, first: usize) -> impl Iterator<Item = &[u8]> {
        let start = first.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.ends[first..]
            .iter()
            .scan(start, |start, &end| Some(&self.bytes[std::mem::replace(start, end)..end]))
    }

    /// Forgets the frames.
    #[inline]
    pub fn clear(&mut self) {
        self.ends.clear();
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
    }
}

/// Gives `handle` the frames a burst at a time.
#[inline]
pub(crate) fn in_bursts<'a>(mut frames: impl Iterator<Item = &'a [u8]>, mut handle: impl FnMut(&[&'a [u8]])) {
    loop {
        let burst: ArrayVec<_, BURST> = frames.by_ref().take(BURST).collect();
        if burst.is_empty() {
            return;
        }
        handle(&burst);
    }
}
