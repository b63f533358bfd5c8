//! Streams and accept queues in real arenas, against an oracle and against a peer that writes anything.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use proptest::prelude::*;
use tasio_queues::{
    AcceptQueue, Arena, ArenaId, Change, ClientId, Consumer, Context, Corrupt, End, Handle, HighWater,
    MAX_BACKLOG, Offer, Pin, Place, Shared, Side, WaiterId, Watch, WriteLimit,
};

const FIRST_SLOT: u64 = Arena::BASE_BYTES as u64 - (32 << 10);

fn arena() -> (Arc<Arena>, OwnedFd) {
    let (arena, fd) = Arena::create().unwrap();
    (Arc::new(arena), fd)
}

fn end(arena: &Arc<Arena>, slot: u8, limit: u32) -> End {
    let end = End::new(arena.clone(), slot, Side::First);
    end.outgoing().set_limit(limit);
    end
}

fn send(end: &End, data: &[u8]) -> Result<usize, Corrupt> {
    let stream = end.outgoing();
    let mut cursor = stream.staged();
    let count = stream.reserve(cursor, stream.allowance(cursor, data.len().try_into().unwrap()))? as usize;
    stream.write(&mut cursor, &data[..count])?;
    stream.publish(cursor);
    Ok(count)
}

fn receive(end: &End, most: u32) -> Result<Vec<u8>, Corrupt> {
    let stream = end.incoming();
    let count = stream.readable().min(most);
    let mut data = vec![0; count as usize];
    stream.read(&mut stream.released(), &mut data)?;
    stream.release(&mut stream.released(), count)?;
    Ok(data)
}

fn size() -> impl Strategy<Value = u32> {
    prop_oneof![1..100u32, 1..5000u32, 1..70_000u32, 1..600_000u32]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn a_stream_is_a_bounded_byte_queue(
        limit in 1..MAX_BACKLOG,
        steps in prop::collection::vec((any::<bool>(), size()), 1..100),
    ) {
        let (arena, fd) = arena();
        let writer = end(&arena, 5, limit);
        let reader = End::new(Arc::new(Arena::open(fd.as_fd()).unwrap()), 5, Side::Second);
        let (mut oracle, mut noise) = (VecDeque::new(), (0u32..).map(|n| n.wrapping_mul(0x9e37_79b9).to_be_bytes()[0]));
        for (writes, size) in steps {
            if writes {
                let data: Vec<u8> = noise.by_ref().take(size as usize).collect();
                let sent = send(&writer, &data).unwrap();
                prop_assert_eq!(sent, data.len().min(limit as usize - oracle.len()));
                oracle.extend(&data[..sent]);
            } else {
                let expected: Vec<u8> = oracle.drain(..oracle.len().min(size as usize)).collect();
                prop_assert!(receive(&reader, size).unwrap() == expected);
            }
            if size % 2 == 0 {
                writer.outgoing().reserve(writer.outgoing().staged(), size % 70_000).unwrap();
                writer.outgoing().free_idle_chunk(ClientId::MAX);
            }
        }
    }

    #[test]
    fn scribbles_give_errors_and_never_panics(
        scribbles in prop::collection::vec((0..2100u64, prop_oneof![any::<u64>(), 0..70_000u64], size()), 1..200),
    ) {
        let (arena, fd) = arena();
        let writer = end(&arena, 0, MAX_BACKLOG);
        for (word, value, size) in scribbles {
            // The pool's bitmaps, and the first slot, which follows the pool's counts of owners.
            for offset in [word * 8, FIRST_SLOT + word % 200 * 8] {
                rustix::io::pwrite(&fd, &value.to_le_bytes(), offset).unwrap();
            }
            let sent = send(&writer, &vec![1; size as usize]);
            prop_assert!(sent.is_err() || sent.is_ok_and(|sent| sent <= size as usize));
            let _ = receive(&writer.reversed(), size);
            let _ = (writer.outgoing().is_writable(), writer.endpoint().take_error(), writer.endpoint().addresses());
        }
        arena.trim(HighWater::default(), 8);
        arena.clear_slot(0);
        prop_assert_eq!(writer.outgoing().readable(), 0);
    }
}

#[test]
fn positions_wrap_around() {
    let (arena, _fd) = arena();
    let writer = end(&arena, 0, MAX_BACKLOG);
    let (stream, reader) = (writer.outgoing(), writer.reversed());
    for round in 0..1100u32 {
        let mut cursor = stream.staged();
        assert_eq!(stream.reserve(cursor, MAX_BACKLOG - 7), Ok(MAX_BACKLOG - 7));
        stream.walk(&mut cursor, MAX_BACKLOG - 7, |_| ()).unwrap();
        stream.publish(cursor);
        assert_eq!(send(&writer, &round.to_le_bytes()), Ok(4));
        stream.release(&mut stream.released(), MAX_BACKLOG - 7).unwrap();
        assert_eq!(receive(&reader, 100).unwrap(), round.to_le_bytes());
    }
}

#[test]
fn every_stream_can_be_filled_at_once_beside_all_the_pins() {
    let (arena, _fd) = arena();
    let _pins = Vec::from_iter(std::iter::from_fn(|| Pin::take(&arena)));
    for (slot, side) in (0..=u8::MAX).flat_map(|slot| [(slot, Side::First), (slot, Side::Second)]) {
        let end = End::new(arena.clone(), slot, side);
        let (stream, mut cursor) = (end.outgoing(), end.outgoing().staged());
        stream.set_limit(MAX_BACKLOG);
        // The backlog starts within a chunk, and grows through both sizes.
        for (count, is_read) in [(300_000, true), (15_000, false), (MAX_BACKLOG - 15_000, false)] {
            assert_eq!(stream.reserve(cursor, count), Ok(count));
            stream.walk(&mut cursor, count, |_| ()).unwrap();
            stream.publish(cursor);
            stream.release(&mut stream.released(), if is_read { count } else { 0 }).unwrap();
        }
    }
}

#[test]
fn a_stream_keeps_a_small_backlog_while_its_arena_is_over_budget() {
    let (arena, _fd) = arena();
    arena.pool().set_budget(2 << 20);
    let fill = |end: &End| (0..100).map(|_| send(end, &[9; 1 << 16]).unwrap()).sum::<usize>();
    let [first, second] = [0, 1].map(|slot| end(&arena, slot, MAX_BACKLOG));
    assert!((2 << 20..3 << 20).contains(&fill(&first)));
    assert_eq!(fill(&second), 128 << 10);
    assert!(!second.outgoing().is_writable());

    arena.clear_slot(0);
    receive(&second.reversed(), u32::MAX).unwrap();
    assert!(fill(&second) >= 2 << 20);
}

#[test]
fn an_idle_stream_holds_no_chunk() {
    let (arena, _fd) = arena();
    let writer = end(&arena, 0, MAX_BACKLOG);
    for len in [300_000, 5000, 20, 20_000] {
        send(&writer, &vec![3; len]).unwrap();
        assert_eq!(receive(&writer.reversed(), u32::MAX).unwrap(), vec![3; len]);
        writer.outgoing().free_idle_chunk(ClientId::MAX);
        assert_eq!(arena.pool().bytes_taken(), 0);
    }
}

#[test]
fn an_idle_stream_with_several_writers_holds_no_chunk() {
    let (arena, _fd) = arena();
    let writer = end(&arena, 0, MAX_BACKLOG);
    let stream = writer.outgoing();
    stream.share_writing(stream.write_lock().try_lock(ClientId::MIN).unwrap());
    for len in [300_000, 5000, 20, 20_000] {
        let mut write = stream.claim(stream.tail()).unwrap();
        assert_eq!(write.fill(len, WriteLimit::Normal, |run| run.fill_from(&vec![3; run.len()])), Ok(len));
        write.commit().unwrap().unwrap();
        stream.flush();
        stream.free_idle_chunk(ClientId::MAX);
        assert_eq!(receive(&writer.reversed(), u32::MAX).unwrap(), vec![3; len as usize]);
        assert!(stream.holds_chunk());
        stream.free_idle_chunk(ClientId::MAX);
        assert_eq!(arena.pool().bytes_taken(), 0);
    }
    stream.unshare_writing();
    send(&writer, b"alone").unwrap();
    assert_eq!(receive(&writer.reversed(), u32::MAX).unwrap(), b"alone");
}

#[test]
fn trimming_frees_the_pages_of_spare_chunks() {
    let (arena, fd) = arena();
    let writer = end(&arena, 0, MAX_BACKLOG);
    let held = || rustix::fs::fstat(&fd).unwrap().st_blocks * 512;
    send(&writer, &vec![1; 4 << 20]).unwrap();
    receive(&writer.reversed(), u32::MAX).unwrap();
    assert!(held() >= 4 << 20);
    assert!(!arena.trim(HighWater::default(), 100));
    assert!(held() < 64 << 10);
}

#[test]
fn staged_bytes_are_hidden_until_flushed() {
    let (arena, _fd) = arena();
    let writer = end(&arena, 0, MAX_BACKLOG);
    let (stream, mut cursor) = (writer.outgoing(), writer.outgoing().staged());
    stream.reserve(cursor, 3).unwrap();
    stream.write(&mut cursor, b"abc").unwrap();
    stream.stage(cursor);
    assert_eq!(stream.readable(), 0);
    assert!(stream.flush());
    assert_eq!(receive(&writer.reversed(), 9).unwrap(), b"abc");
}

#[test]
fn each_offer_is_claimed_by_exactly_one_holder() {
    let (accept_queue, _fd) = Shared::<AcceptQueue>::create("test").unwrap();
    let place = |ticket| Place { arena: ArenaId(ticket), slot: 3 };
    (0..5000).for_each(|ticket| accept_queue.offer(Offer { ticket, place: place(ticket) }));
    let accept_all = |client| {
        let claims = std::iter::from_fn(|| accept_queue.peek());
        claims
            .filter(|&offer| accept_queue.claim(offer.ticket, ClientId::new(client).unwrap()))
            .collect::<Vec<_>>()
    };
    let mut claimed = std::thread::scope(|scope| {
        let rival = scope.spawn(|| accept_all(1));
        [accept_all(2), rival.join().unwrap()].concat()
    });
    claimed.sort_by_key(|offer| offer.ticket);
    assert_eq!(claimed, Vec::from_iter((0..5000).map(|ticket| Offer { ticket, place: place(ticket) })));
}

#[test]
fn a_forged_queue_index_or_message_is_an_error() {
    let (context, fd) = Shared::<Context>::create("test").unwrap();
    for pushed in [1u32, 1 << 20] {
        rustix::io::pwrite(&fd, &pushed.to_le_bytes(), 0).unwrap();
        assert!(Consumer::default().pop(&context.commands).is_err());
    }
}

#[test]
fn data_wakes_one_exclusive_sleeper_and_every_other_waiter() {
    let (accept_queue, _fd) = Shared::<AcceptQueue>::create("test").unwrap();
    for (waiter, exclusive) in (1..).zip([true, true, true, false]) {
        let waiter = WaiterId(waiter.try_into().unwrap());
        assert!(accept_queue.watchers().insert(Watch { waiter, handle: Handle(1), exclusive }));
    }
    let marked = |change| {
        let mut marked = Vec::new();
        accept_queue.watchers().notify(change, |watch| {
            marked.push(watch.waiter.0.get());
            watch.waiter.0.get() != 1
        });
        marked
    };
    assert_eq!((marked(Change::READABLE), marked(Change::all())), (vec![1, 2, 4], vec![1, 2, 3, 4]));
}

#[test]
fn a_reader_with_an_wake_threshold_is_woken_midway_only_for_enough_and_always_at_an_end() {
    let end = end(&arena().0, 0, MAX_BACKLOG);
    let (endpoint, ordering) = (end.endpoint(), std::sync::atomic::Ordering::Relaxed);
    let is_woken = |wake_thresholds: &[u32], signal: &dyn Fn()| {
        let (word, value) = wake_thresholds
            .iter()
            .map(|&bytes| endpoint.readers.announce_wake_threshold(bytes))
            .fold(None, |_, last| Some(last))
            .unwrap();
        signal();
        let has_changed = word.load(ordering) != value;
        endpoint.signal(Change::READABLE, |_| false);
        assert_ne!(word.load(ordering), value);
        has_changed
    };
    let midway = |readable| move || endpoint.signal_partial(|| readable, |_| false);
    assert!(!is_woken(&[256 << 10], &midway(255 << 10)) && is_woken(&[256 << 10], &midway(256 << 10)));
    assert!(is_woken(&[0, 256 << 10], &midway(1)) && is_woken(&[256 << 10, 0], &midway(1)));
}
