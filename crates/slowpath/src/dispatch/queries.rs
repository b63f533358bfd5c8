//! Questions that only the flows can answer, perhaps from another thread: `TCP_INFO`, and the list of connections.
//! The list is made a page at a time, so that it holds up no traffic.

use tasio_dataplane::{InfoPurpose, InfoRequester, Order};
use tasio_queues::control::{ConnectionInfo, Refusal};
use tasio_queues::{ClientId, Handle};

use super::SlowPath;
use crate::host::Host;
use crate::sockets::ConnectionEntry;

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

/// What a client has been waiting for.
pub enum Answer {
    /// The figures of `TCP_INFO`.
    Info(Handle, ConnectionInfo),
    /// A page of the list of connections.
    Page(Page),
}

impl<H: Host> SlowPath<H> {
    /// The figures of `TCP_INFO` for a client's connection. If a shard has them, they come later,
    /// from [`Self::poll_answer`].
    pub fn info(&mut self, client: ClientId, handle: Handle) -> Result<Option<ConnectionInfo>, Refusal> {
        let socket = &self.sockets[self.registry.socket(client, handle)?];
        let Some(tcb) = socket.flow() else { return Ok(Some(socket.info_without_flow())) };
        self.run_deferred();
        let earlier = self.answers.len();
        self.env.core.order(tcb, Order::Info(InfoRequester { client, purpose: InfoPurpose::Socket(handle) }));
        self.run_deferred();
        Ok(if let Some((_, Answer::Info(_, info))) = self.answers.remove(earlier) {
            Some(info)
        } else {
            None
        })
    }

    /// Starts on the page of what `viewer` may see that begins at index `from`, which then comes from
    /// [`Self::poll_answer`]. Refuses a client that has not waited for its last page.
    pub fn list_connections(&mut self, client: ClientId, viewer: u32, from: u32) -> Result<(), Refusal> {
        if self.unfinished_pages.contains_key(&client) {
            return Err(Refusal::Unknown);
        }
        let Self { env, sockets, connections, .. } = self;
        let mut page = Page::default();
        let mut awaited = 0;
        let mut index = from;
        while page.entries.len() < MAX_ENTRIES && index < from.saturating_add(MAX_INDICES) {
            if let Some(id) = sockets.at(index as usize)
                && env.accounts.may_see(viewer, sockets[id].account().user)
                && let Some(entry) = sockets.describe(id, |tcb| connections.name_of(tcb))
            {
                if let (Some(tcb), Ok(entry)) = (sockets[id].flow(), page.entries.len().try_into()) {
                    env.core
                        .order(tcb, Order::Info(InfoRequester { client, purpose: InfoPurpose::Page(entry) }));
                    awaited += 1;
                }
                page.entries.push(entry);
            }
            index += 1;
        }
        page.next = Some(index).filter(|&index| (index as usize) < sockets.capacity());
        self.keep_page(client, page, awaited);
        self.run_deferred();
        Ok(())
    }

    /// Keeps a page until `awaited` more flows have answered.
    fn keep_page(&mut self, client: ClientId, page: Page, awaited: usize) {
        if awaited == 0 {
            self.answers.push_back((client, Answer::Page(page)));
        } else {
            self.unfinished_pages.insert(client, (page, awaited));
        }
    }

    pub(super) fn handle_info(&mut self, requester: InfoRequester, info: ConnectionInfo) {
        let InfoRequester { client, purpose } = requester;
        let entry = match purpose {
            InfoPurpose::Socket(handle) => {
                return self.answers.push_back((client, Answer::Info(handle, info)));
            }
            InfoPurpose::Page(entry) => entry,
        };
        if let Some((mut page, awaited)) = self.unfinished_pages.remove(&client) {
            page.entries[usize::from(entry)].info = info;
            self.keep_page(client, page, awaited - 1);
        }
    }

    /// The oldest answer that a client has yet to be sent.
    #[inline]
    pub fn poll_answer(&mut self) -> Option<(ClientId, Answer)> {
        self.answers.pop_front()
    }
}
