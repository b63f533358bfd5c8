//! Where a flow's frames go, and a queue of frames in memory.

use tasio_wire::FrameSink;

/// Which way a flow's frames travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// Through the device.
    Wire,
    /// Straight back in, between two clients of this service.
    Loopback,
}

/// A burst of frames in memory, packed together.
pub struct FrameQueue {
    bytes: Box<[u8]>,
    ends: Vec<usize>,
    frame_len: usize,
    max: usize,
}

impl FrameQueue {
    /// An empty queue for `max` frames of up to `frame_len` bytes.
    pub fn new(max: usize, frame_len: usize) -> Self {
        Self { bytes: vec![0; max * frame_len].into(), ends: Vec::with_capacity(max), frame_len, max }
    }

    /// Whether it holds no frame.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The frames, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.ends.iter().scan(0, |start, &end| Some(&self.bytes[std::mem::replace(start, end)..end]))
    }

    /// Forgets the frames.
    pub fn clear(&mut self) {
        self.ends.clear();
    }

    fn used(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }
}

impl FrameSink for FrameQueue {
    #[inline]
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        let start = self.used();
        (self.ends.len() < self.max).then(|| &mut self.bytes[start..start + self.frame_len])
    }

    #[inline]
    fn commit(&mut self, len: usize) {
        self.ends.push(self.used() + len);
    }
}
