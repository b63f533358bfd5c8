//! A client's `connect`: spliced, through the fast path, or left to the kernel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use tasio_queues::control::Refusal;
use tasio_queues::{ClientId, Handle, Place};
use tasio_wire::{Ip, IpEndpoint};

use super::SlowPath;
use crate::arenas::Owner;
use crate::host::Host;
use crate::policy::Direction;
use crate::registry::Target;
use crate::tcp::Bound;
use crate::timers::SocketId;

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
        let user = self.registry.user_if_vacant(client, handle)?;
        let ip = bound.map(|bound| bound.ip().to_canonical()).filter(|ip| !ip.is_unspecified());
        let bound = Bound { ip: ip.map(Ip::from), port: bound.map_or(0, |bound| bound.port()) };
        let remote = IpEndpoint::from(loopback_if_unspecified(to));
        let opened = if !self.env.accounts.policy.allows(Direction::Out, remote.ip, remote.port, user) {
            Err(Refusal::Denied)
        } else if self.env.is_here(remote.ip) {
            self.connect_here(client, handle, bound, remote)
        } else {
            self.connect_on_wire(client, handle, bound, remote)
        };
        match opened {
            Ok(_) | Err(Refusal::Unattended) => {}
            Err(Refusal::Denied) => self.env.counters.denied += 1,
            Err(refusal) => *self.env.counters.fallbacks.entry(refusal.name()).or_default() += 1,
        }
        let socket = opened?;
        self.hold(client, handle, Target::Socket(socket));
        if let Some(tcb) = self.sockets[socket].opening() {
            self.tcp().dial(tcb);
        }
        Ok(self.sockets[socket].place)
    }

    /// Does all of a `connect` through the device that can be refused, and sends nothing. A spare
    /// connection must not stand in the way of a real one, so a user with limits gets none.
    pub fn prepare(&mut self, client: ClientId, handle: Handle, to: SocketAddr) -> Option<Place> {
        let user = self.registry.user_if_vacant(client, handle).ok()?;
        let remote = IpEndpoint::from(loopback_if_unspecified(to));
        let policy = &self.env.accounts.policy;
        let limits = policy.limits_of(user);
        if limits.connections.is_some()
            || limits.memory.is_some()
            || self.env.is_draining
            || self.env.is_here(remote.ip)
            || !policy.allows(Direction::Out, remote.ip, remote.port, user)
        {
            return None;
        }
        let socket = self.connect_on_wire(client, handle, Bound::default(), remote).ok()?;
        self.hold(client, handle, Target::Socket(socket));
        Some(self.sockets[socket].place)
    }

    fn connect_on_wire(
        &mut self,
        client: ClientId,
        handle: Handle,
        bound: Bound,
        remote: IpEndpoint,
    ) -> Result<SocketId, Refusal> {
        self.env.route(remote.ip).ok_or(Refusal::NoRoute)?;
        self.check_not_draining()?;
        let account = self.registry.admit(&self.env.accounts, client, handle)?;
        let socket = self.sockets.create(&mut self.env, Owner::of(client), &account, None)?;
        let opened = self.tcp().open_on_wire(socket, bound, remote);
        opened.map(|()| socket).inspect_err(|_| self.sockets.remove(&mut self.env, socket))
    }

    fn check_not_draining(&self) -> Result<(), Refusal> {
        if self.env.is_draining { Err(Refusal::Draining) } else { Ok(()) }
    }

    fn connect_here(
        &mut self,
        client: ClientId,
        handle: Handle,
        bound: Bound,
        remote: IpEndpoint,
    ) -> Result<SocketId, Refusal> {
        if !self.listeners.has_port(remote.port) {
            return Err(Refusal::NoListener);
        }
        let tuple = self.tcp().name_on_loopback(bound, remote)?;
        let inbound = tuple.reversed();
        // This comes before any reason to send the client to the kernel's listener.
        if self.listeners.users_for(&inbound).any(|user| !self.env.accounts.policy.lets_in(&inbound, user)) {
            return Err(Refusal::Denied);
        }
        self.check_not_draining()?;
        let account = self.registry.admit(&self.env.accounts, client, handle)?;
        let listener = self.listeners.listener_for(&self.env, &inbound).ok_or_else(|| {
            let soon = self.listeners.expects_accepting(&inbound, self.env.now());
            if soon { Refusal::Unattended } else { Refusal::NoListener }
        })?;
        let room = self.listeners.has_room(&self.env, listener);
        // The kernel's listener has a queue of its own. An owned address has none, so the SYN waits.
        if !room && !self.env.owns(remote.ip) {
            return Err(Refusal::Backlog);
        }
        if room && self.env.config.splice && self.listeners.splices_with(listener, account.user) {
            let owner = Owner { listener: Some(listener), client: Some(client) };
            let options = self.listeners.options(listener);
            let [connecting, accepting] =
                self.sockets.splice(&mut self.env, owner, &account, options, tuple)?;
            self.listeners.offer(&mut self.env.host, listener, accepting, self.sockets[accepting].place);
            return Ok(connecting);
        }
        let socket = self.sockets.create(&mut self.env, Owner::of(client), &account, None)?;
        self.tcp().open_on_loopback(socket, tuple);
        Ok(socket)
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
