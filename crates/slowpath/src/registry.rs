//! The client registry: which process holds which socket, under which handle.

use std::sync::Arc;

use foldhash::HashMap;
use tasio_queues::control::Refusal;
use tasio_queues::{ClientId, Handle};

use crate::accounts::{Account, Accounts, Charge, Resource};
use crate::host::ListenerId;
use crate::timers::SocketId;

/// What a holder record takes: its entry in the client's table, and one among the socket's holders.
const RECORD_BYTES: u64 = 32;

/// A correct client reuses its handles, so a new one is never this far beyond its highest.
const HANDLE_STRIDE: u64 = 16 + tasio_queues::control::PREPARED as u64;

/// What a handle names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Socket(SocketId),
    Listener(ListenerId),
}

/// One client process.
struct Client {
    /// That of the user that it attached as.
    account: Arc<Account>,
    /// Its holder records, by handle.
    held: Vec<Option<Target>>,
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

    /// Whether its user can afford this many more records.
    fn affords(&self, accounts: &Accounts, count: u64) -> bool {
        let affords = |resource, amount| accounts.affords(&self.account, resource, amount);
        count == 0 || affords(Resource::Handles, count) && affords(Resource::Memory, count * RECORD_BYTES)
    }

    fn lengthen(&mut self, entries: usize) {
        self.handles.add(entries as u64);
        self.memory.add(entries as u64 * RECORD_BYTES);
        self.held.resize(self.held.len() + entries, None);
    }
}

#[derive(Default)]
pub(crate) struct Registry(HashMap<ClientId, Client>);

impl Registry {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn add(&mut self, id: ClientId, account: Arc<Account>) {
        self.0.insert(id, Client::new(account));
    }

    /// Gives `child` a copy of its parent's records, and returns what they name, if its user can afford them.
    pub(crate) fn fork(
        &mut self,
        accounts: &Accounts,
        parent: ClientId,
        child: ClientId,
    ) -> Option<Vec<Target>> {
        let parent =
            self.0.get(&parent).filter(|parent| parent.affords(accounts, parent.held.len() as u64))?;
        let mut client = Client::new(parent.account.clone());
        client.lengthen(parent.held.len());
        client.held.copy_from_slice(&parent.held);
        let targets = parent.held.iter().flatten().copied().collect();
        self.0.insert(child, client);
        Some(targets)
    }

    /// Forgets a client, and returns what it held.
    pub(crate) fn remove(&mut self, id: ClientId) -> impl Iterator<Item = Target> + use<> {
        self.0.remove(&id).into_iter().flat_map(|client| client.held).flatten()
    }

    pub(crate) fn get(&self, client: ClientId, handle: Handle) -> Option<Target> {
        *self.0.get(&client)?.held.get(handle.0 as usize)?
    }

    pub(crate) fn socket(&self, client: ClientId, handle: Handle) -> Result<SocketId, Refusal> {
        let Some(Target::Socket(socket)) = self.get(client, handle) else { return Err(Refusal::Unknown) };
        Ok(socket)
    }

    /// The user of a client that may use `handle` for something new.
    pub(crate) fn user_if_vacant(&self, client: ClientId, handle: Handle) -> Result<u32, Refusal> {
        Ok(self.check_vacant(client, handle)?.account.user)
    }

    fn check_vacant(&self, client: ClientId, handle: Handle) -> Result<&Client, Refusal> {
        let vacant = handle.0 < Handle::LIMIT && self.get(client, handle).is_none();
        self.0.get(&client).filter(|_| vacant).ok_or(Refusal::Unknown)
    }

    /// Checks that `handle` is vacant and that the client's user can afford the record. Returns that user's account.
    pub(crate) fn admit(
        &self,
        accounts: &Accounts,
        client: ClientId,
        handle: Handle,
    ) -> Result<Arc<Account>, Refusal> {
        let client = self.check_vacant(client, handle)?;
        let affords = client.affords(accounts, client.shortfall(handle));
        affords.then(|| client.account.clone()).ok_or(Refusal::Exhausted)
    }

    /// An accept has happened by the time that we hear of it, and cannot be refused. So it may
    /// overdraw the account by a correct client's step, which was allowed for when it was offered.
    pub(crate) fn admits_accept(&self, accounts: &Accounts, client: ClientId, handle: Handle) -> bool {
        self.check_vacant(client, handle).is_ok_and(|client| {
            let shortfall = client.shortfall(handle);
            shortfall <= HANDLE_STRIDE || client.affords(accounts, shortfall)
        })
    }

    pub(crate) fn record(&mut self, id: ClientId, handle: Handle, target: Target) {
        let Some(client) = self.0.get_mut(&id) else { return };
        if let Ok(shortfall @ 1..) = client.shortfall(handle).try_into() {
            client.lengthen(shortfall);
        }
        client.held[handle.0 as usize] = Some(target);
    }

    pub(crate) fn release(&mut self, id: ClientId, handle: Handle) {
        self.0.entry(id).and_modify(|client| client.held[handle.0 as usize] = None);
    }
}
