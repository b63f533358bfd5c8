//! Loom models: every interleaving and every stale read that the memory model allows.

mod accepting;
mod requests;
mod shared;
mod splice;

use std::collections::BTreeSet;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread::{spawn, yield_now};

use crate::kicks::{KickHeader, KickLanes};
use crate::pool::{MEDIUM, Pool};
use crate::stream::INLINE_CHUNK;
use crate::sync::{AtomicU32, AtomicU64, Ordering};
use crate::{
    Change, Command, CommandQueue, Consumer, Cursor, FlowAddress, FlowPlace, Handle, KickSet, Producer,
    ReadySet, Stream, WaiterId, Watch, Watchers,
};

/// A stream whose two home chunks are cells in which loom detects any race.
#[derive(Default)]
struct Model {
    stream: Stream,
    pool: Pool,
    chunks: [UnsafeCell<u32>; 2],
}

impl Model {
    fn write_chunk(&self, end: &mut Cursor, value: u32) {
        assert_eq!(self.stream.reserve(&self.pool, 0, *end, INLINE_CHUNK), Ok(INLINE_CHUNK));
        let span = self.stream.step(end, INLINE_CHUNK).unwrap();
        // SAFETY: loom fails the model if this races with the reader.
        self.chunks[(span.offset / INLINE_CHUNK) as usize].with_mut(|chunk| unsafe { *chunk = value });
        self.stream.publish(*end);
    }

    fn read_chunk(&self, cursor: &mut Cursor) -> u32 {
        let span = self.stream.step(&mut cursor.clone(), INLINE_CHUNK).unwrap();
        // SAFETY: loom fails the model if this races with the writer.
        let value = self.chunks[(span.offset / INLINE_CHUNK) as usize].with(|chunk| unsafe { *chunk });
        self.stream.release(&self.pool, cursor, INLINE_CHUNK).unwrap();
        value
    }
}

/// For a model with too many interleavings to try them all: tries those with up to three preemptions.
fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.max_branches = 10_000;
    builder.check(model);
}

#[test]
fn a_chunk_is_reused_only_after_it_is_read() {
    loom::model(|| {
        let model = Arc::new(Model::default());
        let writer = model.clone();
        let writing = spawn(move || {
            let mut end = Cursor::default();
            for value in 1..=2 {
                while end != writer.stream.released() {
                    yield_now();
                }
                writer.write_chunk(&mut end, value);
            }
        });
        let mut cursor = Cursor::default();
        for value in 1..=2 {
            while model.stream.written() == cursor {
                yield_now();
            }
            assert_eq!(model.read_chunk(&mut cursor), value);
        }
        writing.join().unwrap();
    });
}

#[test]
fn the_end_of_a_stream_never_overtakes_its_data() {
    loom::model(|| {
        let model = Arc::new(Model::default());
        let writer = model.clone();
        let writing = spawn(move || {
            writer.write_chunk(&mut Cursor::default(), 7);
            writer.stream.finish();
        });
        if model.stream.is_finished() {
            assert_eq!(model.stream.readable(), INLINE_CHUNK);
        }
        writing.join().unwrap();
    });
}

#[test]
fn a_writer_that_finds_no_room_is_told_of_it() {
    loom::model(|| {
        let (model, mut end) = (Arc::new(Model::default()), Cursor::default());
        model.stream.bound_limit(INLINE_CHUNK, INLINE_CHUNK);
        model.write_chunk(&mut end, 7);
        let reader = model.clone();
        let reading = spawn(move || {
            let mut cursor = Cursor::default();
            reader.read_chunk(&mut cursor);
            reader.stream.should_wake_writer(cursor)
        });
        let writable = model.stream.is_writable();
        assert!(reading.join().unwrap() || writable);
    });
}

#[test]
fn a_chunk_is_never_taken_twice_lost_or_refused() {
    check(|| {
        let pool = Arc::new(Pool::default());
        pool.restrict(MEDIUM, 2);
        let rival = pool.clone();
        let racing = spawn(move || {
            rival.give_back(rival.take_medium().unwrap().offset);
            rival.take_medium().unwrap()
        });
        pool.give_back(pool.take_medium().unwrap().offset);
        assert_ne!(pool.take_medium().unwrap(), racing.join().unwrap());
    });
}

#[test]
fn a_shared_chunk_goes_back_once_with_its_last_owner() {
    loom::model(|| {
        let pool = Arc::new(Pool::default());
        let [chunk, _other] = [(); 2].map(|()| pool.take_large().unwrap());
        pool.share(chunk.offset);
        let rival = pool.clone();
        let racing = spawn(move || {
            rival.share(chunk.offset);
            rival.give_back(chunk.offset);
            assert_eq!(rival.take_large(), None);
            rival.give_back(chunk.offset);
        });
        pool.give_back(chunk.offset);
        racing.join().unwrap();
        assert_eq!([pool.take_large(), pool.take_large()], [Some(chunk), None]);
        assert!(!pool.is_shared(chunk.offset));
    });
}

#[test]
fn a_sleeper_is_rung_or_sees_the_mark() {
    check(|| {
        let set = Arc::new(ReadySet::default());
        let markers = [3, 70].map(|token| {
            let set = set.clone();
            spawn(move || {
                set.mark(token);
                set.sleeper.claim_after_mark()
            })
        });
        // A token may come out more than once.
        let mut seen = BTreeSet::new();
        set.drain(128, |token| _ = seen.insert(token));
        set.sleeper.announce();
        let sleeps = seen.len() < 2 && set.is_empty();
        let rings = markers.into_iter().map(|marker| u32::from(marker.join().unwrap())).sum::<u32>();
        assert!(rings <= 1 && (!sleeps || rings == 1));
        set.drain(128, |token| _ = seen.insert(token));
        assert_eq!(seen, [3, 70].into());
    });
}

#[test]
fn a_shard_is_rung_or_sees_the_kick_even_as_it_stops_polling_a_lane() {
    check(|| {
        let memory = Arc::new((KickHeader::default(), KickLanes::default()));
        let set = KickSet { header: &memory.0, body: &memory.1 };
        set.mark(0, 1, Change::READABLE);
        set.mark(1, 1, Change::READABLE);
        let shared = memory.clone();
        let client = spawn(move || {
            let set = KickSet { header: &shared.0, body: &shared.1 };
            set.mark(1, 2, Change::READABLE);
            set.sleeper().claim_bell()
        });
        let mut seen = BTreeSet::new();
        set.drain(64, |index, _| _ = seen.insert(index));
        set.sleeper().announce_bell(3);
        let sleeps = seen.len() < 2 && set.is_empty();
        let bell = client.join().unwrap();
        assert!(!sleeps || bell == Some(3));
        set.drain(64, |index, _| _ = seen.insert(index));
        assert_eq!(seen, [1, 2].into());
    });
}

#[test]
fn a_flow_that_moves_is_kicked_in_its_new_place_or_sees_the_data() {
    loom::model(|| {
        let [old, new] = [1, 2].map(|shard| FlowPlace { shard, index: 0 });
        let shared = Arc::new((FlowAddress::default(), AtomicU32::default()));
        shared.0.set(old);
        let service = shared.clone();
        let arrival = spawn(move || {
            service.0.set(new);
            service.1.load(Ordering::Relaxed)
        });
        shared.1.store(1, Ordering::Relaxed);
        let mut last = None;
        shared.0.follow(|place| {
            last = Some(place);
            crate::sync::fence(Ordering::SeqCst);
        });
        assert!(arrival.join().unwrap() == 1 || last == Some(new));
    });
}

#[test]
fn a_new_watch_is_marked_or_sees_the_data() {
    loom::model(|| {
        let shared = Arc::new((Model::default(), AtomicU32::default(), [AtomicU64::default()]));
        let writer = shared.clone();
        let writing = spawn(move || {
            let mut marked = false;
            writer.0.write_chunk(&mut Cursor::default(), 7);
            Watchers { used: &writer.1, entries: &writer.2 }.for_each(|_| marked = true);
            marked
        });
        let watch = Watch { waiter: WaiterId(1.try_into().unwrap()), handle: Handle(0), exclusive: false };
        assert!(Watchers { used: &shared.1, entries: &shared.2 }.insert(watch));
        let seen = shared.0.stream.readable() != 0;
        assert!(writing.join().unwrap() || seen);
    });
}

#[test]
fn messages_arrive_whole_and_in_order() {
    let message = |n| Command::Accepted { handle: Handle(n), listener: Handle(n), ticket: n };
    loom::model(move || {
        let queue = Arc::new(CommandQueue::default());
        let sender = queue.clone();
        let sending = spawn(move || {
            let mut producer = Producer::default();
            for n in 0..3 {
                while !producer.push(&sender, &message(n)) {
                    yield_now();
                }
            }
        });
        let (mut consumer, mut received) = (Consumer::default(), Vec::new());
        while received.len() < 3 {
            consumer.pop(&queue).unwrap().map_or_else(yield_now, |message| received.push(message));
        }
        assert_eq!(received, [0, 1, 2].map(message));
        sending.join().unwrap();
    });
}
