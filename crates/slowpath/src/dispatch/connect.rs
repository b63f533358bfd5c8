//! A client's `connect`: through the fast path, or left to the kernel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use tasio_queues::control::Refusal;
use tasio_queues::{ClientId, Handle, Place};
use tasio_wire::{FourTuple, Ip, IpEndpoint};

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
        let bound = Bound { ip: specific_ip(bound), port: bound.map_or(0, |bound| bound.port()) };
        let remote = IpEndpoint::from(loopback_if_unspecified(to));
        let opened = if !self.env.accounts.policy.allows(Direction::Out, remote.ip, remote.port, user) {
            Err(Refusal::Denied)
        } else if self.env.is_here(remote.ip) && self.env.config.splice && !self.env.owns(remote.ip) {
            let inbound = inbound_here(bound.ip, remote);
            self.check_lets_in(&inbound).and(Err(Refusal::Local))
        } else if self.env.is_here(remote.ip) {
            self.connect_here(client, handle, bound, remote)
        } else if self.env.shares_addresses() {
            Err(Refusal::Local)
        } else {
            self.connect_on_wire(client, handle, bound, remote)
        };
        match opened {
            Ok(_) | Err(Refusal::Unattended | Refusal::Local) => {}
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
        if self.env.route(remote.ip).is_none() || self.env.host.needs_ipsec(remote) {
            return Err(Refusal::NoRoute);
        }
        self.check_not_draining()?;
        let account = self.registry.admit(&self.env.accounts, client, handle)?;
        let socket = self.sockets.create(&mut self.env, Owner::Client(client), &account, None)?;
        let opened = self.tcp().open_on_wire(socket, bound, remote);
        opened.map(|()| socket).inspect_err(|_| self.sockets.remove(&mut self.env, socket))
    }

    /// Applies the rules to a `connect` that the kernel is to make to a listener of `user` on this host. Whether that
    /// still listens is costly to find out, and so is asked only before a denial.
    pub fn check_kernel_listener(
        &mut self,
        bound: Option<SocketAddr>,
        to: SocketAddr,
        user: u32,
        is_listening: impl FnOnce() -> bool,
    ) -> Result<(), Refusal> {
        let inbound = inbound_here(specific_ip(bound), loopback_if_unspecified(to).into());
        if self.env.accounts.policy.lets_in(&inbound, user) || !is_listening() {
            return Ok(());
        }
        self.env.counters.denied += 1;
        Err(Refusal::Denied)
    }

    fn check_lets_in(&self, inbound: &FourTuple) -> Result<(), Refusal> {
        let lets_in = |user| self.env.accounts.policy.lets_in(inbound, user);
        if self.listeners.users_for(inbound).all(lets_in) { Ok(()) } else { Err(Refusal::Denied) }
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
        self.check_lets_in(&inbound)?;
        self.check_not_draining()?;
        let account = self.registry.admit(&self.env.accounts, client, handle)?;
        let listener = self.listeners.listener_for(&self.env, &inbound).ok_or_else(|| {
            let soon = self.listeners.expects_accepting(&inbound, self.env.now());
            if soon { Refusal::Unattended } else { Refusal::NoListener }
        })?;
        // The kernel's listener has a queue of its own. An owned address has none, so the SYN waits.
        if !self.listeners.has_room(&self.env, listener) && !self.env.owns(remote.ip) {
            return Err(Refusal::Backlog);
        }
        let socket = self.sockets.create(&mut self.env, Owner::Client(client), &account, None)?;
        self.tcp().open_on_loopback(socket, tuple);
        Ok(socket)
    }
}

fn specific_ip(bound: Option<SocketAddr>) -> Option<Ip> {
    bound.map(|bound| bound.ip().to_canonical()).filter(|ip| !ip.is_unspecified()).map(Ip::from)
}

/// A connection within the host as its listener will see it, but for the source port.
fn inbound_here(source: Option<Ip>, to: IpEndpoint) -> FourTuple {
    let usual = if to.ip.v4().is_some_and(|ip| ip.is_loopback()) {
        IpAddr::from(Ipv4Addr::LOCALHOST).into()
    } else {
        to.ip
    };
    FourTuple { local: to, remote: IpEndpoint { ip: source.unwrap_or(usual), port: 0 } }
}

/// Linux takes a connection to no address as one to this host.
pub fn loopback_if_unspecified(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, address.port()).into(),
        IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, address.port()).into(),
        _ => address,
    }
}
