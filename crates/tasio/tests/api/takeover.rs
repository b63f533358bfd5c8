//! Connections within the host, as they are taken over and given back, with a server on each interface.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use tasio::net::{TcpListener, TcpStream};
use tasio::server::Server;

use crate::low::peers;
use crate::support::{
    Route, Service, TOO_MUCH, eventually, for_each_isolated, isolated, on_routes, pattern, socket,
    under_default_policy,
};

#[derive(Clone, Copy, Debug)]
enum Interface {
    Net,
    #[cfg(feature = "tokio")]
    Tokio,
    Low,
    Server,
}

const INTERFACES: &[Interface] = &[
    Interface::Net,
    #[cfg(feature = "tokio")]
    Interface::Tokio,
    Interface::Low,
    Interface::Server,
];

impl Interface {
    /// Starts a server that echoes until its client has finished, and then closes.
    fn echo_server(self) -> SocketAddr {
        let listener = || {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            (listener.local_addr().unwrap(), listener)
        };
        match self {
            Self::Net => {
                let (address, listener) = listener();
                thread::spawn(move || {
                    for stream in listener.incoming().map(Result::unwrap) {
                        thread::spawn(move || io::copy(&mut &stream, &mut &stream));
                    }
                });
                address
            }
            #[cfg(feature = "tokio")]
            Self::Tokio => {
                let (address, listener) = listener();
                let runtime =
                    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_io().build();
                thread::spawn(move || runtime.unwrap().block_on(echo_on_tokio(listener)));
                address
            }
            Self::Low => peers::echo_server(),
            Self::Server => {
                let server = Server::start("127.0.0.1:0", 2, |_| {
                    |input, output| {
                        peers::echo(input, output);
                        Ok(())
                    }
                });
                Box::leak(Box::new(server.unwrap())).local_addr()
            }
        }
    }

    fn connect(self) -> TcpStream {
        TcpStream::connect(self.echo_server()).unwrap()
    }
}

/// Each direction has a task of its own, so that one is waiting when the other makes a switch.
#[cfg(feature = "tokio")]
async fn echo_on_tokio(listener: TcpListener) {
    let listener = tasio::tokio::TcpListener::try_from(listener).unwrap();
    loop {
        let (mut reader, mut writer) = listener.accept().await.unwrap().0.into_split();
        let (mut near, mut far) = tokio::io::duplex(64 << 10);
        tokio::spawn(async move { tokio::io::copy(&mut reader, &mut near).await });
        tokio::spawn(async move { tokio::io::copy(&mut far, &mut writer).await });
    }
}

fn pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

#[track_caller]
fn assert_carries(mut from: &TcpStream, mut to: &TcpStream, number: u64) {
    let mut received = [0; 8];
    from.write_all(&number.to_le_bytes()).and_then(|()| to.read_exact(&mut received)).unwrap();
    assert_eq!(u64::from_le_bytes(received), number);
}

/// Trades messages until the connection is spliced. The service has its turn after each, however busy the machine is.
#[track_caller]
fn assert_is_taken_over(client: &TcpStream, service: &Service, exchanges: u64) {
    let is_taken_over = (0..exchanges).any(|number| {
        assert_carries(client, client, number);
        service.stat();
        client.is_accelerated()
    });
    assert!(is_taken_over);
}

/// Streams bytes through an echo, from one thread to another, for as long as `meanwhile` runs. Then it half-closes.
fn assert_streams(mut client: &TcpStream, meanwhile: impl FnOnce()) {
    let (bytes, is_over) = (pattern(1_000_003), AtomicBool::new(false));
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let (mut client, mut sent) = (client, 0);
            for turn in (0..).take_while(|&turn| turn < 20 || !is_over.load(Relaxed)) {
                let rest = &bytes[sent % bytes.len()..];
                sent += client.write(&rest[..rest.len().min(1 << (turn % 20))]).unwrap();
            }
            client.shutdown(Shutdown::Write).unwrap();
            sent
        });
        let bytes = &bytes;
        let reader = scope.spawn(move || {
            let (mut buffer, mut received) = (vec![0; 70_000], 0);
            for turn in 0.. {
                let expected = &bytes[received % bytes.len()..];
                let count = client.read(&mut buffer[..expected.len().min(70_000)]).unwrap();
                assert!(buffer[..count] == expected[..count], "wrong bytes after {received}");
                received += count;
                if count == 0 {
                    break;
                } else if turn % 200 == 0 {
                    // Every buffer on the way fills, and the writers block.
                    thread::sleep(Duration::from_millis(10));
                }
            }
            received
        });
        let outcome = catch_unwind(AssertUnwindSafe(meanwhile));
        is_over.store(true, Relaxed);
        assert_eq!(writer.join().unwrap(), reader.join().unwrap());
        outcome.unwrap();
    });
}

#[test]
fn a_busy_connection_is_taken_over_and_again_after_each_give_back() {
    under_default_policy(INTERFACES, |interface| {
        let service = Service::start("");
        let client = interface.connect();
        assert_carries(&client, &client, 0);
        assert!(!client.is_accelerated());
        for splices in 1..=3 {
            assert_is_taken_over(&client, &service, 300);
            assert_eq!(service.connections(), splices);
            service.switch(false);
            for number in 0..20 {
                assert_carries(&client, &client, number);
                assert!(!client.is_accelerated());
            }
            service.switch(true);
        }
    });
}

#[test]
fn no_byte_is_lost_to_give_backs_under_blocked_readers_and_writers() {
    for_each_isolated(INTERFACES, |interface| {
        let service = Service::start("");
        let address = interface.echo_server();
        service.while_switching(|| {
            while service.connections() < 60 {
                assert_streams(&TcpStream::connect(address).unwrap(), || {
                    thread::sleep(Duration::from_millis(100))
                });
            }
        });
    });
}

#[test]
fn a_splice_outlives_a_service_that_is_paused_killed_and_replaced() {
    for_each_isolated(INTERFACES, |interface| {
        let service = Service::start("");
        // Starting a service forks, which would share the connections with a child that never lets go of them.
        let mut successor = Service::start_at(&socket().with_extension("next"), "");
        let address = interface.echo_server();
        let [busy, idle] = [(); 2].map(|()| TcpStream::connect(address).unwrap());
        for client in [&busy, &idle] {
            assert_is_taken_over(client, &service, 300);
        }
        assert_streams(&busy, || {
            service.signal(Signal::STOP);
            assert_carries(&idle, &idle, 1);
            drop(service);
            // By now every waiter has noticed.
            thread::sleep(2 * tasio_client::TICK);
            assert_carries(&idle, &idle, 2);
            successor.take_the_socket();
            eventually(|| {
                (0..100).for_each(|number| assert_carries(&idle, &idle, number));
                idle.is_accelerated() && successor.connections() != 0
            });
        });
    });
}

#[test]
fn a_half_closed_splice_carries_the_rest_of_the_answer() {
    for_each_isolated(INTERFACES, |interface| {
        let service = Service::start("");
        let (mut client, request, mut answer) = (interface.connect(), pattern(300_000), Vec::new());
        assert_is_taken_over(&client, &service, 300);
        client.write_all(&request).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(client.write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
        client.read_to_end(&mut answer).unwrap();
        assert!(answer == request);
    });
}

#[test]
fn an_option_that_only_the_kernel_carries_out_ends_the_splice_for_good() {
    on_routes(&[Route::Spliced], |_| {
        let (client, server) = pair();
        client.set_nodelay(true).unwrap();
        assert_carries(&client, &server, 0);
        assert!(client.is_accelerated());
        client.set_ttl(9).unwrap();
        for number in 0..200 {
            assert_carries(&client, &server, number);
            assert_carries(&server, &client, number);
            assert!(!client.is_accelerated());
        }
    });
}

#[test]
fn a_stream_of_stds_stays_with_the_kernel() {
    isolated(|| {
        let _service = Service::start("");
        let client = TcpStream::from(std::net::TcpStream::connect(Interface::Net.echo_server()).unwrap());
        for number in 0..500 {
            assert_carries(&client, &client, number);
            assert!(!client.is_accelerated());
        }
    });
}

/// Runs `work` in a forked child, which then exits and drops nothing else.
fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: the child uses only this crate and the allocator, which both allow for other threads.
    Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
        let outcome = catch_unwind(AssertUnwindSafe(work));
        // SAFETY: it only ends the child.
        unsafe { libc::_exit(outcome.is_err().into()) }
    })
}

#[track_caller]
fn assert_succeeds(child: Pid) {
    assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
}

#[test]
fn parent_and_child_take_turns_on_a_splice_which_ends_with_the_last_of_them() {
    on_routes(&[Route::Spliced], |_| {
        let (mut client, server) = pair();
        let mut server = Some(server);
        client.write_all(b"one two").unwrap();
        assert!(client.is_accelerated());
        assert_succeeds(fork(|| {
            let (mut server, mut first) = (server.take().unwrap(), [0; 4]);
            server.read_exact(&mut first).and_then(|()| server.write_all(&first)).unwrap();
        }));
        let (mut server, mut second) = (server.unwrap(), [0; 3]);
        server.read_exact(&mut second).and_then(|()| server.write_all(&second)).unwrap();
        drop(server);
        assert_eq!(io::read_to_string(client).unwrap(), "one two");
    });
}

#[test]
fn a_child_takes_over_a_connection_once_its_parent_has_let_go() {
    under_default_policy(&[()], |()| {
        let service = Service::start("");
        let (client, server) = pair();
        let mut client = Some(client);
        let child = fork(|| {
            drop(client.take());
            io::copy(&mut &server, &mut &server).unwrap();
        });
        let client = client.unwrap();
        for number in 0..100 {
            assert_carries(&client, &client, number);
            assert!(!client.is_accelerated());
        }
        drop(server);
        assert_is_taken_over(&client, &service, 1000);
        drop(client);
        assert_succeeds(child);
    });
}

#[test]
fn bytes_in_a_ring_outlast_a_writer_that_exits_without_closing() {
    on_routes(&[Route::Spliced], |_| {
        let (listener, sent) = (TcpListener::bind("127.0.0.1:0").unwrap(), pattern(TOO_MUCH));
        let child = fork(|| {
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            eventually(|| client.is_accelerated());
            client.write_all(&sent).unwrap();
            std::mem::forget(client);
        });
        let ((mut server, _), mut received) = (listener.accept().unwrap(), vec![0; TOO_MUCH - 10_000]);
        server.read_exact(&mut received).unwrap();
        assert_succeeds(child);
        server.read_to_end(&mut received).unwrap();
        assert!(received == sent);
    });
}

#[test]
fn another_users_client_wakes_the_server_and_leaves_nothing_when_it_dies() {
    for_each_isolated(INTERFACES, |interface| {
        if !rustix::process::geteuid().is_root() {
            return tasio_rig::skip("this test needs root");
        }
        let service = Service::start("");
        for path in [&socket(), socket().parent().unwrap()] {
            fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
        }
        let address = interface.echo_server();
        assert_succeeds(fork(|| {
            // SAFETY: it only changes the child's user.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
            let client = TcpStream::connect(address).unwrap();
            eventually(|| client.is_accelerated());
            for number in 0..50 {
                assert_carries(&client, &client, number);
                // The server goes to sleep.
                thread::sleep(Duration::from_millis(2));
            }
            std::mem::forget(client);
        }));
        assert_ne!(service.connections(), 0);
        eventually(|| !fs::read_to_string("/proc/self/maps").unwrap().contains("tasio-splice"));
    });
}

#[cfg(feature = "tokio")]
#[test]
fn clones_in_more_runtimes_than_a_splice_can_wake_all_go_on_working() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    on_routes(&[Route::Spliced], |_| {
        let client = Interface::Low.connect();
        eventually(|| client.is_accelerated());
        client.set_nonblocking(true).unwrap();
        let mut clones = [(); 8].map(|()| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
            let clone = runtime.block_on(async { tasio::tokio::TcpStream::try_from(client.try_clone()?) });
            (clone.unwrap(), runtime)
        });
        let (sent, mut received) = (pattern(3 << 20), vec![0; 3 << 20]);
        for turn in 0..40 {
            let (clone, runtime) = &mut clones[7 - turn % 8];
            let ((mut reader, mut writer), len) = (clone.split(), sent.len() >> (turn % 20));
            let both = async {
                tokio::try_join!(reader.read_exact(&mut received[..len]), writer.write_all(&sent[..len]))
            };
            runtime.block_on(both).unwrap();
            assert!(received[..len] == sent[..len]);
        }
    });
}

#[test]
fn a_reader_that_takes_a_byte_at_a_time_does_not_hold_up_a_close() {
    on_routes(&[Route::Spliced], |_| {
        let ((mut client, mut server), sent, mut received) = (pair(), pattern(1 << 20), Vec::new());
        client.write_all(&sent).unwrap();
        let closing = thread::spawn(move || drop(client));
        eventually(|| (&server).take(1).read_to_end(&mut received).is_ok() && closing.is_finished());
        server.read_to_end(&mut received).unwrap();
        assert!(received == sent);
    });
}

#[test]
fn a_child_can_use_a_listener_that_other_threads_were_using_at_the_fork() {
    isolated(|| {
        let _service = Service::start("");
        let (listener, is_over) = (TcpListener::bind("127.0.0.1:0").unwrap(), AtomicBool::new(false));
        listener.set_nonblocking(true).unwrap();
        let try_accept = || assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    try_accept();
                }
            });
            let children = Vec::from_iter((0..100).map(|_| fork(try_accept)));
            is_over.store(true, Relaxed);
            children.into_iter().for_each(assert_succeeds);
        });
    });
}
