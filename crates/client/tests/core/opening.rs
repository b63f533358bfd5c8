//! Attaching, listening, connecting and falling back.

use std::os::fd::AsFd;

use tasio_client::{Errno, Fallback, Listening, Opener, Route, Unconnected};
use tasio_queues::SocketOption;

use crate::support::{Host, NO_SPLICE, Server, eventually, receive, send};

/// Whether a new connection is left to the kernel. If so, it is counted as an adapter would have it.
fn goes_to_kernel(host: &Host, server: &Server, settings: &Unconnected) -> bool {
    let Ok(Route::Kernel(reason)) = host.connect(server.address(), settings) else { return false };
    let _ = host.client.follow(Opener::Active, reason);
    true
}

#[test]
fn a_service_that_starts_late_is_taken_up() {
    let mut host = Host::without_service();
    let server = Server::new();
    assert!(goes_to_kernel(&host, &server, &Unconnected::default()));
    host.start_service(NO_SPLICE);
    host.pair_at(&server);
    assert_eq!(host.fallbacks(), [("no_service", 1)]);
    assert_eq!(host.client.counts.accelerated(), 2);
}

#[test]
fn a_listener_keeps_its_options_for_the_next_service() {
    let mut host = Host::new();
    let server = Server::new();
    let (old, _peer) = host.pair_at(&server);
    server.listening.set_option(SocketOption::KeepIdle, Some(77));
    host.stop_service();
    host.start_service(NO_SPLICE);
    assert_eq!(receive(&old, 1, false), Err(Errno::CONNRESET));
    eventually(|| (!old.session().check_alive()).then_some(()));
    let (near, far) = host.pair_at(&server);
    assert_eq!(far.endpoint().options.get(SocketOption::KeepIdle), Some(77));
    assert_eq!(send(&near, b"again"), Ok(5));
    assert_eq!(receive(&far, 9, false).unwrap(), b"again");
}

#[test]
fn each_reason_for_the_kernel_is_counted_under_its_name() {
    let host = Host::new();
    let server = Server::new();
    assert!(goes_to_kernel(&host, &server, &Unconnected::default()));
    server.start_accepting(&host);
    let with_option = Unconnected::default();
    with_option.note_unsupported_option(tasio_client::OptionName::ASYNC);
    assert!(goes_to_kernel(&host, &server, &with_option));
    assert!(goes_to_kernel(&host, &server, &Unconnected::default().inherit()));
    let _ = server.listening.follow_accepted(&host.client, server.kernel.as_fd());
    let names = ["no_accelerated_listener", "socket_option", "shared_socket", "peer_on_kernel"];
    assert_eq!(host.fallbacks(), names.map(|name| (name, 1)));
}

#[test]
fn a_rule_that_denies_a_connection_is_no_fallback() {
    let mut host = Host::without_service();
    host.start_service("[[rule]]\naction = 'deny'\n");
    let server = Server::new();
    eventually(|| {
        server.listening.start_accepting(&host.client, server.kernel.as_fd());
        server.listening.is_kernel_only().then_some(())
    });
    assert_eq!(host.connect(server.address(), &Unconnected::default()).err(), Some(Errno::PERM));
    assert_eq!(host.fallbacks(), []);
}

#[test]
fn a_listener_that_nobody_waits_for_gets_no_accelerated_connection() {
    let host = Host::new();
    let server = Server::new();
    let listener = server.listening.current(&host.client, server.kernel.as_fd()).unwrap();
    assert!(goes_to_kernel(&host, &server, &Unconnected::default()));
    assert!(!listener.has_connection());
}

#[test]
fn a_disabled_client_stops_accepting_and_keeps_its_connections() {
    let host = Host::new();
    let server = Server::new();
    let (near, far) = host.pair_at(&server);
    host.client.disable(Fallback::Sandbox);
    assert!(server.listening.known().unwrap().accept_queue().is_unattended());
    assert!(server.start_accepting(&host).accept_queue().is_unattended());
    assert!(goes_to_kernel(&host, &server, &Unconnected::default()));
    assert_eq!(host.fallbacks(), [("sandbox", 1)]);
    assert_eq!(send(&near, b"x"), Ok(1));
    assert_eq!(receive(&far, 1, false).unwrap(), b"x");
}

#[test]
fn an_adopted_listener_brings_its_options() {
    let kernel = Server::new().kernel;
    rustix::net::sockopt::set_tcp_keepcnt(&kernel, 3).unwrap();
    let listening = Listening::adopt(kernel.as_fd());
    assert_eq!(listening.settings.options.get(SocketOption::KeepCount), Some(3));
    assert_eq!(listening.settings.options.get(SocketOption::SendBuffer), None);
}

#[test]
fn neither_accept_queue_starves_the_other() {
    let listening = Server::new().listening;
    let accept = |_| listening.accept_from_either(|| Ok::<_, Errno>(Some("service")), || Ok(Some("kernel")));
    let sources: Vec<_> = (0..16).map(|call| accept(call).unwrap().unwrap()).collect();
    assert_eq!(sources.iter().filter(|&&source| source == "kernel").count(), 2);
}
