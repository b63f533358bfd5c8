//! A machine that only keeps notes.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tasio_dataplane::{Marked, Notifier};
use tasio_fastpath::Instant;
use tasio_queues::{AcceptQueue, Arena, ArenaId, Change, ClientId, Handle, Shared, WaiterId, Watch};
use tasio_slowpath::{Host, ListenRequest, ListenerId, ListenerStatus};
use tasio_wire::{Ip, IpEndpoint};

/// What the slow path has asked of its machine.
#[derive(Default)]
pub struct FakeHost {
    /// The kernel's address on the device, if the service shares it.
    pub address: Option<Ip>,
    /// The peers that an IPsec policy covers.
    pub ipsec_peers: Vec<IpEndpoint>,
    /// The arenas that exist.
    pub arenas: HashMap<ArenaId, Arc<Arena>>,
    /// Their descriptors, which a client is granted.
    pub arena_files: HashMap<ArenaId, OwnedFd>,
    /// The accept queues that exist.
    pub accept_queues: HashMap<ListenerId, OwnedFd>,
    /// The exported sockets that some process still has.
    pub open_cookies: HashSet<u64>,
    /// What the kernel says of its listeners, by cookie, if it can be asked.
    pub listener_statuses: Option<HashMap<u64, ListenerStatus>>,
    /// What waiters have been told.
    pub marks: Vec<(Watch, Change)>,
    /// The clients to cut off.
    pub evicted: Vec<ClientId>,
}

/// Each client has one waiter, with its own number.
pub fn watch(client: ClientId, handle: Handle) -> Watch {
    Watch { waiter: WaiterId(client), handle, exclusive: false }
}

impl Notifier for FakeHost {
    fn mark(&mut self, owner: ClientId, watch: Watch, change: Change) -> Marked {
        if watch.waiter.0 != owner {
            return Marked::Refused;
        }
        self.marks.push((watch, change));
        Marked::Awake
    }
}

impl Host for FakeHost {
    fn is_local(&self, ip: Ip) -> bool {
        IpAddr::from(ip).is_loopback() || self.address == Some(ip)
    }

    fn needs_ipsec(&mut self, remote: IpEndpoint) -> bool {
        self.ipsec_peers.contains(&remote)
    }

    fn create_arena(&mut self, id: ArenaId) -> Option<Arc<Arena>> {
        let (arena, file) = Arena::create().unwrap();
        self.arena_files.insert(id, file);
        Some(self.arenas.entry(id).or_insert(Arc::new(arena)).clone())
    }

    fn drop_arena(&mut self, id: ArenaId) {
        assert!(self.arenas.remove(&id).is_some());
        self.arena_files.remove(&id);
    }

    fn create_accept_queue(&mut self, id: ListenerId) -> Option<Shared<AcceptQueue>> {
        let (accept_queue, fd) = Shared::create("accept_queue").unwrap();
        self.accept_queues.insert(id, fd);
        Some(accept_queue)
    }

    fn drop_accept_queue(&mut self, id: ListenerId) {
        assert!(self.accept_queues.remove(&id).is_some());
    }

    fn is_open(&mut self, cookie: u64) -> bool {
        self.open_cookies.contains(&cookie)
    }

    fn sees_listeners(&self) -> bool {
        self.listener_statuses.is_some()
    }

    fn status(&mut self, listener: &ListenRequest, _: Instant, _: Instant) -> Option<ListenerStatus> {
        self.listener_statuses.as_ref()?.get(&listener.cookie).copied()
    }

    fn owner(&self, waiter: WaiterId) -> Option<ClientId> {
        Some(waiter.0)
    }

    fn evict(&mut self, client: ClientId, _: &'static str) {
        self.evicted.push(client);
    }
}
