//! The ends of connections that clients hold, and what happens when the last holder lets go.

mod describe;

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use rustix::io::Errno;
use slab::Slab;
use smallvec::SmallVec;
use tasio_dataplane::{Order, TcbId, shed_if_at};
use tasio_queues::control::Refusal;
use tasio_queues::{Change, ClientId, Cursor, End, Place, SocketOption, SocketOptions, State};

pub use self::describe::ConnectionEntry;
use crate::accounts::{Account, Accounts, Charge, Resource};
use crate::arenas::{Arenas, Owner, Upkeep};
use crate::env::{Deferred, Env};
use crate::holders::Holders;
use crate::host::Host;
use crate::timers::{SocketId, Timer};

/// How long a cork may hold data back, as on Linux.
const CORK_LIMIT: Duration = Duration::from_millis(200);

/// The kernel does not say when an exported socket closes, so it is asked, ever less often.
const FIRST_EXPORT_POLL: Duration = Duration::from_micros(500);
const MAX_EXPORT_POLL: Duration = Duration::from_millis(250);

/// What is at a socket's other end.
#[derive(Clone, Copy)]
enum Peer {
    Opening(TcbId),
    Flow(TcbId),
    /// TCP has finished with it, or has yet to start.
    None,
}

pub(crate) struct Socket {
    pub(crate) end: End,
    pub(crate) holders: Holders,
    pub(crate) place: Place,
    peer: Peer,
    /// Its kernel socket's cookie if it has been exported, and the wait before the kernel is next asked about it.
    export: Option<(u64, Duration)>,
    closed: bool,
    /// It counts against whoever connected or listened, wherever it has been passed since.
    charge: Charge,
    /// The charge for being exported or, once it is closed, for being an orphan.
    surcharge: Option<Charge>,
}

impl Socket {
    /// Its control block, while its handshake is under way.
    pub(crate) fn opening(&self) -> Option<TcbId> {
        if let Peer::Opening(tcb) = self.peer { Some(tcb) } else { None }
    }

    pub(crate) fn account(&self) -> &Arc<Account> {
        self.charge.account()
    }

    #[inline]
    pub(crate) fn flow(&self) -> Option<TcbId> {
        if let Peer::Flow(tcb) = self.peer { Some(tcb) } else { None }
    }
}

#[derive(Default)]
pub(crate) struct Sockets {
    all: Slab<Socket>,
    arenas: Arenas,
    /// The connections that may be held where no holder record follows, by their kernel socket's cookie.
    exported: HashMap<u64, SocketId>,
}

impl std::ops::Index<SocketId> for Sockets {
    type Output = Socket;

    #[inline]
    fn index(&self, id: SocketId) -> &Socket {
        &self.all[id.0]
    }
}

impl Sockets {
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn arenas(&self) -> &Arenas {
        &self.arenas
    }

    /// Makes a socket. That of an accepted connection `inherits` its listener's options.
    pub(crate) fn create(
        &mut self,
        env: &mut Env<impl Host>,
        owner: Owner,
        account: &Arc<Account>,
        inherits: Option<&SocketOptions>,
    ) -> Result<SocketId, Refusal> {
        let charge = env.accounts.charge(account, Resource::Connections, 1).ok_or(Refusal::Exhausted)?;
        let (end, place) = self.arenas.take_slot(env, owner, account)?;
        if let Some(options) = inherits {
            end.endpoint().options.inherit(options);
        }
        end.apply_buffer_sizes();
        let socket = Socket {
            end,
            holders: Holders::default(),
            place,
            peer: Peer::None,
            export: None,
            closed: false,
            charge,
            surcharge: None,
        };
        let id = SocketId(self.all.insert(socket));
        self.arenas.set_socket(place, id);
        Ok(id)
    }

    /// Gives a socket the connection whose handshake is about to start.
    pub(crate) fn attach_tcb(&mut self, id: SocketId, tcb: TcbId) {
        self.all[id.0].peer = Peer::Opening(tcb);
    }

    /// Gives a socket its flow, once the handshake is done.
    pub(crate) fn attach_flow(&mut self, env: &mut Env<impl Host>, id: SocketId, tcb: TcbId) {
        self.all[id.0].peer = Peer::Flow(tcb);
        self.name_holder(env, id);
    }

    pub(crate) fn change_holders<T>(
        &mut self,
        env: &mut Env<impl Host>,
        id: SocketId,
        change: impl FnOnce(&mut Holders) -> T,
    ) -> T {
        let Socket { holders, end, .. } = &mut self.all[id.0];
        let oldest = holders.iter().next();
        let count = holders.len();
        let had_several = count > 1;
        let outcome = change(holders);
        if (holders.len() > 1) != had_several {
            end.endpoint().set(State::SOLE_HOLDER, had_several);
        }
        if holders.iter().next() != oldest || holders.len() < count {
            self.name_holder(env, id);
        }
        outcome
    }

    /// Tells the socket's flow whose watches it may pass changes to by itself. The oldest holder is
    /// the likeliest to be using it, since a parent closes what it leaves to a child.
    fn name_holder(&self, env: &mut Env<impl Host>, id: SocketId) {
        if let Some(tcb) = self[id].flow() {
            env.core.order(tcb, Order::Holder(self[id].holders.iter().next()));
        }
    }

    /// If one holder alone watches a socket, lets its flow pass changes to that one by itself.
    pub(crate) fn name_watcher(&self, env: &mut Env<impl Host>, id: SocketId) {
        let mut owners = SmallVec::<[_; 2]>::new();
        self[id].end.endpoint().watchers().for_each(|watch| owners.extend(env.host.owner(watch.waiter)));
        owners.dedup();
        if let (&[owner], Some(tcb)) = (&owners[..], self[id].flow())
            && self[id].holders.contains(owner)
        {
            env.core.order(tcb, Order::Holder(Some(owner)));
        }
    }

    /// Tells a socket's holders of a change.
    #[inline]
    pub(crate) fn signal(&self, env: &mut Env<impl Host>, id: SocketId, change: Change) {
        let socket = &self.all[id.0];
        socket.end.endpoint().signal(change, |watch| socket.holders.mark(&mut env.host, watch, change));
    }

    /// Tells a socket's flow of a change.
    #[inline]
    pub(crate) fn kick(&self, env: &mut Env<impl Host>, id: SocketId, change: Change) {
        if let Some(tcb) = self[id].flow() {
            env.core.order(tcb, Order::Kick(change));
        }
    }

    /// Makes up for a signal that may have been lost, if the socket shows that there could have been
    /// one. Signals skip a client whose accept the service has yet to hear of.
    pub(crate) fn signal_if_changed(&self, env: &mut Env<impl Host>, id: SocketId) {
        let end = &self[id].end;
        let ended = end.incoming().is_finished() || end.endpoint().state().contains(State::ABORTED);
        let mut change = Change::empty();
        change.set(Change::READABLE, ended || end.incoming().readable() != 0);
        change.set(Change::WRITABLE, ended || end.outgoing().released() != Cursor::default());
        if !change.is_empty() {
            self.signal(env, id, change);
        }
    }

    pub(crate) fn start_cork_timer(&self, env: &mut Env<impl Host>, id: SocketId) {
        env.start_timer(Timer::Uncork(id), CORK_LIMIT);
    }

    pub(crate) fn uncork(&self, env: &mut Env<impl Host>, id: SocketId) {
        let outgoing = self[id].end.outgoing();
        let flushed = outgoing.flush();
        // A write that raced the flush saw data held back already, and so asked for no timer.
        if outgoing.staged() != outgoing.written() {
            self.start_cork_timer(env, id);
        }
        if flushed {
            self.kick(env, id, Change::READABLE);
        }
    }

    pub(crate) fn apply_options(&self, env: &mut Env<impl Host>, id: SocketId) {
        if let Some(tcb) = self[id].flow() {
            env.core.order(tcb, Order::Options);
        }
    }

    /// Finishes whatever a holder that died may have left half done.
    pub(crate) fn recover(&mut self, env: &mut Env<impl Host>, id: SocketId, dead: ClientId) {
        let end = &self[id].end;
        end.outgoing().recover_writing(dead);
        end.incoming().read_lock().recover_from(dead);
        if end.outgoing().staged() != end.outgoing().written() {
            self.start_cork_timer(env, id);
        }
        self.kick(env, id, Change::all());
    }

    pub(crate) fn evict_holders(&self, env: &mut Env<impl Host>, id: SocketId) {
        for holder in self.all[id.0].holders.iter() {
            env.host.evict(holder, "it corrupted a connection's memory");
        }
    }

    pub(crate) fn export(&mut self, accounts: &Accounts, id: SocketId, cookie: u64) -> Result<(), Refusal> {
        let known = self[id].export.map(|(cookie, _)| cookie);
        if known.map_or(self.exported.contains_key(&cookie), |known| known != cookie) {
            return Err(Refusal::Unsuitable);
        }
        if known.is_none() {
            let charge = accounts.charge(self[id].account(), Resource::ExportedSockets, 1);
            self.all[id.0].surcharge = Some(charge.ok_or(Refusal::Exhausted)?);
            self.exported.insert(cookie, id);
        }
        self.all[id.0].export = Some((cookie, FIRST_EXPORT_POLL));
        self[id].end.endpoint().set(State::EXPORTED, true);
        Ok(())
    }

    /// Whether this kernel socket stands for a connection that has been exported.
    pub(crate) fn has_exported(&self, cookie: u64) -> bool {
        self.exported.contains_key(&cookie)
    }

    /// Finds the exported connection whose kernel socket a client has shown, and stops polling the kernel for it.
    pub(crate) fn adopt(&mut self, env: &mut Env<impl Host>, cookie: u64) -> Result<SocketId, Refusal> {
        let id = *self.exported.get(&cookie).ok_or(Refusal::Unknown)?;
        self.all[id.0].export = Some((cookie, FIRST_EXPORT_POLL));
        env.timers.cancel(Timer::Exported(id));
        Ok(id)
    }

    /// Closes a connection if no client holds it, and the kernel knows of no other holder.
    pub(crate) fn close_if_unheld(&mut self, env: &mut Env<impl Host>, id: SocketId) {
        let socket = &mut self.all[id.0];
        if !socket.holders.is_empty() {
            return;
        }
        if let Some((cookie, wait)) = socket.export {
            if env.host.is_open(cookie) {
                socket.export = Some((cookie, (wait * 2).min(MAX_EXPORT_POLL)));
                return env.set_timer(Timer::Exported(id), wait);
            }
            self.exported.remove(&cookie);
        }
        socket.closed = true;
        socket.surcharge = None;
        match self[id].peer {
            Peer::Opening(tcb) => env.deferred.push_back(Deferred::Reset(tcb)),
            Peer::Flow(tcb) => self.orphan(env, id, tcb),
            Peer::None => self.remove(env, id),
        }
    }

    /// Resets a connection that nobody has accepted.
    pub(crate) fn withdraw(&mut self, env: &mut Env<impl Host>, id: SocketId) {
        self[id].end.endpoint().options.set(SocketOption::Linger, Some(0));
        self.close_if_unheld(env, id);
    }

    /// Leaves a connection for TCP to finish. With too many like that it is reset, as on Linux.
    fn orphan(&mut self, env: &mut Env<impl Host>, id: SocketId, tcb: TcbId) {
        let charge = env.accounts.charge(self[id].account(), Resource::Orphans, 1);
        env.core.order(tcb, if charge.is_some() { Order::Close } else { Order::Reset(Errno::CONNRESET) });
        self.all[id.0].surcharge = charge;
    }

    /// TCP has finished with this socket. Its holders can still read what had arrived.
    pub(crate) fn detach(&mut self, env: &mut Env<impl Host>, id: SocketId) {
        let socket = &mut self.all[id.0];
        socket.peer = Peer::None;
        if socket.closed {
            self.remove(env, id);
        }
    }

    pub(crate) fn remove(&mut self, env: &mut Env<impl Host>, id: SocketId) {
        env.timers.cancel(Timer::Uncork(id));
        let place = self.all.remove(id.0).place;
        self.arenas.free_slot(env, place);
    }

    /// Says that a listener or a process has gone, so its arenas go as soon as they are empty.
    pub(crate) fn disown_arenas(&mut self, env: &mut Env<impl Host>, gone: Owner) {
        self.arenas.disown(env, gone);
    }

    /// Gives back some of the memory that connections have stopped using.
    pub(crate) fn trim_arenas(&mut self, env: &mut Env<impl Host>) {
        for upkeep in self.arenas.trim(env) {
            match upkeep {
                Upkeep::Relieve(id) => {
                    if self[id].end.outgoing().clear_pressure() {
                        self.signal(env, id, Change::WRITABLE);
                    }
                    if self[id].end.incoming().clear_pressure() {
                        self.kick(env, id, Change::WRITABLE);
                    }
                }
                // The fast path writes without a stream's lock, so only the flow's own thread may take its pages.
                Upkeep::Shed(writer, stood, reader) => match reader.and_then(|id| self[id].flow()) {
                    Some(tcb) => env.core.order(tcb, Order::Shed(stood)),
                    None => shed_if_at(&writer, stood),
                },
            }
        }
    }
}
