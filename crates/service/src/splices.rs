//! The kernel sockets that clients have made known: ends of connections to splice, and listeners.
//!
//! These records serve pairing, limits, rules and `stat`. No connection depends on them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use foldhash::HashMap;
use tasio_queues::control::{Audience, Party};
use tasio_queues::{ClientId, Side, SpliceMemory};
use tasio_slowpath::Charge;

/// The memory of a splice.
struct Memory {
    file: OwnedFd,
    /// The client that was given each side, and how it treats the other.
    clients: [Cell<Option<(ClientId, Audience)>>; 2],
    _descriptor: Charge,
}

/// One end of a connection, as it was offered.
pub(crate) struct Offer {
    pub(crate) client: ClientId,
    pub(crate) cookie: u64,
    pub(crate) peer_cookie: u64,
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    /// Whose client it is, and who owns the kernel's socket.
    pub(crate) holder: Party,
    pub(crate) owner: Party,
    /// Who is expected at the other end.
    pub(crate) peer_owner: Party,
    pub(crate) _charge: Charge,
}

/// An offer that has been given memory.
pub(crate) struct End {
    pub(crate) offer: Offer,
    pub(crate) serial: u32,
    /// Whether the service has resent its bytes. It does that only once.
    pub(crate) was_resent: Cell<bool>,
    pub(crate) side: Side,
    memory: Rc<Memory>,
}

impl End {
    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.memory.file.as_fd()
    }

    /// The service keeps no mapping, since a process can have only so many.
    pub(crate) fn map(&self) -> Option<SpliceMemory> {
        SpliceMemory::open(self.file()).ok()
    }

    pub(crate) fn audience(&self) -> Audience {
        self.offer.holder.audience_of(self.offer.peer_owner)
    }

    /// The client that was given the other side, and how it treats this one.
    pub(crate) fn peer(&self) -> Option<(ClientId, Audience)> {
        self.memory.clients[self.side.other() as usize].get()
    }
}

/// A kernel listener.
pub(crate) struct Declared {
    pub(crate) address: SocketAddr,
    pub(crate) ipv6_only: bool,
    pub(crate) charge: Charge,
}

impl Declared {
    /// Whether it could take a connection to this address.
    fn fits(&self, to: SocketAddr) -> bool {
        let to_ipv4 = to.ip().to_canonical().is_ipv4();
        self.address.port() == to.port()
            && match self.address.ip().to_canonical() {
                IpAddr::V4(any) if any.is_unspecified() => to_ipv4,
                IpAddr::V6(any) if any.is_unspecified() => !(to_ipv4 && self.ipv6_only),
                exact => exact == to.ip().to_canonical(),
            }
    }
}

#[derive(Default)]
pub(crate) struct Splices {
    /// By a serial number, which gives `stat` its pages.
    ends: BTreeMap<u32, End>,
    serials: BTreeMap<(ClientId, u64), u32>,
    /// For each socket, its latest offer, while that waits for the other end's.
    unpaired: HashMap<u64, u32>,
    listeners: BTreeMap<(ClientId, u64), Declared>,
    last_serial: u32,
    /// How many pairs have been made.
    pub(crate) paired: u64,
}

impl Splices {
    /// Serial numbers are below this.
    pub(crate) const SERIALS: u32 = 1 << 31;

    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn end(&self, client: ClientId, cookie: u64) -> Option<&End> {
        self.ends.get(self.serials.get(&(client, cookie))?)
    }

    pub(crate) fn end_at(&self, serial: u32) -> Option<&End> {
        self.ends.get(&serial)
    }

    /// The ends from this serial number on.
    pub(crate) fn ends_from(&self, first: u32) -> impl Iterator<Item = (u32, &End)> {
        self.ends.range(first..).map(|(&serial, end)| (serial, end))
    }

    /// Gives an offer the memory that the other end is waiting with, or else new memory, for which `charge` pays.
    ///
    /// The first offer can only guess at its peer's container. If it has guessed wrong, its memory is sealed, and it
    /// offers again.
    pub(crate) fn pair(&mut self, mut offer: Offer, charge: impl FnOnce() -> Option<Charge>) -> Option<&End> {
        self.withdraw(offer.client, offer.cookie);
        let serial = (1..)
            .map(|step| (self.last_serial + step) % Self::SERIALS)
            .find(|serial| !self.ends.contains_key(serial))?;
        let waiting = self.unpaired.get(&offer.peer_cookie).and_then(|serial| self.ends.get(serial));
        let mut waiting = waiting.filter(|peer| peer.offer.peer_cookie == offer.cookie);
        if let Some(peer) = waiting {
            offer.peer_owner = peer.offer.owner;
            // A socket that waits for `accept` is its listener's, whose user a worker may have attached as and then dropped.
            let is_expected = |party| peer.audience() == peer.offer.holder.audience_of(party);
            if !is_expected(offer.owner) && !is_expected(offer.holder) {
                peer.map().inspect(|memory| memory.seal());
                self.unpaired.remove(&offer.peer_cookie);
                waiting = None;
            }
        }
        let (side, memory) = match waiting {
            Some(peer) => {
                self.unpaired.remove(&offer.peer_cookie);
                self.paired += 1;
                (Side::Second, peer.memory.clone())
            }
            None => {
                let memory = Memory {
                    _descriptor: charge()?,
                    file: SpliceMemory::create().ok()?,
                    clients: Default::default(),
                };
                self.unpaired.insert(offer.cookie, serial);
                (Side::First, Rc::new(memory))
            }
        };
        memory.clients[side as usize].set(Some((offer.client, offer.holder.audience_of(offer.peer_owner))));
        self.last_serial = serial;
        self.serials.insert((offer.client, offer.cookie), serial);
        Some(self.ends.entry(serial).or_insert(End { offer, serial, was_resent: false.into(), side, memory }))
    }

    pub(crate) fn declare(&mut self, client: ClientId, cookie: u64, listener: Declared) {
        self.listeners.insert((client, cookie), listener);
    }

    /// Each listener once, with its cookie and the oldest client that holds it.
    pub(crate) fn listeners(&self) -> impl Iterator<Item = (u64, ClientId, &Declared)> {
        let oldest_last =
            self.listeners.iter().rev().map(|(&(client, cookie), listener)| (cookie, (client, listener)));
        BTreeMap::from_iter(oldest_last)
            .into_iter()
            .map(|(cookie, (client, listener))| (cookie, client, listener))
    }

    /// The listeners that could take a connection to this address, with their cookies.
    pub(crate) fn listeners_for(&self, to: SocketAddr) -> impl Iterator<Item = (u64, &Declared)> {
        let fitting = self.listeners.iter().filter(move |(_, listener)| listener.fits(to));
        fitting.map(|(&(_, cookie), listener)| (cookie, listener))
    }

    pub(crate) fn withdraw(&mut self, client: ClientId, cookie: u64) {
        self.listeners.remove(&(client, cookie));
        if let Some(serial) = self.serials.remove(&(client, cookie)) {
            self.ends.remove(&serial);
            if self.unpaired.get(&cookie) == Some(&serial) {
                self.unpaired.remove(&cookie);
            }
        }
    }

    pub(crate) fn remove_client(&mut self, client: ClientId) {
        let all = (client, 0)..=(client, u64::MAX);
        let ends = self.serials.range(all.clone()).map(|(key, _)| key.1);
        let listeners = self.listeners.range(all).map(|(key, _)| key.1);
        for cookie in Vec::from_iter(ends.chain(listeners)) {
            self.withdraw(client, cookie);
        }
    }
}
