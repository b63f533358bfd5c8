//! The list of connections, a page at a time so that making it holds up no traffic.

use std::collections::VecDeque;
use std::net::SocketAddr;

use foldhash::HashMap;
use tasio_queues::control::ConnectionInfo;
use tasio_queues::{ClientId, Side};
use tasio_wire::FourTuple;

use super::SocketId;
use super::sockets::Peer;
use crate::flows::{Asker, Order};
use crate::{Host, SlowPath};

/// A page ends at this many connections, or once this many places have been looked at.
const MAX_ENTRIES: usize = 128;
const MAX_PLACES: u32 = 4096;

/// One end of a connection.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Whose it is.
    pub user: u32,
    /// The oldest client that holds it. None does before `accept`, or after `close`.
    pub holder: Option<ClientId>,
    /// This end's address.
    pub local: SocketAddr,
    /// The other's.
    pub remote: SocketAddr,
    /// `spliced`, `loopback`, `device`, or `none` once TCP has finished with it.
    pub path: &'static str,
    /// How TCP is doing.
    pub info: ConnectionInfo,
    /// Bytes that wait for the program to read them.
    pub unread: u32,
    /// Bytes that it has written, and the peer has not acknowledged.
    pub unacknowledged: u32,
}

/// Some connections, and where the rest begin.
#[derive(Debug, Default)]
pub struct Page {
    /// The connections.
    pub entries: Vec<Entry>,
    /// What to ask for next, if there may be more.
    pub next: Option<u32>,
}

#[derive(Default)]
pub(crate) struct Census {
    /// Each with the number of its flows that have yet to answer.
    unfinished: HashMap<ClientId, (Page, usize)>,
    finished: VecDeque<(ClientId, Page)>,
}

impl Census {
    pub(crate) fn handle_answer(&mut self, client: ClientId, entry: u8, info: ConnectionInfo) {
        if let Some((page, awaited)) = self.unfinished.get_mut(&client) {
            page.entries[usize::from(entry)].info = info;
            *awaited -= 1;
            if *awaited == 0 {
                self.finished.extend(self.unfinished.remove(&client).map(|(page, _)| (client, page)));
            }
        }
    }
}

impl<H: Host> SlowPath<H> {
    /// Whether one user may know of another's connections.
    pub fn may_see(&self, viewer: u32, owner: u32) -> bool {
        viewer == owner || self.trusts(viewer)
    }

    /// Starts on the page of what `viewer` may see that begins at `from`, which then comes from
    /// [`Self::poll_page`]. Says no to a client that has not waited for its last.
    pub fn list_connections(&mut self, client: ClientId, viewer: u32, from: u32) -> bool {
        if self.census.unfinished.contains_key(&client) {
            return false;
        }
        let (mut page, mut flows, mut place) = (Page::default(), Vec::new(), from);
        while page.entries.len() < MAX_ENTRIES && place < from.saturating_add(MAX_PLACES) {
            let id = self.socket_at(place).filter(|&id| self.may_see(viewer, self.socket(id).account().user));
            if let Some((id, entry)) = id.and_then(|id| Some((id, self.describe(id)?))) {
                flows.extend(u8::try_from(page.entries.len()).ok().zip(self.socket(id).flow()));
                page.entries.push(entry);
            }
            place += 1;
        }
        page.next = Some(place).filter(|&place| (place as usize) < self.sockets.capacity());
        if flows.is_empty() {
            self.census.finished.push_back((client, page));
        } else {
            self.census.unfinished.insert(client, (page, flows.len()));
        }
        for (entry, key) in flows {
            self.order(key, Order::Info(Asker { client, entry: Some(entry) }));
        }
        true
    }

    /// A page that a client has been waiting for.
    #[inline]
    pub fn poll_page(&mut self) -> Option<(ClientId, Page)> {
        self.census.finished.pop_front()
    }

    /// The names come from private state while there is any, since a client can write the shared ones.
    fn describe(&self, id: SocketId) -> Option<Entry> {
        let socket = self.socket(id);
        let addresses = |tuple: FourTuple| (tuple.local.into(), tuple.remote.into());
        let of_tcb = |tcb| self.name_of(tcb).map(|(tuple, path)| (addresses(tuple), path));
        let ((local, remote), path) = match socket.peer {
            Peer::Opening(tcb) => of_tcb(tcb)?,
            Peer::Flow(key) => of_tcb(key.tcb)?,
            Peer::Spliced(..) if socket.closed => return None,
            Peer::Spliced(_, tuple) if socket.place.side == Side::First => (addresses(tuple), "spliced"),
            Peer::Spliced(_, tuple) => (addresses(tuple.reversed()), "spliced"),
            Peer::None => (socket.end.endpoint().addresses(), "none"),
        };
        Some(Entry {
            user: socket.account().user,
            holder: socket.holders.iter().next(),
            local,
            remote,
            path,
            info: socket.info_without_flow(),
            unread: socket.end.incoming().readable(),
            unacknowledged: socket.end.unacknowledged(),
        })
    }

    /// Whether any connection would lose something if the service stopped now.
    pub fn has_open_connections(&self) -> bool {
        self.listings().any(|listing| listing.waiting != 0)
            || self.sockets.iter().any(|(_, socket)| match socket.peer {
                Peer::Opening(tcb) => self.name_of(tcb).is_some(),
                Peer::Flow(_) => true,
                Peer::Spliced(partner, _) => !socket.closed && !self.socket(partner).closed,
                Peer::None => false,
            })
    }
}
