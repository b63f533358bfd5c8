//! A connection's end that clients hold, and what happens when the last of them lets go.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tasio_fastpath::Instant;
use tasio_queues::control::{ConnectionInfo, Refusal};
use tasio_queues::{Change, ClientId, Cursor, End, Handle, Place, SocketOption, State};
use tasio_wire::FourTuple;

use super::{Held, Holders, mark_if_held};
use crate::flows::{self, Asker, FlowKey, Order};
use crate::tcp::TcbId;
use crate::timers::Timer;
use crate::{Account, Charge, Host, LOOPBACK_MTU, Resource, SlowPath};

/// How long a cork may hold data back, as on Linux.
const CORK_LIMIT: Duration = Duration::from_millis(200);

/// How often, at most, a spliced writer with a timeout is looked at.
const MIN_STALL_CHECK: Duration = Duration::from_millis(100);

/// The kernel does not say when an exported socket closes, so it is asked, ever less often.
const FIRST_ASKING: Duration = Duration::from_micros(500);
const SLOWEST_ASKING: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SocketId(usize);

/// What is at a socket's other end.
#[derive(Clone, Copy)]
pub(super) enum Peer {
    Opening(TcbId),
    Flow(FlowKey),
    /// The two ends are freed together. The tuple is the connecting end's.
    Spliced(SocketId, FourTuple),
    /// TCP has finished with it, or has yet to start.
    None,
}

pub(crate) struct Socket {
    pub(crate) end: End,
    pub(super) holders: Holders,
    pub(super) place: Place,
    pub(super) peer: Peer,
    /// Its kernel socket's cookie if it has exported, and the wait before asking after that again.
    export: Option<(u64, Duration)>,
    /// Where a spliced reader has stopped, and since when its writer has been held up there.
    stall: Option<(Cursor, Instant)>,
    pub(super) closed: bool,
    /// It counts against whoever connected or listened, wherever it has been passed since.
    charge: Charge,
    /// For being an export, and once it is closed an orphan.
    surcharge: Option<Charge>,
}

impl Socket {
    pub(crate) fn account(&self) -> &Arc<Account> {
        self.charge.account()
    }

    #[inline]
    pub(super) fn flow(&self) -> Option<FlowKey> {
        match self.peer {
            Peer::Flow(key) => Some(key),
            _ => None,
        }
    }

    pub(super) fn partner(&self) -> Option<SocketId> {
        match self.peer {
            Peer::Spliced(partner, _) => Some(partner),
            _ => None,
        }
    }

    /// The figures of `TCP_INFO`, unless a flow has them.
    pub(super) fn info_without_flow(&self) -> ConnectionInfo {
        let Self { end, peer, .. } = self;
        if let Peer::Opening(_) = peer {
            return ConnectionInfo { state: flows::State::SynSent as u8, ..ConnectionInfo::default() };
        }
        let spliced = matches!(peer, Peer::Spliced(..)) && !end.endpoint().state().contains(State::ABORTED);
        let (sent_fin, received_fin) = (end.outgoing().is_finished(), end.incoming().is_finished());
        ConnectionInfo {
            state: flows::State::without_tcb(spliced, sent_fin, received_fin) as u8,
            mss: LOOPBACK_MTU.into(),
            congestion_window: end.outgoing().limit(),
            ..ConnectionInfo::default()
        }
    }
}

impl<H: Host> SlowPath<H> {
    #[inline]
    pub(crate) fn socket(&self, id: SocketId) -> &Socket {
        &self.sockets[id.0]
    }

    /// The socket at this place in the table, if there is one.
    pub(super) fn socket_at(&self, place: u32) -> Option<SocketId> {
        self.sockets.contains(place as usize).then_some(SocketId(place as usize))
    }

    pub(crate) fn socket_mut(&mut self, id: SocketId) -> &mut Socket {
        &mut self.sockets[id.0]
    }

    pub(super) fn insert_socket(&mut self, end: End, place: Place, charge: Charge) -> SocketId {
        let socket = Socket {
            end,
            holders: Holders::default(),
            place,
            peer: Peer::None,
            export: None,
            stall: None,
            closed: false,
            charge,
            surcharge: None,
        };
        let id = SocketId(self.sockets.insert(socket));
        self.arenas.seat(place, id);
        id
    }

    /// The socket's handshake is done.
    pub(crate) fn attach_flow(&mut self, id: SocketId, key: FlowKey) {
        self.socket_mut(id).peer = Peer::Flow(key);
        self.name_holder(id);
    }

    /// Tells the socket's flow whose watches it may pass changes to by itself. The oldest holder is
    /// the likeliest to be using it, since a parent closes what it leaves to a child.
    pub(super) fn name_holder(&mut self, id: SocketId) {
        if let Socket { peer: Peer::Flow(key), ref holders, .. } = *self.socket(id) {
            let oldest = holders.iter().next();
            self.order(key, Order::Holder(oldest));
        }
    }

    /// Tells a socket's holders of a change.
    #[inline]
    pub(crate) fn signal(&mut self, id: SocketId, change: Change) {
        let socket = &self.sockets[id.0];
        socket
            .end
            .endpoint()
            .signal(change, |watch| mark_if_held(&mut self.host, &socket.holders, watch, change));
    }

    /// Tells a socket's other end of a change.
    #[inline]
    pub(super) fn kick(&mut self, id: SocketId, change: Change) {
        match *self.socket(id) {
            Socket { peer: Peer::Flow(key), .. } => self.order(key, Order::Kick(change)),
            Socket { peer: Peer::Spliced(partner, _), .. } => self.signal(partner, change),
            _ => {}
        }
    }

    /// Makes up for a kick that came before the service knew the socket's handle.
    pub(super) fn kick_if_written(&mut self, id: SocketId) {
        let (outgoing, incoming) = (self.socket(id).end.outgoing(), self.socket(id).end.incoming());
        let mut change = Change::empty();
        change.set(Change::READABLE, outgoing.written().position() != 0 || outgoing.is_finished());
        // Only a writer that has filled a good part of the stream can be waiting for room.
        let was_full =
            self.socket(id).partner().is_some() || incoming.written().position() >= incoming.limit() / 4;
        change.set(Change::WRITABLE, was_full && incoming.released().position() != 0);
        if !change.is_empty() {
            self.kick(id, change);
        }
    }

    /// Makes up for a signal that may have been lost, if the socket shows that there could have been
    /// one. Signals skip a client whose accept the service has yet to hear of, and a spliced peer
    /// can die between a change and its signal.
    pub(super) fn signal_if_changed(&mut self, id: SocketId) {
        let end = &self.socket(id).end;
        let ended = end.incoming().is_finished()
            || end.endpoint().state().intersects(State::ABORTED | State::PEER_READ_CLOSED);
        let mut change = Change::empty();
        change.set(Change::READABLE, ended || end.incoming().readable() != 0);
        change.set(Change::WRITABLE, ended || end.outgoing().released() != Cursor::default());
        if !change.is_empty() {
            self.signal(id, change);
        }
    }

    pub(super) fn start_cork_timer(&mut self, id: SocketId) {
        self.timers.start(Timer::Uncork(id), self.now + CORK_LIMIT);
    }

    pub(crate) fn uncork(&mut self, id: SocketId) {
        let outgoing = self.socket(id).end.outgoing();
        let flushed = outgoing.flush();
        // A write that raced the flush saw data held back already, and so asked for no timer.
        if outgoing.staged() != outgoing.written() {
            self.start_cork_timer(id);
        }
        if flushed {
            self.kick(id, Change::READABLE);
        }
    }

    pub(super) fn apply_options(&mut self, id: SocketId) {
        match self.socket(id).peer {
            Peer::Flow(key) => self.order(key, Order::Options),
            Peer::Spliced(..) => self.check_stall(id),
            Peer::Opening(_) | Peer::None => {}
        }
    }

    /// `TCP_USER_TIMEOUT` for a spliced writer, whose reader may stop as a TCP peer's window shuts.
    pub(crate) fn check_stall(&mut self, id: SocketId) {
        let (now, socket) = (self.now, &mut self.sockets[id.0]);
        let open = !socket.end.endpoint().state().contains(State::ABORTED);
        let Some(millis) = socket.end.endpoint().options.enabled(SocketOption::UserTimeout).filter(|_| open)
        else {
            return;
        };
        let (patience, released) = (Duration::from_millis(millis), socket.end.outgoing().released());
        let since = socket.stall.filter(|&(then, _)| then == released).map_or(now, |(_, since)| since);
        socket.stall = (socket.end.unacknowledged() != 0).then_some((released, since));
        if socket.stall.is_none() || now - since < patience {
            return self.timers.set(Timer::Stall(id), now + (patience / 4).max(MIN_STALL_CHECK));
        }
        socket.end.endpoint().abort(Errno::TIMEDOUT);
        socket.end.reset_peer();
        self.signal(id, Change::all());
        self.kick(id, Change::all());
    }

    /// Finishes whatever a holder that died may have left half done.
    pub(super) fn recover_socket(&mut self, id: SocketId, dead: ClientId) {
        let end = &self.socket(id).end;
        end.outgoing().recover_writing(dead);
        end.incoming().read_lock().recover_from(dead);
        if end.outgoing().staged() != end.outgoing().written() {
            self.start_cork_timer(id);
        }
        match self.socket(id).partner() {
            Some(partner) => self.signal_if_changed(partner),
            None => self.kick(id, Change::all()),
        }
    }

    pub(crate) fn evict_holders(&mut self, id: SocketId) {
        for holder in self.sockets[id.0].holders.iter() {
            self.host.evict(holder, "it corrupted a connection's memory");
        }
    }

    pub(super) fn export_socket(&mut self, id: SocketId, cookie: u64) -> Result<(), Refusal> {
        let known = self.socket(id).export.map(|(cookie, _)| cookie);
        if known.map_or(self.exported.contains_key(&cookie), |known| known != cookie) {
            return Err(Refusal::Unsuitable);
        }
        if known.is_none() {
            let charge = self.charge(self.socket(id).account(), Resource::ExportedSockets, 1);
            self.socket_mut(id).surcharge = Some(charge.ok_or(Refusal::Exhausted)?);
            self.exported.insert(cookie, id);
        }
        self.socket_mut(id).export = Some((cookie, FIRST_ASKING));
        self.socket(id).end.endpoint().set(State::EXPORTED, true);
        Ok(())
    }

    /// Whether this kernel socket stands for a connection that has exported.
    pub fn has_exported(&self, cookie: u64) -> bool {
        self.exported.contains_key(&cookie)
    }

    /// Makes a client a holder of the connection whose kernel socket it has shown.
    pub fn adopt(&mut self, client: ClientId, handle: Handle, cookie: u64) -> Result<Place, Refusal> {
        self.admit_handle(client, handle)?;
        let id = *self.exported.get(&cookie).ok_or(Refusal::Unknown)?;
        self.socket_mut(id).export = Some((cookie, FIRST_ASKING));
        self.timers.cancel(Timer::Exported(id));
        self.hold(client, handle, Held::Socket(id));
        Ok(self.socket(id).place)
    }

    /// Closes a connection if no client holds it, and the kernel knows of no other holder.
    pub(crate) fn close_if_unheld(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id.0];
        if !socket.holders.is_empty() {
            return;
        }
        if let Some((cookie, wait)) = socket.export {
            if self.host.is_open(cookie) {
                socket.export = Some((cookie, (wait * 2).min(SLOWEST_ASKING)));
                return self.timers.set(Timer::Exported(id), self.now + wait);
            }
            self.exported.remove(&cookie);
        }
        (socket.closed, socket.surcharge) = (true, None);
        match socket.peer {
            Peer::Opening(tcb) => self.reset(tcb, Errno::CONNRESET),
            Peer::Flow(key) => self.orphan(id, key),
            Peer::Spliced(partner, tuple) => self.close_spliced(id, partner, &tuple),
            Peer::None => self.remove_socket(id),
        }
    }

    /// Leaves a connection for TCP to finish. With too many like that it is reset, as on Linux.
    fn orphan(&mut self, id: SocketId, key: FlowKey) {
        let Some(charge) = self.charge(self.socket(id).account(), Resource::Orphans, 1) else {
            return self.order(key, Order::Reset(Errno::CONNRESET));
        };
        self.socket_mut(id).surcharge = Some(charge);
        self.order(key, Order::Close);
    }

    fn close_spliced(&mut self, id: SocketId, partner: SocketId, tuple: &FourTuple) {
        if self.socket(partner).closed {
            self.ports.spliced.remove(tuple);
            self.forget_socket(partner);
            self.remove_socket(id);
        } else if !self.socket(id).end.endpoint().state().contains(State::CLOSE_SIGNALLED) {
            self.socket(id).end.close_spliced();
            self.signal(partner, Change::all());
        }
    }

    /// TCP has finished with this socket. Its holders can still read what had arrived.
    pub(crate) fn detach(&mut self, id: SocketId) {
        let socket = self.socket_mut(id);
        socket.peer = Peer::None;
        if socket.closed {
            self.remove_socket(id);
        }
    }

    pub(super) fn remove_socket(&mut self, id: SocketId) {
        let place = self.forget_socket(id);
        self.free_slot(place);
    }

    fn forget_socket(&mut self, id: SocketId) -> Place {
        self.timers.cancel(Timer::Uncork(id));
        self.timers.cancel(Timer::Stall(id));
        self.sockets.remove(id.0).place
    }

    /// The figures of `TCP_INFO` for a client's connection. If another core has them, they come later,
    /// from [`Self::poll_info`].
    pub fn info(&mut self, client: ClientId, handle: Handle) -> Result<Option<ConnectionInfo>, Refusal> {
        let socket = self.socket(self.held_socket(client, handle)?);
        let Some(key) = socket.flow() else { return Ok(Some(socket.info_without_flow())) };
        let earlier = self.infos.len();
        self.order(key, Order::Info(Asker { client, entry: None }));
        Ok(self.infos.remove(earlier).map(|(_, info)| info))
    }

    /// Figures that a client has been waiting for.
    #[inline]
    pub fn poll_info(&mut self) -> Option<(ClientId, ConnectionInfo)> {
        self.infos.pop_front()
    }
}
