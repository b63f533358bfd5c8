//! The requests about kernel sockets: pairing two ends, sharing their waiters, and switching that off and on.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use tasio_queues::control::{Audience, Pairing, Refusal, SocketName};
use tasio_queues::{ClientId, Terms, WaiterId};
use tasio_slowpath::{Resource, loopback_if_unspecified};

use super::Service;
use crate::deferred_close::Passed;
use crate::kernel_socket::is_proof_of;
use crate::netlink::Found;
use crate::splices::{Declared, Offer};

/// For whom `tasio off` is in force.
#[derive(Default)]
pub(super) struct SwitchedOff {
    for_all: bool,
    users: HashSet<u32>,
}

impl SwitchedOff {
    pub(super) fn covers(&self, user: u32) -> bool {
        self.for_all || self.users.contains(&user)
    }
}

/// How a process of `user` must treat a peer whose socket `owner` owns.
fn audience(user: u32, owner: u32) -> Audience {
    if owner == user || owner == 0 { Audience::Trusted } else { Audience::User(owner) }
}

impl Service {
    /// The terms that hold for every user.
    pub(super) fn terms(&self) -> Terms {
        let mut terms = Terms::empty();
        terms.set(Terms::DEVICE, self.config.device.is_some());
        terms.set(Terms::NO_SPLICE, self.config.no_splice);
        terms.set(Terms::RULES, self.paths.env.accounts.has_rules());
        terms
    }

    pub(super) fn terms_for(&self, user: u32) -> Terms {
        self.terms() | if self.switched_off.covers(user) { Terms::OFF } else { Terms::empty() }
    }

    /// Tells the clients, and those who have yet to attach, what the terms now are.
    pub(super) fn publish_terms(&self) {
        self.control_listener.set_passive(self.terms().is_empty());
        for client in self.clients.values() {
            if let Some(queues) = &client.queues {
                queues.context.set_terms(self.terms_for(client.user.account.user));
            }
        }
    }

    /// `tasio on` and `tasio off`.
    pub(super) fn switch(&mut self, asker: u32, is_on: bool) {
        if self.paths.env.accounts.trusts(asker) {
            self.switched_off = SwitchedOff { for_all: !is_on, users: HashSet::new() };
        } else if is_on {
            self.switched_off.users.remove(&asker);
        } else {
            self.switched_off.users.insert(asker);
        }
        self.publish_terms();
        let ends = self.splices.ends_from(0).map(|(_, end)| end);
        for end in ends.filter(|end| self.switched_off.covers(end.offer.charge.account().user)) {
            end.map().inspect(|memory| memory.seal());
        }
    }

    /// Whether a client has shown that it holds this socket. That is `None` if the service cannot check.
    fn check_proof(&self, proof: Passed, found: &Found) -> Option<bool> {
        let Some(set) = proof.get() else { return Some(false) };
        let is_proof = is_proof_of(set, found.inode, self.control_listener.socket.as_fd());
        if is_proof == Some(true) {
            proof.close_now();
        }
        is_proof
    }

    /// Whether the socket is of the user who has sent the request, or of the one that the client attached as.
    fn is_owner(&self, id: ClientId, found: &Found) -> bool {
        self.clients.get(&id).is_some_and(|client| {
            [client.asker, Some(client.user.account.user)]
                .into_iter()
                .flatten()
                .any(|user| user == found.user || user == 0)
        })
    }

    /// Gives one end of a connection its side of a splice. In one network namespace, the other end is the socket with
    /// the same addresses reversed.
    pub(super) fn offer(
        &mut self,
        id: ClientId,
        name: SocketName,
        proof: Passed,
    ) -> Result<Pairing, Refusal> {
        let account = self.user_of(id).ok_or(Refusal::Unknown)?.account.clone();
        let (SocketName { cookie, local, remote: Some(remote) }, Some(kernel)) =
            (name, &mut self.kernel_sockets)
        else {
            return Err(Refusal::Unsuitable);
        };
        let own =
            kernel.connection(local, remote).filter(|own| own.cookie == cookie).ok_or(Refusal::Unsuitable)?;
        let peer = kernel.connection(remote, local);
        // Inode numbers wrap, so the proof alone would not keep out a patient user.
        if self.check_proof(proof, &own) == Some(false) || !self.is_owner(id, &own) || self.config.no_splice {
            return Err(Refusal::Unsuitable);
        }
        let is_here = self.paths.env.is_here(remote.ip().into());
        let peer = peer.ok_or(if is_here { Refusal::Unsuitable } else { Refusal::NoRoute })?;
        if self.drain.is_some() {
            return Err(Refusal::Draining);
        } else if self.switched_off.covers(account.user) {
            return Err(Refusal::Off);
        }
        let accounts = &self.paths.env.accounts;
        let charge = accounts.charge(&account, Resource::Connections, 1).ok_or(Refusal::Exhausted)?;
        let offer =
            Offer { client: id, cookie, peer_cookie: peer.cookie, local, remote, owner: own.user, charge };
        let end = self.splices.pair(offer, || accounts.charge(&account, Resource::Descriptors, 1));
        let side = end.ok_or(Refusal::Exhausted)?.side;
        Ok(Pairing { side, peer_cookie: peer.cookie, audience: audience(account.user, peer.user) })
    }

    pub(super) fn declare(&mut self, id: ClientId, name: SocketName, proof: Passed) -> Result<(), Refusal> {
        let account = self.user_of(id).ok_or(Refusal::Unknown)?.account.clone();
        let found = self.kernel_sockets.as_mut().and_then(|kernel| kernel.listener(name.local, name.cookie));
        let found = found.ok_or(Refusal::Unsuitable)?;
        if !self.check_proof(proof, &found).unwrap_or_else(|| self.is_owner(id, &found)) {
            return Err(Refusal::Unsuitable);
        }
        let charge =
            self.paths.env.accounts.charge(&account, Resource::Handles, 1).ok_or(Refusal::Exhausted)?;
        self.splices.declare(
            id,
            name.cookie,
            Declared { address: name.local, ipv6_only: found.ipv6_only, charge },
        );
        Ok(())
    }

    /// Applies the rules of the listeners that the kernel could give this connection to.
    pub(super) fn check_listeners(
        &mut self,
        bound: Option<SocketAddr>,
        to: SocketAddr,
    ) -> Result<(), Refusal> {
        self.splices.listeners_for(loopback_if_unspecified(to)).try_for_each(|(cookie, listener)| {
            // A client can keep a declaration after its socket has closed, and the port may be another user's by now.
            let kernel = self.kernel_sockets.as_mut();
            let is_listening =
                || kernel.is_none_or(|kernel| kernel.listener(listener.address, cookie).is_some());
            self.paths.check_kernel_listener(bound, to, listener.charge.account().user, is_listening)
        })
    }

    /// A waiter's descriptors, if it is one that the peer of this client's socket has made for it.
    pub(super) fn peers_waiter(
        &self,
        id: ClientId,
        cookie: u64,
        waiter: WaiterId,
    ) -> Option<[BorrowedFd<'_>; 2]> {
        let waiters = &self.paths.env.host.waiters;
        let end = self.splices.end(id, cookie)?;
        let peer = self.clients.get(&end.peer().filter(|&peer| waiters.owner(waiter) == Some(peer))?)?;
        let users = [end.offer.owner, end.offer.charge.account().user];
        let is_admitted = users
            .into_iter()
            .any(|user| waiters.audience(waiter) == Some(audience(peer.user.account.user, user)));
        waiters.descriptors(waiter).filter(|_| is_admitted)
    }
}
