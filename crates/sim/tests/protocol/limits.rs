//! What one user may have, and what is left for another.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU64;

use tasio_queues::control::Refusal;
use tasio_queues::{ClientId, Command, Handle, SocketOption};
use tasio_sim::{FakeHost, USER};
use tasio_slowpath::{Config, Limits, Policy, Resource};

use crate::harness::*;

const CHILD: ClientId = ClientId::new(3).unwrap();
const STRANGER: ClientId = ClientId::new(4).unwrap();

fn with_stranger(config: Config, host: FakeHost) -> Node {
    let mut node = Node::new(config, host);
    node.paths.add_client(STRANGER, USER + 1);
    node
}

/// A service in which Alice and Bob's user has these limits, and the stranger's none.
fn limited(config: Config, limits: Limits) -> Node {
    let policy = Policy { users: [(USER, limits)].into(), ..Policy::default() };
    with_stranger(Config { policy, ..config }, FakeHost::default())
}

fn short_of(resource: Resource, amount: u64) -> Node {
    let config = Node::config(HERE.ip(), HERE_MAC);
    with_stranger(Config { capacity: config.capacity.with(resource, amount), ..config }, FakeHost::default())
}

fn connect_until_refused(node: &mut Node, client: ClientId, to: SocketAddr) -> Vec<Socket> {
    let sockets: Vec<_> = (0..10_000).map_while(|_| node.connect(client, to).ok()).collect();
    assert_eq!(node.connect(client, to).err(), Some(Refusal::Exhausted));
    sockets
}

fn fill(node: &mut Node, socket: &Socket, most: usize) {
    let written = socket.end.outgoing().staged().position() as usize;
    let backlog = socket.end.outgoing().readable() as usize;
    if backlog <= most / 2 {
        node.write(socket, &pattern(written, most - backlog));
    }
}

/// Reads and checks what has arrived, and says how much has so far.
fn drain(node: &mut Node, socket: &Socket) -> usize {
    let (start, data) = (socket.end.incoming().released().position() as usize, node.read(socket));
    assert!(data == pattern(start, data.len()));
    start + data.len()
}

#[test]
fn a_users_flows_together_keep_to_its_bandwidth_and_another_user_is_not_slowed() {
    const RATE: u64 = 2_000_000;
    let mut net = Pair::new(0);
    let limits = Limits { bandwidth: NonZeroU64::new(RATE), ..Limits::default() };
    net.nodes[0] = limited(Node::config(THERE.ip(), THERE_MAC), limits);
    let listener = net.nodes[1].listen(8);
    let flows = [ALICE, ALICE, BOB, BOB, STRANGER].map(|client| {
        let sender = net.nodes[0].connect(client, HERE).unwrap();
        net.wait(millis(1));
        (sender, net.nodes[1].accept(&listener).unwrap())
    });
    let mut received = [0; 5];
    for _ in 0..1000 {
        flows.iter().for_each(|(sender, _)| fill(&mut net.nodes[0], sender, 20_000));
        net.wait(millis(1));
        received = flows.each_ref().map(|(_, receiver)| drain(&mut net.nodes[1], receiver) as u64);
    }
    let [limited @ .., stranger] = received;
    assert!(limited.iter().sum::<u64>().abs_diff(RATE) <= RATE / 20, "{received:?}");
    assert!(limited.iter().all(|&bytes| bytes > RATE / 5), "{received:?}");
    assert!(stranger >= 19_900_000, "it was offered 20 MB: {received:?}");
}

#[test]
fn a_user_at_its_connection_limit_is_refused_both_ways_until_one_ends() {
    let limits = Limits { connections: Some(3), ..Limits::default() };
    let mut net = Script::against(limited(Node::config(HERE.ip(), HERE_MAC), limits));
    net.listen(8);
    net.handshake(syn());
    let sockets = connect_until_refused(&mut net, BOB, THERE);
    assert_eq!(sockets.len(), 2);
    assert!(net.connect(STRANGER, THERE).is_ok());
    net.tuple.local.port += 1;
    net.send(syn());
    assert_eq!(net.dropped("backlog_full"), 1);
    net.close(&sockets[0]);
    assert!(net.connect(ALICE, THERE).is_ok());
}

#[test]
fn a_connection_that_is_passed_on_stays_its_makers() {
    let limits = Limits { connections: Some(1), ..Limits::default() };
    let mut node = limited(Node::config(HERE.ip(), HERE_MAC), limits);
    let socket = node.connect(ALICE, THERE).unwrap();
    node.paths.export(ALICE, socket.handle, Some(7)).unwrap();
    node.paths.adopt(STRANGER, Handle(1), 7).unwrap();
    node.close(&socket);
    assert_eq!(node.connect(ALICE, THERE).err(), Some(Refusal::Exhausted));
}

#[test]
fn a_memory_limit_shrinks_buffers_and_then_refuses_and_every_window_can_be_filled() {
    const LIMIT: u64 = 48 << 20;
    let mut net = Pair::new(0);
    net.nodes[0] =
        limited(Node::config(THERE.ip(), THERE_MAC), Limits { memory: Some(LIMIT), ..Limits::default() });
    let listener = net.nodes[1].listen(1024);
    let readers = connect_until_refused(&mut net.nodes[0], ALICE, HERE);
    net.nodes[0].set(&readers[0], SocketOption::ReceiveBuffer, 4 << 20);
    net.wait(millis(10));
    let mut writers: Vec<_> = std::iter::from_fn(|| net.nodes[1].accept(&listener)).collect();
    let name = |socket: &Socket| socket.end.endpoint().addresses();
    writers.sort_by_cached_key(|writer| readers.iter().position(|reader| name(reader).0 == name(writer).1));
    let mut buffers: Vec<_> = readers.iter().map(|socket| socket.end.incoming().limit()).collect();
    buffers.dedup();
    assert_eq!((buffers, writers.len()), (vec![2 << 20, 256 << 10, 64 << 10, 16 << 10], readers.len()));
    assert!(
        readers.len() > 300 && net.nodes[0].paths.env.accounts.account(USER).held(Resource::Memory) <= LIMIT
    );

    // The second round starts in the middle of a chunk. Nobody reads until the windows have shut.
    for _ in 0..2 {
        for _ in 0..4 {
            for (writer, reader) in writers.iter().zip(&readers) {
                fill(&mut net.nodes[1], writer, reader.end.incoming().limit() as usize / 2 + 1000);
            }
            net.wait(millis(20));
        }
        for reader in &readers {
            let (held, buffer) = (reader.end.incoming().readable(), reader.end.incoming().limit());
            assert!(held <= buffer && held > buffer - 3000, "{held} of {buffer}");
            drain(&mut net.nodes[0], reader);
        }
    }
    assert_eq!(net.nodes[0].dropped("no_memory"), 0);
    assert!(net.nodes[0].connect(STRANGER, HERE).is_ok());

    readers.iter().for_each(|socket| net.nodes[0].set(socket, SocketOption::Linger, 0));
    readers.iter().for_each(|socket| net.nodes[0].close(socket));
    net.wait(seconds(3));
    assert_eq!(net.nodes[0].connect(BOB, HERE).unwrap().end.incoming().limit(), 2 << 20);
}

#[test]
fn a_client_that_widens_its_own_window_gets_no_more_memory() {
    let limits = Limits { memory: Some(350 << 10), ..Limits::default() };
    let mut net = Script::against(limited(Node::config(HERE.ip(), HERE_MAC), limits));
    let listener = net.listen(8);
    net.handshake(syn());
    let socket = net.accept(&listener).unwrap();
    tasio_queues::Stream::bound_limit(&socket.end.incoming(), 4 << 20, 4 << 20);
    for segment in 0..200 {
        net.send(ack(1 + segment * MSS, 1).data(MSS));
        net.receive_all();
    }
    assert!(socket.end.incoming().readable() < 70 << 10 && net.dropped("no_memory") != 0);
    drain(&mut net, &socket);
}

#[test]
fn one_user_gets_three_quarters_of_what_the_others_leave() {
    let mut node = short_of(Resource::Connections, 64);
    let counts = [ALICE, STRANGER].map(|client| connect_until_refused(&mut node, client, THERE).len());
    assert_eq!(counts, [48, 12]);
    node.paths.add_client(CHILD, 0);
    assert_eq!(connect_until_refused(&mut node, CHILD, THERE).len(), 4);
}

#[test]
fn listeners_and_arenas_count_as_descriptors() {
    let mut node = short_of(Resource::Descriptors, 4);
    for port in [80, 81] {
        node.listen_at(ALICE, (HERE.ip(), port).into(), 8);
    }
    assert_eq!(connect_until_refused(&mut node, ALICE, THERE).len(), tasio_queues::SLOTS);
}

#[test]
fn a_table_of_handles_is_paid_for_by_its_length_in_every_fork() {
    let mut node = short_of(Resource::Handles, 1000);
    assert_eq!(node.paths.connect(ALICE, Handle(900), None, THERE), Err(Refusal::Exhausted));
    node.paths.connect(ALICE, Handle(500), None, THERE).unwrap();
    assert!(!node.paths.fork_client(ALICE, CHILD));

    let listener = node.listen(8);
    node.connect(BOB, HERE).unwrap();
    node.flush();
    let Command::Accepted { ticket, .. } = node.claim(&listener).unwrap().1 else { unreachable!() };
    let news = Command::Accepted { handle: Handle(400_000), listener: listener.handle, ticket };
    assert!(node.paths.handle_command(ALICE, news).is_err());
}

#[test]
fn exports_are_capped() {
    let mut node = short_of(Resource::ExportedSockets, 4);
    let exported = (0..4).map(|cookie| {
        let socket = node.connect(ALICE, THERE).unwrap();
        node.paths.export(ALICE, socket.handle, Some(cookie)).is_ok()
    });
    assert_eq!(Vec::from_iter(exported), [true, true, true, false]);
}

#[test]
fn an_ordinary_user_can_have_64_000_connections_and_fork_with_them() {
    let mut node = Node::owning(HERE, HERE_MAC);
    let listeners = [80, 81].map(|port| (port, node.listen_at(ALICE, (HERE.ip(), port).into(), 8)));
    for (port, listener) in listeners.iter().cycle().take(32_000) {
        node.connect(BOB, (HERE.ip(), *port).into()).unwrap();
        node.flush();
        node.accept(listener).unwrap();
    }
    assert!(node.paths.fork_client(ALICE, CHILD));
    let account = node.paths.env.accounts.account(USER);
    assert!(node.paths.env.accounts.affords(&account, Resource::Handles, 500 * 64_000));
    assert!(node.paths.env.accounts.refusals().all(|(_, count)| count == 0));
}

#[test]
fn a_listener_whose_port_has_gone_to_another_user_gets_none_of_its_connections() {
    let mut node =
        with_stranger(Config { splice: false, ..Node::config(HERE.ip(), HERE_MAC) }, FakeHost::default());
    let elsewhere = node.listen_at(STRANGER, (Ipv4Addr::new(127, 0, 0, 2), 81).into(), 8);
    let exact = node.listen_at(ALICE, (HERE.ip(), 81).into(), 8);
    let squatter = node.listen_at(STRANGER, HERE, 8);
    let wild = node.listen_at(ALICE, (Ipv6Addr::UNSPECIFIED, 80).into(), 8);
    for to in [HERE, (HERE.ip(), 81).into(), (Ipv4Addr::new(127, 0, 0, 2), 81).into()] {
        node.connect(BOB, to).unwrap();
    }
    node.flush();
    assert_eq!(
        [squatter, wild, exact, elsewhere].map(|listener| listener.accept_queue.waiting()),
        [0, 1, 1, 1]
    );
}
