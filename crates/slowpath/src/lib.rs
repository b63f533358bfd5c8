//! The slow path: every decision that is not made per packet.
//!
//! - `tcp` opens connections, and keeps their names until TIME-WAIT is over.
//! - `flows` has them while they are established, around a fast path, and `cores` one of those a thread.
//! - `clients` knows who holds which socket, and ends a connection when nobody does.
//! - `policy` is what the operator allows, and `accounts` what each user holds.
//! - `congestion` turns the fast path's feedback into limits.
//! - `neighbours` finds next hops, and answers for the addresses that the service owns.
//!
//! Like the fast path it reads no clock and opens nothing. What it needs from the machine it asks
//! of a [`Host`], which tests replace.

mod accounts;
mod clients;
mod config;
mod congestion;
mod cores;
mod counters;
mod dispatch;
mod flows;
mod host;
mod neighbours;
mod outbox;
mod policy;
mod tcp;
mod throttle;
mod timers;

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;
use tasio_fastpath::{Instant, SharedRate};
use tasio_queues::ClientId;
use tasio_queues::control::ConnectionInfo;
use tasio_wire::FourTuple;

pub use accounts::{Account, Capacity, Charge, Resource};
pub use clients::{Entry, ListenRequest, ListenerId, Listing, Page};
pub use config::Config;
pub use cores::{Allotment, Core, Parcel, Scaling, Usage};
pub use counters::{Counters, Inventory};
pub use host::{Bells, Host, OwnedAddress, Route, Standing, Steering};
pub use policy::{Direction, Limits, Policy, Rule};

use clients::{Arenas, Census, Client, Listeners, Socket, SocketId};
use tcp::{Ports, Tcb, TcbId};

/// The MTU between two clients of one service.
pub const LOOPBACK_MTU: u16 = 16_384;

/// The slow path, and the first of the cores that it steers.
pub struct SlowPath<H> {
    /// The machine.
    pub host: H,
    core: Core,
    cores: cores::Cores,
    config: Config,
    now: Instant,
    timers: timers::Timers<timers::Timer, 2>,
    counters: Counters,
    accounts: accounts::Accounts,
    resets: throttle::Throttle,

    tcbs: Slab<Tcb>,
    /// Peers choose these keys, so the hash is the standard library's: SipHash, with a secret key.
    by_tuple: std::collections::HashMap<FourTuple, TcbId>,
    /// The rates of the users who have a limit.
    shared_rates: HashMap<u32, Arc<SharedRate>>,
    ports: Ports,
    neighbours: neighbours::Neighbours,

    clients: HashMap<ClientId, Client>,
    sockets: Slab<Socket>,
    /// The connections that may be held where no holder record follows, by kernel socket.
    exported: HashMap<u64, SocketId>,
    /// Figures that have come from a core, for clients that wait for them.
    infos: VecDeque<(ClientId, ConnectionInfo)>,
    census: Census,
    listeners: Listeners,
    is_draining: bool,
    arenas: Arenas,
}

impl<H: Host> SlowPath<H> {
    /// A service with no clients.
    pub fn new(config: Config, host: H) -> Self {
        let (cores, core) = cores::Cores::new(&config);
        Self {
            host,
            core,
            cores,
            config,
            now: Instant::default(),
            timers: timers::Timers::new(),
            counters: Counters::default(),
            accounts: accounts::Accounts::default(),
            resets: throttle::Throttle::default(),
            tcbs: Slab::new(),
            by_tuple: std::collections::HashMap::new(),
            shared_rates: HashMap::default(),
            ports: Ports::default(),
            neighbours: neighbours::Neighbours::default(),
            clients: HashMap::default(),
            sockets: Slab::new(),
            exported: HashMap::default(),
            infos: VecDeque::new(),
            census: Census::default(),
            listeners: Listeners::default(),
            is_draining: false,
            arenas: Arenas::default(),
        }
    }

    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Replaces the rules and the limits.
    pub fn set_policy(&mut self, policy: Policy) {
        self.shared_rates.iter().for_each(|(&user, rate)| rate.set(policy.limits_of(user).bandwidth));
        self.config.policy = policy;
    }
}
