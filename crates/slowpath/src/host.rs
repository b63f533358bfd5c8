//! What the slow path needs from the machine that it runs on.

use std::net::SocketAddr;
use std::sync::Arc;

use tasio_dataplane::Notifier;
use tasio_fastpath::Instant;
use tasio_queues::{AcceptQueue, Arena, ArenaId, ClientId, Shared, WaiterId};
use tasio_wire::{Ip, IpEndpoint};

/// Names a listener. A service never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId(pub(crate) u64);

/// What the kernel says about a listening socket that a client has shown.
#[derive(Clone, Copy, Debug)]
pub struct ListenRequest {
    /// The socket's cookie.
    pub cookie: u64,
    /// What it is bound to.
    pub address: SocketAddr,
    /// `IPV6_V6ONLY`.
    pub ipv6_only: bool,
    /// Its backlog.
    pub backlog: u32,
}

impl ListenRequest {
    /// A socket keeps its cookie when it is shut down, and may then listen for something else.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        (self.cookie, self.address, self.ipv6_only) == (other.cookie, other.address, other.ipv6_only)
    }
}

/// What has become of a listening kernel socket since a client showed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerStatus {
    /// It listens as it did.
    Listening,
    /// It has been bound to one interface, which leaves its port free on the others.
    BoundToDevice,
    /// It has been closed or shut down, or listens for something else.
    Gone,
}

/// The machine: its kernel's network state, its memory, and its clients.
pub trait Host: Notifier {
    /// Whether the kernel has this address.
    fn is_local(&self, ip: Ip) -> bool;

    /// Whether one of the kernel's IPsec policies covers what is sent to this peer.
    fn needs_ipsec(&mut self, remote: IpEndpoint) -> bool;

    /// Makes an arena that can be granted to clients under this name.
    fn create_arena(&mut self, id: ArenaId) -> Option<Arc<Arena>>;

    /// Forgets an arena.
    fn drop_arena(&mut self, id: ArenaId);

    /// Makes an accept queue that can be granted to clients under this name.
    fn create_accept_queue(&mut self, id: ListenerId) -> Option<Shared<AcceptQueue>>;

    /// Forgets an accept queue.
    fn drop_accept_queue(&mut self, id: ListenerId);

    /// Whether any process still has, or is being sent, the exported kernel socket with this cookie.
    fn is_open(&mut self, cookie: u64) -> bool;

    /// Whether [`Self::status`] can ever tell.
    fn sees_listeners(&self) -> bool;

    /// What has become of a kernel listener since it was `shown`, if the kernel can tell just now.
    fn status(&mut self, listener: &ListenRequest, shown: Instant, now: Instant) -> Option<ListenerStatus>;

    /// The client that a waiter belongs to.
    fn owner(&self, waiter: WaiterId) -> Option<ClientId>;

    /// Cuts off a client that broke the protocol. Its end comes back as any client's does.
    fn evict(&mut self, client: ClientId, reason: &'static str);
}
