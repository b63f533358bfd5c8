//! A connection's way to a listener's accept queue: the rules, the handshake's place, and a seat.

use tasio_fastpath::Instant;
use tasio_queues::control::Refusal;
use tasio_queues::{AcceptQueue, Change, Offer};
use tasio_wire::FourTuple;

use super::{ListenerId, Listeners};
use crate::clients::arenas::Owner;
use crate::clients::sockets::Peer;
use crate::clients::{SocketId, mark_if_held};
use crate::tcp::TcbId;
use crate::{Charge, Direction, Host, Resource, SlowPath};

/// A listener may have this many handshakes under way, however small its backlog.
const MIN_HANDSHAKES: u32 = 1024;

impl Listeners {
    pub(crate) fn begin_handshake(&mut self, id: ListenerId, tcb: TcbId, charge: Charge) {
        self.get_mut(id).handshakes.insert(tcb, charge);
    }

    pub(crate) fn end_handshake(&mut self, id: ListenerId, tcb: TcbId) {
        self.get_mut(id).handshakes.remove(&tcb);
    }

    pub(crate) fn expect_cookies(&mut self, id: ListenerId, until: Instant) {
        self.get_mut(id).cookies_until = until;
    }

    pub(crate) fn expects_cookies(&self, id: ListenerId, now: Instant) -> bool {
        now < self.get(id).cookies_until
    }

    /// Notes whether a connection needs its listener's port to be steered here.
    pub(crate) fn set_steered_by_port(&mut self, port: u16, tcb: TcbId, on: bool) {
        if on {
            self.steered_by_port.insert((port, tcb));
        } else {
            self.steered_by_port.remove(&(port, tcb));
        }
    }

    /// Gives, and forgets, a connection that needs this port to be steered here.
    pub(crate) fn take_steered_by_port(&mut self, port: u16) -> Option<TcbId> {
        let first = *self.steered_by_port.range((port, TcbId::default())..).next()?;
        (first.0 == port && self.steered_by_port.remove(&first)).then_some(first.1)
    }
}

impl<H: Host> SlowPath<H> {
    /// Whether the rules let a peer make this connection to a listener of `user`.
    pub(crate) fn lets_in(&self, tuple: &FourTuple, user: u32) -> bool {
        self.config.policy.allows(Direction::In, tuple.remote.ip, tuple.local.port, user)
    }

    /// Whether one more connection may wait for `accept`. Linux lets in one more than the backlog.
    pub(crate) fn has_room(&self, id: ListenerId) -> bool {
        let listener = self.listeners.get(id);
        let needs = [Resource::Connections, Resource::Unaccepted, Resource::Handles];
        listener.waiting <= listener.kernel.backlog
            && listener.offers.len() < AcceptQueue::CAPACITY as usize
            && needs.into_iter().all(|resource| self.affords(&listener.account, resource, 1))
    }

    /// Pays for remembering one more handshake, unless the listener or the service has too many.
    pub(crate) fn charge_handshake(&self, id: ListenerId) -> Option<Charge> {
        let listener = self.listeners.get(id);
        let has_room = listener.handshakes.len() < listener.kernel.backlog.max(MIN_HANDSHAKES) as usize;
        has_room.then(|| self.charge(&listener.account, Resource::Handshakes, 1))?
    }

    /// Makes the socket for a connection whose handshake has just finished.
    pub(crate) fn seat_connection(
        &mut self,
        id: ListenerId,
        tcb: TcbId,
        tuple: &FourTuple,
    ) -> Result<SocketId, Refusal> {
        if !self.has_room(id) {
            return Err(Refusal::Backlog);
        }
        let charge = self.charge_connection(self.listeners.account(id))?;
        let (end, place) = self.take_slot(Owner { listener: Some(id), client: None }, charge.account())?;
        end.endpoint().options.inherit(self.listeners.options(id));
        end.endpoint().set_addresses(tuple.local.into(), tuple.remote.into());
        end.apply_buffer_sizes();
        let socket = self.insert_socket(end, place, charge);
        self.socket_mut(socket).peer = Peer::Opening(tcb);
        Ok(socket)
    }

    /// Puts a connection in a listener's accept queue, which has room for it.
    pub(crate) fn offer(&mut self, id: ListenerId, socket: SocketId) {
        let (place, listener) = (self.socket(socket).place, self.listeners.get_mut(id));
        let ticket = listener.first.wrapping_add(listener.offers.len().try_into().unwrap_or_default());
        listener.offers.push_back(Some((socket, listener.account.overdraw(Resource::Unaccepted, 1))));
        listener.waiting += 1;
        listener.accept_queue.offer(Offer { ticket, place });
        listener.accept_queue.watchers().notify(Change::READABLE, |watch| {
            mark_if_held(&mut self.host, &listener.holders, watch, Change::READABLE)
        });
    }
}
