//! Servers on the kernel's addresses, whose Linux clients' connections are taken over through AF_XDP.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use tasio::low::Poller;
use tasio_rig::{Namespace, skip};

use crate::low::peers::{echo, pattern, serve, spawn};
use crate::support::{Service, under_default_policy};

const SETTINGS: &str = "device = 'xdp:eth0'";
const ANY_PORT: &str = "10.77.0.1:0";

/// Starts an echo server, and has one connection turn from small messages to bulk and back, again and again.
fn assert_follows_the_traffic(start: impl Fn() -> (Option<Service>, SocketAddr)) {
    under_default_policy(&[()], |()| {
        let Some((server, client)) = Namespace::new().unwrap().zip(Namespace::new().unwrap()) else {
            return skip("this test needs root");
        };
        server.join(&client, ["10.77.0.1", "10.77.0.2"]).unwrap();
        client.turn_off_offloads().unwrap();
        server.enter().unwrap();
        let (_service, address) = start();
        client.enter().unwrap();
        let stream = TcpStream::connect(address).unwrap();
        let kernel_segments_for = |count, length| {
            let (before, mut echoed) = (server.kernel_segments().unwrap(), vec![0; length]);
            for message in (0..count).map(|seed| pattern(length, seed)) {
                thread::scope(|scope| {
                    scope.spawn(|| (&stream).write_all(&message).unwrap());
                    (&stream).read_exact(&mut echoed).unwrap();
                });
                assert!(echoed == message);
            }
            server.kernel_segments().unwrap() - before
        };
        for _ in 0..3 {
            assert!((0..1000).any(|_| kernel_segments_for(100, 100) == 0), "it was not taken over");
            assert_ne!(kernel_segments_for(1, 1 << 20), 0, "it did not go back");
        }
    });
}

#[test]
fn a_poller_takes_connections_over_in_its_own_process() {
    assert_follows_the_traffic(|| {
        (None, spawn(|| Poller::in_process(SETTINGS), ANY_PORT, |poller| serve(poller, echo)))
    });
}

#[test]
fn a_poller_s_connections_are_taken_over_by_a_service() {
    assert_follows_the_traffic(|| {
        (Some(Service::start(SETTINGS)), spawn(Poller::new, ANY_PORT, |poller| serve(poller, echo)))
    });
}

#[test]
fn so_are_blocking_ones() {
    assert_follows_the_traffic(|| {
        let (service, listener) =
            (Service::start(SETTINGS), tasio::net::TcpListener::bind(ANY_PORT).unwrap());
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            listener.accept().and_then(|(stream, _)| std::io::copy(&mut &stream, &mut &stream))
        });
        (Some(service), address)
    });
}

#[test]
fn so_are_tokio_s() {
    assert_follows_the_traffic(|| {
        let (service, runtime) = (Service::start(SETTINGS), tokio::runtime::Runtime::new().unwrap());
        let listener = runtime.block_on(tasio::tokio::TcpListener::bind(ANY_PORT)).unwrap();
        let address = listener.local_addr().unwrap();
        let serve = async move {
            let (mut reader, mut writer) = listener.accept().await?.0.into_split();
            tokio::io::copy(&mut reader, &mut writer).await
        };
        thread::spawn(move || runtime.block_on(serve));
        (Some(service), address)
    });
}
