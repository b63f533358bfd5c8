//! The same source, compiled against `std::net` and against `tasio::net`, must see the same things.

use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::{TOO_MUCH, Transcript, eventually, on_every_route, pattern};

const MOMENT: Duration = Duration::from_millis(20);

macro_rules! stories {
    ($(fn $name:ident($log:ident) $body:block)*) => {
        stories!(@on theirs, std, $($name $log $body)*);
        stories!(@on ours, tasio, $($name $log $body)*);
        $(#[test]
        fn $name() {
            on_every_route(|_| ours::$name().assert_is(&theirs::$name()));
        })*
    };
    (@on $module:ident, $library:ident, $($name:ident $log:ident $body:block)*) => {
        mod $module {
            use $library::net::{TcpListener, TcpStream};

            use super::*;

            const _: () = crate::support::goes_anywhere::<(TcpListener, TcpStream)>();

            fn pair() -> (TcpStream, TcpStream) {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
            }

            $(pub(super) fn $name() -> Transcript {
                let mut $log = Transcript::default();
                $body
                $log
            })*
        }
    };
}

fn read(mut stream: impl Read, most: usize) -> std::io::Result<String> {
    let mut buffer = vec![0; most];
    let count = stream.read(&mut buffer)?;
    Ok(String::from_utf8_lossy(&buffer[..count]).into())
}

stories! {
    fn reads_peeks_and_vectors(log) {
        let (mut client, mut server) = pair();
        let pieces = [&b""[..], b"one ", b"", b"two ", b"three", b""].map(IoSlice::new);
        log.note(client.write(b""));
        log.note(client.write_vectored(&[]));
        log.note(server.read_vectored(&mut []));
        log.note(client.write_vectored(&pieces));
        log.note(client.flush());
        let (mut first, mut second) = ([0; 3], [0; 4]);
        log.note(server.peek(&mut first).map(|count| (count, first)));
        log.note(read(&server, 0));
        log.note(read(&server, 2));
        log.note(server.read_vectored(&mut [&mut [][..], &mut first, &mut [], &mut second].map(IoSliceMut::new)));
        log.note(Ok((first, second)));
        log.note(read(&server, 100));
    }

    fn a_blocking_write_writes_everything(log) {
        let ((client, server), sent) = (pair(), pattern(TOO_MUCH));
        let received = thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let (mut all, mut small, mut large) = (Vec::<u8>::new(), [0; 7], [0; 50_001]);
                while let count @ 1.. =
                    (&server).read_vectored(&mut [&mut small[..], &mut large].map(IoSliceMut::new)).unwrap()
                {
                    all.extend(&small[..count.min(7)]);
                    all.extend(&large[..count.saturating_sub(7)]);
                }
                all
            });
            log.note((&client).write_vectored(&Vec::from_iter(sent.chunks(99_991).map(IoSlice::new))));
            log.note(client.shutdown(Shutdown::Write));
            reader.join().unwrap()
        });
        assert!(received == sent);
    }

    fn each_direction_ends_by_itself(log) {
        let (mut client, mut server) = pair();
        log.note(client.write(b"request"));
        log.note(client.shutdown(Shutdown::Write));
        log.note(client.write(b"more"));
        log.note(read(&server, 100));
        log.note(read(&server, 100));
        log.note(server.peek(&mut [0]));
        log.note(server.write(b"reply"));
        log.note(read(&client, 100));
        drop(server);
        log.note(read(&client, 100));
        log.note(client.peer_addr());
        log.note(client.shutdown(Shutdown::Both));
        log.note(client.take_error());
    }

    fn closing_over_unread_bytes_is_a_reset(log) {
        let (mut client, server) = pair();
        log.note(client.write(b"unread"));
        log.note(server.peek(&mut [0]));
        drop(server);
        log.note(read(&client, 1));
        log.note(read(&client, 1));
        log.note(client.write(b"more"));
        log.note(client.peer_addr());
        log.note(client.local_addr().map(|address| address.ip()));
    }

    fn writing_to_a_closed_peer_fails_the_second_time(log) {
        let (mut client, server) = pair();
        drop(server);
        log.note(read(&client, 1));
        log.note(client.write(b"first"));
        eventually(|| client.peer_addr().is_err());
        log.note(client.take_error().map(|error| error.map(|error| error.kind())));
        log.note(client.take_error());
        log.note(client.write(b"second"));
    }

    fn a_write_that_is_cut_short_leaves_its_error_for_the_next(log) {
        let (mut client, server) = pair();
        let closer = thread::spawn(move || server.peek(&mut [0]).map(|_| thread::sleep(MOMENT)));
        log.note(client.write(&vec![0; TOO_MUCH]).map(|count| 0 < count && count < TOO_MUCH));
        log.note(closer.join().unwrap());
        log.note(client.write(b"more").map_err(|_| ErrorKind::Other.into()));
        log.note(client.write(b"more"));
    }

    fn timeouts_end_reads_and_writes(log) {
        let (mut client, _server) = pair();
        log.note(client.read_timeout());
        log.note(client.set_read_timeout(Some(Duration::ZERO)));
        log.note(client.set_write_timeout(Some(Duration::ZERO)));
        log.note(client.set_write_timeout(Some(Duration::MAX)));
        log.note(client.set_read_timeout(Some(MOMENT)));
        log.note(client.set_write_timeout(Some(MOMENT)));
        log.note(client.try_clone().and_then(|clone| Ok((clone.read_timeout()?, clone.write_timeout()?))));
        let began = Instant::now();
        log.note(read(&client, 1));
        log.note(client.peek(&mut [0]));
        assert!(began.elapsed() >= MOMENT);
        let plenty = vec![0; TOO_MUCH];
        log.note(client.write(&plenty).map(|count| 0 < count && count < TOO_MUCH));
        log.note(client.write_all(&plenty));
        log.note(client.set_read_timeout(None).and_then(|()| client.read_timeout()));
    }

    fn sockets_can_be_told_not_to_block(log) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        log.note(listener.try_clone().and_then(|clone| clone.set_nonblocking(true)));
        log.note(listener.accept().map(drop));
        let (mut client, mut accepted) = (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), None);
        eventually(|| accepted.insert(listener.incoming().next().unwrap()).is_ok());
        let server = accepted.unwrap().unwrap();
        log.note(client.try_clone().and_then(|clone| clone.set_nonblocking(true)));
        log.note(read(&client, 1));
        log.note(client.peek(&mut [0]));
        // What a listener accepts blocks all the same.
        thread::scope(|scope| {
            let reader = scope.spawn(|| read(&server, 1));
            thread::sleep(MOMENT);
            log.note(client.write_all(&vec![b'x'; TOO_MUCH]));
            log.note(reader.join().unwrap());
        });
    }

    fn shutdown_wakes_blocked_threads(log) {
        let (client, _server) = pair();
        thread::scope(|scope| {
            let reader = scope.spawn(|| read(&client, 1));
            let writer = scope.spawn(|| (&client).write_all(&vec![0; TOO_MUCH]));
            thread::sleep(MOMENT);
            log.note(client.shutdown(Shutdown::Both));
            log.note(reader.join().unwrap());
            log.note(writer.join().unwrap());
        });
    }

    fn a_connection_ends_with_its_last_clone(log) {
        let (client, server) = pair();
        let mut clone = client.try_clone().unwrap();
        drop(client);
        log.note(clone.write(b"still here"));
        log.note(read(&server, 100));
        drop(clone);
        log.note(read(&server, 100));
    }

    fn options_read_back(log) {
        let (client, _server) = pair();
        log.note(client.nodelay());
        log.note(client.set_nodelay(true).and_then(|()| client.nodelay()));
        log.note(client.set_nodelay(false).and_then(|()| client.nodelay()));
        for ttl in [0, 1, 255, 256] {
            log.note(client.set_ttl(ttl).and_then(|()| client.ttl()));
        }
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        log.note(listener.set_ttl(9).and_then(|()| listener.ttl()));
        log.note(listener.take_error());
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        log.note(listener.accept().and_then(|(stream, _)| stream.ttl()));
    }

    fn addresses_agree_in_both_families(log) {
        for (bound, dialled) in [("0.0.0.0:0", "127.0.0.1"), ("[::1]:0", "::1"), ("[::]:0", "127.0.0.1"), ("0.0.0.0:0", "::ffff:127.0.0.1")] {
            // A host may have no IPv6.
            let listener = TcpListener::bind(bound);
            log.note(Ok(listener.is_ok()));
            let Ok(listener) = listener else { continue };
            let port = listener.local_addr().unwrap().port();
            let client = TcpStream::connect((dialled, port));
            log.note(Ok(client.is_ok()));
            let Ok(client) = client else { continue };
            let (server, peer) = listener.accept().unwrap();
            assert_eq!(peer, server.peer_addr().unwrap());
            let all = [client.local_addr(), client.peer_addr(), server.local_addr()].map(Result::unwrap);
            assert_eq!(all.map(|address| address.port()), [peer.port(), port, port]);
            log.note(Ok((peer.ip(), all.map(|address| address.ip()))));
        }
    }

    fn binds_and_connects_fail_alike(log) {
        let (listener, nowhere) = (TcpListener::bind("127.0.0.1:0").unwrap(), [] as [SocketAddr; 0]);
        let address = listener.local_addr().unwrap();
        let _accepted = (TcpStream::connect(address).unwrap(), listener.accept().unwrap());
        let closed = SocketAddr::from(([127, 0, 0, 2], address.port()));
        log.note(TcpListener::bind(address).map(drop));
        log.note(TcpListener::bind("192.0.2.1:0").map(drop));
        log.note(TcpListener::bind(&nowhere[..]).map(drop));
        log.note(TcpStream::connect(&nowhere[..]).map(drop));
        log.note(TcpStream::connect("no port").map(drop));
        log.note(TcpStream::connect(closed).map(drop));
        log.note(TcpStream::connect_timeout(&closed, Duration::from_secs(30)).map(drop));
        log.note(TcpStream::connect_timeout(&address, Duration::ZERO).map(drop));
        log.note(TcpStream::connect_timeout(&address, Duration::MAX).map(drop));
        let unaccepted = TcpStream::connect(&[closed, address][..]).unwrap();
        drop(listener);
        log.note(read(&unaccepted, 1));
        log.note(TcpStream::connect(address).map(drop));
        log.note(TcpListener::bind(address).map(drop));
    }
}
