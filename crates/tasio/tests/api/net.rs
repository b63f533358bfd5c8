//! What `tasio::net` has that std has not: two kinds of peer, and a service that comes and goes.

use std::io::{ErrorKind, Read, Write};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use tasio::net::{TcpListener, TcpStream};
use tasio_rig::{Namespace, skip};

use crate::support::{
    Route, Service, TOO_MUCH, eventually, isolated, on_every_route, on_routes, under_valgrind,
};

const ACCELERATED: [Route; 2] = [Route::Spliced, Route::FastPath];

fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

fn connect(listener: &TcpListener) -> TcpStream {
    TcpStream::connect(listener.local_addr().unwrap()).unwrap()
}

fn pair(listener: &TcpListener) -> (TcpStream, TcpStream) {
    (connect(listener), listener.accept().unwrap().0)
}

#[track_caller]
fn assert_carries(mut from: impl Write, mut to: impl Read) {
    let mut received = [0; 5];
    from.write_all(b"hello").and_then(|()| to.read_exact(&mut received)).unwrap();
    assert_eq!(&received, b"hello");
}

#[test]
fn a_program_runs_under_valgrind() {
    under_valgrind(&ACCELERATED, || {
        let (client, server) = pair(&listener());
        assert_carries(&client, &server);
        assert_carries(&server, &client);
    });
}

#[test]
fn a_blocked_accept_takes_both_kinds_of_client() {
    on_routes(&[Route::Kernel, Route::Spliced, Route::FastPath], |route| {
        let listener = listener();
        let accept_soon = || {
            let acceptor = listener.try_clone().map(|clone| thread::spawn(move || clone.accept().unwrap().0));
            thread::sleep(Duration::from_millis(20));
            acceptor.unwrap()
        };
        let (acceptor, ours) = (accept_soon(), connect(&listener));
        let server = acceptor.join().unwrap();
        assert_eq!([ours.is_accelerated(), server.is_accelerated()], [route != Route::Kernel; 2]);
        assert_carries(ours, server);

        let (acceptor, plain) = (accept_soon(), std::net::TcpStream::connect(listener.local_addr().unwrap()));
        let server = acceptor.join().unwrap();
        assert!(!server.is_accelerated());
        assert_carries(plain.unwrap(), server);
    });
}

#[test]
fn an_ordinary_server_is_reached_through_the_kernel() {
    isolated(|| {
        let (_service, plain) = (Service::start(""), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        let client = TcpStream::connect(plain.local_addr().unwrap()).unwrap();
        assert!(!client.is_accelerated());
        assert_carries(client, plain.accept().unwrap().0);
    });
}

#[test]
fn a_crowded_accept_queue_does_not_starve_the_kernel() {
    on_routes(&[Route::FastPath], |_| {
        let listener = listener();
        let _crowd = Vec::from_iter((0..40).map(|_| connect(&listener)));
        let _plain = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(listener.incoming().take(20).any(|stream| !stream.unwrap().is_accelerated()));
    });
}

#[test]
fn many_threads_accept_each_connection_once() {
    on_routes(&ACCELERATED, |_| {
        let listener = listener();
        let serve =
            || listener.incoming().take(100).for_each(|stream| stream.unwrap().write_all(b"x").unwrap());
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(serve);
            }
            for _ in 0..400 {
                assert_eq!(connect(&listener).read_to_end(&mut Vec::new()).unwrap(), 1);
            }
        });
    });
}

#[test]
fn a_dead_service_fails_each_connection_that_it_carried_and_spares_the_listener() {
    isolated(|| {
        let (service, listener) = (Service::for_route(Route::FastPath), listener());
        let [(mut idle, _a), (mut full, _b), (mut sender, mut unread)] = [(); 3].map(|()| pair(&listener));
        sender.write_all(b"arrived").and_then(|()| unread.peek(&mut [0])).unwrap();
        thread::scope(|scope| {
            let reader = scope.spawn(|| idle.read(&mut [0]).unwrap_err().kind());
            let writer = scope.spawn(|| full.write_all(&vec![0; TOO_MUCH]).unwrap_err().kind());
            thread::sleep(Duration::from_millis(50));
            drop(service);
            assert_eq!([reader.join().unwrap(), writer.join().unwrap()], [ErrorKind::ConnectionReset; 2]);
        });
        let mut received = Vec::new();
        assert_eq!(unread.read_to_end(&mut received).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(received, b"arrived");

        let (client, server) = pair(&listener);
        assert!(!client.is_accelerated());
        assert_carries(client, server);
    });
}

#[test]
fn a_stream_that_is_only_written_to_learns_of_a_dead_service() {
    isolated(|| {
        let service = Service::for_route(Route::FastPath);
        let (mut client, _server) = pair(&listener());
        drop(service);
        // These few bytes never fill the stream.
        eventually(|| client.write(b"x").is_err_and(|error| error.kind() == ErrorKind::ConnectionReset));
    });
}

#[test]
fn a_blocked_listener_is_accelerated_whenever_a_service_comes() {
    isolated(|| {
        let listener = listener();
        let clone = listener.try_clone().unwrap();
        thread::spawn(move || clone.incoming().for_each(|stream| _ = stream.unwrap().write(b"x")));
        for _ in 0..2 {
            let _service = Service::for_route(Route::FastPath);
            eventually(|| {
                let mut client = connect(&listener);
                client.read_exact(&mut [0]).unwrap();
                client.is_accelerated()
            });
        }
    });
}

#[test]
fn a_read_times_out_while_the_service_is_stopped_and_goes_on_afterwards() {
    isolated(|| {
        let service = Service::for_route(Route::FastPath).unwrap();
        let (client, mut server) = pair(&listener());
        service.signal(Signal::STOP);
        server.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
        assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        service.signal(Signal::CONT);
        server.set_read_timeout(None).unwrap();
        assert_carries(client, server);
    });
}

#[test]
fn a_listener_of_stds_is_accelerated_with_its_options() {
    on_routes(&ACCELERATED, |_| {
        let plain = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::sockopt::set_tcp_nodelay(&plain, true).unwrap();
        let (client, server) = pair(&TcpListener::from_std(plain).unwrap());
        assert!(server.is_accelerated() && server.nodelay().unwrap() && !client.nodelay().unwrap());
        assert_carries(client, server);
    });
}

#[test]
fn a_forked_child_accepts_in_a_session_of_its_own() {
    on_routes(&[Route::FastPath], |_| {
        let listener = listener();
        let (mut client, mut server) = pair(&listener);
        client.write_all(b"mine").and_then(|()| server.peek(&mut [0])).unwrap();
        // SAFETY: the only other thread is the harness's, which waits for this one and holds no lock.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            let is_lost = server.write(b"child").is_err() && server.read(&mut [0]).is_err();
            drop((client, server));
            let answered = listener.accept().is_ok_and(|(mut stream, _)| stream.write_all(b"child").is_ok());
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(i32::from(!(is_lost && answered))) }
        };
        let (mut to_child, mut answer) = (connect(&listener), String::new());
        to_child.read_to_string(&mut answer).unwrap();
        assert!(answer == "child" && to_child.is_accelerated());
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        let mut kept = [0; 4];
        server.read_exact(&mut kept).unwrap();
        assert_eq!(&kept, b"mine");
        assert_carries(server, client);
    });
}

/// Runs `body` in a network of its own, whose service owns 10.7.0.1 on a link. `body` is given a way to
/// start a service for 10.7.0.2 at the other end.
fn on_a_link(body: impl Fn(&dyn Fn() -> Service)) {
    isolated(|| {
        let Some(namespace) = Namespace::new().unwrap() else { return skip("this test needs root") };
        namespace.enter().unwrap();
        let socket = crate::support::socket();
        let config = |host| {
            format!("device = 'link:{}'\nip = ['10.7.0.{host}/24']", socket.with_extension("link").display())
        };
        let _service = Service::start(&config(1));
        body(&|| Service::start_at(&socket.with_extension("peer"), &config(2)));
    });
}

#[test]
fn a_connect_across_a_link_times_out_or_is_refused() {
    on_a_link(|start_peer| {
        let peer = "10.7.0.2:7000".parse().unwrap();
        let failure =
            |millis| TcpStream::connect_timeout(&peer, Duration::from_millis(millis)).unwrap_err().kind();
        assert_eq!(failure(50), ErrorKind::TimedOut);
        let _peer = start_peer();
        assert_eq!(failure(30_000), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn an_address_that_only_the_service_owns_can_be_bound() {
    on_a_link(|_| {
        assert_eq!(TcpListener::bind("10.7.0.9:0").unwrap_err().kind(), ErrorKind::AddrNotAvailable);
        let (client, server) = pair(&TcpListener::bind("10.7.0.1:0").unwrap());
        assert_carries(client, server);
    });
}

#[test]
fn keep_alive_times_are_checked_as_linux_does() {
    on_every_route(|_| {
        let (client, _server) = pair(&listener());
        let is_taken =
            |seconds: Option<u64>| client.set_keepalive_time(seconds.map(Duration::from_secs)).is_ok();
        assert_eq!(
            [Some(0), Some(1), Some(32767), Some(32768), None].map(is_taken),
            [false, true, true, false, true]
        );
    });
}
