//! Listeners: which one a connection is for, and the queue from which it is accepted.

mod admission;
mod listing;
mod tenure;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tasio_fastpath::Instant;
use tasio_queues::control::Refusal;
use tasio_queues::{AcceptQueue, ClientId, Handle, Shared, SocketOption, SocketOptions, Watchers};
use tasio_wire::{FourTuple, Ip};

pub use self::listing::Listing;
use super::arenas::Party;
use super::{Held, Holders, SocketId};
use crate::tcp::{TcbId, keyed_hash};
use crate::timers::Timer;
use crate::{Account, Charge, Host, SlowPath, Standing, Steering};

/// How long the connections of a listener that was handed on wait for its next holder to attach.
const HANDOVER: Duration = Duration::from_secs(2);

/// How long a connection from this host waits for a listener's program to start accepting: the one
/// that has just made it, or one that it has been handed on to and that may have yet to start.
const FIRST_ACCEPT: Duration = Duration::from_millis(20);
const STARTUP: Duration = Duration::from_millis(250);

/// Every SYN for a port looks at all of its listeners, so one user may have only this many there.
const MAX_ON_PORT: usize = 1024;

/// Names a listener. A service never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId(u64);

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
    fn is_same_as(&self, other: &Self) -> bool {
        (self.cookie, self.address, self.ipv6_only) == (other.cookie, other.address, other.ipv6_only)
    }
}

struct Listener {
    kernel: ListenRequest,
    /// When a client last showed the kernel socket, and what has become of it since.
    shown: Instant,
    standing: Standing,
    /// That of the user that its first holder attached as.
    account: Arc<Account>,
    _charges: [Charge; 2],
    accept_queue: Shared<AcceptQueue>,
    holders: Holders,
    /// The offers from ticket `first` on. One whose accept has been reported is `None`.
    offers: VecDeque<Option<(SocketId, Charge)>>,
    first: u32,
    waiting: u32,
    handshakes: BTreeMap<TcbId, Charge>,
    /// Until when a SYN cookie that it sent may come back.
    cookies_until: Instant,
    exported: bool,
    /// Until when someone is expected to start waiting for it.
    expected_by: Option<Instant>,
    shut: bool,
}

impl Listener {
    /// How well this listener fits a connection to `ip`, by Linux's order of preference.
    fn fit(&self, ip: Ip) -> Option<u8> {
        let bound = self.kernel.address.ip();
        let fit = match bound.to_canonical() {
            IpAddr::V4(any) if any.is_unspecified() => ip.is_v4().then_some(0),
            IpAddr::V6(any) if any.is_unspecified() => (!ip.is_v4() || !self.kernel.ipv6_only).then_some(0),
            exact => (Ip::from(exact) == ip).then_some(2),
        };
        fit.filter(|_| !self.shut && self.standing != Standing::Gone)
            .map(|fit| fit + u8::from(bound.is_ipv4()))
    }

    fn is_attended(&self) -> bool {
        self.standing == Standing::Listening && self.is_vouched_for()
    }

    /// Whether its holders say that they are waiting for it.
    fn is_vouched_for(&self) -> bool {
        !self.shut && !self.holders.is_empty() && !self.accept_queue.is_unattended()
    }

    fn steering(&self) -> Option<Steering> {
        Steering::for_listener(self.kernel.address, self.kernel.ipv6_only)
    }

    fn open_tickets(&self) -> Vec<u32> {
        let numbered = (0..).map(|index| self.first.wrapping_add(index)).zip(&self.offers);
        numbered.filter(|(_, offer)| offer.is_some()).map(|(ticket, _)| ticket).collect()
    }
}

#[derive(Default)]
pub(crate) struct Listeners {
    all: HashMap<ListenerId, Listener>,
    by_port: HashMap<u16, Vec<ListenerId>>,
    steered: HashSet<Steering>,
    /// The connections that are steered here only by their listener's port.
    steered_by_port: BTreeSet<(u16, TcbId)>,
    made: u64,
    next_audit: Instant,
}

impl Listeners {
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    fn get(&self, id: ListenerId) -> &Listener {
        &self.all[&id]
    }

    fn get_mut(&mut self, id: ListenerId) -> &mut Listener {
        self.all.get_mut(&id).expect("a listener outlives its holder records and handshakes")
    }

    fn on_port(&self, port: u16) -> impl Iterator<Item = (ListenerId, &Listener)> + Clone {
        self.by_port.get(&port).into_iter().flatten().map(|&id| (id, self.get(id)))
    }

    /// Whether a listener for this connection is likely to be attended in a moment.
    pub(super) fn expects_attention(&self, tuple: &FourTuple, now: Instant) -> bool {
        let mut fit =
            self.on_port(tuple.local.port).filter(|(_, listener)| listener.fit(tuple.local.ip).is_some());
        fit.any(|(_, listener)| listener.expected_by.is_some_and(|due| now < due))
    }

    /// The users of the listeners that this connection fits, attended or not.
    pub(super) fn users_for(&self, tuple: &FourTuple) -> impl Iterator<Item = u32> {
        let fit =
            self.on_port(tuple.local.port).filter(|(_, listener)| listener.fit(tuple.local.ip).is_some());
        fit.map(|(_, listener)| listener.account.user)
    }

    pub(crate) fn account(&self, id: ListenerId) -> &Arc<Account> {
        &self.get(id).account
    }

    pub(crate) fn has_port(&self, port: u16) -> bool {
        self.by_port.contains_key(&port)
    }

    pub(crate) fn options(&self, id: ListenerId) -> &SocketOptions {
        &self.get(id).accept_queue.options
    }

    pub(super) fn watchers(&self, id: ListenerId) -> Watchers<'_> {
        self.get(id).accept_queue.watchers()
    }

    pub(super) fn holders_mut(&mut self, id: ListenerId) -> &mut Holders {
        &mut self.get_mut(id).holders
    }

    /// Whether a connection from `user` may be spliced. Deferring an accept needs the fast path to
    /// see the first data.
    pub(super) fn splices_with(&self, id: ListenerId, user: u32) -> bool {
        self.account(id).user == user && self.options(id).enabled(SocketOption::DeferAccept).is_none()
    }

    /// Takes an offer's connection out of the listener's hands.
    pub(super) fn take_offer(&mut self, id: ListenerId, ticket: u32) -> Option<SocketId> {
        let listener = self.get_mut(id);
        let (socket, _) = listener.offers.get_mut(ticket.wrapping_sub(listener.first) as usize)?.take()?;
        listener.waiting -= 1;
        while listener.offers.front().is_some_and(Option::is_none) {
            listener.offers.pop_front();
            listener.first = listener.first.wrapping_add(1);
        }
        Some(socket)
    }
}

impl<H: Host> SlowPath<H> {
    /// Accelerates a kernel listener, or adds a holder to one that is accelerated already.
    pub fn listen(
        &mut self,
        client: ClientId,
        handle: Handle,
        kernel: ListenRequest,
    ) -> Result<ListenerId, Refusal> {
        let port = kernel.address.port();
        let known =
            self.listeners.on_port(port).find(|(_, known)| known.kernel.is_same_as(&kernel) && !known.shut);
        let known = known.map(|(id, _)| id);
        let id = match known.filter(|&id| self.held(client, handle) == Some(Held::Listener(id))) {
            Some(id) => id,
            None => {
                let account = self.admit_handle(client, handle)?;
                let id = known.map_or_else(|| self.create_listener(kernel, account), Ok)?;
                self.hold(client, handle, Held::Listener(id));
                id
            }
        };
        let listener = self.listeners.get_mut(id);
        (listener.kernel, listener.shown, listener.standing) = (kernel, self.now, Standing::Listening);
        self.schedule_audit(id);
        self.timers.cancel(Timer::Abandoned(id));
        self.update_steering(id);
        Ok(id)
    }

    fn create_listener(
        &mut self,
        kernel: ListenRequest,
        account: Arc<Account>,
    ) -> Result<ListenerId, Refusal> {
        let neighbours = self.listeners.on_port(kernel.address.port());
        let has_room =
            neighbours.filter(|(_, other)| other.account.user == account.user).count() < MAX_ON_PORT;
        let _charges =
            self.charge_shared::<AcceptQueue>(&account, 1).filter(|_| has_room).ok_or(Refusal::Exhausted)?;
        self.listeners.made += 1;
        let id = ListenerId(self.listeners.made);
        let accept_queue = self.host.create_accept_queue(id).ok_or(Refusal::Exhausted)?;
        // Its holder says that it is ready once it has filled in the options.
        accept_queue.set_unattended(true);
        let listener = Listener {
            kernel,
            shown: self.now,
            standing: Standing::Listening,
            account,
            _charges,
            accept_queue,
            holders: Holders::default(),
            offers: VecDeque::new(),
            first: 0,
            waiting: 0,
            handshakes: BTreeMap::new(),
            cookies_until: Instant::default(),
            exported: false,
            expected_by: Some(self.now + FIRST_ACCEPT),
            shut: false,
        };
        self.displace_rivals(&listener);
        self.listeners.all.insert(id, listener);
        self.listeners.by_port.entry(kernel.address.port()).or_default().push(id);
        Ok(id)
    }

    /// The listener that takes this connection. `SO_REUSEPORT` makes several equally fit.
    pub(crate) fn listener_for(&self, tuple: &FourTuple) -> Option<ListenerId> {
        let (ip, candidates) = (tuple.local.ip, self.listeners.on_port(tuple.local.port));
        let best = candidates.clone().filter_map(|(_, listener)| listener.fit(ip)).max();
        let best = best.filter(|_| !self.is_draining)?;
        // The kernel's listener is no use for an address that the kernel does not have.
        let anyone_attends =
            candidates.clone().any(|(_, other)| other.fit(ip) == Some(best) && other.is_attended());
        let last_resort = !anyone_attends && self.owns(ip);
        let usable =
            |listener: &Listener| listener.fit(ip) == Some(best) && (listener.is_attended() || last_resort);
        let mut group = candidates.filter(|(_, listener)| usable(listener));
        let pick = match group.clone().count() {
            0 | 1 => 0,
            count => keyed_hash(&self.config.secret, tuple) as usize % count,
        };
        group.nth(pick).map(|(id, _)| id)
    }

    /// Takes a listener's port from the kernel while any attended listener wants it.
    pub(super) fn update_steering(&mut self, id: ListenerId) {
        if self.listeners.get(id).is_attended() {
            self.listeners.get_mut(id).expected_by = None;
        }
        let (listener, shared) = (self.listeners.get(id), self.shares_addresses());
        let (Some(steering), port) = (listener.steering().filter(|_| shared), listener.kernel.address.port())
        else {
            return;
        };
        let wants = |(_, other): (_, &Listener)| other.is_attended() && other.steering() == Some(steering);
        if !self.is_draining && self.listeners.on_port(port).any(wants) {
            if !self.listeners.steered.contains(&steering) && self.host.steer(steering) {
                self.listeners.steered.insert(steering);
            }
        } else if self.listeners.steered.remove(&steering) {
            self.steer_flows_on(port);
            self.host.unsteer(steering);
        }
    }

    /// Resets the connections on offer that `unwanted` picks.
    fn withdraw_offers(&mut self, id: ListenerId, unwanted: impl Fn(&AcceptQueue, u32) -> bool) {
        for ticket in self.listeners.get(id).open_tickets() {
            if unwanted(&self.listeners.get(id).accept_queue, ticket)
                && let Some(socket) = self.listeners.take_offer(id, ticket)
            {
                self.socket(socket).end.endpoint().options.set(SocketOption::Linger, Some(0));
                self.close_if_unheld(socket);
            }
        }
    }

    /// Cleans up after a holder that died, perhaps in the middle of an accept.
    pub(super) fn recover_listener(&mut self, id: ListenerId, dead: ClientId) {
        self.withdraw_offers(id, |accept_queue, ticket| accept_queue.claimant(ticket) == Some(dead));
    }

    pub(super) fn export_listener(&mut self, id: ListenerId) {
        let listener = self.listeners.get_mut(id);
        listener.exported = true;
        listener.accept_queue.hand_on();
        self.doubt_attention(id);
    }

    /// Once a listener has been handed on, only a holder that is watching it now vouches for it.
    fn doubt_attention(&mut self, id: ListenerId) {
        let listener = self.listeners.get_mut(id);
        if listener.exported && listener.accept_queue.watchers().is_empty() {
            listener.accept_queue.set_unattended(true);
            // A holder that starts to watch just now either sees the flag, or is seen here.
            listener.accept_queue.watchers().for_each(|_| listener.accept_queue.set_unattended(false));
            listener.expected_by = Some(self.now + STARTUP);
            self.update_steering(id);
        }
    }

    /// A holder has shut the listener down, for all of them.
    pub fn unlisten(&mut self, client: ClientId, handle: Handle) -> Result<(), Refusal> {
        let Some(Held::Listener(id)) = self.held(client, handle) else { return Err(Refusal::Unknown) };
        self.shut_listener(id);
        // An offer that a holder has just claimed is that holder's.
        self.withdraw_offers(id, |accept_queue, ticket| accept_queue.claim(ticket, ClientId::MAX));
        Ok(())
    }

    fn shut_listener(&mut self, id: ListenerId) {
        self.listeners.get_mut(id).shut = true;
        while let Some((tcb, _)) = self.listeners.get_mut(id).handshakes.pop_first() {
            self.reset(tcb, rustix::io::Errno::CONNRESET);
        }
        self.update_steering(id);
    }

    pub(super) fn close_listener_if_unheld(&mut self, id: ListenerId) {
        if self.listeners.get(id).is_vouched_for() {
            self.doubt_attention(id);
        }
        match self.listeners.get(id) {
            listener if !listener.holders.is_empty() => {}
            listener if listener.exported && !listener.shut => {
                self.update_steering(id);
                self.timers.set(Timer::Abandoned(id), self.now + HANDOVER);
            }
            _ => self.remove_listener(id),
        }
    }

    pub(crate) fn remove_listener(&mut self, id: ListenerId) {
        self.shut_listener(id);
        self.withdraw_offers(id, |_, _| true);
        let port = self.listeners.get(id).kernel.address.port();
        self.listeners.all.remove(&id);
        self.timers.cancel(Timer::Audit(id));
        self.listeners.by_port.entry(port).and_modify(|ids| ids.retain(|&other| other != id));
        if self.listeners.by_port.get(&port).is_some_and(Vec::is_empty) {
            self.listeners.by_port.remove(&port);
        }
        self.host.drop_accept_queue(id);
        self.disown_arenas(Party::Listener(id));
    }
}
