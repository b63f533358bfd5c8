//! The messages between the first core and the others. Whoever carries them must keep them in order.

use arrayvec::ArrayVec;
use tasio_fastpath::{BURST, Instant};
use tasio_wire::FlowGroup;

use crate::flows::MigratedFlow;
use crate::groups::Groups;
use crate::meter::LoadSample;
use crate::orders::{FlowKey, Order, Report, TcbId};

/// With this many bytes or messages unsent, a thread takes in no more work, and the device's queue fills instead.
const CONGESTED_BYTES: usize = 2 << 20;
pub(crate) const CONGESTED_MESSAGES: usize = 1 << 15;

/// Frames that still arrive are dropped beyond this many bytes, which is several times the largest window.
const MAX_BYTES: usize = 32 << 20;

/// The name under which such drops are counted.
pub(crate) const OVERFLOW: &str = "core_queue_full";

/// Copies of frames, in order.
#[derive(Default)]
pub(crate) struct Frames {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Frames {
    /// Returns false if there was no room.
    #[inline]
    pub(crate) fn push(&mut self, frame: &[u8]) -> bool {
        let has_room = self.bytes.len() < MAX_BYTES;
        if has_room {
            self.bytes.extend_from_slice(frame);
            self.ends.push(self.bytes.len());
        }
        has_room
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.bytes.len() >= CONGESTED_BYTES
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.ends.iter().scan(0, |start, &end| Some(&self.bytes[std::mem::replace(start, end)..end]))
    }

    /// Takes out the frames of these groups.
    pub(crate) fn split_off(&mut self, groups: Groups) -> Self {
        let mut taken = Self::default();
        for frame in std::mem::take(self).iter() {
            let is_taken = FlowGroup::of_frame(frame).is_some_and(|group| groups.contains(group));
            if is_taken { &mut taken } else { &mut *self }.push(frame);
        }
        taken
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

/// The flows of the groups that migrate, and the frames that they had yet to be given.
pub(crate) struct MigrationBatch {
    pub(crate) flows: Vec<MigratedFlow>,
    pub(crate) frames: Frames,
}

pub(crate) enum Message {
    /// This many of the batch's next frames. The first core passes on those that are not its own.
    Frames(usize),
    ToCore(ToCore),
    FromCore(FromCore),
}

pub(crate) enum ToCore {
    Order(FlowKey, Order),
    /// The slow path has handled the core's [`FromCore::Unmatched`], and has sent all that follows from them.
    Answered,
    /// These groups are coming: keep their frames.
    Expect(Box<Groups>),
    /// Give these groups up.
    Release(Box<Groups>),
    /// The flows of the expected groups, or one whose handshake has just ended.
    Attach(Vec<MigratedFlow>),
    /// Take the expected groups over: no frame older than those that were kept is still to come.
    Own,
    /// Frames that were held up.
    Backlog(Box<Frames>),
}

pub(crate) enum FromCore {
    Report(TcbId, Report),
    /// Frames of the core's own groups, or of none, for which it has no flow.
    Unmatched(Box<Frames>),
    Expecting,
    Released(Box<MigrationBatch>),
    Load(Box<LoadSample>),
}

/// Messages for one thread. An emptied batch keeps its memory, and is worth using again.
#[derive(Default)]
pub struct MessageBatch {
    messages: Vec<Message>,
    frames: Frames,
    /// The receiver's clock must not be behind this, or a flow would see time run backwards.
    pub(crate) sent: Instant,
}

impl MessageBatch {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    #[inline]
    pub(crate) fn is_congested(&self) -> bool {
        self.frames.is_congested() || self.messages.len() >= CONGESTED_MESSAGES
    }

    /// Returns false if there was no room.
    #[inline]
    pub(crate) fn push_frame(&mut self, frame: &[u8]) -> bool {
        let has_room = self.frames.push(frame);
        match self.messages.last_mut() {
            _ if !has_room => {}
            Some(Message::Frames(count)) => *count += 1,
            _ => self.messages.push(Message::Frames(1)),
        }
        has_room
    }

    #[inline]
    pub(crate) fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// Moves the contents to `empty`. Returns false if there were none.
    #[inline]
    pub(crate) fn hand_over(&mut self, empty: &mut Self, now: Instant) -> bool {
        if self.is_empty() {
            return false;
        }
        assert!(empty.is_empty(), "messages would be lost");
        self.sent = now;
        std::mem::swap(self, empty);
        true
    }

    /// Empties the batch. `read` is given each message, with the batch's frames from that one's on.
    #[inline]
    pub(crate) fn open(&mut self, mut read: impl FnMut(Message, &mut dyn Iterator<Item = &[u8]>)) {
        let mut frames = self.frames.iter();
        self.messages.drain(..).for_each(|message| read(message, &mut frames));
        drop(frames);
        self.frames.bytes.clear();
        self.frames.ends.clear();
        self.frames.bytes.shrink_to(2 * CONGESTED_BYTES);
    }
}

impl<'a> FromIterator<&'a [u8]> for Frames {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(frames: I) -> Self {
        let mut all = Self::default();
        for frame in frames {
            all.push(frame);
        }
        all
    }
}
