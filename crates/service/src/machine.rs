//! The real machine, as the slow path's [`Host`].

use std::os::fd::OwnedFd;
use std::sync::Arc;

use foldhash::HashMap;
use tasio_dataplane::{Marked, Notifier};
use tasio_fastpath::Instant;
use tasio_nic::{Claim, Device};
use tasio_queues::{AcceptQueue, Arena, ArenaId, Change, ClientId, Shared, WaiterId, Watch};
use tasio_slowpath::{Host, ListenRequest, ListenerId, ListenerStatus, Route, Steering};
use tasio_wire::{Ip, Mac};

use crate::exported_sockets::ExportedSockets;
use crate::kernel_socket::reserve_port;
use crate::netlink::{self, KernelListeners, Netlink};
use crate::waiters::Waiters;

pub(crate) struct Machine {
    pub(crate) netlink: Netlink,
    /// The interface that the device shares with the kernel.
    pub(crate) interface: Option<u32>,
    /// Changes of steering that the device has yet to hear of, with whether each is a claim. The
    /// device is busy while it lends frames, so it is told afterwards, and before anything is sent.
    pub(crate) steering: Vec<(Steering, bool)>,
    pub(crate) arenas: HashMap<ArenaId, OwnedFd>,
    pub(crate) accept_queues: HashMap<ListenerId, OwnedFd>,
    pub(crate) waiters: Waiters,
    pub(crate) exported: ExportedSockets,
    pub(crate) to_evict: Vec<(ClientId, &'static str)>,
    listeners: Option<KernelListeners>,
    reserved_ports: HashMap<u16, OwnedFd>,
}

impl Machine {
    pub(crate) fn new(netlink: Netlink, interface: Option<u32>) -> Self {
        Self {
            netlink,
            interface,
            steering: Vec::new(),
            arenas: HashMap::default(),
            accept_queues: HashMap::default(),
            waiters: Waiters::default(),
            exported: ExportedSockets::default(),
            to_evict: Vec::new(),
            listeners: KernelListeners::open().inspect_err(warn_of_no_sock_diag).ok(),
            reserved_ports: HashMap::default(),
        }
    }

    /// Tells the device which traffic to take.
    #[inline]
    pub(crate) fn apply_steering(&mut self, device: &mut dyn Device) {
        for (steering, wanted) in self.steering.drain(..) {
            let claim = match steering {
                Steering::Listener(ip, port) => Claim::Listener { ip, port },
                Steering::Flow(tuple) => Claim::Flow(tuple),
            };
            if !wanted {
                device.release(claim);
            } else if let Err(error) = device.claim(claim) {
                tracing::warn!("{error}");
            }
        }
    }
}

fn warn_of_no_sock_diag(error: &std::io::Error) {
    tracing::warn!(
        "cannot list the kernel's sockets, so nothing is spliced, and a client could keep a port that it has \
         closed: {error} (load the tcp_diag module)"
    );
}

impl Notifier for Machine {
    #[inline]
    fn mark(&mut self, owner: ClientId, watch: Watch, change: Change) -> Marked {
        self.waiters.mark(owner, watch, change)
    }
}

impl Host for Machine {
    fn is_local(&self, ip: Ip) -> bool {
        // All of 127/8 is local, but only while the loopback interface has its address.
        let loopback = ip.v4().is_some_and(|ip| ip.is_loopback());
        let matches = |held: Ip| held == ip || loopback && held.v4().is_some_and(|held| held.is_loopback());
        !ip.is_scoped() && self.netlink.addresses().iter().any(|address| matches(address.ip))
    }

    fn route(&mut self, from: Option<Ip>, destination: Ip) -> Option<Route> {
        let shared = self.interface?;
        let netlink::Route { interface, source, next_hop, mtu } = self.netlink.route(from, destination)?;
        let is_usable = interface == shared && (from.is_some() || source.is_routable());
        is_usable.then_some(Route { source, next_hop, mtu: mtu.try_into().unwrap_or(u16::MAX) })
    }

    fn use_neighbour(&mut self, ip: Ip) -> Option<Mac> {
        if let Err(error) = self.netlink.use_neighbour(self.interface?, ip) {
            tracing::debug!("cannot refresh the neighbour {ip}: {error}");
        }
        self.netlink.neighbour(self.interface?, ip)
    }

    fn reserve_port(&mut self) -> Option<u16> {
        let (port, socket) = reserve_port()?;
        self.reserved_ports.insert(port, socket);
        Some(port)
    }

    fn release_port(&mut self, port: u16) {
        self.reserved_ports.remove(&port);
    }

    fn steer(&mut self, steering: Steering) -> bool {
        self.steering.extend(self.interface.map(|_| (steering, true)));
        self.interface.is_some()
    }

    fn unsteer(&mut self, steering: Steering) {
        self.steering.push((steering, false));
    }

    fn create_arena(&mut self, id: ArenaId) -> Option<Arc<Arena>> {
        let (arena, fd) = Arena::create().ok()?;
        self.arenas.insert(id, fd);
        Some(Arc::new(arena))
    }

    fn drop_arena(&mut self, id: ArenaId) {
        self.arenas.remove(&id);
    }

    fn create_accept_queue(&mut self, id: ListenerId) -> Option<Shared<AcceptQueue>> {
        let (accept_queue, fd) = Shared::create("tasio-accept-queue").ok()?;
        self.accept_queues.insert(id, fd);
        Some(accept_queue)
    }

    fn drop_accept_queue(&mut self, id: ListenerId) {
        self.accept_queues.remove(&id);
    }

    fn is_open(&mut self, cookie: u64) -> bool {
        self.exported.is_open(cookie)
    }

    fn sees_listeners(&self) -> bool {
        self.listeners.is_some()
    }

    fn status(&mut self, listener: &ListenRequest, shown: Instant, now: Instant) -> Option<ListenerStatus> {
        self.listeners.as_mut()?.status(listener, shown, now)
    }

    #[inline]
    fn owner(&self, waiter: WaiterId) -> Option<ClientId> {
        self.waiters.owner(waiter)
    }

    fn evict(&mut self, client: ClientId, reason: &'static str) {
        self.to_evict.push((client, reason));
    }
}
