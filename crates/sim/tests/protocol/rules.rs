//! Allow and deny rules, on each path that a connection can take.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use tasio_queues::ClientId;
use tasio_queues::control::Refusal;
use tasio_sim::{FakeHost, USER};
use tasio_slowpath::{Config, Direction, Policy, Rule};
use tasio_wire::FourTuple;

use crate::harness::*;

const STRANGER: ClientId = ClientId::new(4).unwrap();
const OTHER_USER: u32 = USER + 1;

fn under(rules: impl Into<Vec<Rule>>) -> Script {
    let policy = Policy { rules: rules.into(), ..Policy::default() };
    let mut node = Node::new(Config { policy, ..Node::config(HERE.ip(), HERE_MAC) }, FakeHost::default());
    node.paths.add_client(STRANGER, OTHER_USER);
    Script::against(node)
}

fn deny(direction: Direction) -> Rule {
    Rule { direction: Some(direction), ..Rule::default() }
}

fn is_denied(net: &mut Script, client: ClientId, to: impl Into<SocketAddr>) -> bool {
    net.connect(client, to.into()).err() == Some(Refusal::Denied)
}

#[test]
fn a_denied_syn_is_dropped_and_counted_and_leaves_nothing() {
    let mut net = under([Rule { ports: vec![70..=80, 90..=90], ..deny(Direction::In) }]);
    for port in [80, 81] {
        net.listen_at(ALICE, (HERE.ip(), port).into(), 8);
    }
    net.send(syn());
    net.expect_nothing();
    assert_eq!((net.dropped("denied"), net.control_blocks()), (1, 0));
    net.tuple.remote.port = 81;
    net.handshake(syn());
    assert!(!is_denied(&mut net, ALICE, (THERE.ip(), 80)));
}

#[test]
fn the_first_rule_that_matches_decides() {
    let peers = |net: &str| vec![net.parse().unwrap()];
    let mut net = under([
        Rule { peers: peers("10.0.0.2/32"), ..Rule::default() },
        Rule { allows: true, peers: peers("10.0.0.0/30"), ..Rule::default() },
        Rule { allows: true, peers: peers("fd00::/64"), ..Rule::default() },
        Rule::default(),
    ]);
    for (to, denied) in [
        ("10.0.0.2:1", true),
        ("[::ffff:10.0.0.2]:1", true),
        ("10.0.0.3:1", false),
        ("10.0.0.4:1", true),
        ("[fd00::5]:1", false),
        ("[fd01::5]:1", true),
        // With no route, this one would have been left to the kernel.
        ("192.0.2.1:1", true),
    ] {
        assert_eq!(is_denied(&mut net, ALICE, to.parse::<SocketAddr>().unwrap()), denied, "{to}");
    }
    assert_eq!(net.paths.counters().denied, 5);
}

#[test]
fn a_rule_can_name_the_user_who_connects_or_listens() {
    let mut net = under([Rule { users: vec![OTHER_USER], ..Rule::default() }]);
    net.listen_at(STRANGER, HERE, 8);
    net.send(syn());
    net.expect_nothing();
    assert_eq!([ALICE, STRANGER].map(|client| is_denied(&mut net, client, THERE)), [false, true]);
}

#[test]
fn a_local_connection_must_pass_in_both_directions_whatever_would_carry_it() {
    for direction in [Direction::In, Direction::Out] {
        let peers = ["127.0.0.0/8", "::1/128"].map(|net| net.parse().unwrap()).into();
        let mut net = under([Rule { peers, ..deny(direction) }]);
        let listener = net.listen_at(ALICE, (Ipv6Addr::UNSPECIFIED, 80).into(), 8);
        assert!(net.connect(BOB, HERE).is_ok());
        for unattended in [false, true] {
            listener.accept_queue.set_unattended(unattended);
            for client in [BOB, STRANGER] {
                assert!(is_denied(&mut net, client, (Ipv4Addr::LOCALHOST, 80)));
                assert!(is_denied(&mut net, client, (Ipv4Addr::UNSPECIFIED, 80)));
                assert!(is_denied(&mut net, client, (Ipv6Addr::LOCALHOST, 80)));
            }
        }
    }
}

#[test]
fn the_longest_prefix_among_a_port_s_verdicts_agrees_with_the_first_rule_that_matches() {
    let rule = |allows, nets: &[&str]| Rule {
        allows,
        peers: nets.iter().map(|net| net.parse().unwrap()).collect(),
        ..Rule::default()
    };
    for rules in [
        vec![],
        vec![rule(false, &[])],
        vec![rule(false, &["10.0.0.2/32"]), rule(true, &["10.0.0.0/30", "fd00::/64"]), rule(false, &[])],
        // A wide rule hides the narrow ones after it.
        vec![
            rule(false, &["10.0.0.0/8"]),
            rule(true, &["10.0.0.2/32", "fd00::2/128"]),
            rule(false, &["::/0"]),
        ],
        vec![rule(true, &["10.0.0.3/24"]), rule(false, &["10.0.0.0/24", "0.0.0.0/0"])],
        vec![
            deny(Direction::Out),
            Rule { ports: vec![81..=90], ..rule(false, &[]) },
            Rule { users: vec![OTHER_USER], ..rule(false, &[]) },
            Rule { ports: vec![80..=80], users: vec![USER], ..rule(false, &["10.0.0.4/30"]) },
        ],
    ] {
        let policy = Policy { rules, ..Policy::default() };
        let mut config = Config { policy: policy.clone(), ..Node::config(HERE.ip(), HERE_MAC) };
        config.addresses.extend(Node::config(HERE_V6.ip(), HERE_MAC).addresses);
        let mut net = Script::against(Node::new(config, FakeHost::default()));
        net.listen_at(ALICE, (Ipv6Addr::UNSPECIFIED, 80).into(), 16);
        for peer in ["10.0.0.2", "10.0.0.3", "10.0.0.4", "10.1.0.1", "192.0.2.1", "fd00::2", "fd01::2"] {
            let peer = SocketAddr::new(peer.parse().unwrap(), 5000);
            net.tuple = FourTuple::new(peer, if peer.is_ipv4() { HERE } else { HERE_V6 });
            net.send(syn());
            let covering = policy.inbound_verdicts(80, USER).filter(|(peers, _)| peers.contains(&peer.ip()));
            let (_, allows) = covering.max_by_key(|(peers, _)| peers.prefix_len()).unwrap();
            assert_eq!(allows, net.try_receive().is_some(), "{peer} under {:?}", policy.rules);
        }
    }
}
