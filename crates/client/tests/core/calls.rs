//! Reads and writes that block.

use std::thread;
use std::time::{Duration, Instant};

use tasio_client::Errno;
use tasio_queues::SocketOption;

use crate::support::{Host, receive, send};

#[test]
fn a_write_larger_than_the_buffer_blocks_until_all_of_it_has_gone() {
    let host = Host::new();
    let (near, far) = host.pair();
    let bytes = Vec::from_iter((0..=250).cycle().take(12 << 20));
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(send(&near, &bytes), Ok(bytes.len())));
        assert!(receive(&far, bytes.len(), true).unwrap() == bytes);
    });
}

#[test]
fn a_timeout_ends_a_read_with_what_it_has() {
    let host = Host::new();
    let (near, far) = host.pair();
    far.set_option(SocketOption::ReceiveTimeout, Some(20_000));
    let began = Instant::now();
    assert_eq!(receive(&far, 4, false), Err(Errno::AGAIN));
    assert!(began.elapsed() >= Duration::from_millis(20));
    send(&near, b"ab").unwrap();
    assert_eq!(receive(&far, 4, true).unwrap(), b"ab");
}

#[test]
fn a_write_that_may_not_block_falls_short_and_then_fails() {
    let host = Host::new();
    let (near, _far) = host.pair();
    near.set_nonblocking(true);
    let bytes = vec![7; 16 << 20];
    assert!((1..bytes.len()).contains(&send(&near, &bytes).unwrap()));
    // The service makes more room until the peer's window is full.
    assert_eq!((0..1000).find_map(|_| send(&near, &bytes).err()), Some(Errno::AGAIN));
}

#[test]
fn a_read_that_has_bytes_leaves_a_reset_for_the_next() {
    let host = Host::new();
    let (near, far) = host.pair();
    send(&near, b"last").unwrap();
    near.set_option(SocketOption::Linger, Some(0));
    drop(near);
    assert_eq!(receive(&far, 9, true).unwrap(), b"last");
    assert_eq!(receive(&far, 9, true), Err(Errno::CONNRESET));
}

#[test]
fn a_blocked_read_ends_when_the_service_does() {
    let mut host = Host::new();
    let (_near, far) = host.pair();
    let reader = thread::spawn(move || receive(&far, 1, false));
    host.stop_service();
    assert_eq!(reader.join().unwrap(), Err(Errno::CONNRESET));
}
