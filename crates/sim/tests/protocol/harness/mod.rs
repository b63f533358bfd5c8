//! One service ([`Node`]), one with a scripted peer ([`Script`]), or two on a cable ([`Pair`]).

mod pair;
mod script;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

pub(crate) use pair::{Cable, Pair, Random};
pub(crate) use script::{MSS, PEER_INITIAL, Script, Seg, ack, fin, rst, syn, syn_ack};
pub(crate) use tasio_sim::{ALICE, BOB, Listener, Node, Socket, pattern, watch};
use tasio_wire::Mac;

/// The service under test, and its peer.
pub(crate) const HERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), 80);
pub(crate) const THERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)), 5000);
pub(crate) const HERE_V6: SocketAddr =
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1)), 80);
pub(crate) const THERE_V6: SocketAddr =
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2)), 5000);
pub(crate) const HERE_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub(crate) const THERE_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A service that shares the kernel's address, and opens the connections within the host too.
pub(crate) fn without_splicing() -> Node {
    let config =
        tasio_slowpath::Config { addresses: Vec::new(), splice: false, ..Node::config(HERE.ip(), HERE_MAC) };
    Node::new(config, tasio_sim::FakeHost { address: Some(HERE.ip().into()), ..Default::default() })
}
