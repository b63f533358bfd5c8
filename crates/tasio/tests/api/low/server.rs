//! The work-stealing server.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier, mpsc};
use std::{panic, thread};

use tasio::low::{EventKind, Poller};
use tasio::server::Server;

use super::HUGE;
use super::peers::*;
use crate::support::{PATIENCE, Route, Service, isolated, on_every_route};

/// Echoes, after showing `inspect` the bytes.
fn echo_after(
    workers: usize,
    inspect: impl Fn(&[u8]) -> io::Result<()> + Clone + Send + Sync + 'static,
) -> Server {
    let server = Server::start("127.0.0.1:0", workers, move |_| {
        let inspect = inspect.clone();
        move |input, output| {
            inspect(input.front())?;
            echo(input, output);
            Ok(())
        }
    });
    server.unwrap()
}

#[test]
fn every_byte_is_echoed_by_one_worker_or_many() {
    on_every_route(|_| {
        for workers in [1, 5] {
            let server = echo_after(workers, |_| Ok(()));
            assert_echoes(&mut Poller::new().unwrap(), server.local_addr(), &[0, 1, 70_000, HUGE]);
            assert_echoes(&mut Poller::new().unwrap(), server.local_addr(), &[3000; 300]);
            assert_echoes_to_std(server.local_addr());
        }
    });
}

#[test]
fn pipelined_replies_stay_in_order_under_constant_stealing() {
    const CONNECTIONS: u64 = 7;
    const REQUESTS: u64 = 10_000;
    const DEPTH: u64 = 24;
    on_every_route(|_| {
        let moves = Arc::new(AtomicUsize::new(0));
        let counted = moves.clone();
        let server = Server::start("127.0.0.1:0", 4, move |_| {
            let (moves, mut last_worker) = (counted.clone(), None);
            move |input, output| {
                let Ok(request) = <[u8; 8]>::try_from(input.peek(8)) else { return Ok(()) };
                input.release(8);
                let worker = thread::current().id();
                moves.fetch_add(
                    last_worker.replace(worker).is_some_and(|last| last != worker).into(),
                    Relaxed,
                );
                // The middle of a reply is where another worker would do most harm.
                output.write(&request[..3]);
                if request[0] % 8 == 0 {
                    thread::yield_now();
                }
                output.write(&request[3..]);
                Ok(())
            }
        });
        let (server, mut poller) = (server.unwrap(), Poller::new().unwrap());
        let request = |token: u64, number: u64| (token << 32 | number).to_le_bytes();
        for token in 0..CONNECTIONS {
            let id = poller.connect(server.local_addr(), token).unwrap();
            for number in 0..DEPTH {
                poller.stream(id).unwrap().1.write(&request(token, number));
            }
        }
        let mut answered = vec![0; CONNECTIONS.try_into().unwrap()];
        while answered.iter().any(|&count| count < REQUESTS) {
            for event in batch(&mut poller) {
                assert!(!matches!(event.kind, EventKind::Closed(_)), "{event:?}");
                let (mut input, mut output) = poller.stream(event.id).unwrap();
                let count = &mut answered[usize::try_from(event.token).unwrap()];
                while *count < REQUESTS && input.peek(8).len() == 8 {
                    assert_eq!(input.peek(8), request(event.token, *count));
                    input.release(8);
                    output.write(&request(event.token, *count + DEPTH));
                    *count += 1;
                }
            }
        }
        assert!(moves.load(Relaxed) >= 1000, "connections changed workers only {moves:?} times");
    });
}

#[test]
fn long_requests_hold_up_nobody_while_one_worker_is_free() {
    on_every_route(|_| {
        let (release, (entered, entries)) = (Arc::new(Barrier::new(3)), mpsc::channel());
        let held = release.clone();
        let server = echo_after(3, move |bytes| {
            if bytes == b"slow" {
                entered.send(()).unwrap();
                held.wait();
            }
            Ok(())
        });
        let address = server.local_addr();
        let slow =
            thread::spawn(move || exchange(&mut Poller::new().unwrap(), address, &vec![b"slow".into(); 2]));
        for _ in 0..2 {
            entries.recv_timeout(PATIENCE / 2).unwrap();
        }
        // These are spread over the homes of all three.
        assert_echoes(&mut Poller::new().unwrap(), address, &[100; 9]);
        assert_echoes_to_std(address);
        release.wait();
        assert!(slow.join().unwrap().into_iter().all(|reply| reply.unwrap() == b"slow"));
    });
}

#[test]
fn a_panic_or_an_error_costs_only_its_own_connection() {
    on_every_route(|_| {
        let server = echo_after(1, |bytes| match bytes {
            b"panic" => panic::resume_unwind(Box::new(())),
            b"error" => Err(ErrorKind::InvalidData.into()),
            _ => Ok(()),
        });
        let requests = ["before", "panic", "error", "after"].map(Vec::from);
        let replies = exchange(&mut Poller::new().unwrap(), server.local_addr(), &requests);
        let replies = Vec::from_iter(replies.into_iter().map(|reply| reply.map_err(|error| error.kind())));
        assert_eq!(
            replies,
            [Ok("before".into()), Err(ErrorKind::ConnectionReset), Ok(vec![]), Ok("after".into())]
        );
        assert_echoes_to_std(server.local_addr());
    });
}

#[test]
fn a_handler_may_speak_first_and_its_last_words_are_all_sent() {
    on_every_route(|_| {
        let server = Server::start("127.0.0.1:0", 2, |_| {
            |_, output| {
                output.write(&pattern(HUGE, 0));
                Err(ErrorKind::ConnectionAborted.into())
            }
        });
        let server = server.unwrap();
        let reply = exchange(&mut Poller::new().unwrap(), server.local_addr(), &[b"unread".into()]).remove(0);
        assert!(reply.unwrap() == pattern(HUGE, 0));
    });
}

#[test]
fn dropping_the_server_ends_its_connections_and_frees_its_port() {
    on_every_route(|_| {
        let (server, mut poller) = (echo_after(3, |_| Ok(())), Poller::new().unwrap());
        let address = server.local_addr();
        let client = poller.connect(address, 0).unwrap();
        poller.stream(client).unwrap().1.write(b"x");
        await_event(&mut poller, |event| matches!(event.kind, EventKind::Received).then_some(()));
        drop(server);
        await_end(&mut poller, client).unwrap();
        poller.listen(address, 0).unwrap();
    });
}

#[test]
fn a_dead_service_is_an_error_for_each_handler_and_the_server_goes_on() {
    isolated(|| {
        let (service, (failed, failures)) = (Service::for_route(Route::FastPath), mpsc::channel());
        let server = Server::start("127.0.0.1:0", 2, move |_| {
            let failed = failed.clone();
            move |input, output| {
                input.error().inspect(|error| failed.send(error.kind()).unwrap());
                echo(input, output);
                Ok(())
            }
        });
        let (server, mut poller) = (server.unwrap(), Poller::new().unwrap());
        for _ in 0..3 {
            let client = poller.connect(server.local_addr(), 0).unwrap();
            poller.stream(client).unwrap().1.write(b"x");
            await_event(&mut poller, |event| matches!(event.kind, EventKind::Received).then_some(()));
        }
        drop(service);
        for _ in 0..3 {
            assert_eq!(failures.recv_timeout(PATIENCE / 2), Ok(ErrorKind::ConnectionReset));
        }
        assert_echoes_to_std(server.local_addr());
    });
}

#[test]
fn a_server_with_no_worker_is_refused() {
    isolated(|| {
        let server = Server::start("127.0.0.1:0", 0, |_| |_, _| Ok(()));
        assert_eq!(server.unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}
