//! A service's settings, which stay the same for its life.

use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::num::NonZeroU8;
use std::time::Duration;

use ipnet::IpNet;
use siphasher::sip::SipHasher13;
use tasio_dataplane::{Core, Settings};
use tasio_queues::Congestion;
use tasio_wire::Mac;

use crate::accounts::Capacity;
use crate::policy::Policy;

/// The MTU between two clients of one service.
pub const LOOPBACK_MTU: u16 = 16_384;

/// The slow path's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// The device's hardware address.
    pub mac: Mac,
    /// The device's MTU.
    pub mtu: u16,
    /// The addresses that the service owns, each with its network's prefix. With none, it shares the host's.
    pub addresses: Vec<IpNet>,
    /// The routers through which owned addresses reach other networks: at most one of each family.
    pub gateways: Vec<IpAddr>,
    /// Whether connections to the host's own addresses are left to the kernel, to be spliced later.
    pub splice: bool,
    /// The congestion control of a socket that chooses none.
    pub congestion: Congestion,
    /// How often a rate is set anew. Without it, every two of the flow's round trips.
    pub control_interval: Option<Duration>,
    /// The rules and limits at the start. The accounts have those that are in force.
    pub policy: Policy,
    /// How much there is for all users together.
    pub capacity: Capacity,
    /// How many bytes of payload all connections may hold before their buffers shrink.
    pub buffer_memory: u64,
    /// How many cores there are and when each is used. Without it there is one, which is not measured.
    pub scaling: Option<Scaling>,
    /// The user that the service runs as.
    pub owner: u32,
    /// Random bytes, from which sequence numbers, ports and timestamps are derived.
    pub secret: [u8; 16],
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mac: Mac::default(),
            mtu: 1500,
            addresses: Vec::new(),
            gateways: Vec::new(),
            splice: true,
            congestion: Congestion::default(),
            control_interval: None,
            policy: Policy::default(),
            capacity: Capacity::new(1 << 16),
            buffer_memory: 1 << 30,
            scaling: None,
            owner: 0,
            secret: [0; 16],
        }
    }
}

impl Config {
    pub(crate) fn first_core(&self) -> Core {
        let Self { mac, congestion, control_interval, .. } = *self;
        let settings =
            Settings { mac, timestamp_offset: self.keyed_hash("timestamps"), congestion, control_interval };
        Core::new(settings, self.scaling.as_ref().map_or(0, |scaling| scaling.queues))
    }

    /// A hash that nobody can predict without the secret.
    pub(crate) fn keyed_hash(&self, value: impl Hash) -> u32 {
        let mut hasher = SipHasher13::new_with_key(&self.secret);
        value.hash(&mut hasher);
        u32::try_from(hasher.finish() >> 32).unwrap_or_default()
    }
}

/// How a service uses several cores.
#[derive(Clone, Debug, PartialEq)]
pub struct Scaling {
    /// How many there are.
    pub cores: NonZeroU8,
    /// How many queues they share, each with its shard. With none, the slow path's thread is the one core.
    pub queues: u8,
    /// One is added when less than this much of a core is idle.
    pub add_below: f64,
    /// One is removed when more than this many are.
    pub remove_above: f64,
    /// One is also added when work keeps waiting this long.
    pub delay: Duration,
    /// The speeds that the cores can be set to, from the slowest up, in any unit. It may be empty.
    pub speeds: Vec<u32>,
    /// For tests: queues move at random and without pause while there is any traffic.
    pub shuffle: bool,
}

impl Scaling {
    /// The thresholds of the TAS paper.
    pub fn new(cores: NonZeroU8, queues: u8) -> Self {
        let delay = Duration::from_micros(300);
        Self { cores, queues, add_below: 0.2, remove_above: 1.25, delay, speeds: Vec::new(), shuffle: false }
    }
}
