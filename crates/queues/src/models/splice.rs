//! A spliced direction, switched to its ring and back while it is written and read.
//!
//! [`Direction`] takes the steps that `tasio-client` takes. Each byte's value is its place in the stream.

mod direction;

use loom::sync::Arc;
use loom::thread::{JoinHandle, spawn};

use self::direction::{Awaited, Direction};
use super::check;

/// Starts a thread that acts on the direction.
fn start<T: 'static>(
    direction: &Arc<Direction>,
    act: impl FnOnce(&Direction) -> T + 'static,
) -> JoinHandle<T> {
    let direction = direction.clone();
    spawn(move || act(&direction))
}

/// A direction whose ring is open and drained, and holds so many bytes.
fn holding(count: u32) -> Arc<Direction> {
    let direction = Arc::new(Direction::new());
    assert_eq!(direction.send(0..count), count);
    assert_eq!(direction.receive(0), []);
    direction
}

/// Checks that the readers have had the start of the stream, each in order, and that the rest up to `end` follows.
fn assert_whole(direction: &Direction, readers: &[Vec<u32>], end: u32) {
    assert!(readers.iter().all(|bytes| bytes.is_sorted()), "{readers:?}");
    let mut all = readers.concat();
    all.sort_unstable();
    all.extend(direction.receive_all());
    assert_eq!(all, Vec::from_iter(0..end));
}

#[test]
fn the_kernels_bytes_are_read_before_the_rings() {
    check(|| {
        let direction = Arc::new(Direction::new());
        direction.send_to_kernel(0..2);
        let readers = [(); 2].map(|()| start(&direction, |it| it.receive(1)));
        let end = direction.send(2..4);
        assert_whole(&direction, &readers.map(|reader| reader.join().unwrap()), end);
    });
}

#[test]
fn a_seal_at_any_moment_loses_and_repeats_no_byte() {
    check(|| {
        let direction = Arc::new(Direction::new());
        direction.send_to_kernel(0..1);
        let sealer = start(&direction, |it| {
            it.ring.seal();
            it.finish_if_given_back();
        });
        let reader = start(&direction, |it| [it.receive(1), it.receive(1)].concat());
        let end = direction.send(1..3);
        sealer.join().unwrap();
        assert_whole(&direction, &[reader.join().unwrap()], end);
    });
}

#[test]
fn two_readers_share_the_bytes_while_the_writer_wraps_or_starts_again() {
    for held in [2, 4] {
        check(move || {
            let direction = holding(held);
            let readers = [1, 2].map(|most| start(&direction, move |it| it.receive(most)));
            let end = direction.send(held..held + 3);
            assert_whole(&direction, &readers.map(|reader| reader.join().unwrap()), end);
        });
    }
}

#[test]
fn a_byte_is_read_from_the_ring_or_resent_and_never_both() {
    check(|| {
        let direction = holding(2);
        let readers = [1, 2].map(|most| start(&direction, move |it| it.receive(most)));
        direction.ring.seal();
        let end = direction.send(2..3);
        assert_eq!(end, 3);
        assert_whole(&direction, &readers.map(|reader| reader.join().unwrap()), end);
    });
}

#[test]
fn a_reader_may_resend_for_a_writer_that_is_still_writing() {
    for room in [1, u32::MAX] {
        check(move || {
            let direction = holding(2);
            direction.set_kernel_room(room);
            let leaver = start(&direction, Direction::take_back);
            let reader = start(&direction, |it| it.receive(1));
            let end = direction.send(2..3);
            leaver.join().unwrap();
            assert_whole(&direction, &[reader.join().unwrap()], end);
        });
    }
}

#[test]
fn a_writer_that_cannot_get_the_lock_goes_on_through_the_kernel() {
    check(|| {
        let direction = holding(1);
        let rival = start(&direction, |it| it.send(2..3));
        let sent = [(1, direction.send(1..2)), (2, rival.join().unwrap())];
        let mut bytes = direction.receive_all();
        // Either writer may come first.
        bytes[1..].sort_unstable();
        let taken = sent.into_iter().filter(|(byte, end)| end > byte).map(|(byte, _)| byte);
        assert_eq!(bytes, Vec::from_iter([0].into_iter().chain(taken)));
    });
}

#[test]
fn what_the_kernel_has_not_taken_at_a_close_follows_its_last_byte() {
    check(|| {
        let direction = holding(3);
        direction.set_kernel_room(1);
        let readers = [(); 2].map(|()| start(&direction, |it| [it.receive(1), it.receive(1)].concat()));
        direction.close();
        assert_whole(&direction, &readers.map(|reader| reader.join().unwrap()), 3);
    });
}

#[test]
fn a_writer_that_sleeps_for_room_is_woken_by_either_reader() {
    check(|| {
        let direction = holding(4);
        let readers = [(); 2].map(|()| start(&direction, |it| it.receive(1)));
        let sleep = direction.sleep_for_room();
        let taken: usize = readers.into_iter().map(|reader| reader.join().unwrap().len()).sum();
        assert_eq!(taken, 2);
        assert!(sleep.is_over(&direction));
    });
}

#[test]
fn a_writer_whose_room_is_all_in_the_kernel_is_woken_once_that_is_drained() {
    loom::model(|| {
        let direction = Arc::new(Direction::new());
        direction.send_to_kernel(0..4);
        assert!(direction.ring.try_lock().unwrap().open(4, 4, 4));
        let reader = start(&direction, |it| [it.receive(4), it.receive(1)]);
        let sleep = direction.sleep_for_room();
        reader.join().unwrap();
        assert!(sleep.is_over(&direction));
    });
}

#[test]
fn a_writer_that_sleeps_for_room_is_woken_when_the_reader_gives_back() {
    loom::model(|| {
        let direction = holding(4);
        let leaver = start(&direction, Direction::take_back);
        let sleep = direction.sleep_for_room();
        leaver.join().unwrap();
        assert!(sleep.is_over(&direction));
    });
}

#[test]
fn a_reader_that_sleeps_in_the_kernel_is_sent_its_bytes_there() {
    loom::model(|| {
        let direction = Arc::new(Direction::new());
        let writer = start(&direction, |it| it.send(0..1));
        let sleep = direction.sleep_for_bytes(Awaited::Kernel);
        assert_eq!(writer.join().unwrap(), 1);
        assert!(sleep.is_over(&direction));
    });
}

#[test]
fn a_reader_that_sleeps_on_the_ring_is_woken_whichever_way_the_bytes_go() {
    for is_open in [false, true] {
        check(move || {
            let direction = if is_open { holding(0) } else { Arc::new(Direction::new()) };
            // The service seals without a signal.
            let sealer = start(&direction, |it| it.ring.seal());
            let writer = start(&direction, |it| it.send(0..1));
            let sleep = direction.sleep_for_bytes(Awaited::Ring);
            sealer.join().unwrap();
            assert_eq!(writer.join().unwrap(), 1);
            assert!(sleep.is_over(&direction));
        });
    }
}
