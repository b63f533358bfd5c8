//! A client's `connect`: spliced, through the fast path, or left to the kernel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use tasio_queues::control::Refusal;
use tasio_queues::{ClientId, Handle, Place, State};
use tasio_wire::{FourTuple, IpEndpoint};

use super::arenas::Owner;
use super::sockets::Peer;
use super::{Held, SocketId};
use crate::{Account, Charge, Direction, Host, ListenerId, Resource, SlowPath};

impl<H: Host> SlowPath<H> {
    /// Opens a connection for a client, whose kernel socket may be `bound`. Any refusal but
    /// `Denied` leaves the connection to the kernel.
    pub fn connect(
        &mut self,
        client: ClientId,
        handle: Handle,
        bound: Option<SocketAddr>,
        to: SocketAddr,
    ) -> Result<Place, Refusal> {
        let user = self.check_vacant(client, handle)?.account.user;
        let (bound, remote) = (bound.map(IpEndpoint::from), IpEndpoint::from(loopback_if_unspecified(to)));
        let opened = if !self.config.policy.allows(Direction::Out, remote.ip, remote.port, user) {
            Err(Refusal::Denied)
        } else if self.is_here(remote.ip) {
            self.connect_here(client, handle, bound, remote)
        } else {
            self.connect_on_wire(client, handle, bound, remote)
        };
        match opened {
            Ok(_) | Err(Refusal::Unattended) => {}
            Err(Refusal::Denied) => self.counters.denied += 1,
            Err(refusal) => *self.counters.fallbacks.entry(refusal.name()).or_default() += 1,
        }
        let socket = opened?;
        self.hold(client, handle, Held::Socket(socket));
        if let Peer::Opening(tcb) = self.socket(socket).peer {
            self.dial(tcb);
        }
        Ok(self.socket(socket).place)
    }

    /// Does all of a `connect` through the device that can be refused, and sends nothing. A spare
    /// connection must not stand in the way of a real one, so a user with limits gets none.
    pub fn prepare(&mut self, client: ClientId, handle: Handle, to: SocketAddr) -> Option<Place> {
        let (user, remote) = (
            self.check_vacant(client, handle).ok()?.account.user,
            IpEndpoint::from(loopback_if_unspecified(to)),
        );
        let (policy, limits) = (&self.config.policy, self.config.policy.limits_of(user));
        if limits.connections.is_some()
            || limits.memory.is_some()
            || self.is_draining
            || self.is_here(remote.ip)
            || !policy.allows(Direction::Out, remote.ip, remote.port, user)
        {
            return None;
        }
        let socket = self.connect_on_wire(client, handle, None, remote).ok()?;
        self.hold(client, handle, Held::Socket(socket));
        Some(self.socket(socket).place)
    }

    pub(super) fn dial_prepared(&mut self, socket: SocketId) {
        if let Peer::Opening(tcb) = self.socket(socket).peer {
            self.dial_if_allowed(tcb, self.socket(socket).account().user);
        }
    }

    fn connect_on_wire(
        &mut self,
        client: ClientId,
        handle: Handle,
        bound: Option<IpEndpoint>,
        remote: IpEndpoint,
    ) -> Result<SocketId, Refusal> {
        self.route(remote.ip).ok_or(Refusal::NoRoute)?;
        self.check_not_draining()?;
        let socket = self.new_connecting_socket(client, &self.admit_handle(client, handle)?)?;
        let tcb = self.open_on_wire(socket, bound, remote).inspect_err(|_| self.remove_socket(socket))?;
        self.socket_mut(socket).peer = Peer::Opening(tcb);
        Ok(socket)
    }

    fn check_not_draining(&self) -> Result<(), Refusal> {
        if self.is_draining { Err(Refusal::Draining) } else { Ok(()) }
    }

    pub(super) fn charge_connection(&self, account: &Arc<Account>) -> Result<Charge, Refusal> {
        self.charge(account, Resource::Connections, 1).ok_or(Refusal::Exhausted)
    }

    fn new_connecting_socket(
        &mut self,
        client: ClientId,
        account: &Arc<Account>,
    ) -> Result<SocketId, Refusal> {
        let charge = self.charge_connection(account)?;
        let (end, place) = self.take_slot(Owner { listener: None, client: Some(client) }, account)?;
        end.apply_buffer_sizes();
        Ok(self.insert_socket(end, place, charge))
    }

    fn connect_here(
        &mut self,
        client: ClientId,
        handle: Handle,
        bound: Option<IpEndpoint>,
        remote: IpEndpoint,
    ) -> Result<SocketId, Refusal> {
        if !self.listeners.has_port(remote.port) {
            return Err(Refusal::NoListener);
        }
        let tuple = self.name_local_connection(bound, remote)?;
        // This comes before any reason to send the client to the kernel's listener.
        if self.listeners.users_for(&tuple.reversed()).any(|user| !self.lets_in(&tuple.reversed(), user)) {
            return Err(Refusal::Denied);
        }
        self.check_not_draining()?;
        let account = self.admit_handle(client, handle)?;
        let listener = self.listener_for(&tuple.reversed()).ok_or_else(|| {
            let soon = self.listeners.expects_attention(&tuple.reversed(), self.now);
            if soon { Refusal::Unattended } else { Refusal::NoListener }
        })?;
        let room = self.has_room(listener);
        // The kernel's listener has a queue of its own. An owned address has none, so the SYN waits.
        if !room && !self.owns(remote.ip) {
            return Err(Refusal::Backlog);
        }
        if room && self.config.splice && self.listeners.splices_with(listener, account.user) {
            return self.splice(client, &account, listener, tuple);
        }
        let socket = self.new_connecting_socket(client, &account)?;
        self.socket_mut(socket).peer = Peer::Opening(self.open_on_loopback(socket, tuple));
        Ok(socket)
    }

    fn name_local_connection(
        &mut self,
        bound: Option<IpEndpoint>,
        remote: IpEndpoint,
    ) -> Result<FourTuple, Refusal> {
        let usual = if remote.ip.v4().is_some_and(|ip| ip.is_loopback()) {
            Ipv4Addr::LOCALHOST.into()
        } else {
            remote.ip
        };
        let ip =
            bound.map(|bound| bound.ip).filter(|&ip| !IpAddr::from(ip).is_unspecified()).unwrap_or(usual);
        if !self.is_here(ip) || ip.is_v4() != remote.ip.is_v4() {
            return Err(Refusal::Unsuitable);
        }
        let tuple = match bound.map_or(0, |bound| bound.port) {
            0 => self.pick_port(ip, remote),
            port => {
                Some(FourTuple { local: IpEndpoint { ip, port }, remote }).filter(|tuple| self.vacate(tuple))
            }
        };
        tuple.ok_or(Refusal::Exhausted)
    }

    /// Joins two clients: each one's outgoing stream is the other's incoming one.
    fn splice(
        &mut self,
        client: ClientId,
        account: &Arc<Account>,
        listener: ListenerId,
        tuple: FourTuple,
    ) -> Result<SocketId, Refusal> {
        let (ours, theirs) = (self.charge_connection(account)?, self.charge_connection(account)?);
        let (end, place) =
            self.take_slot(Owner { listener: Some(listener), client: Some(client) }, account)?;
        end.peer().options.inherit(self.listeners.options(listener));
        for (endpoint, tuple) in [(end.endpoint(), tuple), (end.peer(), tuple.reversed())] {
            endpoint.set_addresses(tuple.local.into(), tuple.remote.into());
            endpoint.set(State::SPLICED, true);
        }
        end.apply_buffer_sizes();
        let accepting =
            self.insert_socket(end.reversed(), Place { side: place.side.other(), ..place }, theirs);
        let connecting = self.insert_socket(end, place, ours);
        self.socket_mut(accepting).peer = Peer::Spliced(connecting, tuple);
        self.socket_mut(connecting).peer = Peer::Spliced(accepting, tuple);
        self.ports.spliced.insert(tuple);
        self.counters.spliced += 1;
        self.check_stall(accepting);
        self.offer(listener, accepting);
        Ok(connecting)
    }
}

/// Linux takes a connection to no address as one to this host.
fn loopback_if_unspecified(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, address.port()).into(),
        IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, address.port()).into(),
        _ => address,
    }
}
