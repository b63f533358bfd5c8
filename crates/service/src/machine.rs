//! The real machine, as the slow path's [`Host`].

use std::os::fd::OwnedFd;
use std::sync::Arc;

use foldhash::HashMap;
use tasio_dataplane::{Marked, Notifier};
use tasio_fastpath::Instant;

use tasio_queues::{AcceptQueue, Arena, ArenaId, Change, ClientId, Shared, WaiterId, Watch};
use tasio_slowpath::{Host, ListenRequest, ListenerId, ListenerStatus};
use tasio_wire::{Ip, IpEndpoint};

use crate::exported_sockets::ExportedSockets;

use crate::netlink::{Ipsec, KernelListeners, Netlink};
use crate::waiters::Waiters;

pub(crate) struct Machine {
    pub(crate) netlink: Netlink,
    /// It is missing if the service has no device, or cannot read the policies.
    pub(crate) ipsec: Option<Ipsec>,
    pub(crate) arenas: HashMap<ArenaId, OwnedFd>,
    pub(crate) accept_queues: HashMap<ListenerId, OwnedFd>,
    pub(crate) waiters: Waiters,
    pub(crate) exported: ExportedSockets,
    pub(crate) to_evict: Vec<(ClientId, &'static str)>,
    listeners: Option<KernelListeners>,
}

impl Machine {
    pub(crate) fn new(netlink: Netlink, ipsec: Option<Ipsec>) -> Self {
        Self {
            netlink,
            ipsec,
            arenas: HashMap::default(),
            accept_queues: HashMap::default(),
            waiters: Waiters::default(),
            exported: ExportedSockets::default(),
            to_evict: Vec::new(),
            listeners: KernelListeners::open().inspect_err(warn_of_no_sock_diag).ok(),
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

    fn needs_ipsec(&mut self, remote: IpEndpoint) -> bool {
        self.ipsec.as_mut().is_some_and(|ipsec| {
            // A policy that was added just before the `connect` must count.
            ipsec.take_change();
            ipsec.covers(None, remote)
        })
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
