//! All the listeners at once: showing them, and closing them to new connections.

use std::net::SocketAddr;

use tasio_queues::ClientId;

use crate::{Host, SlowPath};

/// One listener.
#[derive(Clone, Copy, Debug)]
pub struct Listing {
    /// Whose it is.
    pub user: u32,
    /// The oldest client that holds it.
    pub holder: Option<ClientId>,
    /// What it is bound to.
    pub address: SocketAddr,
    /// Whether new connections come to it, and not to the kernel's.
    pub is_accelerated: bool,
    /// How many connections wait for `accept`.
    pub waiting: u32,
}

impl<H: Host> SlowPath<H> {
    /// Every listener, in no order.
    pub fn listings(&self) -> impl Iterator<Item = Listing> {
        self.listeners.all.values().filter(|listener| !listener.shut).map(|listener| Listing {
            user: listener.account.user,
            holder: listener.holders.iter().next(),
            address: listener.kernel.address,
            is_accelerated: listener.is_attended() && !self.is_draining,
            waiting: listener.waiting,
        })
    }

    /// Leaves all new connections to the kernel from now on. Those that are open carry on.
    pub fn begin_draining(&mut self) {
        self.is_draining = true;
        for id in Vec::from_iter(self.listeners.all.keys().copied()) {
            self.update_steering(id);
        }
    }
}
