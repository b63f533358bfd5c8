//! All the listeners at once: showing them, and closing them to new connections.

use std::net::SocketAddr;

use tasio_queues::ClientId;

use super::Listeners;
use crate::env::Env;
use crate::host::Host;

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

impl Listeners {
    /// Every listener, in no order.
    pub(crate) fn listings(&self, is_draining: bool) -> impl Iterator<Item = Listing> {
        self.all.values().filter(|listener| !listener.shut).map(move |listener| Listing {
            user: listener.account.user,
            holder: listener.holders.iter().next(),
            address: listener.kernel.address,
            is_accelerated: listener.is_accepting() && !is_draining,
            waiting: listener.waiting,
        })
    }

    /// Leaves all new connections to the kernel from now on. Those that are open carry on.
    pub(crate) fn begin_draining(&mut self, env: &mut Env<impl Host>) {
        env.is_draining = true;
        for id in Vec::from_iter(self.all.keys().copied()) {
            self.update_steering(env, id);
        }
    }
}
