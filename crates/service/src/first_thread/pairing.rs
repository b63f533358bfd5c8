//! Finding the other end of an offered connection, and what the two ends may then share.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Release;

use tasio_control::discovery::namespace_of;
use tasio_nic::SocketPlace;
use tasio_queues::control::{Audience, Pairing, Party, PeerPath, Refusal, SocketName, Traffic};
use tasio_queues::{BlobId, ClientId, WaiterId};
use tasio_slowpath::Resource;
use tasio_wire::FourTuple;

use super::Service;
use crate::containers::UserMap;
use crate::deferred_close::{Passed, run_later};

use crate::kernel_socket::{is_proof_of, network_namespace};
use crate::netlink::{Found, find_connection};
use crate::resend::Writer;
use crate::routed::{Routed, Sighting};
use crate::splices::Offer;
use crate::takeover;

/// How many splices one pass ends, since each takes a mapping.
const ENDINGS_PER_PASS: usize = 64;

/// The other end of an offered connection.
struct Peer {
    cookie: u64,
    owner: Party,
    /// The client that has offered it, if it was found by its sequence numbers.
    routed_to: Option<ClientId>,
}

impl Service {
    /// Whether a client has shown that it holds this socket. That is `None` if the service cannot check.
    pub(super) fn check_proof(&self, proof: Passed, found: &Found) -> Option<bool> {
        let Some(set) = proof.get() else { return Some(false) };
        let is_proof = is_proof_of(set, found.inode, self.control_listener.socket.as_fd());
        if is_proof == Some(true) {
            proof.close_now();
        }
        is_proof
    }

    /// Whether the socket is of the user who has sent the request, or of the one that the client attached as. Root may
    /// show any, though in a container only where `is_proved`.
    pub(super) fn is_owner(&self, id: ClientId, found: &Found, is_proved: bool) -> bool {
        self.clients.get(&id).is_some_and(|client| {
            let mut users = [client.asker, Some(client.user.account.user)].into_iter().flatten();
            users.any(|user| user == found.user || user == 0 && (is_proved || client.container.is_none()))
        })
    }

    /// Gives one end of a connection its side of a splice, or nothing if its other end is not known yet.
    pub(super) fn offer(
        &mut self,
        id: ClientId,
        name: SocketName,
        traffic: Traffic,
        mut passed: Passed,
    ) -> Result<Option<Pairing>, Refusal> {
        let client = self.clients.get(&id).ok_or(Refusal::Unknown)?;
        let (account, holder) = (client.user.account.clone(), client.party());
        let SocketName { cookie, local, remote: Some(remote) } = name else {
            return Err(Refusal::Unsuitable);
        };
        let foreign = passed.diag_socket.take();
        let foreign = foreign
            .as_ref()
            .map(AsFd::as_fd)
            .filter(|&it| namespace_of(it) != self.control_listener.namespace);
        // The kernel numbers users as the maker of the socket that asks would.
        let users = UserMap::of(client.pid.filter(|_| foreign.is_some() && self.containers.has_proc));
        let diag_socket = foreign.or(self.kernel_sockets.as_ref().map(|kernel| kernel.diag_socket()));
        let find = |local, remote| {
            let mut found = find_connection(diag_socket?, local, remote)?;
            found.user = users.translate(found.user);
            Some(found)
        };
        let own = find(local, remote).filter(|own| own.cookie == cookie).ok_or(Refusal::Unsuitable)?;
        let reversed = find(remote, local);
        // Inode numbers wrap, so the proof alone would not keep out a patient user.
        let proof = self.check_proof(passed, &own);
        if proof == Some(false) || !self.is_owner(id, &own, proof.is_some()) {
            return Err(Refusal::Unsuitable);
        }
        let is_here = remote.ip().to_canonical().is_loopback() || self.paths.env.is_here(remote.ip().into());
        let may_use_device = self.takeovers.is_some() && !is_here && foreign.is_none();
        let may_pair = !self.config.no_splice && (reversed.is_some() || self.routed.is_some());
        if !may_use_device && !may_pair {
            return Err(if is_here { Refusal::Unsuitable } else { Refusal::NoRoute });
        } else if self.drain.is_some() || self.is_thawing_all {
            return Err(Refusal::Draining);
        } else if self.switched_off.covers(holder) {
            return Err(Refusal::Off);
        }
        if may_use_device {
            let tuple = FourTuple::new(local, remote);
            let pairing = self.offer_to_device(takeover::Offer {
                client: id,
                holder,
                cookie,
                tuple,
                user: own.user,
                traffic,
            })?;
            if pairing.is_some() || !may_pair {
                return Ok(pairing);
            }
        }
        let owner = Party { user: own.user, ..holder };
        let peer = match reversed {
            Some(peer) => Some(Peer {
                cookie: peer.cookie,
                owner: Party { user: peer.user, ..holder },
                routed_to: None,
            }),
            None => {
                self.find_routed_peer(id, &own, SocketPlace { namespace: None, local, remote }, foreign)?
            }
        };
        let Some(peer) = peer else { return Ok(None) };
        let is_private = self.linger.is_some() || !rustix::process::geteuid().is_root();
        let is_out_of_reach = is_private && peer.owner.user != own.user;
        let accounts = &self.paths.env.accounts;
        let end = accounts.charge(&account, Resource::Connections, 1).and_then(|_charge| {
            let (peer_cookie, peer_owner) = (peer.cookie, peer.owner);
            let offer =
                Offer { client: id, cookie, peer_cookie, local, remote, holder, owner, peer_owner, _charge };
            self.splices.pair(offer, || accounts.charge(&account, Resource::Descriptors, 1))
        });
        let Some(end) = end else {
            self.withdraw(id, cookie);
            return Err(Refusal::Exhausted);
        };
        if let Some((routed, peer_client)) = self.routed.as_mut().zip(peer.routed_to) {
            routed.note_grant(end.serial);
            if let Some(queues) = self.clients.get(&peer_client).and_then(|client| client.queues.as_ref()) {
                queues.context.matches(peer.cookie).fetch_add(1, Release);
            }
        }
        let path = if peer.routed_to.is_some() { PeerPath::Routed } else { PeerPath::Local };
        Ok(Some(Pairing {
            side: end.side,
            peer_cookie: peer.cookie,
            audience: end.audience(),
            path,
            is_out_of_reach,
        }))
    }

    /// Remembers an end that has no peer in its own namespace, and looks for one among the others.
    fn find_routed_peer(
        &mut self,
        id: ClientId,
        own: &Found,
        mut place: SocketPlace,
        foreign: Option<BorrowedFd<'_>>,
    ) -> Result<Option<Peer>, Refusal> {
        let (client, routed) = self.clients.get(&id).zip(self.routed.as_mut()).ok_or(Refusal::NoRoute)?;
        if !routed.still_flows(own.silent_for) {
            return Err(Refusal::Local);
        }
        let netlink = &mut self.paths.env.host.netlink;
        let mut maker = 0;
        if let Some(diag_socket) = foreign {
            let namespace;
            (namespace, maker) = network_namespace(diag_socket).ok_or(Refusal::Exhausted)?;
            place.namespace = Some(netlink.namespace_id(namespace.as_fd()).ok_or(Refusal::Exhausted)?);
        }
        let numbers = routed.reader.read(place).ok_or(Refusal::Unsuitable)?;
        let charge = self.paths.env.accounts.charge(&client.user.account, Resource::Handles, 1);
        let party = client.party_of(own.user);
        let _charge = charge.ok_or(Refusal::Exhausted)?;
        let own = Sighting { client: id, cookie: own.cookie, party, place, maker, numbers, _charge };
        // The kernel's secret for initial sequence numbers is the same in every namespace, so a user can come close to
        // another's numbers in a namespace of their own. Such a namespace reaches no other's unless root has wired it up.
        let mut is_credible = |end: &Sighting, other: &Sighting| {
            [0, other.maker].contains(&end.maker)
                || end.place.namespace.is_some_and(|id| netlink.is_wired_to(id))
        };
        let peer = routed.peer_of(&own).filter(|peer| is_credible(peer, &own) && is_credible(&own, peer));
        if peer.is_some_and(|peer| !routed.are_in_step(&own, peer)) {
            return Err(Refusal::Local);
        }
        let peer =
            peer.map(|peer| Peer { cookie: peer.cookie, owner: peer.party, routed_to: Some(peer.client) });
        routed.remember(own);
        Ok(peer)
    }

    /// Ends the records of a client's kernel socket, or of its blob.
    pub(super) fn withdraw(&mut self, id: ClientId, cookie: u64) {
        self.blobs.withdraw((id, BlobId(cookie)));
        self.splices.withdraw(id, cookie);
        self.with_takeovers(|takeovers, parts| takeovers.withdraw(parts, id, cookie));
        if let Some(routed) = &mut self.routed {
            routed.withdraw(id, cookie);
        }
    }

    /// A waiter's descriptors, if it is one that the peer of this client's socket has made for it.
    pub(super) fn peers_waiter(
        &self,
        id: ClientId,
        cookie: u64,
        waiter: WaiterId,
    ) -> Option<[BorrowedFd<'_>; 2]> {
        let waiters = &self.paths.env.host.waiters;
        let (peer, audience) = self.splices.end(id, cookie)?.peer()?;
        let is_admitted = waiters.owner(waiter) == Some(peer) && waiters.audience(waiter) == Some(audience);
        waiters.descriptors(waiter).filter(|_| is_admitted)
    }

    /// The full name of a blob that the peer of this client's socket has published, if the client may have it.
    pub(super) fn peers_blob(
        &mut self,
        id: ClientId,
        cookie: u64,
        blob: BlobId,
    ) -> Option<(ClientId, BlobId)> {
        let (peer, audience) = self.splices.end(id, cookie)?.peer()?;
        // A service on demand may be under a seccomp filter that kills for watching a file.
        let may_give = audience == Audience::Trusted || self.linger.is_none();
        may_give.then(|| self.blobs.prepare_to_give((peer, blob), audience))?.map(|()| (peer, blob))
    }

    /// Resends the bytes that this client's socket has yet to read, if the service can.
    pub(super) fn resend_to(&self, id: ClientId, cookie: u64) {
        // A service on demand may be under a seccomp filter that kills for borrowing a descriptor.
        if self.linger.is_none()
            && let Some(reader) = self.splices.end(id, cookie)
            && let Some((peer, _)) = reader.peer()
            && let Some((client, end)) =
                self.clients.get(&peer).zip(self.splices.end(peer, reader.offer.peer_cookie))
            && !end.was_resent.replace(true)
            && let Some((pid, memory)) = client.pid.zip(end.map())
        {
            let writer = Writer { pid, cookie: end.offer.cookie, memory, side: end.side };
            run_later(Box::new(|| writer.resend()), &client.user.account);
        }
    }

    /// Starts pairing the ends of routed connections, if the service has the powers for that.
    pub(super) fn open_routed(&mut self) -> std::io::Result<()> {
        self.routed = Some(Routed::open()?);
        self.watch_firewall()
    }

    /// Gives back some of the routed connections that are due.
    pub(super) fn end_routed_splices(&mut self) {
        let Some(routed) = &mut self.routed else { return };
        let due = std::iter::from_fn(|| routed.pop_due(self.io.now)).take(ENDINGS_PER_PASS);
        for memory in due.filter_map(|serial| self.splices.end_at(serial)?.map()) {
            memory.seal();
        }
    }
}
