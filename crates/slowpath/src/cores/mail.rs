//! What passes between the slow path and a core. Whoever carries it must keep it in order.

use arrayvec::ArrayVec;
use tasio_fastpath::{BURST, Instant};
use tasio_wire::FlowGroup;

use super::Groups;
use super::meter::Reading;
use crate::flows::{FlowKey, Luggage, Order, Report};
use crate::tcp::TcbId;

/// With this much unsent a thread takes in no more work, and the device's queue fills instead.
const CONGESTED_BYTES: usize = 2 << 20;
pub(super) const CONGESTED_LETTERS: usize = 1 << 15;

/// Frames that cannot be refused that way are dropped beyond this, which is several of the largest window.
const MAX_BYTES: usize = 32 << 20;

/// What frames are dropped for then.
pub(super) const OVERFLOW: &str = "core_queue_full";

/// Copies of frames, in order.
#[derive(Default)]
pub(super) struct Frames {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Frames {
    /// Says whether there was room.
    #[inline]
    pub(super) fn push(&mut self, frame: &[u8]) -> bool {
        let has_room = self.bytes.len() < MAX_BYTES;
        if has_room {
            self.bytes.extend_from_slice(frame);
            self.ends.push(self.bytes.len());
        }
        has_room
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub(super) fn is_congested(&self) -> bool {
        self.bytes.len() >= CONGESTED_BYTES
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.ends.iter().scan(0, |start, &end| Some(&self.bytes[std::mem::replace(start, end)..end]))
    }

    /// Takes out the frames of these groups.
    pub(super) fn split_off(&mut self, groups: Groups) -> Self {
        let mut taken = Self::default();
        for frame in std::mem::take(self).iter() {
            let is_taken = FlowGroup::of_frame(frame).is_some_and(|group| groups.contains(group));
            if is_taken { &mut taken } else { &mut *self }.push(frame);
        }
        taken
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
        self.bytes.shrink_to(2 * CONGESTED_BYTES);
    }
}

/// Gives `handle` the frames a burst at a time.
#[inline]
pub(super) fn in_bursts<'a>(mut frames: impl Iterator<Item = &'a [u8]>, mut handle: impl FnMut(&[&'a [u8]])) {
    loop {
        let burst: ArrayVec<_, BURST> = frames.by_ref().take(BURST).collect();
        if burst.is_empty() {
            return;
        }
        handle(&burst);
    }
}

/// The groups' flows, and the frames that they had yet to be given.
pub(super) struct Freight {
    pub(super) flows: Vec<Luggage>,
    pub(super) frames: Frames,
}

pub(super) enum Letter {
    /// The next so many of the parcel's frames. They are for the core that gets them, or for the slow
    /// path to pass on to whichever they are for.
    Frames(usize),
    ToCore(ToCore),
    FromCore(FromCore),
}

pub(super) enum ToCore {
    Order(FlowKey, Order),
    /// A connection whose handshake has just ended.
    Adopt(Box<Luggage>),
    /// All that follows from the core's [`FromCore::Strangers`] has been sent to it.
    Answered,
    /// These groups are coming: keep their frames.
    Expect(Box<Groups>),
    /// Give these groups up.
    Release(Box<Groups>),
    /// The flows of the expected groups.
    Unload(Vec<Luggage>),
    /// Nothing older than the frames that were kept is still to come.
    Own,
    /// Frames that were held up.
    Backlog(Box<Frames>),
}

pub(super) enum FromCore {
    Report(TcbId, Report),
    /// Frames of the core's own groups, or of none, for which it has no flow.
    Strangers(Box<Frames>),
    Expecting,
    Released(Box<Freight>),
    Reading(Box<Reading>),
}

/// Mail for one thread. An emptied one keeps its memory, and is worth using again.
#[derive(Default)]
pub struct Parcel {
    pub(super) letters: Vec<Letter>,
    pub(super) frames: Frames,
    /// The receiver's clock must not be behind this, or a flow would see time run backwards.
    pub(super) sent: Instant,
}

impl Parcel {
    /// Whether there is nothing in it.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.letters.is_empty()
    }

    #[inline]
    pub(super) fn is_congested(&self) -> bool {
        self.frames.is_congested() || self.letters.len() >= CONGESTED_LETTERS
    }

    /// Says whether there was room.
    #[inline]
    pub(super) fn push_frame(&mut self, frame: &[u8]) -> bool {
        let has_room = self.frames.push(frame);
        match self.letters.last_mut() {
            _ if !has_room => {}
            Some(Letter::Frames(count)) => *count += 1,
            _ => self.letters.push(Letter::Frames(1)),
        }
        has_room
    }

    #[inline]
    pub(super) fn tell_core(&mut self, letter: ToCore) {
        self.letters.push(Letter::ToCore(letter));
    }

    pub(super) fn tell_slow_path(&mut self, letter: FromCore) {
        self.letters.push(Letter::FromCore(letter));
    }

    /// Gives all that is in it to `empty`, and says whether that is anything.
    #[inline]
    pub(super) fn hand_over(&mut self, empty: &mut Self, now: Instant) -> bool {
        if self.is_empty() {
            return false;
        }
        assert!(empty.is_empty(), "mail would be lost");
        self.sent = now;
        std::mem::swap(self, empty);
        true
    }

    /// Empties it. `read` is given each letter, with the parcel's frames from that one's on.
    #[inline]
    pub(super) fn open(&mut self, mut read: impl FnMut(Letter, &mut dyn Iterator<Item = &[u8]>)) {
        let mut frames = self.frames.iter();
        self.letters.drain(..).for_each(|letter| read(letter, &mut frames));
        drop(frames);
        self.frames.clear();
    }
}

impl<'a> FromIterator<&'a [u8]> for Frames {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(frames: I) -> Self {
        let mut all = Self::default();
        frames.into_iter().for_each(|frame| _ = all.push(frame));
        all
    }
}
