//! A splice's two rings, against plain queues.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::LazyLock;

use proptest::prelude::*;
use tasio_queues::{Extent, OfferId, Reference, Ring, Side, Source, SpliceMemory, Unread};

/// Bytes with a long period, from which each write takes the next.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..2 * Ring::CAPACITY + 1).map(|index| index.wrapping_mul(0x9e37_79b1).to_be_bytes()[0]).collect()
});

/// One direction. Its two ends have mappings of their own.
struct Direction<'a> {
    side: Side,
    writer: &'a SpliceMemory,
    reader: &'a SpliceMemory,
    limit: u32,
    expected: VecDeque<u8>,
    written: usize,
}

impl Direction<'_> {
    fn ring(&self) -> &Ring {
        self.writer.ring(self.side)
    }

    fn len(&self) -> u32 {
        self.expected.len().try_into().unwrap()
    }

    fn write(&mut self, wanted: u32) {
        let ring = self.writer.ring(self.side);
        let lock = ring.try_lock().unwrap();
        let room = lock.reserve(ring.tail(), wanted);
        assert_eq!(room.len(), wanted.min(self.limit - self.len()));
        let is_small = self.expected.is_empty() && wanted <= Ring::SMALL;
        assert!(!(is_small && room.is_large()), "a small message has left the first page");
        let mut bytes = &NOISE[self.written % (Ring::CAPACITY as usize - 1)..][..room.len() as usize];
        self.expected.extend(bytes);
        self.written += bytes.len();
        for run in self.writer.runs(self.side, room) {
            bytes = &bytes[run.fill_from(bytes)..];
        }
        assert!(bytes.is_empty() && lock.commit(ring.tail(), room).is_some());
    }

    /// Checks that these are the next bytes, and forgets them.
    fn take(&mut self, extent: Extent) {
        let mut bytes = vec![0; extent.len() as usize];
        let mut done = 0;
        for run in self.reader.runs(self.side, extent) {
            done += run.copy_to(&mut bytes[done..]);
        }
        let rest = self.expected.split_off(bytes.len());
        assert!(std::mem::replace(&mut self.expected, rest) == bytes);
    }

    fn unread(&self) -> Unread {
        let Source::Ring(unread) = self.ring().source() else { panic!("the ring is not being read") };
        unread
    }

    fn read(&mut self, most: u32) {
        let unread = self.unread();
        assert_eq!(unread.extent.len(), self.len());
        let was_writable = self.ring().is_writable();
        let extent = unread.extent.take(most as usize);
        self.take(extent);
        assert!(self.ring().consume(unread, extent.len()));
        assert!(extent.is_empty() || !self.ring().consume(unread, 1), "a second reader has had them too");
        let is_woken = self.ring().should_wake_writer();
        assert!(is_woken || was_writable || !self.ring().is_writable());
        assert_eq!(self.ring().is_writable(), self.len() < self.limit - self.limit / 3);
    }

    /// Resends in these pieces, and reads the remainder from the ring.
    fn give_back(&mut self, pieces: &[u32]) {
        let ring = self.writer.ring(self.side);
        let (stale, held) = (self.unread(), self.len());
        assert!(ring.seal() && ring.reclaim() && !ring.consume(stale, 0));
        for &piece in pieces {
            let Some(mut resend) = ring.begin_resend() else { break };
            self.take(resend.extent.take(piece as usize));
            resend.advance(piece);
        }
        assert_eq!((ring.held(), ring.is_given_back()), (self.len(), self.expected.is_empty()));
        let (through_kernel, unread) = ring.remainder();
        assert_eq!(through_kernel, u64::from(held - self.len()));
        self.take(unread.extent);
        assert!(self.expected.is_empty() && ring.salvage(unread, unread.extent.len()));
        assert!(ring.remainder().1.extent.is_empty());
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Write(u32),
    Read(u32),
    /// Reads everything, and frees the pages.
    Trim,
}

/// Mostly near one of the ring's boundaries.
fn size() -> impl Strategy<Value = u32> {
    let near = |size: u32| size - 3..=size + 3;
    prop_oneof![
        3 => 0..8_u32,
        2 => near(Ring::SMALL),
        2 => 0..2 * Ring::SMALL,
        1 => near(Ring::CAPACITY - Ring::SMALL),
        1 => Ring::CAPACITY - 8..=Ring::CAPACITY,
        1 => 0..Ring::CAPACITY,
    ]
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![8 => size().prop_map(Step::Write), 8 => size().prop_map(Step::Read), 1 => Just(Step::Trim)]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn each_ring_is_a_queue_until_its_last_byte_has_been_given_back(
        limit in prop_oneof![Just(Ring::CAPACITY), size().prop_map(|size| size.max(1))],
        steps in prop::collection::vec((0..2_usize, step()), 0..80),
        pieces in prop::collection::vec(size(), 0..4),
    ) {
        let file = SpliceMemory::create().unwrap();
        let [first, second] = [(); 2].map(|()| SpliceMemory::open(file.as_fd()).unwrap());
        let mut directions = [(Side::First, &first, &second), (Side::Second, &second, &first)].map(|ends| {
            let (side, writer, reader) = ends;
            assert!(writer.ring(side).try_lock().unwrap().open(0, 0, limit));
            reader.ring(side).set_drained();
            // The two directions' bytes differ, so that an overlap would show.
            Direction { side, writer, reader, limit, expected: VecDeque::new(), written: side as usize }
        });
        for (index, step) in steps {
            let direction = &mut directions[index];
            match step {
                Step::Write(wanted) => direction.write(wanted),
                Step::Read(most) => direction.read(most),
                Step::Trim => {
                    direction.read(u32::MAX);
                    direction.writer.trim(direction.side);
                }
            }
            prop_assert_eq!(direction.ring().held(), direction.len());
        }
        for direction in &mut directions {
            direction.give_back(&pieces);
        }
    }

    #[test]
    fn every_unread_byte_is_found_in_its_own_hole_or_in_the_ring(
        steps in prop::collection::vec((0..3, 1..300_000_u32), 0..1500),
    ) {
        let memory = SpliceMemory::open(SpliceMemory::create().unwrap().as_fd()).unwrap();
        let (ring, references) = (memory.ring(Side::First), memory.references(Side::First));
        let lock = ring.try_lock().unwrap();
        assert!(lock.open(0, 0, Ring::CAPACITY) && lock.allow_holes());
        // Each hole's place in the stream. Its blob is named after its start.
        let mut holes = Vec::new();
        let offer_at = |start: u64| OfferId { slot: 0, serial: start.try_into().unwrap() };
        for (kind, len) in steps {
            let unread = ring.unread();
            if kind == 0 {
                assert!(ring.consume(unread, unread.extent.take(2 * len as usize).len()));
            } else if let room = lock.reserve(ring.tail(), len) && !room.is_empty() {
                if kind == 1 && room.len() >= 32 << 10 {
                    references.record(unread.end(), room, Reference { offer: offer_at(unread.end()), offset: 9 });
                    holes.push(unread.end()..unread.end() + u64::from(room.len()));
                }
                lock.commit(ring.tail(), room).unwrap();
            }
            let unread = ring.unread();
            let (mut position, mut rest) = (unread.position(), unread.extent);
            holes.retain(|hole| hole.end > position);
            for (part, reference) in references.parts(unread) {
                let end = position + u64::from(part.len());
                let hole = holes.iter().find(|hole| hole.start < end && position < hole.end);
                let offset = |start| u32::try_from(9 + position - start).unwrap();
                prop_assert_eq!(reference, hole.map(|hole| Reference { offer: offer_at(hole.start), offset: offset(hole.start) }));
                prop_assert!(hole.is_none_or(|hole| hole.end == end) && part == rest.take(part.len() as usize));
                (position, rest) = (end, rest.skip(part.len()));
            }
            prop_assert!(unread.has_holes && rest.is_empty());
        }
    }
}
