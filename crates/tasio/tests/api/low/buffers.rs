//! Following the window, and sending buffers where they lie.

use std::io::{IoSlice, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use tasio::low::{Buffer, EventKind, Id, Poller};

use super::HUGE;
use super::peers::*;
use crate::support::{Route, Service, eventually, isolated, on_every_route, on_routes};

/// Sends as much of `bytes` as there is room for, and says how much.
fn fill_window(poller: &mut Poller, id: Id, bytes: &[u8]) -> usize {
    let ((_, mut output), mut sent) = (poller.stream(id).unwrap(), 0);
    while let count @ 1.. = output.room(0).min(bytes.len() - sent).min(Buffer::LARGEST - 7) {
        let mut buffer = output.raw_buffer(7 + count).unwrap();
        buffer.write_at(7, &bytes[sent..][..count]);
        output.send_raw(buffer, 7..7 + count);
        sent += count;
    }
    sent
}

/// A buffer full of `byte` has been written to `id`. Gives its address.
fn send_block(poller: &mut Poller, id: Id, byte: u8) -> usize {
    let (_, mut output) = poller.stream(id).unwrap();
    let mut buffer = output.raw_buffer(Buffer::LARGEST).unwrap();
    buffer.write_at(0, &[byte; Buffer::LARGEST]);
    let address = buffer.as_mut_ptr().addr();
    output.send_raw(buffer, 0..Buffer::LARGEST);
    address
}

/// Writes until the peer's window is shut, and says how much that took.
fn shut_window(poller: &mut Poller, id: Id, bytes: &[u8]) -> usize {
    let mut sent = fill_window(poller, id, bytes);
    while !settle(poller).is_empty() {
        sent += fill_window(poller, id, &bytes[sent..]);
    }
    sent
}

#[test]
fn a_program_that_follows_the_window_holds_little_and_is_always_woken() {
    on_every_route(|route| {
        let (mut poller, bytes) = (Poller::new().unwrap(), pattern(HUGE, 1));
        let (client, server) = pair(&mut poller);
        let (mut sent, mut received) = (shut_window(&mut poller, server, &bytes), Vec::new());
        assert!(sent < HUGE / 2, "{sent}");
        assert!(
            matches!(route, Route::Kernel | Route::Switching) || !poller.stream(server).unwrap().1.is_full()
        );
        loop {
            received.extend(take_all(&mut poller.stream(client).unwrap().0));
            if received.len() == HUGE {
                break assert!(received == bytes);
            }
            if batch(&mut poller)
                .iter()
                .any(|event| matches!(event.kind, EventKind::Sent) && event.id == server)
            {
                sent += fill_window(&mut poller, server, &bytes[sent..]);
            }
        }
    });
}

#[test]
fn a_vectored_write_is_whole_and_in_order_however_little_room_there_is() {
    on_every_route(|_| {
        let (mut poller, bytes) = (Poller::new().unwrap(), pattern(HUGE, 2));
        let (client, server) = pair(&mut poller);
        for half in bytes.chunks(HUGE / 2) {
            let parts = Vec::from_iter(half.chunks(5003).flat_map(|part| [&[], part]).map(IoSlice::new));
            assert_eq!(poller.stream(server).unwrap().1.write_vectored(&parts).unwrap(), half.len());
        }
        let mut received = Vec::new();
        while received.len() < HUGE {
            batch(&mut poller);
            received.extend(take_all(&mut poller.stream(client).unwrap().0));
        }
        assert!(received == bytes);
    });
}

#[test]
fn buffers_and_writes_keep_their_order_when_there_is_no_room() {
    on_every_route(|_| {
        let (mut poller, mut expected) = (Poller::new().unwrap(), Vec::new());
        let (client, server) = pair(&mut poller);
        for byte in 0..48 {
            send_block(&mut poller, server, byte);
            let (_, mut output) = poller.stream(server).unwrap();
            output.write(b"be");
            let mut private = output.buffer(6).unwrap();
            private[1..6].copy_from_slice(b"tween");
            output.send(private, 1..6);
            expected.extend([&[byte; Buffer::LARGEST][..], b"between"].concat());
        }
        let mut received = Vec::new();
        while received.len() < expected.len() {
            batch(&mut poller);
            received.extend(take_all(&mut poller.stream(client).unwrap().0));
        }
        assert!(received == expected);
    });
}

#[test]
fn a_buffer_is_reused_only_once_acknowledged_even_if_its_connection_has_gone() {
    on_routes(&[Route::FastPath], |_| {
        let (mut poller, filler) = (Poller::new().unwrap(), vec![1; HUGE]);
        let listener = poller.listen("127.0.0.1:0", 0).unwrap();
        let [(client, server), (_, other)] = [(); 2].map(|()| {
            let client = poller.connect(poller.local_addr(listener).unwrap(), 0).unwrap();
            (
                client,
                await_event(&mut poller, |event| {
                    matches!(event.kind, EventKind::Incoming).then_some(event.id)
                }),
            )
        });
        poller.stream(client).unwrap().1.finish();
        let before = shut_window(&mut poller, server, &filler);
        let held = send_block(&mut poller, server, 2);
        poller.close(server);
        let take_many = |poller: &mut Poller| {
            let mut buffers =
                [(); 40].map(|()| poller.stream(other).unwrap().1.raw_buffer(Buffer::LARGEST).unwrap());
            for buffer in &mut buffers {
                buffer.write_at(0, &[3; Buffer::LARGEST]);
            }
            buffers.iter_mut().any(|buffer| buffer.as_mut_ptr().addr() == held)
        };
        assert!(!take_many(&mut poller));
        let mut received = take_all(&mut poller.stream(client).unwrap().0);
        while received.len() < before + Buffer::LARGEST {
            batch(&mut poller);
            received.extend(take_all(&mut poller.stream(client).unwrap().0));
        }
        assert!(received[before..] == [2; Buffer::LARGEST]);
    });
}

#[test]
fn an_acknowledged_buffer_is_given_up_with_no_further_call() {
    on_every_route(|_| {
        let mut poller = Poller::new().unwrap();
        let (client, server) = pair(&mut poller);
        let buffer = poller.stream(server).unwrap().1.raw_buffer(10_000).unwrap();
        let block = buffer.block();
        poller.stream(server).unwrap().1.send_raw(buffer, 0..10_000);
        while block.memory().is_some() {
            settle(&mut poller);
        }
        assert_eq!(poller.stream(client).unwrap().0.len(), 10_000);
    });
}

#[test]
fn bytes_are_queued_while_they_wait_for_the_service_and_not_for_the_peer() {
    isolated(|| {
        let (service, mut poller) = (Service::for_route(Route::FastPath).unwrap(), Poller::new().unwrap());
        let (_, server) = pair(&mut poller);
        service.signal(Signal::STOP);
        eventually(|| {
            let (_, mut output) = poller.stream(server).unwrap();
            output.write(&[1; 100]);
            output.queued() >= 1000
        });
        service.signal(Signal::CONT);
        shut_window(&mut poller, server, &vec![1; HUGE]);
        eventually(|| poller.stream(server).unwrap().1.queued() == 0);
    });
}

#[test]
fn a_forked_child_that_exits_leaves_its_parents_buffers_alone() {
    on_routes(&[Route::FastPath], |_| {
        let mut poller = Poller::new().unwrap();
        let (client, server) = pair(&mut poller);
        let mut buffer = poller.stream(server).unwrap().1.raw_buffer(8192).unwrap();
        buffer.write_at(0, &[7; 8192]);
        // SAFETY: the only other thread is the harness's, which waits for this one and holds no lock.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            drop(buffer);
            std::process::exit(0)
        };
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        send_block(&mut poller, server, 8);
        poller.stream(server).unwrap().1.send_raw(buffer, 0..8192);
        let mut received = Vec::new();
        while received.len() < Buffer::LARGEST + 8192 {
            batch(&mut poller);
            received.extend(take_all(&mut poller.stream(client).unwrap().0));
        }
        assert!(received[Buffer::LARGEST..] == [7; 8192]);
    });
}

#[test]
fn a_descriptor_ends_the_wait_each_time_that_it_becomes_readable() {
    isolated(|| {
        let (mut poller, (mut reader, mut writer)) = (Poller::new().unwrap(), std::io::pipe().unwrap());
        poller.wake_on(&reader).unwrap();
        let pause = Duration::from_millis(50);
        for _ in 0..2 {
            let began = Instant::now();
            poller.poll(&mut Vec::new(), Some(pause)).unwrap();
            assert!(began.elapsed() >= pause, "the wait ended with nothing to read");
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(pause);
                    writer.write_all(b"x").unwrap();
                });
                poller.poll(&mut Vec::new(), None).unwrap();
                assert_eq!(rustix::io::ioctl_fionread(&reader), Ok(1), "the wait ended before the write");
            });
            reader.read_exact(&mut [0]).unwrap();
        }
    });
}

#[test]
fn listeners_that_share_an_address_each_get_connections() {
    on_every_route(|_| {
        let mut poller = Poller::new().unwrap();
        let first = poller.listen_shared("127.0.0.1:0", 0).unwrap();
        let (address, mut accepted) = (poller.local_addr(first).unwrap(), [0; 2]);
        poller.listen_shared(address, 1).unwrap();
        assert!(poller.listen(address, 2).is_err());
        for _ in 0..40 {
            poller.connect(address, 3).unwrap();
        }
        while accepted[0] + accepted[1] < 40 {
            let incoming =
                batch(&mut poller).into_iter().filter(|event| matches!(event.kind, EventKind::Incoming));
            for event in incoming {
                accepted[usize::from(event.token == 1)] += 1;
            }
        }
        assert!(!accepted.contains(&0));
    });
}
