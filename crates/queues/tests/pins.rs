//! Chunks that a process keeps, and extents that refer to them.

use std::sync::Arc;

use tasio_queues::{Arena, BufferQuota, ClientId, End, HighWater, MAX_BACKLOG, MappedStream, Pin, Side};

fn end_in(arena: &Arc<Arena>) -> End {
    let end = End::new(arena.clone(), 0, Side::First);
    end.outgoing().set_limit(MAX_BACKLOG);
    end
}

fn new_arena() -> Arc<Arena> {
    Arc::new(Arena::create().unwrap().0)
}

fn write(stream: MappedStream<'_>, bytes: &[u8]) {
    let mut end = stream.staged();
    stream.reserve(end, bytes.len().try_into().unwrap()).unwrap();
    stream.write(&mut end, bytes).unwrap();
    stream.publish(end);
}

fn read_all(stream: MappedStream<'_>) -> Vec<u8> {
    let (mut bytes, count) = (vec![0; stream.readable() as usize], stream.readable());
    stream.read(&mut stream.released(), &mut bytes).unwrap();
    stream.release(&mut stream.released(), count).unwrap();
    bytes
}

fn filled_pin(arena: &Arc<Arena>, byte: u8) -> Pin {
    let pin = Pin::take(arena).unwrap();
    pin.bytes().fill_from(&vec![byte; Pin::LEN]);
    pin
}

fn holds(pin: &Pin, byte: u8, count: usize) -> bool {
    let mut bytes = vec![!byte; count];
    pin.bytes().copy_to(&mut bytes);
    bytes.iter().all(|&found| found == byte)
}

#[test]
fn pinned_bytes_outlast_their_release_a_trim_the_connection_and_the_arena() {
    let arena = new_arena();
    let end = end_in(&arena);
    write(end.outgoing(), &[7; 200_000]);
    let offset = arena.view().offset_of(end.outgoing().address_of(end.outgoing().released()).addr()).unwrap();
    // SAFETY: the arena is mapped.
    let pin = Pin::share(&Arc::new(unsafe { Arena::map_again(arena.view()) }.unwrap()), offset).unwrap();
    read_all(end.outgoing());
    end.outgoing().free_idle_chunk(ClientId::MAX);
    for _ in 0..10 {
        write(end.outgoing(), &[9; 300_000]);
        read_all(end.outgoing());
    }
    arena.clear_slot(0);
    arena.trim(HighWater::default(), 1000);
    arena.retire(true);
    assert!(arena.is_retired() && Pin::take(&arena).is_none());
    drop((end, arena));
    assert!(holds(&pin, 7, 200_000));
}

#[test]
fn a_reference_keeps_its_chunk_until_it_has_been_read() {
    let arena = new_arena();
    let (end, pin) = (end_in(&arena), filled_pin(&arena, 7));
    let (stream, offset) = (end.outgoing(), pin.offset());
    write(stream, &[1; 5000]);
    assert_eq!(read_all(stream), [1; 5000]);
    write(stream, &vec![2; stream.close_extent(stream.staged()).unwrap() as usize]);
    let mut cursor = stream.staged();
    stream.append_reference(&mut cursor, offset + 100, 50_000).unwrap();
    stream.publish(cursor);
    drop(pin);
    assert_ne!(filled_pin(&arena, 9).offset(), offset);
    write(stream, &[3; 10]);
    assert!(read_all(stream) == [&[2][..], &[7; 50_000], &[3; 10]].concat());
    assert_eq!(filled_pin(&arena, 9).offset(), offset);
}

#[test]
fn a_reference_that_a_dead_writer_left_unpublished_is_not_written_over() {
    let arena = new_arena();
    let (end, pin) = (end_in(&arena), filled_pin(&arena, 7));
    let stream = end.outgoing();
    std::mem::forget(stream.write_lock().try_lock(ClientId::MIN));
    stream.append_reference(&mut stream.staged(), pin.offset(), 50_000).unwrap();
    stream.recover_writing(ClientId::MIN);
    assert!(stream.write_lock().try_lock(ClientId::MAX).is_some());
    write(stream, &[1; 5000]);
    assert!(holds(&pin, 7, Pin::LEN) && read_all(stream) == [1; 5000]);
}

#[test]
fn pins_leave_most_of_the_pool_alone_and_an_arena_under_a_quota_has_none() {
    let arena = new_arena();
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| Pin::take(&arena))).len(), 512);
    assert!(!arena.has_pins());
    arena.set_quota(BufferQuota::ALL[0], 0);
    assert!(Pin::take(&arena).is_none());
}
