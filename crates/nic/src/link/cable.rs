//! The link's shared memory: a ring of frames in each direction.
//!
//! A record is a two-byte length and a frame, packed on 8-byte boundaries, since the cost of crossing
//! CPUs is per cache line. A burst ends with a zero length, which skips to the next line, so that the two
//! sides never work on one line at once. A record that starts near the ring's end runs on into spare room
//! after it, and the bytes that it would have wrapped onto go unused for that lap.
//!
//! The peer may write anything here. Every offset is masked and every length checked, so the worst that
//! it can do is garble its own frames.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tasio_queues::{Mapping, Shareable, Side, Sleeper, prefetch};

use super::MAX_FRAME;
use crate::BURST;

/// Changes with the layout.
pub(super) const VERSION: u32 = 1;

const CAPACITY: u32 = 1 << 19;
const LINE: u32 = 64;
const LENGTH_SIZE: usize = 2;
/// The longest record, and the padding that may follow it.
const RESERVE: u32 = 1536 + LINE;
/// The receiver gives room back in steps of this size, which spares it a fence on most bursts.
const RETURN_STEP: u32 = CAPACITY / 16;
const READ_AHEAD: u32 = 64 * LINE;
const WRITE_AHEAD: u32 = 32 * LINE;

const PAGE: usize = 4096;
const RING_SIZE: usize = CAPACITY as usize + PAGE;
pub(super) const CABLE_SIZE: usize = PAGE + 2 * RING_SIZE;
const _: () = assert!(LENGTH_SIZE + MAX_FRAME <= (RESERVE - LINE) as usize && RESERVE as usize <= PAGE);

/// Processors fetch cache lines in pairs.
#[repr(C, align(128))]
struct LinePair<T>(T);

/// Positions count bytes since the cable was made, and wrap.
#[repr(C)]
struct Indices {
    written: LinePair<AtomicU32>,
    read: LinePair<AtomicU32>,
    receiver: LinePair<Sleeper>,
    sender: LinePair<Sleeper>,
}

#[repr(C)]
struct CableHeader([Indices; 2]);

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl Shareable for CableHeader {}

/// One direction of a cable.
struct FrameRing {
    memory: Arc<Mapping>,
    data: *mut u8,
    sending_end: Side,
}

// SAFETY: `data` points into `memory`, which belongs to no thread.
unsafe impl Send for FrameRing {}

impl FrameRing {
    fn new(memory: &Arc<Mapping>, sending_end: Side) -> Self {
        let data = memory.bytes(PAGE + sending_end as usize * RING_SIZE, RING_SIZE).expect("a whole cable");
        Self { memory: Arc::clone(memory), data: data.as_ptr(), sending_end }
    }

    fn indices(&self) -> &Indices {
        &self.memory.header::<CableHeader>().0[self.sending_end as usize]
    }

    /// The address of a position. At least a page of the ring's memory follows it, whatever the position.
    fn at(&self, position: u32) -> *mut u8 {
        self.data.wrapping_add((position % CAPACITY) as usize)
    }

    fn frame_at(&self, position: u32) -> *mut u8 {
        self.at(position).wrapping_add(LENGTH_SIZE)
    }

    fn length_at(&self, position: u32) -> u16 {
        // SAFETY: see `at`. The position is made even, and the read is volatile so that it happens once.
        unsafe { self.at(position & !1).cast::<u16>().read_volatile() }
    }

    fn set_length_at(&self, position: u32, len: u16) {
        // SAFETY: see `at`. The position is made even.
        unsafe { self.at(position & !1).cast::<u16>().write_volatile(len) }
    }
}

/// Where the record after the one at `position` starts.
fn after_record(position: u32, len: u16) -> u32 {
    match len {
        0 => (position | (LINE - 1)).wrapping_add(1),
        _ => position.wrapping_add((2 + u32::from(len)).next_multiple_of(8)),
    }
}

/// Gives `end`'s two halves of a cable, whose memory has [`CABLE_SIZE`] bytes.
pub(super) fn halves(memory: Mapping, end: Side) -> (RingSender, RingReceiver) {
    let memory = Arc::new(memory);
    let sender =
        RingSender { ring: FrameRing::new(&memory, end), position: 0, published: 0, read: 0, prefetched: 0 };
    let ring = FrameRing::new(&memory, end.other());
    (sender, RingReceiver { ring, position: 0, returned: 0, corrupt: 0 })
}

pub(super) struct RingSender {
    ring: FrameRing,
    position: u32,
    published: u32,
    /// A cached copy of the receiver's position.
    read: u32,
    prefetched: u32,
}

impl RingSender {
    pub(super) fn sleeper(&self) -> &Sleeper {
        &self.ring.indices().sender.0
    }

    fn used(&self) -> u32 {
        self.position.wrapping_sub(self.read)
    }

    pub(super) fn has_room(&mut self) -> bool {
        if self.used() > CAPACITY - RESERVE - WRITE_AHEAD {
            self.read = self.ring.indices().read.0.load(Ordering::Acquire);
            if self.used() > CAPACITY {
                // No correct peer writes that. Waiting for a sane value could mean waiting for ever.
                self.read = self.position;
            }
        }
        self.used() <= CAPACITY - RESERVE - WRITE_AHEAD
    }

    /// The next frame's buffer, to be used only if there [is room](Self::has_room).
    pub(super) fn buffer(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are in the ring (see `FrameRing::at`), and a correct peer leaves them alone until they
        // are published. One that does not changes only what it is sent.
        unsafe { std::slice::from_raw_parts_mut(self.ring.frame_at(self.position), MAX_FRAME) }
    }

    pub(super) fn commit(&mut self, len: u16) {
        self.ring.set_length_at(self.position, len);
        self.position = after_record(self.position, len);
        while self.prefetched.wrapping_sub(self.position).cast_signed() < WRITE_AHEAD.cast_signed() {
            prefetch::to_write(self.ring.at(self.prefetched));
            self.prefetched = self.prefetched.wrapping_add(LINE);
        }
    }

    /// Publishes the committed frames. Returns whether the receiver must be woken.
    #[must_use]
    pub(super) fn publish(&mut self) -> bool {
        if self.position == self.published {
            return false;
        }
        if !self.position.is_multiple_of(LINE) {
            self.commit(0);
        }
        self.published = self.position;
        let indices = self.ring.indices();
        indices.written.0.store(self.position, Ordering::Release);
        indices.receiver.0.claim()
    }
}

pub(super) struct RingReceiver {
    ring: FrameRing,
    position: u32,
    returned: u32,
    /// How many times the ring was found corrupt, and its frames were dropped.
    pub(super) corrupt: u64,
}

impl RingReceiver {
    pub(super) fn sleeper(&self) -> &Sleeper {
        &self.ring.indices().receiver.0
    }

    fn written(&self) -> u32 {
        self.ring.indices().written.0.load(Ordering::Acquire)
    }

    pub(super) fn has_frames(&self) -> bool {
        self.written() != self.position
    }

    pub(super) fn receive(&mut self, handle: &mut dyn FnMut(&[&[u8]])) -> usize {
        let written = self.written();
        if written == self.position {
            return 0;
        }
        // Each record's length gives the next one's address, so without this prefetch the cache misses could not
        // overlap.
        for ahead in (0..written.wrapping_sub(self.position).min(READ_AHEAD)).step_by(LINE as usize) {
            prefetch::to_read(self.ring.at(self.position.wrapping_add(ahead)));
        }
        let mut frames: [&[u8]; BURST] = [&[]; BURST];
        let mut count = 0;
        while self.position != written && count < BURST {
            let len = self.ring.length_at(self.position);
            let next = after_record(self.position, len);
            let waiting = written.wrapping_sub(self.position);
            let record_len = next.wrapping_sub(self.position);
            if waiting > CAPACITY || usize::from(len) > MAX_FRAME || record_len > waiting {
                self.corrupt += 1;
                self.position = written;
                break;
            }
            if len > 0 {
                prefetch::to_read(self.ring.at(self.position.wrapping_add(READ_AHEAD.min(waiting - 1))));
                // SAFETY: the bytes are in the ring (see `FrameRing::at`), and a correct peer leaves them alone until
                // their room is returned. Against one that does not, readers copy a value before they check it.
                frames[count] =
                    unsafe { std::slice::from_raw_parts(self.ring.frame_at(self.position), len.into()) };
                count += 1;
            }
            self.position = next;
        }
        if count > 0 {
            handle(&frames[..count]);
        }
        count
    }

    /// Lets the sender reuse what has been received. Returns whether it must be woken.
    #[must_use]
    pub(super) fn return_room(&mut self) -> bool {
        if self.position.wrapping_sub(self.returned) < RETURN_STEP {
            return false;
        }
        self.returned = self.position;
        let indices = self.ring.indices();
        indices.read.0.store(self.position, Ordering::Release);
        indices.sender.0.claim()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::os::fd::AsFd;

    use proptest::prelude::*;

    use super::*;

    /// One direction of a cable, with both positions at `start`.
    fn direction(start: u32) -> (RingSender, RingReceiver) {
        let (memory, file) = Mapping::create("test", CABLE_SIZE).unwrap();
        let (sender, _) = halves(memory, Side::First);
        let (_, receiver) = halves(Mapping::open(file.as_fd(), CABLE_SIZE).unwrap(), Side::Second);
        sender.ring.indices().written.0.store(start, Ordering::Relaxed);
        sender.ring.indices().read.0.store(start, Ordering::Relaxed);
        let sender =
            RingSender { position: start, published: start, read: start, prefetched: start, ..sender };
        (sender, RingReceiver { position: start, returned: start, ..receiver })
    }

    fn send(sender: &mut RingSender, frame: &[u8]) -> bool {
        let has_room = sender.has_room();
        if has_room {
            // A user may scribble on the whole buffer, whatever it then commits.
            sender.buffer().fill(0xee);
            sender.buffer()[..frame.len()].copy_from_slice(frame);
            sender.commit(frame.len().try_into().unwrap());
        }
        has_room
    }

    fn receive_burst(receiver: &mut RingReceiver) -> Vec<Vec<u8>> {
        let mut all = Vec::new();
        receiver.receive(&mut |frames| all.extend(frames.iter().map(|frame| frame.to_vec())));
        let _ = receiver.return_room();
        all
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn frames_arrive_whole_and_in_order_across_the_wraps(
            rounds in prop::collection::vec((0..400_u32, 1..=MAX_FRAME, 0..6_u32), 1..60),
        ) {
            let (mut sender, mut receiver) = direction(0_u32.wrapping_sub(CAPACITY + 4 * LINE));
            let (mut in_flight, mut number) = (VecDeque::new(), 0_u8);
            for (frames, len, bursts) in rounds.into_iter().chain([(0, 1, 1000)]) {
                for _ in 0..frames {
                    number = number.wrapping_add(1);
                    if send(&mut sender, &vec![number; len]) {
                        in_flight.push_back(vec![number; len]);
                    }
                }
                let _ = sender.publish();
                for frame in (0..bursts).flat_map(|_| receive_burst(&mut receiver)) {
                    prop_assert_eq!(Some(frame), in_flight.pop_front());
                }
            }
            prop_assert!(in_flight.is_empty() && sender.has_room());
            prop_assert_eq!(receiver.corrupt, 0);
        }

        #[test]
        fn a_scribbled_ring_yields_no_overlong_frame_and_recovers(
            written in prop_oneof![any::<u32>(), 0..CAPACITY],
            read: u32,
            lengths in prop::collection::vec(prop_oneof![any::<u16>(), 0..1600_u16], 1..50),
        ) {
            let (mut sender, mut receiver) = direction(0);
            lengths.into_iter().fold(0, |position, len| {
                sender.ring.set_length_at(position, len);
                after_record(position, len)
            });
            sender.ring.indices().written.0.store(written, Ordering::Relaxed);
            sender.ring.indices().read.0.store(read, Ordering::Relaxed);
            while receiver.has_frames() {
                prop_assert!(receive_burst(&mut receiver).iter().all(|frame| frame.len() <= MAX_FRAME));
            }

            let mut last = Vec::new();
            for _ in 0..2 * CAPACITY / 1000 {
                prop_assert!(send(&mut sender, &[7; 1000]));
                let _ = sender.publish();
                while receiver.has_frames() {
                    last = receive_burst(&mut receiver);
                }
            }
            prop_assert_eq!(last, [[7; 1000]]);
        }
    }

    #[test]
    fn an_impossible_length_is_counted() {
        let (mut sender, mut receiver) = direction(0);
        send(&mut sender, &[1; 100]);
        let _ = sender.publish();
        sender.ring.set_length_at(0, 200);
        assert_eq!((receive_burst(&mut receiver).len(), receiver.corrupt), (0, 1));
    }
}
