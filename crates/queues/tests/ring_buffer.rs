//! A splice's rings as the socket buffers of a flow, with the service at one end and a client at the other.

use std::os::fd::AsFd;

use tasio_queues::{Cursor, Ring, RingBuffer, Source, SpliceMemory};

fn open_memory() -> SpliceMemory {
    let memory = SpliceMemory::open(SpliceMemory::create().unwrap().as_fd()).unwrap();
    for buffer in [memory.receive_buffer(), memory.send_buffer()] {
        buffer.open(0, Ring::CAPACITY);
        buffer.ring().set_drained();
    }
    memory
}

/// Bytes whose period divides no size of the ring.
fn pattern(len: u32) -> Vec<u8> {
    (0..251).cycle().take(len as usize).collect()
}

/// Copies bytes into the ring, and gives the cursor after them.
fn fill(buffer: RingBuffer<'_>, mut cursor: Cursor, mut bytes: &[u8]) -> Cursor {
    buffer.walk(&mut cursor, bytes.len().try_into().unwrap(), |run| bytes = &bytes[run.fill_from(bytes)..]);
    cursor
}

/// Adds the payload of a segment that has come in order, as the service does.
fn deliver(buffer: RingBuffer<'_>, bytes: &[u8]) {
    let len = bytes.len().try_into().unwrap();
    assert_eq!(buffer.reserve(buffer.written(), len, false), len);
    buffer.publish(fill(buffer, buffer.written(), bytes));
}

/// Reads up to `most` bytes, as the client does.
fn read(memory: &SpliceMemory, most: u32) -> Vec<u8> {
    let ring = memory.receive_buffer().ring();
    let Source::Ring(unread) = ring.source() else { panic!("the reader is not on the ring") };
    let len = unread.extent.len().min(most);
    let mut bytes = vec![0; len as usize];
    memory.copy_out(SpliceMemory::CLIENT.other(), unread.extent, &mut bytes);
    assert!(ring.consume(unread, len));
    bytes
}

/// Writes bytes, as the client does.
fn write(memory: &SpliceMemory, mut bytes: &[u8]) {
    let ring = memory.send_buffer().ring();
    let lock = ring.try_lock().unwrap();
    let room = lock.reserve(ring.tail(), bytes.len().try_into().unwrap());
    for run in memory.runs(SpliceMemory::CLIENT, room) {
        bytes = &bytes[run.fill_from(bytes)..];
    }
    assert!(bytes.is_empty() && lock.commit(ring.tail(), room).is_some());
}

#[test]
fn bytes_published_after_a_seal_are_read_and_the_seal_stays() {
    let memory = open_memory();
    let buffer = memory.receive_buffer();
    deliver(buffer, b"before, ");
    let end = fill(buffer, buffer.written(), b"after");
    memory.seal();
    buffer.publish(end);

    assert!(buffer.ring().tail().is_open() && buffer.ring().tail().is_sealed());
    assert_eq!(read(&memory, u32::MAX), b"before, after");
    assert!(matches!(buffer.ring().source(), Source::Kernel));
}

#[test]
fn bytes_wrap_round_the_end_of_the_ring() {
    let memory = open_memory();
    let buffer = memory.receive_buffer();
    let stream = pattern(Ring::CAPACITY + 5000);
    let (first, second) = stream.split_at(Ring::CAPACITY as usize - 100);
    deliver(buffer, first);
    assert_eq!(buffer.reserve(buffer.written(), 5100, false), 100);

    let mut received = read(&memory, 5000);
    deliver(buffer, second);
    assert_eq!(buffer.reserve(buffer.written(), 1, false), 0);
    assert!(buffer.ring().tail().is_live());
    received.extend(read(&memory, u32::MAX));
    assert!(received == stream);
}

#[test]
fn an_empty_ring_starts_again_once_its_first_part_is_used_up() {
    let memory = open_memory();
    let buffer = memory.receive_buffer();
    let start = buffer.address_of(buffer.written());
    deliver(buffer, &pattern(Ring::SMALL - 2));
    read(&memory, u32::MAX);

    deliver(buffer, b"again");
    assert_eq!(buffer.address_of(buffer.released()), start);
    assert_eq!(buffer.written().position(), Ring::SMALL + 3);
    assert_eq!(read(&memory, u32::MAX), b"again");
}

#[test]
fn bytes_that_came_out_of_order_keep_an_empty_ring_from_starting_again() {
    let memory = open_memory();
    let buffer = memory.receive_buffer();
    deliver(buffer, &pattern(Ring::SMALL - 2));
    let gap = buffer.written();
    assert_eq!(buffer.reserve(gap, 11, false), 11);
    let mut beyond = gap;
    buffer.walk(&mut beyond, 5, |_| ());
    let end = fill(buffer, beyond, b"second");
    read(&memory, u32::MAX);

    assert_eq!(buffer.reserve(gap, 5, true), 5);
    fill(buffer, gap, b"first");
    buffer.publish(end);
    assert_eq!(read(&memory, u32::MAX), b"firstsecond");
}

#[test]
fn unacknowledged_bytes_are_reclaimed_and_held_until_they_are_resent() {
    let memory = open_memory();
    let buffer = memory.send_buffer();
    write(&memory, b"acknowledged, in flight");
    buffer.release(&mut buffer.released(), 14);

    assert_eq!(buffer.reclaim(), b"in flight");
    assert!(buffer.ring().tail().is_sealed() && buffer.ring().is_reclaimed());
    assert!(!buffer.ring().is_given_back());
    assert_eq!(buffer.reclaim(), b"in flight");

    buffer.mark_resent();
    assert!(buffer.ring().is_given_back());
    assert_eq!(buffer.reclaim(), b"");
}
