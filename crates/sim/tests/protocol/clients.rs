//! Who holds a socket, through forks, deaths, handovers and lies.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rustix::io::Errno;
use tasio_queues::control::Refusal;
use tasio_queues::{ArenaId, Change, ClientId, Command, Handle, SLOTS};
use tasio_slowpath::{ListenRequest, ListenerStatus};
use tasio_wire::Flags;

use crate::harness::*;

const CHILD: ClientId = ClientId::new(3).unwrap();
const STRANGER: ClientId = ClientId::new(4).unwrap();
const LOCAL: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), HERE.port());

/// Bob's connection to a port of this host, once its handshake is over.
fn connect_locally(node: &mut Node) -> Result<Socket, Refusal> {
    node.connect(BOB, LOCAL).inspect(|_| node.flush())
}

#[test]
fn a_connection_ends_with_its_last_holder() {
    let (mut net, socket) = Script::accepted(syn());
    net.paths.fork_client(ALICE, CHILD);
    net.close(&socket);
    net.expect_nothing();
    net.paths.remove_client(CHILD);
    net.expect(fin(1, 1));
}

#[test]
fn a_childs_exit_sends_nothing() {
    let (mut net, _) = Script::accepted(syn());
    net.paths.fork_client(ALICE, CHILD);
    net.paths.remove_client(CHILD);
    net.wait(seconds(1));
    net.expect_nothing();
}

#[test]
fn a_writer_that_dies_before_its_kick_loses_neither_the_data_nor_the_lock() {
    let (mut net, socket) = Script::accepted(syn());
    net.paths.fork_client(ALICE, CHILD);
    net.expect_nothing();
    std::mem::forget(socket.end.outgoing().write_lock().try_lock(CHILD));
    net.write_unannounced(&socket, &pattern(0, 5));
    net.expect_nothing();
    net.paths.remove_client(CHILD);
    net.expect(ack(1, 1).data(5));
    assert!(socket.end.outgoing().write_lock().try_lock(ALICE).is_some());
}

#[test]
fn death_in_the_middle_of_an_accept_resets_that_connection() {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.paths.fork_client(ALICE, CHILD);
    net.handshake(syn());
    net.claim(&listener).unwrap();
    net.paths.remove_client(ALICE);
    net.expect_later(ack(1, 1).with(Flags::RST));
    assert_eq!(net.paths.inventory().listeners, 1);
}

#[test]
fn data_that_arrives_before_the_news_of_an_accept_wakes_the_program() {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.handshake(syn());
    let (socket, news) = net.claim(&listener).unwrap();
    socket.watch();
    net.send(ack(1, 1).data(5));
    net.command(ALICE, news);
    assert_eq!(net.take_marks(), [Change::READABLE]);
}

#[test]
fn data_written_before_the_news_of_an_accept_is_sent() {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.handshake(syn());
    net.expect_nothing();
    let (socket, news) = net.claim(&listener).unwrap();
    net.write_next(&socket, 5);
    net.command(ALICE, news);
    net.expect(ack(1, 1).data(5));
}

#[test]
fn an_exported_socket_lives_while_the_kernel_has_it_and_can_be_adopted() {
    let (mut net, socket) = Script::accepted(syn());
    net.paths.env.host.open_cookies.insert(7);
    net.paths.export(ALICE, socket.handle, Some(7)).unwrap();
    net.paths.remove_client(ALICE);
    net.wait(seconds(10));
    assert_eq!(net.paths.adopt(BOB, Handle(0), 8), Err(Refusal::Unknown));
    let place = net.paths.adopt(BOB, Handle(0), 7).unwrap();
    let adopted = net.socket_at(BOB, Handle(0), place);
    net.write_next(&adopted, 5);
    net.expect(ack(1, 1).data(5));
    net.send(ack(1, 6));
    net.close(&adopted);
    net.expect_nothing();
    net.paths.env.host.open_cookies.clear();
    assert!(net.expect_later(fin(6, 1)) < millis(1));
}

#[test]
fn a_listener_that_was_handed_on_keeps_its_queue_for_two_seconds() {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.handshake(syn());
    net.paths.export(ALICE, listener.handle, None).unwrap();
    net.paths.remove_client(ALICE);
    assert_eq!(net.expect_later(ack(1, 1).with(Flags::RST)).as_secs(), 2);
}

#[test]
fn a_connection_to_an_address_of_the_kernel_is_left_to_it() {
    let mut node = Node::sharing(HERE, HERE_MAC);
    let listener = node.listen(8);
    assert_eq!([LOCAL, HERE].map(|to| node.connect(BOB, to).err()), [Some(Refusal::Local); 2]);
    assert!(node.accept(&listener).is_none() && node.paths.counters().fallbacks.is_empty());
}

#[test]
fn without_splicing_programs_meet_through_the_fast_path() {
    for address in [LOCAL, "[::1]:80".parse().unwrap()] {
        let mut node = without_splicing();
        let listener = node.listen_at(ALICE, "[::]:80".parse().unwrap(), 8);
        node.paths.add_client(STRANGER, 2000);
        let client = node.connect(STRANGER, address).unwrap();
        node.flush();
        let server = node.accept(&listener).unwrap();
        node.write(&client, &pattern(0, 1 << 20));
        node.close(&client);
        node.flush();
        let mut received = Vec::new();
        while server.end.incoming().readable() != 0 {
            received.extend(node.read(&server));
            node.flush();
        }
        assert!(received == pattern(0, 1 << 20) && server.is_at_end() && node.sent.is_empty());
    }
}

#[test]
fn a_local_port_with_no_room_or_no_listener_is_left_to_the_kernel() {
    let mut node = without_splicing();
    assert_eq!(connect_locally(&mut node).err(), Some(Refusal::NoListener));
    let listener = node.listen(0);
    let queued = connect_locally(&mut node).unwrap();
    assert_eq!(connect_locally(&mut node).err(), Some(Refusal::Backlog));
    node.paths.unlisten(ALICE, listener.handle).unwrap();
    node.wait(millis(1));
    assert_eq!(
        (queued.error(), connect_locally(&mut node).err()),
        (Some(Errno::CONNRESET), Some(Refusal::NoListener))
    );
}

#[test]
fn listeners_on_one_port_share_connections_and_an_exact_address_wins() {
    let mut node = without_splicing();
    let listeners = [node.listen(999), node.listen_at(ALICE, LOCAL, 999), node.listen_at(BOB, LOCAL, 999)];
    let count = 3 * SLOTS;
    for _ in 0..count {
        connect_locally(&mut node).unwrap();
    }
    let shares = listeners.map(|listener| std::iter::from_fn(|| node.accept(&listener)).count());
    assert!(shares[1] + shares[2] == count && shares[1].min(shares[2]) > SLOTS, "{shares:?}");
}

#[test]
fn a_client_that_scribbles_on_its_streams_is_evicted() {
    let scribbles: [fn(&Socket); 2] = [
        |socket| socket.end.outgoing().publish(socket.end.incoming().written()),
        |socket| {
            let pipe = socket.end.incoming();
            pipe.release(&mut pipe.released(), pipe.readable() + 1).unwrap();
        },
    ];
    for scribble in scribbles {
        let (mut net, socket) = Script::accepted(syn());
        net.send(ack(1, 1).data(5));
        scribble(&socket);
        net.kick(&socket.end.endpoint().flow, Change::all());
        net.wait(millis(2));
        assert!(net.receive().flags.contains(Flags::RST));
        assert_eq!(net.paths.env.host.evicted, [ALICE]);
    }
}

#[test]
fn commands_about_what_a_client_does_not_hold_are_errors() {
    let (mut net, socket) = Script::accepted(syn());
    let listener = net.listen(8).handle;
    for (client, lie) in [
        (BOB, Command::Release(socket.handle)),
        (ALICE, Command::OptionsChanged(Handle(u32::MAX))),
        (ALICE, Command::Accepted { handle: Handle(50), listener, ticket: 0 }),
        (ALICE, Command::Accepted { handle: Handle(50), listener: socket.handle, ticket: 0 }),
        (ALICE, Command::Accepted { handle: Handle(Handle::LIMIT), listener, ticket: 0 }),
    ] {
        assert!(net.paths.handle_command(client, lie).is_err(), "{lie:?}");
    }
    net.expect_nothing();
}

#[test]
fn only_holders_are_woken_or_granted_memory() {
    let (mut net, socket) = Script::accepted(syn());
    net.paths.fork_client(ALICE, CHILD);
    assert_eq!([CHILD, BOB].map(|other| net.paths.may_map(other, socket.handle, ArenaId(1))), [true, false]);
    Socket { client: BOB, ..socket }.watch();
    net.send(ack(1, 1).data(5));
    assert_eq!(net.take_marks(), []);
}

#[test]
fn a_listener_takes_new_connections_only_while_its_kernel_socket_has_the_port() {
    for lapse in [ListenerStatus::Gone, ListenerStatus::BoundToDevice] {
        let mut node = without_splicing();
        node.paths.env.host.listener_statuses = Some([].into());
        let listener = node.listen(8);
        let mut audit = |status: Option<ListenerStatus>| {
            let cookie = listener.handle.0.into();
            node.paths.env.host.listener_statuses = Some(status.map(|it| (cookie, it)).into_iter().collect());
            node.wait(millis(1001));
            connect_locally(&mut node).err()
        };
        assert_eq!(audit(None), None);
        assert_eq!(audit(Some(lapse)), Some(Refusal::NoListener));
        assert_eq!(audit(None), Some(Refusal::NoListener));
        assert_eq!(audit(Some(ListenerStatus::Listening)), None);
        assert_eq!(std::iter::from_fn(|| node.accept(&listener)).count(), 2);
        node.assert_leaves_nothing();
    }
}

#[test]
fn a_socket_that_listens_again_on_another_address_leaves_nothing() {
    let mut node = without_splicing();
    let listener = node.listen(8);
    let moved =
        ListenRequest { cookie: listener.handle.0.into(), address: LOCAL, ipv6_only: false, backlog: 8 };
    let _ = node.paths.listen(ALICE, listener.handle, moved);
    node.assert_leaves_nothing();
}
