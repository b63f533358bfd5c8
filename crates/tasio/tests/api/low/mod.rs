//! The low-level API.

mod buffers;
#[cfg(feature = "in-process")]
mod in_process;
#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../../examples/key_value.rs"]
mod key_value;
mod loans;
pub(crate) mod peers;
mod server;

use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

use tasio::low::{Event, EventKind, Poller};

use self::peers::*;
use crate::support::{Route, Service, eventually, isolated, on_every_route};

/// More than any stream or kernel socket holds.
const HUGE: usize = 12 << 20;

#[test]
fn events_carry_their_tokens_from_opening_to_closing() {
    on_every_route(|_| {
        let mut poller = Poller::new().unwrap();
        let listener = poller.listen("127.0.0.1:0", 1).unwrap();
        let address = poller.local_addr(listener).unwrap();
        let client = poller.connect(address, 2).unwrap();
        let (_, mut output) = poller.stream(client).unwrap();
        output.write(b"hello");
        output.finish();
        let mut story = Vec::new();
        while !story.contains(&"2 Closed(Ok(()))".to_owned()) {
            for event in batch(&mut poller) {
                story.push(format!("{} {:?}", event.token, event.kind));
                match event.kind {
                    EventKind::Incoming => {
                        assert_eq!(poller.peer_addr(event.id).unwrap(), poller.local_addr(client).unwrap());
                        assert_eq!(poller.local_addr(event.id).unwrap(), address);
                        poller.set_token(event.id, 3).unwrap();
                    }
                    EventKind::Received => assert_eq!(poller.stream(event.id).unwrap().0.front(), b"hello"),
                    EventKind::Closed(_) => poller.close(event.id),
                    _ => {}
                }
            }
        }
        story.sort_by_key(|line| line.starts_with('2'));
        assert_eq!(
            story,
            ["1 Incoming", "3 Received", "3 Closed(Ok(()))", "2 Connected", "2 Sent", "2 Closed(Ok(()))"]
        );
    });
}

#[test]
fn a_listener_that_closes_hands_over_those_who_wait_and_the_poller_then_empties() {
    on_every_route(|_| {
        let mut poller = Poller::new().unwrap();
        let listener = poller.listen("127.0.0.1:0", 0).unwrap();
        let address = poller.local_addr(listener).unwrap();
        let clients = Vec::from_iter((0..100).map(|_| tasio::net::TcpStream::connect(address).unwrap()));
        let accepted = poller.close_listener(listener);
        assert_eq!((accepted.len(), poller.is_empty()), (clients.len(), false));
        for id in accepted {
            poller.stream(id).unwrap().1.write(b"last");
            poller.close(id);
        }
        eventually(|| {
            poller.poll(&mut Vec::new(), Some(Duration::from_millis(1))).unwrap();
            poller.is_empty()
        });
        assert!(clients.iter().all(|client| std::io::read_to_string(client).unwrap() == "last"));
    });
}

#[test]
fn every_byte_is_echoed_to_clients_that_have_finished_sending() {
    on_every_route(|_| {
        let (address, mut poller) = (echo_server(), Poller::new().unwrap());
        assert_echoes(&mut poller, address, &[0, 1, 1087, 1088, 1089, 70_000, HUGE]);
        assert_echoes(&mut poller, address, &[3000; 300]);
        assert_echoes_to_std(address);
    });
}

#[test]
fn messages_of_any_size_are_seen_whole_and_answered() {
    on_every_route(|_| {
        let address = spawn(Poller::new, "127.0.0.1:0", |poller| {
            serve(poller, |input, output| {
                while !output.is_full()
                    && let Ok(length) = input.peek(8).try_into().map(usize::from_le_bytes)
                    && let message = input.peek(length)
                    && message.len() == length
                {
                    output.write_with(length, |room| {
                        assert!(room.iter().all(|&byte| byte == 0));
                        room.copy_from_slice(message);
                    });
                    input.release(length);
                }
            })
        });
        let message =
            |length: usize| [&length.to_le_bytes()[..], &pattern(length - 8, length as u64)].concat();
        let request = Vec::from_iter((8..1500).chain([HUGE, 100_000, 9]).flat_map(message));
        let reply = exchange(&mut Poller::new().unwrap(), address, std::slice::from_ref(&request)).remove(0);
        assert!(reply.unwrap() == request);
    });
}

#[test]
fn unreleased_bytes_stop_the_sender_until_they_are_released() {
    on_every_route(|_| {
        let (mut poller, block) = (Poller::new().unwrap(), [7; 64 << 10]);
        let ((client, server), mut written) = (pair(&mut poller), 0);
        while !settle(&mut poller).is_empty() || written == 0 {
            let (_, mut output) = poller.stream(client).unwrap();
            while !output.is_full() {
                written += output.try_write(&block);
                assert!(written < 64 << 20, "nothing stops the sender");
            }
        }
        let (mut read, mut has_room) = (0, false);
        loop {
            read += take_all(&mut poller.stream(server).unwrap().0).len();
            if read == written && has_room {
                break;
            }
            has_room |= batch(&mut poller).iter().any(|event| matches!(event.kind, EventKind::Sent));
        }
        assert!(!poller.stream(client).unwrap().1.is_full());
    });
}

#[test]
fn a_close_still_sends_the_backlog_and_forgets_the_id() {
    on_every_route(|_| {
        let (mut poller, bytes, mut received) = (Poller::new().unwrap(), pattern(HUGE, 0), Vec::new());
        let (client, server) = pair(&mut poller);
        poller.stream(server).unwrap().1.write(&bytes);
        poller.close(server);
        poller.close(server);
        assert_eq!(poller.stream(server).unwrap_err().kind(), ErrorKind::NotConnected);
        while !poller.stream(client).unwrap().0.is_finished() {
            assert!(batch(&mut poller).iter().all(|event| event.id == client));
            received.extend(take_all(&mut poller.stream(client).unwrap().0));
        }
        assert!(received == bytes);
        let (another, _) = pair(&mut poller);
        assert!(another != server && poller.set_token(server, 0).is_err());
    });
}

#[test]
fn a_request_that_comes_after_a_close_does_not_cut_off_the_last_reply() {
    on_every_route(|_| {
        let (mut poller, bytes, mut received) = (Poller::new().unwrap(), pattern(HUGE, 0), Vec::new());
        let (client, server) = pair(&mut poller);
        let sent = poller.stream(server).unwrap().1.try_write(&bytes);
        poller.close(server);
        settle(&mut poller);
        poller.stream(client).unwrap().1.write(b"late");
        let mut events = settle(&mut poller);
        loop {
            received.extend(take_all(&mut poller.stream(client).unwrap().0));
            // Once the client has taken in the whole reply, the request is rightly answered with a reset.
            if received.len() >= sent {
                break;
            }
            let failed = events.iter().any(|event| matches!(event.kind, EventKind::Closed(Err(_))));
            assert!(!failed, "after {} bytes of {sent}: {events:?}", received.len());
            events = batch(&mut poller);
        }
        assert!(received == bytes[..sent]);
    });
}

#[test]
fn a_new_connection_has_no_other_event_until_its_token_can_have_been_set() {
    isolated(|| {
        let mut poller = Poller::new().unwrap();
        let [listener, gone] = [1, 2].map(|token| poller.listen("127.0.0.1:0", token).unwrap());
        poller.close(gone);
        let mut client = std::net::TcpStream::connect(poller.local_addr(listener).unwrap()).unwrap();
        std::io::Write::write_all(&mut client, b"early").unwrap();
        let first = batch(&mut poller);
        assert!(matches!(first[..], [Event { kind: EventKind::Incoming, .. }]), "{first:?}");
        poller.set_token(first[0].id, 3).unwrap();
        assert!(matches!(batch(&mut poller)[..], [Event { kind: EventKind::Received, token: 3, .. }]));
    });
}

#[test]
fn a_stream_that_is_cut_short_is_reset() {
    on_every_route(|_| {
        let address = spawn(Poller::new, "127.0.0.1:0", |mut poller| {
            let id = batch(&mut poller)[0].id;
            poller.stream(id).unwrap().1.write(&vec![0; HUGE]);
        });
        let mut poller = Poller::new().unwrap();
        let client = poller.connect(address, 0).unwrap();
        assert_eq!(await_end(&mut poller, client).unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn errors_have_the_kinds_of_std() {
    on_every_route(|_| {
        let mut poller = Poller::new().unwrap();
        let listener = poller.listen("127.0.0.1:0", 0).unwrap();
        let address = poller.local_addr(listener).unwrap();
        assert_eq!(poller.listen(address, 0).unwrap_err().kind(), ErrorKind::AddrInUse);
        assert_eq!(poller.stream(listener).unwrap_err().kind(), ErrorKind::NotConnected);
        poller.close(listener);
        let refused = poller.connect(address, 0).and_then(|id| {
            poller.stream(id)?.1.write(b"early");
            await_end(&mut poller, id)
        });
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        let (client, _) = pair(&mut poller);
        let (_, mut output) = poller.stream(client).unwrap();
        output.finish();
        output.write(b"late");
        assert_eq!(await_end(&mut poller, client).unwrap_err().kind(), ErrorKind::BrokenPipe);
    });
}

#[test]
fn a_wait_ends_at_its_timeout_or_when_woken() {
    on_every_route(|_| {
        let (mut poller, mut events) = (Poller::new().unwrap(), Vec::new());
        pair(&mut poller);
        settle(&mut poller);
        let (began, pause) = (Instant::now(), Duration::from_millis(30));
        poller.poll(&mut events, Some(pause)).unwrap();
        assert!(events.is_empty() && began.elapsed() >= pause);
        let waker = poller.waker();
        waker.wake();
        poller.poll(&mut events, Some(Duration::MAX)).unwrap();
        thread::spawn(move || {
            thread::sleep(pause);
            waker.wake();
        });
        poller.poll(&mut events, None).unwrap();
        assert!(events.is_empty() && began.elapsed() >= 2 * pause);
    });
}

#[test]
fn a_dead_service_fails_each_connection_that_it_carried_and_the_listener_goes_on() {
    isolated(|| {
        let route = Route::FastPath;
        let service = Service::for_route(route);
        let (address, mut poller) = (echo_server(), Poller::new().unwrap());
        let mut open = Vec::from_iter((0..3).flat_map(|_| <[_; 2]>::from(pair(&mut poller))));
        poller.stream(open[0]).unwrap().1.write(&vec![0; HUGE]);
        settle(&mut poller);
        drop(service);
        while !open.is_empty() {
            for event in batch(&mut poller) {
                if let EventKind::Closed(result) = event.kind {
                    assert_eq!(result.unwrap_err().kind(), ErrorKind::ConnectionReset);
                    open.remove(open.iter().position(|&id| id == event.id).unwrap());
                }
            }
        }
        assert_echoes(&mut poller, address, &[10]);
        let service = Service::for_route(route).unwrap();
        eventually(|| {
            assert_echoes(&mut poller, address, &[10]);
            service.connections() != 0
        });
    });
}

#[test]
fn releasing_more_than_has_come_is_a_panic() {
    isolated(|| {
        let mut poller = Poller::new().unwrap();
        let (client, _) = pair(&mut poller);
        let (mut input, _) = poller.stream(client).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| input.release(1))).is_err());
    });
}

#[test]
fn the_key_value_example_answers_pipelined_requests() {
    on_every_route(|_| {
        let address = spawn(Poller::new, "127.0.0.1:0", |poller| key_value::serve(poller).unwrap());
        let long = "v".repeat(50_000);
        let conversations = [
            (
                "GET a\nSET a b c\r\nGET a\nDELETE a\nGET a\n?\n".into(),
                "MISSING\nSTORED\nVALUE b c\nDELETED\nMISSING\nERROR use SET, GET or DELETE\n".into(),
            ),
            (
                format!("SET k {long}\n{}", "GET k\n".repeat(200)),
                format!("STORED\n{}", format!("VALUE {long}\n").repeat(200)),
            ),
            ("x".repeat(64 << 10), "ERROR the line is too long\n".into()),
        ];
        let requests =
            conversations.each_ref().map(|(request, _): &(String, String)| request.clone().into_bytes());
        for (reply, (_, expected)) in
            exchange(&mut Poller::new().unwrap(), address, &requests).into_iter().zip(conversations)
        {
            assert!(reply.unwrap() == expected.as_bytes(), "expected {expected:.60}");
        }
    });
}
