//! Taking a kernel connection over, and giving it back.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketAddrUnix, SocketType, sockopt};
use tasio_client::{Direction, Errno, Ticket};

use crate::ends::End;
use crate::support::{Host, eventually};

/// Several times what a take-over needs.
const MANY: u8 = 200;

fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().take(len).collect()
}

fn read_from_kernel(mut socket: &TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

fn is_kernel_empty(socket: &TcpStream) -> bool {
    net::recv(socket, &mut [0], RecvFlags::DONTWAIT | RecvFlags::PEEK) == Err(Errno::AGAIN)
}

/// Reads until the stream ends or fails.
fn read_to_end(end: &mut End<'_>) -> (Vec<u8>, Result<usize, Errno>) {
    let mut bytes = Vec::new();
    let mut room = vec![0; 100_000];
    loop {
        match end.await_read(&mut room) {
            Ok(count @ 1..) => bytes.extend(&room[..count]),
            ending => return (bytes, ending),
        }
    }
}

/// Fills the writer's ring, and then leaves the kernel room for only a little of it.
fn overfill(writer: &mut End<'_>) -> Vec<u8> {
    let mut bytes = pattern(8 << 20);
    let len = writer.write(&bytes).unwrap();
    bytes.truncate(len);
    sockopt::set_socket_send_buffer_size(&writer.socket, 4096).unwrap();
    bytes
}

#[test]
fn a_connection_is_taken_over_once_it_has_made_enough_calls() {
    let host = Host::splicing();
    let (mut near, mut far) = End::pair(&host.client);
    near.talk(&mut far, 20);
    assert!(near.splice.is_none() && far.splice.is_none());
    assert_eq!(host.fallbacks(), [("short_lived", 2)]);

    near.talk_until_spliced(&mut far);
    assert_eq!(near.write(b"hello"), Ok(5));
    assert!(is_kernel_empty(&far.socket));
    assert_eq!(far.splice().readable(), 5);
    near.close();
    far.close();
    assert_eq!((host.client.counts.accelerated(), host.fallbacks()), (2, vec![]));
}

#[test]
fn bytes_that_the_kernel_holds_at_a_take_over_come_first() {
    let host = Host::splicing();
    let (mut near, mut far) = End::pair(&host.client);
    let mut sent = Vec::new();
    // Only the other direction is read, so all of this one's bytes wait.
    eventually(|| {
        sent.push(sent.len().to_le_bytes()[0]);
        assert_eq!((near.write(&sent[sent.len() - 1..]), far.write(b"x")), (Ok(1), Ok(1)));
        assert_eq!(near.await_read(&mut [0]), Ok(1));
        near.splice.as_ref().filter(|splice| splice.carried(Direction::Out) > 3).map(drop)
    });
    let mut room = vec![0; sent.len() + 1];
    assert_eq!(far.read(&mut room), Ok(sent.len()));
    assert_eq!(room[..sent.len()], sent);
}

#[test]
fn a_byte_that_has_moved_without_the_client_prevents_a_take_over() {
    for direction in [Direction::In, Direction::Out] {
        let host = Host::splicing();
        let (mut near, mut far) = End::pair(&host.client);
        if direction == Direction::Out {
            near.socket.write_all(b"x").unwrap();
            assert_eq!(far.await_read(&mut [0]), Ok(1));
        } else {
            assert_eq!(far.write(b"x"), Ok(1));
            assert_eq!(read_from_kernel(&near.socket, 1), b"x");
        }
        // A busy machine may keep the service from opening the session for a while.
        while !near.candidate.is_forbidden() && near.splice.is_none() {
            near.talk(&mut far, MANY);
        }
        assert!(near.candidate.is_forbidden() && near.splice.is_none() && far.splice.is_none());
        assert!(host.fallbacks().contains(&("bypassed", 1)), "{:?}", host.fallbacks());
    }
}

#[test]
fn another_holder_prevents_a_take_over_until_it_has_gone() {
    let host = Host::splicing();
    let (mut near, mut far) = End::pair(&host.client);
    near.candidate.share(near.socket.as_fd(), Ticket::unique());
    let other =
        host.client.follow_received(near.socket.as_fd(), tasio_client::Transit::Message(None)).unwrap();
    near.talk(&mut far, MANY);
    assert!(near.splice.is_none() && far.splice.is_none());
    assert!(host.fallbacks().contains(&("shared_socket", 1)), "{:?}", host.fallbacks());

    assert!(!other.leave(&host.client, near.socket.as_fd()));
    near.talk_until_spliced(&mut far);
}

#[test]
fn an_end_that_has_waited_long_for_its_peer_follows_it_at_once() {
    let host = Host::splicing();
    let (mut near, mut far) = End::pair(&host.client);
    far.candidate.share(far.socket.as_fd(), Ticket::unique());
    let other =
        host.client.follow_received(far.socket.as_fd(), tasio_client::Transit::Message(None)).unwrap();
    (0..20).for_each(|_| near.talk(&mut far, MANY));
    assert!(!other.leave(&host.client, far.socket.as_fd()));
    while near.splice.is_none() && far.splice.is_none() {
        near.talk(&mut far, 1);
    }
    near.talk(&mut far, 40);
    assert!(near.splice.is_some() && far.splice.is_some());
}

#[test]
fn unread_bytes_of_both_directions_go_back_to_the_kernel() {
    let host = Host::splicing();
    let (mut near, mut far) = End::spliced_pair(&host.client);
    let bytes = pattern(30_000);
    assert_eq!((near.write(&bytes), far.write(&bytes[..900])), (Ok(30_000), Ok(900)));
    assert_eq!((far.read(&mut [0; 7]), near.read(&mut [0; 5])), (Ok(7), Ok(5)));
    assert!(is_kernel_empty(&near.socket) && is_kernel_empty(&far.socket));

    // The far end makes no call, so the near one must resend for it.
    assert!(near.splice().give_back_wholly());
    assert!(far.splice().is_given_back());
    assert!(read_from_kernel(&far.socket, 30_000 - 7) == bytes[7..]);
    assert!(read_from_kernel(&near.socket, 900 - 5) == bytes[5..900]);
    assert!(is_kernel_empty(&near.socket) && is_kernel_empty(&far.socket));
}

#[test]
fn a_connection_that_has_been_given_back_is_taken_over_again() {
    let host = Host::splicing();
    let (mut near, mut far) = End::spliced_pair(&host.client);
    let carried = near.splice().carried(Direction::Out);
    far.splice().give_back();
    near.talk_until_spliced(&mut far);
    assert_eq!(near.candidate.carried(Direction::Out), carried);
    assert_eq!(host.client.counts.accelerated(), 2);
}

#[test]
fn new_bytes_wait_until_the_kernel_has_taken_the_whole_ring_back() {
    let host = Host::splicing();
    let (mut near, mut far) = End::spliced_pair(&host.client);
    let bytes = overfill(&mut near);
    near.splice().give_back();
    assert_eq!(near.write(b"!"), Err(Errno::AGAIN));

    sockopt::set_socket_send_buffer_size(&near.socket, 1 << 20).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually(|| near.write(b"!").ok());
            near.close();
        });
        assert!(read_to_end(&mut far) == ([&bytes[..], b"!"].concat(), Ok(0)));
    });
}

#[test]
fn what_the_kernel_will_not_take_back_before_an_end_is_still_read() {
    for closes in [true, false] {
        let host = Host::splicing();
        let (mut near, mut far) = End::spliced_pair(&host.client);
        let bytes = overfill(&mut near);
        if closes {
            near.close();
        } else {
            near.splice().shut_down(&host.client, Shutdown::Write).unwrap();
        }
        assert!(!far.splice().is_given_back() && far.splice().readable() as usize > bytes.len() / 2);
        assert!(read_to_end(&mut far) == (bytes, Ok(0)));
    }
}

#[test]
fn a_close_does_not_wait_for_a_slow_reader() {
    let host = Host::splicing();
    let (mut near, mut far) = End::spliced_pair(&host.client);
    let bytes = pattern(1 << 20);
    assert_eq!(near.write(&bytes), Ok(bytes.len()));
    let mut taken = 0;
    thread::scope(|scope| {
        let closing = scope.spawn(|| near.close());
        while !closing.is_finished() && taken < bytes.len() / 2 {
            taken += far.await_read(&mut [0; 16]).unwrap();
            thread::sleep(Duration::from_micros(100));
        }
    });
    assert!(taken < bytes.len() / 2, "the close has waited for the reader");
    assert!(read_to_end(&mut far) == (bytes[taken..].to_vec(), Ok(0)));
}

#[test]
fn a_writer_that_dies_leaves_its_bytes_and_then_an_end() {
    let host = Host::splicing();
    let (mut near, mut far) = End::spliced_pair(&host.client);
    assert_eq!(near.write(b"last"), Ok(4));
    drop(near);
    assert_eq!(read_to_end(&mut far), (b"last".to_vec(), Ok(0)));
}

#[test]
fn closing_with_bytes_unread_in_the_ring_resets_the_connection() {
    let host = Host::splicing();
    let (mut near, far) = End::spliced_pair(&host.client);
    assert_eq!(near.write(b"unread"), Ok(6));
    far.close();
    assert_eq!(read_to_end(&mut near), (vec![], Err(Errno::CONNRESET)));
}

#[test]
fn a_splice_outlasts_its_service() {
    let mut host = Host::splicing();
    let service = host.take_service();
    let (mut near, mut far) = End::spliced_pair(&host.client);
    let carried = near.splice().carried(Direction::Out);
    drop(service);
    near.talk(&mut far, MANY);
    assert_eq!(near.splice().carried(Direction::Out), carried + u64::from(MANY));
}

/// Talks until both ends of a new connection are counted under this reason.
fn assert_stays_with_kernel(host: &Host, reason: &str) {
    let (mut near, mut far) = End::pair(&host.client);
    eventually(|| {
        near.talk(&mut far, 10);
        (host.fallbacks() == [(reason, 2)]).then_some(())
    });
    assert!(near.splice.is_none() && far.splice.is_none());
}

/// The control socket of a service that accepts nobody by itself.
fn listen_as_service(host: &Host) -> OwnedFd {
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::bind(&socket, &SocketAddrUnix::new(&host.socket).unwrap()).unwrap();
    net::listen(&socket, 8).unwrap();
    socket
}

#[test]
fn a_missing_service_is_counted() {
    assert_stays_with_kernel(&Host::without_service(), "no_service");
}

#[test]
fn a_paused_service_is_counted_as_missing() {
    let host = Host::without_service();
    let _paused = listen_as_service(&host);
    assert_stays_with_kernel(&host, "no_service");
}

#[test]
fn a_service_of_another_release_is_counted() {
    let host = Host::without_service();
    let service = listen_as_service(&host);
    thread::scope(|scope| {
        // Such a service hangs up on a client's first message.
        scope.spawn(|| {
            while let Ok(client) = net::accept(&service) {
                let _ = net::recv(client, &mut [0; 256], RecvFlags::empty());
            }
        });
        let outcome = scope.spawn(|| assert_stays_with_kernel(&host, "other_release")).join();
        net::shutdown(&service, Shutdown::Both).unwrap();
        outcome.unwrap();
    });
}
