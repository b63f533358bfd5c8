//! Where frames go.

use tasio_wire::Offloads;

/// Which way a flow's frames travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// Through the device.
    Wire,
    /// Straight back in, between two clients of this service.
    Loopback,
}

/// Takes outgoing frames.
pub trait FrameSink {
    /// A buffer for a frame of the port's MTU, or `None` if there is no room now.
    fn next_frame(&mut self) -> Option<&mut [u8]>;

    /// Sends the first `len` bytes of the buffer that was just given.
    fn commit(&mut self, len: usize);

    /// What the sink does for unfinished segments. The next two methods are called only as this allows.
    fn offloads(&self) -> Offloads {
        Offloads::default()
    }

    /// A buffer for the longest frame that the sink cuts, or `None` if there is no room now.
    fn next_long_frame(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Sends an unfinished segment, which is cut if it has more than `mss` bytes of payload.
    fn commit_unfinished(&mut self, len: usize, _mss: u16) {
        self.commit(len);
    }
}

/// A burst of frames in memory, packed together.
pub struct FrameQueue {
    bytes: Box<[u8]>,
    ends: Vec<usize>,
    frame_len: usize,
    most: usize,
}

impl FrameQueue {
    /// An empty queue for `most` frames of up to `frame_len` bytes.
    pub fn new(most: usize, frame_len: usize) -> Self {
        Self { bytes: vec![0; most * frame_len].into(), ends: Vec::with_capacity(most), frame_len, most }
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
        (self.ends.len() < self.most).then(|| &mut self.bytes[start..start + self.frame_len])
    }

    #[inline]
    fn commit(&mut self, len: usize) {
        self.ends.push(self.used() + len);
    }
}
