//! What the operator allows: which connections, and how much for each user.
//!
//! It is one value, which is consulted as each connection is made. A connection keeps the buffers
//! that it was given then, and one that was under no limit on bandwidth stays free of any.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use tasio_wire::{FourTuple, Ip};

/// The rules and the limits. The default allows everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The first that matches a connection decides. With none, it is allowed.
    pub rules: Vec<Rule>,
    /// The limits of each user who is not in `users`.
    pub limits: Limits,
    /// The limits of particular users.
    pub users: BTreeMap<u32, Limits>,
}

/// Who opens a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// A peer, to a client's listener.
    In,
    /// A client.
    Out,
}

/// A verdict on the connections that meet all of its conditions. An empty condition is met by all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// The verdict.
    pub allows: bool,
    /// Who opens the connection.
    pub direction: Option<Direction>,
    /// Where the other end is.
    pub peers: Vec<IpNet>,
    /// The port that is connected to.
    pub ports: Vec<RangeInclusive<u16>>,
    /// Whose this end is.
    pub users: Vec<u32>,
}

/// What one user may have at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Bytes of payload sent in a second.
    pub bandwidth: Option<NonZeroU64>,
    /// Ends of connections.
    pub connections: Option<u64>,
    /// Bytes of the service's memory.
    pub memory: Option<u64>,
}

impl Rule {
    /// Whether it applies to such a connection, with some peer.
    fn covers(&self, direction: Direction, port: u16, user: u32) -> bool {
        self.direction.is_none_or(|only| only == direction)
            && is_met(&self.ports, |ports| ports.contains(&port))
            && is_met(&self.users, |&named| named == user)
    }
}

impl Policy {
    pub(crate) fn allows(&self, direction: Direction, peer: Ip, port: u16, user: u32) -> bool {
        let matches = |rule: &&Rule| {
            rule.covers(direction, port, user) && is_met(&rule.peers, |net| net.contains(&IpAddr::from(peer)))
        };
        self.rules.iter().find(matches).is_none_or(|rule| rule.allows)
    }

    /// Whether a peer may make this connection to a listener of `user`.
    pub(crate) fn lets_in(&self, tuple: &FourTuple, user: u32) -> bool {
        self.allows(Direction::In, tuple.remote.ip, tuple.local.port, user)
    }

    /// The same verdicts for a whole port, as a table in which the longest prefix that covers a peer decides.
    pub fn inbound_verdicts(&self, port: u16, user: u32) -> impl Iterator<Item = (IpNet, bool)> {
        let rules = self.rules.iter().filter(move |rule| rule.covers(Direction::In, port, user));
        let named = rules.clone().flat_map(|rule| &rule.peers).copied();
        named.chain([Ipv4Net::default().into(), Ipv6Net::default().into()]).map(move |peers| {
            let first = rules.clone().find(|rule| is_met(&rule.peers, |net| net.contains(&peers)));
            (peers, first.is_none_or(|rule| rule.allows))
        })
    }

    /// The limits of this user.
    pub fn limits_of(&self, user: u32) -> &Limits {
        self.users.get(&user).unwrap_or(&self.limits)
    }
}

fn is_met<T>(condition: &[T], fits: impl FnMut(&T) -> bool) -> bool {
    condition.is_empty() || condition.iter().any(fits)
}
