//! A service's settings, which but for the policy stay the same for its life.

use std::net::IpAddr;
use std::time::Duration;

use tasio_queues::Congestion;
use tasio_wire::Mac;

use crate::{Capacity, OwnedAddress, Policy, Scaling};

/// The slow path's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// The device's hardware address.
    pub mac: Mac,
    /// The device's MTU.
    pub mtu: u16,
    /// The addresses that the service owns. With none, it shares the host's.
    pub addresses: Vec<OwnedAddress>,
    /// The routers through which owned addresses reach other networks: at most one of each family.
    pub gateways: Vec<IpAddr>,
    /// Whether two clients of one user are joined directly.
    pub splice: bool,
    /// The congestion control of a socket that chooses none.
    pub congestion: Congestion,
    /// How often a rate is set anew. Without it, every two of the flow's round trips.
    pub control_interval: Option<Duration>,
    /// Which connections are allowed, and how much each user may have.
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
