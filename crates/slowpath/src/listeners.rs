//! Listeners: which one a connection is for, and the queue from which it is accepted.

mod admission;
mod port_audit;

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tasio_dataplane::TcbId;
use tasio_fastpath::Instant;
use tasio_queues::control::Refusal;
use tasio_queues::{AcceptQueue, ClientId, Shared, SocketOptions, Watchers};
use tasio_wire::{FourTuple, Ip};

use crate::accounts::{Account, Charge};
use crate::env::{Deferred, Env};
use crate::holders::Holders;
use crate::host::{Host, ListenRequest, ListenerId, ListenerStatus};
use crate::timers::{SocketId, Timer};

/// How long the connections of a listener that was handed on wait for its next holder to attach.
const HANDOVER: Duration = Duration::from_secs(2);

/// How long a connection from this host waits for a listener's program to start accepting: the one
/// that has just made it, or one that it has been handed on to and that may have yet to start.
const FIRST_ACCEPT: Duration = Duration::from_millis(20);
const STARTUP: Duration = Duration::from_millis(250);

/// Every SYN for a port looks at all of its listeners, so one user may have only this many there.
const MAX_ON_PORT: usize = 1024;

/// One listener.
#[derive(Clone, Copy, Debug)]
pub struct Listing {
    /// Whose it is.
    pub user: u32,
    /// The oldest client that holds it.
    pub holder: Option<ClientId>,
    /// What it is bound to.
    pub address: SocketAddr,
    /// `IPV6_V6ONLY`.
    pub ipv6_only: bool,
    /// Whether new connections come to it, and not to the kernel's.
    pub is_accelerated: bool,
    /// How many connections wait for `accept`.
    pub waiting: u32,
}

struct Listener {
    kernel: ListenRequest,
    /// When a client last showed the kernel socket, and what has become of it since.
    shown: Instant,
    status: ListenerStatus,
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
        fit.filter(|_| !self.shut && self.status != ListenerStatus::Gone)
            .map(|fit| fit + u8::from(bound.is_ipv4()))
    }

    fn is_accepting(&self) -> bool {
        self.status == ListenerStatus::Listening && self.holders_accept()
    }

    /// Whether its holders say that they are waiting for it.
    fn holders_accept(&self) -> bool {
        !self.shut && !self.holders.is_empty() && !self.accept_queue.is_unattended()
    }
}

#[derive(Default)]
pub(crate) struct Listeners {
    all: HashMap<ListenerId, Listener>,
    by_port: HashMap<u16, Vec<ListenerId>>,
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

    /// The listeners that this connection fits, accepting or not.
    fn fitting(&self, tuple: &FourTuple) -> impl Iterator<Item = &Listener> {
        let on_port = self.on_port(tuple.local.port).map(|(_, listener)| listener);
        on_port.filter(|listener| listener.fit(tuple.local.ip).is_some())
    }

    /// Whether a listener for this connection is likely to start accepting in a moment.
    pub(crate) fn expects_accepting(&self, tuple: &FourTuple, now: Instant) -> bool {
        self.fitting(tuple).any(|listener| listener.expected_by.is_some_and(|due| now < due))
    }

    pub(crate) fn users_for(&self, tuple: &FourTuple) -> impl Iterator<Item = u32> {
        self.fitting(tuple).map(|listener| listener.account.user)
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

    pub(crate) fn watchers(&self, id: ListenerId) -> Watchers<'_> {
        self.get(id).accept_queue.watchers()
    }

    pub(crate) fn holders_mut(&mut self, id: ListenerId) -> &mut Holders {
        &mut self.get_mut(id).holders
    }

    /// Removes an offer, and returns its socket.
    pub(crate) fn take_offer(&mut self, id: ListenerId, ticket: u32) -> Option<SocketId> {
        let listener = self.get_mut(id);
        let (socket, _) = listener.offers.get_mut(ticket.wrapping_sub(listener.first) as usize)?.take()?;
        listener.waiting -= 1;
        while listener.offers.front().is_some_and(Option::is_none) {
            listener.offers.pop_front();
            listener.first = listener.first.wrapping_add(1);
        }
        Some(socket)
    }

    /// The listener that stands for this kernel socket, if there is one.
    pub(crate) fn find(&self, kernel: &ListenRequest) -> Option<ListenerId> {
        let mut known = self.on_port(kernel.address.port());
        known.find(|(_, known)| known.kernel.is_same_as(kernel) && !known.shut).map(|(id, _)| id)
    }

    /// Notes that a holder has just shown the listener's kernel socket.
    pub(crate) fn refresh(&mut self, env: &mut Env<impl Host>, id: ListenerId, kernel: ListenRequest) {
        let listener = self.get_mut(id);
        listener.kernel = kernel;
        listener.shown = env.now();
        listener.status = ListenerStatus::Listening;
        self.schedule_audit(env, id);
        env.timers.cancel(Timer::Abandoned(id));
        self.note_accepting(id);
    }

    pub(crate) fn create(
        &mut self,
        env: &mut Env<impl Host>,
        kernel: ListenRequest,
        account: Arc<Account>,
    ) -> Result<ListenerId, Refusal> {
        let neighbours = self.on_port(kernel.address.port());
        let has_room =
            neighbours.filter(|(_, other)| other.account.user == account.user).count() < MAX_ON_PORT;
        let charges = env.accounts.charge_shared(&account, size_of::<AcceptQueue>(), 1);
        let _charges = charges.filter(|_| has_room).ok_or(Refusal::Exhausted)?;
        self.made += 1;
        let id = ListenerId(self.made);
        let accept_queue = env.host.create_accept_queue(id).ok_or(Refusal::Exhausted)?;
        // Its holder says that it is ready once it has filled in the options.
        accept_queue.set_unattended(true);
        let listener = Listener {
            kernel,
            shown: env.now(),
            status: ListenerStatus::Listening,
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
            expected_by: Some(env.now() + FIRST_ACCEPT),
            shut: false,
        };
        self.displace_rivals(env, &listener);
        self.all.insert(id, listener);
        self.by_port.entry(kernel.address.port()).or_default().push(id);
        Ok(id)
    }

    /// The listener that takes this connection. `SO_REUSEPORT` makes several equally fit.
    pub(crate) fn listener_for(&self, env: &Env<impl Host>, tuple: &FourTuple) -> Option<ListenerId> {
        let ip = tuple.local.ip;
        let candidates = self.on_port(tuple.local.port);
        let best = candidates.clone().filter_map(|(_, listener)| listener.fit(ip)).max();
        let best = best.filter(|_| !env.is_draining)?;
        // The kernel's listener is no use for an address that the kernel does not have.
        let anyone_accepts =
            candidates.clone().any(|(_, other)| other.fit(ip) == Some(best) && other.is_accepting());
        let last_resort = !anyone_accepts && env.owns(ip);
        let usable =
            |listener: &Listener| listener.fit(ip) == Some(best) && (listener.is_accepting() || last_resort);
        let mut group = candidates.filter(|(_, listener)| usable(listener));
        let pick = match group.clone().count() {
            0 | 1 => 0,
            count => env.config.keyed_hash(tuple) as usize % count,
        };
        group.nth(pick).map(|(id, _)| id)
    }

    /// Stops expecting a listener to start accepting, once it has.
    pub(crate) fn note_accepting(&mut self, id: ListenerId) {
        if self.get(id).is_accepting() {
            self.get_mut(id).expected_by = None;
        }
    }

    /// Resets the connections on offer that `unwanted` picks.
    fn withdraw_offers(
        &mut self,
        env: &mut Env<impl Host>,
        id: ListenerId,
        unwanted: impl Fn(&AcceptQueue, u32) -> bool,
    ) {
        let Listener { first, offers, .. } = self.get(id);
        let open = (0..).zip(offers).filter(|(_, offer)| offer.is_some());
        for ticket in Vec::from_iter(open.map(|(index, _)| first.wrapping_add(index))) {
            if unwanted(&self.get(id).accept_queue, ticket) {
                env.deferred.extend(self.take_offer(id, ticket).map(Deferred::Withdraw));
            }
        }
    }

    /// Cleans up after a holder that died, perhaps in the middle of an accept.
    pub(crate) fn recover(&mut self, env: &mut Env<impl Host>, id: ListenerId, dead: ClientId) {
        self.withdraw_offers(env, id, |accept_queue, ticket| accept_queue.claimant(ticket) == Some(dead));
    }

    pub(crate) fn export(&mut self, env: &mut Env<impl Host>, id: ListenerId) {
        let listener = self.get_mut(id);
        listener.exported = true;
        listener.accept_queue.hand_on();
        self.recheck_accepting(env, id);
    }

    /// Once a listener has been handed on, it counts as accepting only while a holder watches it.
    fn recheck_accepting(&mut self, env: &mut Env<impl Host>, id: ListenerId) {
        let listener = self.get_mut(id);
        if listener.exported && listener.accept_queue.watchers().is_empty() {
            listener.accept_queue.set_unattended(true);
            // A holder that starts to watch just now either sees the flag, or is seen here.
            listener.accept_queue.watchers().for_each(|_| listener.accept_queue.set_unattended(false));
            listener.expected_by = Some(env.now() + STARTUP);
            self.note_accepting(id);
        }
    }

    /// A holder has shut the listener down, for all of them.
    pub(crate) fn unlisten(&mut self, env: &mut Env<impl Host>, id: ListenerId) {
        self.shut(env, id);
        // An offer that a holder has just claimed is that holder's.
        self.withdraw_offers(env, id, |accept_queue, ticket| accept_queue.claim(ticket, ClientId::MAX));
    }

    fn shut(&mut self, env: &mut Env<impl Host>, id: ListenerId) {
        self.get_mut(id).shut = true;
        let handshakes = std::mem::take(&mut self.get_mut(id).handshakes);
        env.deferred.extend(handshakes.into_keys().map(Deferred::Reset));
    }

    pub(crate) fn close_if_unheld(&mut self, env: &mut Env<impl Host>, id: ListenerId) {
        if self.get(id).holders_accept() {
            self.recheck_accepting(env, id);
        }
        match self.get(id) {
            listener if !listener.holders.is_empty() => {}
            listener if listener.exported && !listener.shut => env.set_timer(Timer::Abandoned(id), HANDOVER),
            _ => self.remove(env, id),
        }
    }

    pub(crate) fn remove(&mut self, env: &mut Env<impl Host>, id: ListenerId) {
        self.shut(env, id);
        self.withdraw_offers(env, id, |_, _| true);
        let port = self.get(id).kernel.address.port();
        self.all.remove(&id);
        env.timers.cancel(Timer::Audit(id));
        self.by_port.entry(port).and_modify(|ids| ids.retain(|&other| other != id));
        if self.by_port.get(&port).is_some_and(Vec::is_empty) {
            self.by_port.remove(&port);
        }
        env.host.drop_accept_queue(id);
        env.deferred.push_back(Deferred::Disown(id));
    }

    /// Every listener, in no order.
    pub(crate) fn listings(&self, is_draining: bool) -> impl Iterator<Item = Listing> {
        self.all.values().filter(|listener| !listener.shut).map(move |listener| Listing {
            user: listener.account.user,
            holder: listener.holders.iter().next(),
            address: listener.kernel.address,
            ipv6_only: listener.kernel.ipv6_only,
            is_accelerated: listener.is_accepting() && !is_draining,
            waiting: listener.waiting,
        })
    }
}
