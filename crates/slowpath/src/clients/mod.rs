//! The client registry: which process holds which socket.
//!
//! Clients are not trusted. Whatever one names is looked up among the handles that it holds, and a
//! command that makes no sense gets it evicted.

mod arenas;
mod census;
mod connect;
mod holders;
mod listeners;
mod sockets;

use std::sync::Arc;

use arrayvec::ArrayVec;
use tasio_fastpath::BURST;
use tasio_queues::control::Refusal;
use tasio_queues::{ArenaId, Change, ClientId, Command, Corrupt, Handle, WaiterId, Watch};

pub(crate) use arenas::{Arenas, shed_if_at};
pub(crate) use census::Census;
pub use census::{Entry, Page};
pub(crate) use listeners::Listeners;
pub use listeners::{ListenRequest, ListenerId, Listing};
pub(crate) use sockets::{Socket, SocketId};

use crate::{Account, Charge, Host, Resource, SlowPath};
use holders::Holders;

/// What a holder record takes: its entry in the client's table, and one among the socket's holders.
const RECORD_BYTES: u64 = 32;

/// A correct client reuses its handles, so a new one is never this far beyond its highest.
const HANDLE_STRIDE: u64 = 16 + tasio_queues::control::PREPARED as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Held {
    Socket(SocketId),
    Listener(ListenerId),
}

/// One client process.
pub(crate) struct Client {
    /// That of the user that it attached as.
    account: Arc<Account>,
    /// Its holder records, by handle.
    held: Vec<Option<Held>>,
    /// For the length of `held`.
    handles: Charge,
    memory: Charge,
}

impl Client {
    fn new(account: Arc<Account>) -> Self {
        let [handles, memory] =
            [Resource::Handles, Resource::Memory].map(|resource| account.overdraw(resource, 0));
        Self { account, held: Vec::new(), handles, memory }
    }

    /// How many entries the table lacks for this handle.
    fn shortfall(&self, handle: Handle) -> u64 {
        (u64::from(handle.0) + 1).saturating_sub(self.held.len() as u64)
    }

    fn lengthen(&mut self, entries: usize) {
        self.handles.add(entries as u64);
        self.memory.add(entries as u64 * RECORD_BYTES);
        self.held.resize(self.held.len() + entries, None);
    }
}

impl<H: Host> SlowPath<H> {
    /// A process has attached.
    pub fn add_client(&mut self, id: ClientId, user: u32) {
        let client = Client::new(self.account(user));
        self.clients.insert(id, client);
    }

    /// A process is about to fork `child`, which holds all that it does. Says whether its user may
    /// have that many more records. If not, the child is no client.
    pub fn fork_client(&mut self, parent: ClientId, child: ClientId) -> bool {
        let affordable = |parent: &&Client| self.affords_records(&parent.account, parent.held.len() as u64);
        let Some(parent) = self.clients.get(&parent).filter(affordable) else { return false };
        let mut client = Client::new(parent.account.clone());
        client.lengthen(parent.held.len());
        client.held.copy_from_slice(&parent.held);
        for &held in client.held.iter().flatten() {
            self.change_holders(held, |holders| holders.add(child));
        }
        self.clients.insert(child, client);
        true
    }

    fn affords_records(&self, account: &Account, count: u64) -> bool {
        count == 0
            || self.affords(account, Resource::Handles, count)
                && self.affords(account, Resource::Memory, count * RECORD_BYTES)
    }

    /// A process has ended, at any point in what it was doing. Its commands have been handled.
    pub fn remove_client(&mut self, id: ClientId) {
        let Some(client) = self.clients.remove(&id) else { return };
        for held in client.held.into_iter().flatten() {
            if self.change_holders(held, |holders| holders.remove(id)) {
                match held {
                    Held::Socket(socket) => self.recover_socket(socket, id),
                    Held::Listener(listener) => self.recover_listener(listener, id),
                }
                self.let_go(id, None, held);
            }
        }
        self.disown_arenas(arenas::Party::Client(id));
    }

    /// How many handles a client has used.
    #[inline]
    pub fn handles(&self, client: ClientId) -> u32 {
        self.clients.get(&client).map_or(0, |client| client.held.len().try_into().unwrap_or(Handle::LIMIT))
    }

    #[inline]
    fn held(&self, client: ClientId, handle: Handle) -> Option<Held> {
        *self.clients.get(&client)?.held.get(handle.0 as usize)?
    }

    fn held_socket(&self, client: ClientId, handle: Handle) -> Result<SocketId, Refusal> {
        match self.held(client, handle) {
            Some(Held::Socket(socket)) => Ok(socket),
            _ => Err(Refusal::Unknown),
        }
    }

    /// Checks that a client may use `handle` for something new.
    fn check_vacant(&self, client: ClientId, handle: Handle) -> Result<&Client, Refusal> {
        let vacant = handle.0 < Handle::LIMIT && self.held(client, handle).is_none();
        self.clients.get(&client).filter(|_| vacant).ok_or(Refusal::Unknown)
    }

    /// Checks that too, and that its user can afford the record. Gives that user's account.
    fn admit_handle(&self, client: ClientId, handle: Handle) -> Result<Arc<Account>, Refusal> {
        let client = self.check_vacant(client, handle)?;
        let affords = self.affords_records(&client.account, client.shortfall(handle));
        affords.then(|| client.account.clone()).ok_or(Refusal::Exhausted)
    }

    /// An accept has happened by the time that we hear of it, and cannot be refused. So it may
    /// overdraw the account by a correct client's step, which was allowed for when it was offered.
    fn admits_accept(&self, client: ClientId, handle: Handle) -> bool {
        self.check_vacant(client, handle).is_ok_and(|client| {
            let shortfall = client.shortfall(handle);
            shortfall <= HANDLE_STRIDE || self.affords_records(&client.account, shortfall)
        })
    }

    fn hold(&mut self, id: ClientId, handle: Handle, held: Held) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        if let Ok(shortfall @ 1..) = client.shortfall(handle).try_into() {
            client.lengthen(shortfall);
        }
        client.held[handle.0 as usize] = Some(held);
        self.change_holders(held, |holders| holders.add(id));
    }

    fn change_holders<T>(&mut self, held: Held, change: impl FnOnce(&mut Holders) -> T) -> T {
        let socket = match held {
            Held::Socket(socket) => socket,
            Held::Listener(listener) => return change(self.listeners.holders_mut(listener)),
        };
        let Socket { holders, end, .. } = self.socket_mut(socket);
        let oldest = holders.iter().next();
        let had_several = holders.has_several();
        let outcome = change(holders);
        if holders.has_several() != had_several {
            end.endpoint().set(tasio_queues::State::SOLE_HOLDER, had_several);
        }
        if holders.iter().next() != oldest {
            self.name_holder(socket);
        }
        outcome
    }

    /// Follows the end of a holder record. The watches made under `handle` go, or all the client's
    /// if that is absent.
    fn let_go(&mut self, client: ClientId, handle: Option<Handle>, held: Held) {
        let stale = |watch: Watch| {
            self.host
                .owner(watch.waiter)
                .is_none_or(|owner| owner == client && handle.is_none_or(|handle| handle == watch.handle))
        };
        match held {
            Held::Socket(socket) => {
                self.socket(socket).end.endpoint().watchers().remove_if(stale);
                self.close_if_unheld(socket);
            }
            Held::Listener(listener) => {
                self.listeners.watchers(listener).remove_if(stale);
                self.close_listener_if_unheld(listener);
            }
        }
    }

    /// A client has written to a connection, or made room in it.
    #[inline]
    pub fn handle_kick(&mut self, client: ClientId, handle: Handle, change: Change) {
        self.handle_kicks(client, &[(handle, change)]);
    }

    /// Up to a burst of those, in passes so that their cache misses overlap.
    #[inline]
    pub fn handle_kicks(&mut self, client: ClientId, kicks: &[(Handle, Change)]) {
        let Some(Client { held, .. }) = self.clients.get(&client) else { return };
        // A kick can trail the release of its handle, or run ahead of the news of an accept.
        let socket = |&(handle, change): &(Handle, Change)| match held.get(handle.0 as usize) {
            Some(&Some(Held::Socket(socket))) => Some((socket, change)),
            _ => None,
        };
        let sockets: ArrayVec<_, BURST> = kicks.iter().filter_map(socket).collect();
        if sockets.len() > 2 {
            let keys: ArrayVec<_, BURST> =
                sockets.iter().filter_map(|&(id, _)| self.socket(id).flow()).collect();
            self.core.flows.prefetch(&keys);
        }
        sockets.into_iter().for_each(|(socket, change)| self.kick(socket, change));
    }

    /// Handles one command. After an error the client must be evicted.
    pub fn handle_command(&mut self, client: ClientId, command: Command) -> Result<(), Corrupt> {
        let held = |handle| self.held(client, handle).ok_or(Corrupt("a command's handle"));
        match command {
            Command::Accepted { handle, listener, ticket } => {
                let Held::Listener(listener) = held(listener)? else {
                    return Err(Corrupt("an accept's listener"));
                };
                if !self.admits_accept(client, handle) {
                    return Err(Corrupt("an accept's handle"));
                }
                let socket =
                    self.listeners.take_offer(listener, ticket).ok_or(Corrupt("an accept's ticket"))?;
                self.hold(client, handle, Held::Socket(socket));
                self.kick_if_written(socket);
                self.signal_if_changed(socket);
            }
            Command::Release(handle) => {
                let held = held(handle)?;
                self.clients.entry(client).and_modify(|client| client.held[handle.0 as usize] = None);
                self.change_holders(held, |holders| holders.remove(client));
                self.let_go(client, Some(handle), held);
            }
            Command::OptionsChanged(handle) => match held(handle)? {
                Held::Socket(socket) => self.apply_options(socket),
                Held::Listener(listener) => self.update_steering(listener),
            },
            Command::Corked(handle) => {
                if let Held::Socket(socket) = held(handle)? {
                    self.start_cork_timer(socket);
                }
            }
            Command::WakeHolders(handle) => {
                if let Held::Socket(socket) = held(handle)? {
                    self.signal(socket, Change::all());
                }
            }
            Command::Dial(handle) => {
                if let Held::Socket(socket) = held(handle)? {
                    self.dial_prepared(socket);
                }
            }
            Command::RequestPending => {}
        }
        Ok(())
    }

    /// A socket is about to be left to `exec` or sent away. For a connection, `cookie` names the
    /// kernel socket that stands for it.
    pub fn export(&mut self, client: ClientId, handle: Handle, cookie: Option<u64>) -> Result<(), Refusal> {
        match self.held(client, handle).ok_or(Refusal::Unknown)? {
            Held::Socket(socket) => self.export_socket(socket, cookie.ok_or(Refusal::Unsuitable)?),
            Held::Listener(listener) => {
                self.export_listener(listener);
                Ok(())
            }
        }
    }

    /// Whether a client's socket, or an offer of its listener, is in this arena.
    pub fn may_map(&self, client: ClientId, handle: Handle, arena: ArenaId) -> bool {
        match self.held(client, handle) {
            Some(Held::Socket(socket)) => self.socket(socket).place.arena == arena,
            Some(Held::Listener(listener)) => self.arenas.serves(arena, listener),
            None => false,
        }
    }

    /// Whether this waiter's process holds the client's connection, or its spliced other end.
    pub fn may_wake(&self, client: ClientId, handle: Handle, waiter: WaiterId) -> bool {
        let (Ok(socket), Some(owner)) = (self.held_socket(client, handle), self.host.owner(waiter)) else {
            return false;
        };
        std::iter::once(socket)
            .chain(self.socket(socket).partner())
            .any(|end| self.socket(end).holders.contains(owner))
    }
}

/// Passes a change on to a watch, if the watcher holds the socket. Watches lie in shared memory, so
/// one could name any waiter at all.
#[inline]
fn mark_if_held(host: &mut impl Host, holders: &Holders, watch: Watch, change: Change) -> bool {
    let holder = host.owner(watch.waiter).filter(|&owner| holders.contains(owner));
    holder.and_then(|holder| host.mark(holder, watch, change)) == Some(true)
}
