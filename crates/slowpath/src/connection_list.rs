//! The list of connections, a page at a time so that making it holds up no traffic.

use std::collections::VecDeque;

use foldhash::HashMap;
use tasio_dataplane::{InfoRequester, Order};
use tasio_queues::ClientId;
use tasio_queues::control::ConnectionInfo;

use crate::env::Env;
use crate::host::Host;
use crate::sockets::{ConnectionEntry, Sockets};
use crate::tcp::Connections;

/// A page ends at this many connections, or after this many indices of the table of sockets.
const MAX_ENTRIES: usize = 128;
const MAX_INDICES: u32 = 4096;

/// Some connections, and where the rest begin.
#[derive(Debug, Default)]
pub struct Page {
    /// The connections.
    pub entries: Vec<ConnectionEntry>,
    /// What to ask for next, if there may be more.
    pub next: Option<u32>,
}

#[derive(Default)]
pub(crate) struct ConnectionList {
    /// Each page with the number of its flows that have yet to answer.
    unfinished: HashMap<ClientId, (Page, usize)>,
    finished: VecDeque<(ClientId, Page)>,
}

impl ConnectionList {
    pub(crate) fn is_busy_for(&self, client: ClientId) -> bool {
        self.unfinished.contains_key(&client)
    }

    /// Starts on the page of what `viewer` may see that begins at index `from`.
    pub(crate) fn start(
        &mut self,
        env: &mut Env<impl Host>,
        sockets: &Sockets,
        connections: &Connections,
        client: ClientId,
        viewer: u32,
        from: u32,
    ) {
        let mut page = Page::default();
        let mut awaited = 0;
        let mut index = from;
        while page.entries.len() < MAX_ENTRIES && index < from.saturating_add(MAX_INDICES) {
            if let Some(id) = sockets.at(index as usize)
                && env.accounts.may_see(viewer, sockets[id].account().user)
                && let Some(entry) = sockets.describe(id, |tcb| connections.name_of(tcb))
            {
                if let (Some(key), Ok(entry)) = (sockets[id].flow(), page.entries.len().try_into()) {
                    env.core.order(key, Order::Info(InfoRequester { client, entry: Some(entry) }));
                    awaited += 1;
                }
                page.entries.push(entry);
            }
            index += 1;
        }
        page.next = Some(index).filter(|&index| (index as usize) < sockets.capacity());
        if awaited == 0 {
            self.finished.push_back((client, page));
        } else {
            self.unfinished.insert(client, (page, awaited));
        }
    }

    pub(crate) fn handle_answer(&mut self, client: ClientId, entry: u8, info: ConnectionInfo) {
        if let Some((page, awaited)) = self.unfinished.get_mut(&client) {
            page.entries[usize::from(entry)].info = info;
            *awaited -= 1;
            if *awaited == 0 {
                self.finished.extend(self.unfinished.remove(&client).map(|(page, _)| (client, page)));
            }
        }
    }

    #[inline]
    pub(crate) fn poll_page(&mut self) -> Option<(ClientId, Page)> {
        self.finished.pop_front()
    }
}
