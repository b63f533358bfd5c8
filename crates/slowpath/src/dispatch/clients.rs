//! What clients ask for, and their coming and going.
//!
//! Clients are not trusted. Whatever one names is looked up among the handles that it holds, and a
//! command that makes no sense gets it evicted.

use tasio_queues::control::Refusal;
use tasio_queues::{ArenaId, Change, ClientId, Command, Corrupt, Handle, Place, Watch};

use super::SlowPath;
use crate::arenas::Owner;
use crate::holders::Holders;
use crate::host::{Host, ListenRequest, ListenerId};
use crate::registry::Target;

impl<H: Host> SlowPath<H> {
    /// A process has attached.
    pub fn add_client(&mut self, id: ClientId, user: u32) {
        let account = self.env.accounts.account(user);
        self.add_client_of(id, account);
    }

    /// Like [`Self::add_client`], on a given account.
    pub fn add_client_of(&mut self, id: ClientId, account: std::sync::Arc<crate::Account>) {
        self.registry.add(id, account);
    }

    /// A process is about to fork `child`, which holds all that it does. Returns false, and makes no
    /// client, if its user may not have that many more records.
    pub fn fork_client(&mut self, parent: ClientId, child: ClientId) -> bool {
        let Some(targets) = self.registry.fork(&self.env.accounts, parent, child) else { return false };
        for target in targets {
            self.change_holders(target, |holders| holders.add(child));
        }
        true
    }

    /// A process has ended, at any point in what it was doing. Its commands have been handled.
    pub fn remove_client(&mut self, id: ClientId) {
        for target in self.registry.remove(id) {
            if self.change_holders(target, |holders| holders.remove(id)) {
                match target {
                    Target::Socket(socket) => self.sockets.recover(&mut self.env, socket, id),
                    Target::Listener(listener) => self.listeners.recover(&mut self.env, listener, id),
                }
                self.handle_release(id, None, target);
                self.run_deferred();
            }
        }
        self.sockets.disown_arenas(&mut self.env, Owner::Client(id));
    }

    pub(super) fn hold(&mut self, client: ClientId, handle: Handle, target: Target) {
        self.registry.record(client, handle, target);
        self.change_holders(target, |holders| holders.add(client));
    }

    fn change_holders<T>(&mut self, target: Target, change: impl FnOnce(&mut Holders) -> T) -> T {
        match target {
            Target::Socket(socket) => self.sockets.change_holders(&mut self.env, socket, change),
            Target::Listener(listener) => change(self.listeners.holders_mut(listener)),
        }
    }

    /// Follows the end of a holder record. The watches made under `handle` go, or all the client's
    /// if that is absent.
    fn handle_release(&mut self, client: ClientId, handle: Option<Handle>, target: Target) {
        let stale = |watch: Watch| {
            let owner = self.env.host.owner(watch.waiter);
            owner.is_none_or(|owner| owner == client && handle.is_none_or(|handle| handle == watch.handle))
        };
        match target {
            Target::Socket(socket) => {
                self.sockets[socket].end.endpoint().watchers().remove_if(stale);
                self.sockets.close_if_unheld(&mut self.env, socket);
            }
            Target::Listener(listener) => {
                self.listeners.watchers(listener).remove_if(stale);
                self.listeners.close_if_unheld(&mut self.env, listener);
            }
        }
    }

    /// Handles one command. After an error the client must be evicted.
    pub fn handle_command(&mut self, client: ClientId, command: Command) -> Result<(), Corrupt> {
        let held = |handle| self.registry.get(client, handle).ok_or(Corrupt("a command's handle"));
        match command {
            Command::Accepted { handle, listener, ticket } => {
                let Target::Listener(listener) = held(listener)? else {
                    return Err(Corrupt("an accept's listener"));
                };
                if !self.registry.admits_accept(&self.env.accounts, client, handle) {
                    return Err(Corrupt("an accept's handle"));
                }
                let socket =
                    self.listeners.take_offer(listener, ticket).ok_or(Corrupt("an accept's ticket"))?;
                self.hold(client, handle, Target::Socket(socket));
                self.sockets.signal_if_changed(&mut self.env, socket);
            }
            Command::Release(handle) => {
                let target = held(handle)?;
                self.registry.release(client, handle);
                self.change_holders(target, |holders| holders.remove(client));
                self.handle_release(client, Some(handle), target);
            }
            Command::OptionsChanged(handle) => match held(handle)? {
                Target::Socket(socket) => self.sockets.apply_options(&mut self.env, socket),
                Target::Listener(listener) => self.listeners.note_accepting(listener),
            },
            Command::Corked(handle) => {
                if let Target::Socket(socket) = held(handle)? {
                    self.sockets.start_cork_timer(&mut self.env, socket);
                }
            }
            Command::WakeHolders(handle) => {
                if let Target::Socket(socket) = held(handle)? {
                    self.sockets.signal(&mut self.env, socket, Change::all());
                }
            }
            Command::Dial(handle) => {
                if let Target::Socket(socket) = held(handle)? {
                    self.tcp().dial_prepared(socket);
                }
            }
            Command::RequestPending => {}
        }
        self.run_deferred();
        Ok(())
    }

    /// A socket is about to be left to `exec` or sent away. For a connection, `cookie` names the
    /// kernel socket that stands for it.
    pub fn export(&mut self, client: ClientId, handle: Handle, cookie: Option<u64>) -> Result<(), Refusal> {
        match self.registry.get(client, handle).ok_or(Refusal::Unknown)? {
            Target::Socket(socket) => {
                self.sockets.export(&self.env.accounts, socket, cookie.ok_or(Refusal::Unsuitable)?)
            }
            Target::Listener(listener) => {
                self.listeners.export(&mut self.env, listener);
                self.run_deferred();
                Ok(())
            }
        }
    }

    /// Whether this kernel socket stands for a connection that has been exported.
    pub fn has_exported(&self, cookie: u64) -> bool {
        self.sockets.has_exported(cookie)
    }

    /// Makes a client a holder of the connection whose kernel socket it has shown.
    pub fn adopt(&mut self, client: ClientId, handle: Handle, cookie: u64) -> Result<Place, Refusal> {
        self.registry.admit(&self.env.accounts, client, handle)?;
        let socket = self.sockets.adopt(&mut self.env, cookie)?;
        self.hold(client, handle, Target::Socket(socket));
        Ok(self.sockets[socket].place)
    }

    /// Accelerates a kernel listener, or adds a holder to one that is accelerated already.
    pub fn listen(
        &mut self,
        client: ClientId,
        handle: Handle,
        kernel: ListenRequest,
    ) -> Result<ListenerId, Refusal> {
        let id = match self.listeners.find(&kernel) {
            Some(id) if self.registry.get(client, handle) == Some(Target::Listener(id)) => id,
            known => {
                let account = self.registry.admit(&self.env.accounts, client, handle)?;
                let id = known.map_or_else(|| self.listeners.create(&mut self.env, kernel, account), Ok)?;
                // The listeners that a new one displaces give up their ports first.
                self.run_deferred();
                self.hold(client, handle, Target::Listener(id));
                id
            }
        };
        self.listeners.refresh(&mut self.env, id, kernel);
        self.run_deferred();
        Ok(id)
    }

    /// A holder has shut the listener down, for all of them.
    pub fn unlisten(&mut self, client: ClientId, handle: Handle) -> Result<(), Refusal> {
        let Some(Target::Listener(id)) = self.registry.get(client, handle) else {
            return Err(Refusal::Unknown);
        };
        self.listeners.unlisten(&mut self.env, id);
        self.run_deferred();
        Ok(())
    }

    /// Whether a client's socket, or an offer of its listener, is in this arena.
    pub fn may_map(&self, client: ClientId, handle: Handle, arena: ArenaId) -> bool {
        match self.registry.get(client, handle) {
            Some(Target::Socket(socket)) => self.sockets[socket].place.arena == arena,
            Some(Target::Listener(listener)) => self.sockets.arenas().serves(arena, listener),
            None => false,
        }
    }
}
