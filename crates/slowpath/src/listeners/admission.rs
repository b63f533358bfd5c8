//! A connection's way into an accept queue: room for its handshake, and then for its socket.

use tasio_dataplane::TcbId;
use tasio_fastpath::Instant;
use tasio_queues::{AcceptQueue, Change, Offer, Place};

use super::Listeners;
use crate::accounts::{Charge, Resource};
use crate::env::Env;
use crate::host::{Host, ListenerId};
use crate::timers::SocketId;

/// A listener may have this many handshakes under way, however small its backlog.
const MIN_HANDSHAKES: u32 = 1024;

impl Listeners {
    pub(crate) fn begin_handshake(&mut self, id: ListenerId, tcb: TcbId, charge: Charge) {
        self.get_mut(id).handshakes.insert(tcb, charge);
    }

    /// The listener may be gone already, since its handshakes are reset after it closes.
    pub(crate) fn end_handshake(&mut self, id: ListenerId, tcb: TcbId) {
        self.all.entry(id).and_modify(|listener| _ = listener.handshakes.remove(&tcb));
    }

    pub(crate) fn expect_cookies(&mut self, id: ListenerId, until: Instant) {
        self.get_mut(id).cookies_until = until;
    }

    pub(crate) fn expects_cookies(&self, id: ListenerId, now: Instant) -> bool {
        now < self.get(id).cookies_until
    }

    /// Whether one more connection may wait for `accept`. Linux lets in one more than the backlog.
    pub(crate) fn has_room(&self, env: &Env<impl Host>, id: ListenerId) -> bool {
        let listener = self.get(id);
        let needs = [Resource::Connections, Resource::Unaccepted, Resource::Handles];
        listener.waiting <= listener.kernel.backlog
            && listener.offers.len() < AcceptQueue::CAPACITY as usize
            && needs.into_iter().all(|resource| env.accounts.affords(&listener.account, resource, 1))
    }

    /// Pays for remembering one more handshake, unless the listener or the service has too many.
    pub(crate) fn charge_handshake(&self, env: &Env<impl Host>, id: ListenerId) -> Option<Charge> {
        let listener = self.get(id);
        let has_room = listener.handshakes.len() < listener.kernel.backlog.max(MIN_HANDSHAKES) as usize;
        has_room.then(|| env.accounts.charge(&listener.account, Resource::Handshakes, 1))?
    }

    /// Puts a connection in a listener's accept queue, which has room for it.
    pub(crate) fn offer(&mut self, host: &mut impl Host, id: ListenerId, socket: SocketId, place: Place) {
        let listener = self.get_mut(id);
        let ticket = listener.first.wrapping_add(listener.offers.len().try_into().unwrap_or_default());
        listener.offers.push_back(Some((socket, listener.account.overdraw(Resource::Unaccepted, 1))));
        listener.waiting += 1;
        listener.accept_queue.offer(Offer { ticket, place });
        let mark = |watch| listener.holders.mark(host, watch, Change::READABLE);
        listener.accept_queue.watchers().notify(Change::READABLE, mark);
    }
}
